"""A run's results as output rows. Needs neither torch nor Ray, unless a row needs the text of its tokens."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

from rayresume.core.request import Json
from rayresume.core.rules import rules_of
from rayresume.driver.revisions import recorded_commit
from rayresume.entrypoints.batch.adapters import ModelNames
from rayresume.entrypoints.batch.protected import check_job_files, check_output_of_run
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.reading.locations import WILDCARD
from rayresume.entrypoints.batch.revising import check_rows, recorded_input
from rayresume.entrypoints.batch.spec import InputSpec
from rayresume.entrypoints.batch.writing.answers import answer, plain_answer
from rayresume.entrypoints.batch.writing.columns import OutputColumns
from rayresume.entrypoints.batch.writing.outputs import OutputFile
from rayresume.entrypoints.openai.responses import Vocabulary
from rayresume.errors import StoreError, UsageError
from rayresume.journal.format import result_of
from rayresume.journal.reader import read_finished, read_state, require_run
from rayresume.journal.state import State
from rayresume.storage.store import Store
from rayresume.storage.urls import local_path

log = logging.getLogger("rayresume")


def answers(
    store: Store, fields: Json, state: State, file: Input | None, vocabulary: Callable[[], Vocabulary | None]
) -> tuple[Iterator[Json], OutputColumns]:
    """The output rows for the results in `state`, in order, and their columns.

    Each has the shape of its input row. With no `file`, all are plain rows. `fields` is the run's run.json.
    """
    records = read_finished(store, fields["id"], state)
    options = fields["identity"]["options"]
    if file is None:
        return (plain_answer(result_of(record)) for record in records), OutputColumns(options)
    kept = file.columns if file.keep_columns else None
    columns = OutputColumns(options, kept, openai=file.has_openai_rows, ids=file.id_columns)
    return _shaped_like_input(records, file, ModelNames.of_run(fields), columns, vocabulary), columns


def _shaped_like_input(
    records: Iterable[Json],
    file: Input,
    names: ModelNames,
    columns: OutputColumns,
    vocabulary: Callable[[], Vocabulary | None],
) -> Iterator[Json]:
    all_cells = file.cells() if file.keep_columns else repeat({})
    inputs = zip(file.rows(), all_cells, strict=False)
    for record in records:
        row, cells = next(inputs)
        while row.index != record["request"]:  # This row has no result yet.
            row, cells = next(inputs)
        result = result_of(record)
        needs_tokens = row.call is not None and (row.call.echo or result.logprobs is not None)
        output_row = answer(row, result, names.answering(row), vocabulary() if needs_tokens else None)
        yield columns.with_cells(output_row, cells)


def export(
    store: Store,
    output: str,
    moved: list[str],
    storage_options: dict[str, Any] | None,
    keep_columns: bool | None = None,
) -> tuple[int, int]:
    """Write the results so far. Returns their count and the run's total. `moved` is where the inputs are now."""
    fields = require_run(store)
    target = OutputFile(output, storage_options)
    check_output_of_run(output, store, storage_options)
    state = read_state(store, fields["id"])
    recorded = recorded_input(fields, state)
    batch = recorded["batch"]

    @functools.cache
    def vocabulary() -> Vocabulary | None:
        from rayresume.inputs.tokenizer import load_tokenizer
        from rayresume.model.loader.source import open_source

        commit = recorded_commit(fields["model"], fields["identity"]["model"])
        source = open_source(fields["model"], revision=commit, storage_options=storage_options, weights=False)
        return load_tokenizer(source)

    with contextlib.ExitStack() as opened:
        file = None
        if batch:
            spec = InputSpec.from_json(batch)
            if keep_columns is not None:
                spec = replace(spec, keep_columns=keep_columns)
            if moved:
                spec = replace(spec, locations=moved)
                check_job_files(output, spec, batch["options"], storage_options)
            target.check()
            try:
                if not moved:
                    _check_still_there(spec)
                file = opened.enter_context(spec.open(batch["options"], storage_options, rules_of(fields)))
                _check_same(store, fields, state, file)
            except (UsageError, StoreError, PermissionError) as error:
                if moved or spec.keep_columns:
                    raise
                file = None
                log.warning("%s Writing plain rows: for OpenAI's rows and for line numbers, give --input.", error)
        elif moved or keep_columns:
            raise UsageError("This run had no input file, so leave out --input and --keep-columns.")
        else:
            target.check()
        rows, columns = answers(store, fields, state, file, vocabulary)
        target.write(rows, columns)
    return state.done, recorded["total"] or state.cursor


def _check_still_there(spec: InputSpec) -> None:
    """Refuse a local input that is now neither a file, a folder nor a glob. Opening a pipe could block."""
    for location in spec.locations:
        path = local_path(location)
        if path is None or path.is_file() or path.is_dir():
            continue
        is_glob = not path.exists() and WILDCARD.search(str(path))
        if not is_glob:
            raise UsageError(f"The input {path} is gone, or was a pipe.")


def _check_same(store: Store, fields: Json, state: State, file: Input) -> None:
    try:
        check_rows(store, fields, state, file)
    except UsageError:
        raise UsageError(f"{file.name} does not hold the rows that this run was given.") from None
