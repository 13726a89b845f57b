"""`rayresume plan`."""

import json
from typing import Annotated, Any

from typer import Option

from rayresume.entrypoints.cli import flags
from rayresume.entrypoints.cli.input_flags import InputFlags
from rayresume.errors import UsageError


@flags.grouped(settings=flags.settings, rows=InputFlags, options=flags.options)
def plan(
    model: flags.Model,
    settings: dict[str, Any],
    rows: InputFlags,
    options: dict[str, Any],
    gpu: Annotated[str | None, Option(help="A name such as L40S or A100-80G, or its memory in GiB.")] = None,
    gpus: Annotated[int | None, Option(min=1, help="How many there can be. Default: as many as it takes.")] = None,
    tokens_per_second: Annotated[float, Option(help="Of prompts and answers together, for the journal.")] = 1000,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a model's split, memory and journal traffic, and with -i what the rows come to. Loads no weights."""
    if not 0 < tokens_per_second < 1e12:
        raise UsageError(f"--tokens-per-second must be a positive number, not {tokens_per_second}.")
    if gpus and not gpu:
        raise UsageError("--gpus needs --gpu, to say what they are.")

    from rayresume.driver.settings import parse_settings
    from rayresume.entrypoints.plan import gpus_of, open_model, plan, plan_input
    from rayresume.entrypoints.report.plan import plan_text

    parsed = parse_settings(settings)
    hardware = gpus_of(gpu, gpus) if gpu else None
    source = open_model(model, parsed)
    made = plan(source, parsed, hardware, tokens_per_second)
    if rows != InputFlags():  # Some flag about the input was given.
        made["input"] = plan_input(source, parsed, rows.spec(source.has_chat_template), options)
    print(json.dumps(made, indent=2) if as_json else plan_text(made))
