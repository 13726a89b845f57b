"""Opening a job's input under the rules that its run follows."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rayresume.core.request import Json
from rayresume.core.rules import FIRST_RULES, edition, rules_of
from rayresume.driver.call import default_store
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.spec import InputSpec
from rayresume.errors import JournalError, UsageError
from rayresume.journal.format import RUN
from rayresume.journal.reader import read_run
from rayresume.storage.store import open_store
from rayresume.storage.urls import local_path


def open_unnamed(input: InputSpec, options: Json, storage_options: dict[str, Any] | None) -> tuple[Input, str | None]:
    """Open the input of a job that has no run directory.

    Such a job finds its run by the input's digest, so the run's rules are unknown until the input has been read.
    An input that the current rules refuse is still opened if a run of the first rules has it. The second value is
    then the refusal, to be raised if the job ends up with any other run.
    """
    if any(map(_is_pipe, input.locations)):
        return _open_once(input, options, storage_options), None
    try:
        return input.open(options, storage_options), None
    except UsageError as refusal:
        digests = set(_inputs_of_first_runs(input, options, storage_options))
        if not digests:
            raise
        file = input.open(options, storage_options, FIRST_RULES)
        if file.digest not in digests:
            file.close()
            raise
        return file, str(refusal)


def _is_pipe(location: str) -> bool:
    path = local_path(location)
    return path is not None and path.is_fifo()


def _open_once(input: InputSpec, options: Json, storage_options: dict[str, Any] | None) -> Input:
    """A pipe can't be read a second time, so its rules are chosen before it is read."""
    digests = set(_inputs_of_first_runs(input, options, storage_options))
    if not digests:
        return input.open(options, storage_options)
    file = input.open(options, storage_options, FIRST_RULES)
    if file.digest not in digests:
        file.close()
        raise UsageError("An earlier release left a run of this command with other rows. Finish it, or give --run-dir.")
    return file


def _inputs_of_first_runs(input: InputSpec, options: Json, storage_options: dict[str, Any] | None) -> Iterator[str]:
    """The input's digest for each unnamed job that began under the first rules with the same options and prompt."""
    root = open_store(default_store(), storage_options)
    for key in root.list():
        if not key.endswith(f"/{RUN}"):
            continue
        with contextlib.suppress(JournalError):
            fields = read_run(root.child(key.removesuffix(f"/{RUN}"))) or {}
            batch = fields.get("batch")
            if not batch or edition(rules_of(fields)).screens_inputs:
                continue
            if batch["options"] == options and batch.get("prompting", {}) == input.prompting.to_json():
                yield fields["identity"]["inputs"]
