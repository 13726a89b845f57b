"""The rows of a batch that this server can't run, such as one that is too large for the KV cache.

A run leaves such a request open, but a batch has to end. So the cause is stored beside the batch's run, the request
is cancelled, and the error file gives the cause.
"""

import json
from collections.abc import Iterable, Iterator

from rayresume.core.request import Json
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.errors import MissingObjectError
from rayresume.serve.batches.objects import retry
from rayresume.storage.store import Store

KEY = "set-aside.json"


def read_causes(run: Store) -> dict[int, str]:
    """Why each row was set aside, by the number of its request."""
    try:
        return dict(json.loads(retry(run.get, KEY)))
    except MissingObjectError:
        return {}


def add_causes(run: Store, causes: dict[int, str]) -> None:
    merged = read_causes(run) | causes
    retry(run.put, KEY, json.dumps(list(merged.items())).encode())


def with_causes(answers: Iterable[Json], run: Store, file: Input) -> Iterator[Json]:
    """The output rows, where each that was set aside says why, and not that it was cancelled."""
    causes = read_causes(run)
    messages = {}  # by line
    if causes:
        messages = {row.line: f"{row.place}: {causes[row.index]}" for row in file.rows() if row.index in causes}
    for answer in answers:
        error = answer["error"]
        if error and error["line"] in messages:
            error.update(code="cannot_run", message=messages[error["line"]])
        yield answer
