"""Telling a request that crashes its stage from a stage that would have died anyway.

1. A request that is in flight at two crashes, and makes no progress between them, is isolated: it runs alone.
2. It is accused if it then crashes three times with evidence, such as an exception. A process that just dies is no
   evidence, because anybody can kill one. With no evidence, it is accused only when the next crash would stop the run.
3. A harmless canary request runs in its place. If the canary comes through, the accused request is set aside.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from rayresume.core.options import Options
from rayresume.core.prompt import Prompt, encoder_input
from rayresume.core.request_state import RequestListener, RequestState, RequestStatus
from rayresume.core.sched.scheduler import Scheduler
from rayresume.errors import StageError

ISOLATE_AFTER = 2  # crashes while a request was in flight
ENOUGH_EVIDENCE = 3  # crashes with evidence while it ran alone
MAX_CRASHES = 10  # this many crashes in a row, with no progress, stop the run


def backoff(crashes: int) -> float:
    """The seconds to wait after this many crashes in a row."""
    if crashes < 3:
        return 0.0
    return min(0.1 * 2 ** (crashes - 3), 10.0)


@dataclass
class _Suspicion:
    """The crashes at which one request was in flight, since it last made progress."""

    progress: int  # how far the request had got at these crashes
    crashes: int = 0
    with_evidence: int = 0


class CrashTracker(RequestListener):
    """Counts the crashes of one engine's stages, and decides which request to blame. It is the canary's listener."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._suspects: dict[RequestState, _Suspicion] = {}
        self._canary: RequestState | None = None
        self._accused: RequestState | None = None  # the request whose place the canary has taken
        self._crashes_in_a_row = 0
        self._advances_at_last_crash = 0
        self._last_cause = ""

    def crashed(self, requests: Iterable[RequestState], cause: str, evidence: bool) -> float:
        """Note a crash at which `requests` were in flight.

        Returns the seconds to wait before the next try. Raises StageError if there have been too many crashes in a row.
        """
        scheduler = self._scheduler
        is_idle = not scheduler.running and not scheduler.waiting
        if is_idle or self._has_advanced():
            self._crashes_in_a_row = 0
        self._crashes_in_a_row += 1
        self._advances_at_last_crash = scheduler.num_advances
        self._last_cause = cause
        if self._crashes_in_a_row >= MAX_CRASHES:
            raise StageError(
                f"Stopped after {self._crashes_in_a_row} crashes in a row with no progress. The last: {cause}"
            )

        self._clear_suspects_that_progressed()
        for request in dict.fromkeys(requests):  # a request may be listed once for each of its pieces
            if request is self._canary:
                continue
            suspicion = self._suspects.setdefault(request, _Suspicion(_progress(request)))
            suspicion.crashes += 1
            if evidence and request is scheduler.isolated:
                suspicion.with_evidence += 1
        return backoff(self._crashes_in_a_row)

    def isolate(self) -> None:
        """Tell the scheduler which request runs alone next, if any."""
        if self._canary:  # it runs alone until it finishes
            return
        if not self._suspects and not self._scheduler.isolated:
            return
        self._clear_suspects_that_progressed()
        suspect = self._first_to_isolate()
        if suspect is not None and self._is_enough_to_accuse(self._suspects[suspect]):
            self._accused = suspect
            self._canary = _canary_for(suspect)
            self._scheduler.add(self._canary, self)
        self._scheduler.isolate(self._canary or suspect)

    @property
    def has_suspect(self) -> bool:
        """Whether some request has been in flight at enough crashes to run alone."""
        return self._first_to_isolate() is not None

    def on_finished(self, request: RequestState) -> None:
        """The canary came through, so the stages work, and the accused request is set aside."""
        accused = self._accused
        self._accused = None
        self._canary = None
        self._scheduler.isolate(None)
        if accused is None or accused.status is RequestStatus.FINISHED:
            return
        count = self._suspects[accused].crashes
        cause = self._last_cause.partition("\n")[0]
        reason = f"A stage crashed {count} times in a row while it ran this request, and not on another ({cause})."
        self._scheduler.set_aside(accused, reason)

    def _has_advanced(self) -> bool:
        """Whether any request has made progress since the last crash."""
        return self._scheduler.num_advances != self._advances_at_last_crash

    def _first_to_isolate(self) -> RequestState | None:
        for request, suspicion in self._suspects.items():
            if suspicion.crashes >= ISOLATE_AFTER:
                return request
        return None

    def _is_enough_to_accuse(self, suspicion: _Suspicion) -> bool:
        is_last_chance = self._crashes_in_a_row >= MAX_CRASHES - 1 and not self._has_advanced()
        return is_last_chance or suspicion.with_evidence >= ENOUGH_EVIDENCE

    def _clear_suspects_that_progressed(self) -> None:
        self._suspects = {
            request: suspicion
            for request, suspicion in self._suspects.items()
            if request.status is not RequestStatus.FINISHED and suspicion.progress == _progress(request)
        }


def _progress(request: RequestState) -> int:
    """A number that grows whenever one of a request's sequences gets further than it has ever been."""
    return sum(seq.num_computed for seq in request.sequences)


def _canary_for(suspect: RequestState) -> RequestState:
    """The smallest request that goes through all layers. If the model has an encoder, that gets one token."""
    encoder_length = min(1, suspect.prompt.layout.encoder_length)
    return RequestState(Prompt.of([0, 0], *encoder_input(encoder_length)), Options(max_new_tokens=1, seed=0))
