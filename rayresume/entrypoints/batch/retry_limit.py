"""A retry may give the rows that it redoes more tokens than the run began with. All other rows keep the run's limit."""

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading.rows import Row

LIMIT = "max_new_tokens"


def split_limit(options: Json, fields: Json) -> tuple[Json, int | None]:
    """Take a raised limit out of the options. `fields` is the run's run.json.

    Returns the options with the limit that the run began with, and the raised limit, or None if it was not raised.
    """
    given = options.get(LIMIT)
    if "batch" not in fields or not isinstance(given, int):
        return options, None
    first = fields["batch"]["options"].get(LIMIT)
    if first is not None and given <= int(first):
        return options, None
    original = {name: value for name, value in options.items() if name != LIMIT}
    if first is not None:
        original[LIMIT] = first
    return original, given


def with_limit(row: Row, limit: int) -> Row:
    """The row with the raised limit, unless it has a limit of its own."""
    request = row.request
    if request is None:
        return row
    own = row.call.body.options() if row.call else request.options
    if own.keys() & {LIMIT, "max_length"}:
        return row
    return row.with_option(LIMIT, limit)
