"""A constrained output that ends before it is whole. A job counts its row as failed, and keeps the text."""

from rayresume.core.options import Options
from rayresume.core.request import Json, Result
from rayresume.core.rules import edition, rules_of


def cut_error(fields: Json, options: Options, result: Result) -> str | None:
    """Why a result fails, if it does. `fields` is the run's run.json."""
    if options.constraint is None or not edition(rules_of(fields)).fails_cut_outputs:
        return None
    cut = next((output for output in result.outputs if output.finish_reason == "length"), None)
    if cut is None:
        return None
    what = "The tool call" if options.constraint == "tools" else f"The output under {options.constraint}"
    if len(cut.token_ids) == options.max_new_tokens:
        return (
            f"{what} was cut off at {len(cut.token_ids):,} tokens. Raise --max-new-tokens, or the row's own limit. "
            "If the model's length leaves no more room, shorten the prompt."
        )
    if options.stop or options.stop_token_sequences:
        return f"{what} was cut off by a stop sequence. Leave that out."
    return f"{what} can't be read. Try another prompt or seed."
