"""Calling the `rayresume` command in this process, and making runs for it to look at without Ray."""

import contextlib
import io
import json
import logging
import signal
import sys
import time
from itertools import islice
from typing import NamedTuple
from unittest import mock

from rayresume.entrypoints.batch import job as batch_job
from tests import instant


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


def rayresume(*arguments):
    """Its stages are `tests.instant`'s."""
    out, err, log = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO(), logging.getLogger("rayresume")
    with contextlib.ExitStack() as undo:
        undo.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        undo.enter_context(mock.patch.multiple(sys, argv=["rayresume", *map(str, arguments)], stdout=out, stderr=err))
        undo.enter_context(mock.patch.multiple(log, handlers=[], propagate=True))
        try:
            instant.main()
        except SystemExit as leaving:
            out.seek(0)
            return Outcome(leaving.code or 0, out.read(), err.getvalue())
    raise AssertionError("the command always exits")


def interrupted(after, *arguments):
    """`rayresume run`, which gets SIGTERM when it has taken `after` rows. It takes 16 ahead of their results."""
    admissions = batch_job._admissions

    def until_the_signal(*args):
        yield from islice(admissions(*args), after)
        signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(batch_job, "_admissions", until_the_signal):
        outcome = rayresume("run", *arguments, "--setting", "max_live_requests=4")
    assert outcome.code == 75, outcome.err
    return outcome


def real_stages():
    """Within this, the command's stages run the model's own weights."""
    from tests.in_process import LocalDriver  # it imports torch

    return mock.patch.object(instant, "InstantDriver", LocalDriver)


def say(run, **fields):
    """Change a run's status.json, as its driver would."""
    (new := run / "status.new").write_text(json.dumps(json.loads((run / "status.json").read_text()) | fields))
    new.replace(run / "status.json")


def unclose(run):
    """Leave a run as kill -9 would have: without the entry that closes its log."""
    max((run / "log").iterdir()).unlink()
    say(run, state="running", updated=time.time())


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def questions(path, count):
    return write_rows(path, ({"id": f"q{number}", "prompt": f"Question {number}"} for number in range(count)))
