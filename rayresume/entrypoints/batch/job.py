"""A file of prompts as a call's input. Neither the rows nor the results are ever all in memory."""

import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

from rayresume.core.admission import Admission
from rayresume.core.request import Json
from rayresume.entrypoints.batch.export import answers, describe_input, schema_of
from rayresume.entrypoints.batch.inputs import Input
from rayresume.entrypoints.batch.outputs import OutputFile
from rayresume.entrypoints.call import Call, CallSpec
from rayresume.entrypoints.driver import Driver
from rayresume.errors import UsageError
from rayresume.journal.reader import read_state

log = logging.getLogger("rayresume")


class BatchSummary(NamedTuple):
    url: str
    rows: int
    failed: int
    tokens: int


def run_batch(
    driver: Driver,
    inputs: list[str],
    options: Json,
    *,
    output: str | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    take_over: bool = False,
    format: str | None = None,
    encoding: str | None = None,
) -> BatchSummary:
    """Answer the rows that the run has not yet answered, close `driver`, and write one output row for each."""
    storage = driver.settings.storage_options
    target = None if output is None else OutputFile(output, storage)
    if target:
        target.check(*inputs)
    with Input(*inputs, format=format, encoding=encoding, storage_options=storage, job_options=options) as file:
        about = {"batch": describe_input(inputs, format, encoding, options)}
        with Call(driver, CallSpec(options, file.digest, file.count, run_dir, take_over, about=about)) as call:
            run = call.run
            _check_defaults(file, run.fields["batch"]["options"], options)
            for _ in call.drive(_admissions(call, file)):
                pass  # the results are in the journal, which gives them back in order
            driver.close()  # no GPU need wait for the output

            state = read_state(run.store, run.id)
            if target:
                target.write(
                    answers(run.store, run.fields, state, file, lambda: driver.tokenizer), schema_of(run.fields)
                )
    return BatchSummary(run.store.url, state.done, state.failed, state.tokens)


def _admissions(call: Call, file: Input) -> Iterator[Admission]:
    before, warned = call.before, False
    for row in file.rows(min(before.redo, default=before.cursor)):
        if not before.wants(row.index):
            continue
        if row.request:
            admission = call.prepare(row.index, row.request)
        else:
            admission = Admission(row.index, row.index if row.id is None else row.id, [], error=row.error)
        if admission.error and not warned:  # a mistake in every row should show before the job is over
            log.warning("A row failed, and the job goes on: %s", row.error or f"{row.place}: {admission.error}")
            warned = True
        yield admission


def _check_defaults(file: Input, first: Json, now: Json) -> None:
    """An option given at our default leaves the run's identity unchanged, but still overrides OpenAI's default."""
    if (changed := sorted(first.keys() ^ now.keys())) and next(file.rows()).is_openai:
        raise UsageError(f"This run began with other options. Changed: {', '.join(changed)}. Change that back.")
