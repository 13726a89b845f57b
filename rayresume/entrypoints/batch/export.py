"""A run's results as output rows. Needs neither torch nor Ray, unless a row needs the text of its tokens."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from rayresume.core.request import Json
from rayresume.entrypoints.batch.inputs import Input
from rayresume.entrypoints.batch.outputs import OutputFile
from rayresume.entrypoints.batch.rows import answer, plain_answer
from rayresume.entrypoints.openai.responses import Vocabulary
from rayresume.entrypoints.revisions import recorded_commit
from rayresume.errors import StoreError, UsageError
from rayresume.journal.format import result_of
from rayresume.journal.reader import read_finished, read_state, require_run
from rayresume.journal.state import State
from rayresume.storage.names import public_url
from rayresume.storage.store import Store
from rayresume.storage.urls import local_path

log = logging.getLogger("rayresume")


def describe_input(inputs: list[str], format: str | None, encoding: str | None, options: Json) -> Json:
    """What run.json says of a batch job, so that `export` can read its input the same way."""
    where = [str(local_path(location) or public_url(location)) for location in inputs]
    return {"input": where if len(where) > 1 else where[0], "format": format, "encoding": encoding, "options": options}


def _recorded_inputs(fields: Json) -> list[str]:
    where = fields.get("batch", {}).get("input", [])
    return [where] if isinstance(where, str) else where


def schema_of(fields: Json) -> str | None:
    return fields["identity"]["options"].get("json_schema")


def answers(
    store: Store, fields: Json, state: State, file: Input | None, vocabulary: Callable[[], Vocabulary | None]
) -> Iterator[Json]:
    """A row for each result in `state`, in order: in the shape of its input row, or plain if there is no `file`."""
    records = read_finished(store, fields["id"], state)
    if file is None:
        yield from (plain_answer(result_of(record)) for record in records)
        return
    rows = file.rows()
    for record in records:
        row, result = next(row for row in rows if row.index == record["request"]), result_of(record)
        needs_tokens = row.call is not None and (row.call.echo or result.logprobs is not None)
        yield answer(row, result, fields["model"], vocabulary() if needs_tokens else None)


def export(store: Store, output: str, moved: list[str], storage_options: dict[str, Any] | None) -> tuple[int, int]:
    """Write the results so far. Returns their count and the run's total. `moved` is where the inputs are now."""
    fields = require_run(store)
    target = OutputFile(output, storage_options)
    target.check(*(moved or _recorded_inputs(fields)))

    @functools.cache
    def vocabulary() -> Vocabulary | None:
        from rayresume.model.loader.source import open_source
        from rayresume.model.loader.tokenizer import load_tokenizer

        commit = recorded_commit(fields["model"], fields["identity"]["model"])
        return load_tokenizer(
            open_source(fields["model"], revision=commit, storage_options=storage_options, weights=False)
        )

    with _input(fields, moved, storage_options) or contextlib.nullcontext() as file:
        state = read_state(store, fields["id"])
        target.write(answers(store, fields, state, file, vocabulary), schema_of(fields))
    return state.done, fields["total"] or state.cursor


def _input(fields: Json, moved: list[str], storage_options: dict[str, Any] | None) -> Input | None:
    if (batch := fields.get("batch")) is None:
        if moved:
            raise UsageError("This run had no input file, so leave out --input.")
        return None
    how = {"format": batch["format"], "encoding": batch["encoding"], "job_options": batch["options"]}
    try:
        for location in [] if moved else _recorded_inputs(fields):
            if (path := local_path(location)) and not path.is_file():
                raise UsageError(f"The input {path} is gone, or was a pipe.")  # opening a pipe could block
        file = Input(*(moved or _recorded_inputs(fields)), storage_options=storage_options, **how)
        if file.digest != fields["identity"]["inputs"]:
            file.close()
            raise UsageError(f"{file.name} does not hold the rows that this run was given.")
    except (UsageError, StoreError, PermissionError) as error:
        if moved:
            raise
        log.warning("%s Writing plain rows: for OpenAI's rows and for line numbers, give --input.", error)
        return None
    return file
