"""A run's results as output rows. Needs neither torch nor Ray, unless a row needs the text of its tokens."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

from rayresume.core.request import Json
from rayresume.core.rules import rules_of
from rayresume.driver.revisions import recorded_commit
from rayresume.entrypoints.batch.adapters import ModelNames
from rayresume.entrypoints.batch.protected import check_job_files, check_output_of_run
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.reading.rows import answer, plain_answer
from rayresume.entrypoints.batch.revising import check_rows, recorded_input
from rayresume.entrypoints.batch.spec import InputSpec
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
    """A row for each result in `state`, in order: in the shape of its input row, or plain if there is no `file`."""
    records = read_finished(store, fields["id"], state)
    options = fields["identity"]["options"]
    if file is None:
        return (plain_answer(result_of(record)) for record in records), OutputColumns(options)
    columns = OutputColumns(options, file.columns if file.keep_columns else None, file.has_openai_rows, file.id_columns)

    def shaped() -> Iterator[Json]:
        names = ModelNames.of_run(fields)
        rows = zip(file.rows(), file.cells() if file.keep_columns else repeat({}), strict=False)
        for record in records:
            row, cells = next(pair for pair in rows if pair[0].index == record["request"])
            result = result_of(record)
            needs_tokens = row.call is not None and (row.call.echo or result.logprobs is not None)
            yield columns.with_cells(
                answer(row, result, names.answering(row), vocabulary() if needs_tokens else None), cells
            )

    return shaped(), columns


def export(
    store: Store,
    output: str,
    moved: list[str],
    storage_options: dict[str, Any] | None,
    keep_columns: bool | None = None,
) -> tuple[int, int]:
    """Write the results so far. Returns their count and the run's total. `moved` is where the inputs are now."""
    fields, target = require_run(store), OutputFile(output, storage_options)
    check_output_of_run(output, store, storage_options)
    state = read_state(store, fields["id"])
    rules = rules_of(fields)

    @functools.cache
    def vocabulary() -> Vocabulary | None:
        from rayresume.inputs.tokenizer import load_tokenizer
        from rayresume.model.loader.source import open_source

        commit = recorded_commit(fields["model"], fields["identity"]["model"])
        return load_tokenizer(
            open_source(fields["model"], revision=commit, storage_options=storage_options, weights=False)
        )

    with contextlib.ExitStack() as opened:
        file, recorded = None, recorded_input(fields, state)
        if batch := recorded["batch"]:
            spec = InputSpec.from_json(batch)
            keeps = spec.keep_columns if keep_columns is None else keep_columns
            spec = replace(spec, locations=moved or spec.locations, keep_columns=keeps)
            if moved:
                check_job_files(output, spec, batch["options"], storage_options)
            target.check()
            try:
                file = opened.enter_context(_reopen(spec, batch["options"], storage_options, bool(moved), rules))
                _check_same(store, fields, state, file)
            except (UsageError, StoreError, PermissionError) as error:
                if moved or keeps:
                    raise
                file = None
                log.warning("%s Writing plain rows: for OpenAI's rows and for line numbers, give --input.", error)
        elif moved or keep_columns:
            raise UsageError("This run had no input file, so leave out --input and --keep-columns.")
        else:
            target.check()
        target.write(*answers(store, fields, state, file, vocabulary))
    return state.done, recorded["total"] or state.cursor


def _reopen(
    spec: InputSpec, options: Json, storage_options: dict[str, Any] | None, is_given: bool, rules: int
) -> Input:
    for path in filter(None, map(local_path, () if is_given else spec.locations)):
        if not (path.is_file() or path.is_dir()) and (path.exists() or not set("*?[") & set(str(path))):
            raise UsageError(f"The input {path} is gone, or was a pipe.")  # opening a pipe could block
    return spec.open(options, storage_options, rules)


def _check_same(store: Store, fields: Json, state: State, file: Input) -> None:
    try:
        check_rows(store, fields, state, file)
    except UsageError:
        raise UsageError(f"{file.name} does not hold the rows that this run was given.") from None
