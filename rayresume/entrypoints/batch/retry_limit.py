"""A retry may give the rows that it redoes more tokens than the run began with. All other rows keep the run's limit."""

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading.rows import Row

LIMIT = "max_new_tokens"


def split_limit(options: Json, fields: Json) -> tuple[Json, int | None]:
    """The options with the limit of the run that has this run.json, and the higher limit that they had, if so."""
    given = options.get(LIMIT)
    if "batch" not in fields or not isinstance(given, int):
        return options, None
    first = fields["batch"]["options"].get(LIMIT)
    if first is not None and given <= int(first):
        return options, None
    others = {name: value for name, value in options.items() if name != LIMIT}
    return others if first is None else others | {LIMIT: first}, given


def with_limit(row: Row, limit: int) -> Row:
    """A limit of the row's own still comes first."""
    request = row.request
    if request is None:
        return row
    own = row.call.body.options() if row.call else request.options
    if own.keys() & {LIMIT, "max_length"}:
        return row
    return row.with_option(LIMIT, limit)
