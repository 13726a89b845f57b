"""What a call asks of its run."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rayresume.core.options import Options
from rayresume.core.request import Json, Result
from rayresume.journal.ownership import Run
from rayresume.journal.state import State


@dataclass(frozen=True)
class CallSpec:
    """What a call is for."""

    options: Json
    inputs: str | None  # a digest of the inputs, or None if there is no end to them
    total: int | None
    run_dir: str | os.PathLike[str] | None = None
    take_over: bool = False
    streams: bool = False
    retain: float | None = None  # seconds for which results are kept; None: for good
    # The options of single requests. A bad one here refuses the whole call before any work, and does not fail alone.
    own_options: Sequence[Json] = ()
    code: Callable[[int], Json] | None = None  # each request's custom processors and criteria, if any has some
    about: Json = field(default_factory=dict)  # for run.json
    identity: Json = field(default_factory=dict)  # whatever else changes its answers
    # With this, a named run may be given other inputs. The function raises to refuse them. Otherwise it returns the
    # log's record of the change, or None if nothing has changed.
    revise: Callable[[Run, State], Json | None] | None = None
    is_background: bool = False  # Other calls' requests go first.
    # It takes run.json, a request's options and its result. It returns the error to commit with that result, if any.
    check_result: Callable[[Json, Options, Result], str | None] | None = None
