"""Runs a file of prompts as one call. Neither the rows nor the results are ever all in memory."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from rayresume.core.request import Json
from rayresume.core.rules import edition, rules_of
from rayresume.driver.call import Call
from rayresume.driver.call_spec import CallSpec
from rayresume.driver.driver import Driver
from rayresume.driver.revisions import recorded_run
from rayresume.entrypoints.batch import protected
from rayresume.entrypoints.batch.adapters import ModelNames
from rayresume.entrypoints.batch.cut_outputs import cut_error
from rayresume.entrypoints.batch.export import answers
from rayresume.entrypoints.batch.opening import open_unnamed
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.retry_limit import split_limit, with_limit
from rayresume.entrypoints.batch.revising import check_rows, failed_rows, recorded_input
from rayresume.entrypoints.batch.spec import InputSpec
from rayresume.entrypoints.batch.writing.outputs import OutputFile
from rayresume.errors import UsageError
from rayresume.inputs.admission import Admission
from rayresume.journal.ownership import Run
from rayresume.journal.reader import read_state
from rayresume.journal.state import State

log = logging.getLogger("rayresume")


class BatchSummary(NamedTuple):
    url: str
    rows: int
    failed: int
    tokens: int
    failures: list[Json]  # by cause


def run_batch(
    driver: Driver,
    input: InputSpec,
    options: Json,
    *,
    output: str | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    take_over: bool = False,
    retry_failed: bool = False,
) -> BatchSummary:
    """Answer the rows that the run has not yet answered, close `driver`, and write one output row for each."""
    storage = driver.settings.storage_options
    target = None if output is None else OutputFile(output, storage)
    if run_dir is not None:
        protected.check_run_dir(run_dir, input, options, storage)
    if output is not None:
        protected.check_job_files(output, input, options, storage)
        protected.check_run_files(output, run_dir, storage)
    if target:
        target.check()

    fields = recorded_run(run_dir, storage)
    retry_limit = None
    if retry_failed:
        options, retry_limit = split_limit(options, fields)
    if run_dir is None:
        file, refusal = open_unnamed(input, options, storage)
    else:
        file = input.open(options, storage, rules_of(fields))
        refusal = None

    with file:
        batch = input.to_json(options)
        spec = CallSpec(
            options=options,
            inputs=file.digest,
            total=file.count,
            run_dir=run_dir,
            take_over=take_over,
            about={"batch": batch},
            identity=input.prompting.to_json(),
            revise=partial(_revise, file, batch, retry_failed),
            check_result=cut_error,
        )
        with Call(driver, spec) as call:
            run = call.run
            file.rules = rules_of(run.fields)
            if refusal and edition(file.rules).screens_inputs:  # The old run with this input is another call's.
                raise UsageError(refusal)
            if retry_limit is not None:
                log.warning("--max-new-tokens %d is for the rows that are redone. Others keep the run's.", retry_limit)
            for _ in call.drive(_admissions(call, file, retry_limit)):
                pass  # The results are in the journal, which gives them back in order.
            driver.close()  # The GPUs need not wait while the output is written.

            state = read_state(run.store, run.id)
            if target:
                rows, columns = answers(run.store, run.fields, state, file, lambda: driver.tokenizer)
                target.write(rows, columns)
    return BatchSummary(
        url=run.store.url,
        rows=state.done,
        failed=state.failed,
        tokens=state.tokens,
        failures=state.failures.by_count(state.failed),
    )


def _revise(file: Input, batch: Json, retry_failed: bool, run: Run, state: State) -> Json | None:
    """Check that an existing run may go on with this input. Returns the log's record of the change, if there is one."""
    recorded = recorded_input(run.fields, state)
    if recorded["batch"] is None:
        raise UsageError(f"{run.store.url} belongs to a call that had no input file. Use another run_dir.")
    _check_defaults(file, recorded["batch"]["options"], batch["options"])
    check_rows(run.store, run.fields, state, file, retry_failed)
    redo = failed_rows(run.store, run.fields, state) if retry_failed else []
    if redo or file.digest != recorded["digest"]:
        return {"type": "input", "digest": file.digest, "total": file.count, "batch": batch, "redo": redo}
    return None


def _admissions(call: Call, file: Input, retry_limit: int | None) -> Iterator[Admission]:
    """The rows that the run has yet to take, and those that it is to redo."""
    before = call.before
    warned = False
    names = ModelNames.of_run(call.run.fields)
    for row in file.rows(min(before.redo, default=before.cursor)):
        if not before.wants(row.index):
            continue
        row = names.applied(row)
        if retry_limit is not None and row.index in before.redo:
            row = with_limit(row, retry_limit)
        admission = row.admission(call.prepare)
        if admission.error and not warned:  # A mistake that is in every row should show before the job is over.
            log.warning("A row failed, and the job goes on: %s", row.error or f"{row.place}: {admission.error}")
            warned = True
        yield admission


def _check_defaults(file: Input, first: Json, now: Json) -> None:
    """An option given at our default leaves the run's identity unchanged, but still overrides OpenAI's default."""
    changed = sorted(first.keys() ^ now.keys())
    if changed and next(file.rows()).is_openai:
        raise UsageError(f"This run began with other options. Changed: {', '.join(changed)}. Change that back.")
