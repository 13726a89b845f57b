import json
from typing import Annotated, Any

from typer import Option

from rayresume.entrypoints.cli import flags
from rayresume.errors import UsageError


@flags.grouped(flags.settings)
def plan(
    model: flags.Model,
    settings: dict[str, Any],
    gpu: Annotated[str | None, Option(help="A name such as L40S or A100-80G, or its memory in GiB.")] = None,
    gpus: Annotated[int | None, Option(min=1, help="How many there can be. Default: as many as it takes.")] = None,
    tokens_per_second: Annotated[float, Option(help="Of prompts and answers together, for the journal.")] = 1000,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a model's split, memory and journal traffic. Reads only its config."""
    if not 0 < tokens_per_second < 1e12:
        raise UsageError(f"--tokens-per-second must be a positive number, not {tokens_per_second}.")
    if gpus and not gpu:
        raise UsageError("--gpus needs --gpu, to say what they are.")

    from rayresume.entrypoints.plan import gpus_of, plan
    from rayresume.entrypoints.report.plan import plan_text
    from rayresume.entrypoints.settings import parse_settings

    made = plan(model, parse_settings(settings), gpus_of(gpu, gpus) if gpu else None, tokens_per_second)
    print(json.dumps(made, indent=2) if as_json else plan_text(made))
