"""Telling a request that crashes its stage from a stage that dies anyway.

A request that is in flight at two crashes, with no progress between them, runs alone. It is set aside if it then fails
three times with evidence, such as an exception, and a harmless canary request comes through in its place. A process
that just dies is no evidence, as anybody can kill one. Then the request is set aside only where the run would stop.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from rayresume.core.options import Options
from rayresume.core.request_state import RequestListener, RequestState, RequestStatus
from rayresume.core.sched.scheduler import Scheduler
from rayresume.errors import StageError

ISOLATE_AFTER = 2
ENOUGH_EVIDENCE = 3  # crashes while it ran alone
MAX_CRASHES = 10  # in a row, with no progress


def backoff(crashes: int) -> float:
    """Seconds to wait after so many crashes in a row."""
    return 0.0 if crashes < 3 else min(0.1 * 2 ** (crashes - 3), 10.0)


@dataclass
class _Suspicion:
    progress: int  # of the request, at all these crashes
    crashes: int = 0
    with_evidence: int = 0


class CrashTracker(RequestListener):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._suspects: dict[RequestState, _Suspicion] = {}
        self._canary: RequestState | None = None
        self._accused: RequestState | None = None  # whose place the canary has taken
        self._crashes, self._advances, self._cause = 0, 0, ""

    def crashed(self, requests: Iterable[RequestState], cause: str, evidence: bool) -> float:
        """Note a crash with `requests` in flight. Returns how long to back off, or raises if that is no use."""
        scheduler = self._scheduler
        if scheduler.num_advances != self._advances or not (scheduler.running or scheduler.waiting):
            self._crashes, self._advances = 0, scheduler.num_advances
        self._crashes, self._cause = self._crashes + 1, cause
        if self._crashes >= MAX_CRASHES:
            raise StageError(f"Stopped after {self._crashes} crashes in a row with no progress. The last: {cause}")
        self._clear_those_that_progressed()
        for request in dict.fromkeys(requests):
            if request is not self._canary:
                suspicion = self._suspects.setdefault(request, _Suspicion(_progress(request)))
                suspicion.crashes += 1
                suspicion.with_evidence += evidence and request is scheduler.isolated
        return backoff(self._crashes)

    def isolate(self) -> None:
        """Tell the scheduler which request runs alone next, if any."""
        if self._canary or not (self._suspects or self._scheduler.isolated):
            return
        self._clear_those_that_progressed()
        suspect = next((request for request, each in self._suspects.items() if each.crashes >= ISOLATE_AFTER), None)
        if suspect is not None and self._is_accused(self._suspects[suspect]):
            encoder, self._accused = min(suspect.atomic, 1), suspect
            self._canary = RequestState([0, 0], Options(max_new_tokens=1, seed=0), prefix=encoder, atomic=encoder)
            self._scheduler.add(self._canary, self)
        self._scheduler.isolate(self._canary or suspect)

    @property
    def has_suspect(self) -> bool:
        return any(suspicion.crashes >= ISOLATE_AFTER for suspicion in self._suspects.values())

    def _is_accused(self, suspicion: _Suspicion) -> bool:
        last_chance = self._crashes >= MAX_CRASHES - 1 and self._scheduler.num_advances == self._advances
        return last_chance or suspicion.with_evidence >= ENOUGH_EVIDENCE

    def on_finished(self, request: RequestState) -> None:
        """The canary came through."""
        accused, self._canary, self._accused = self._accused, None, None
        self._scheduler.isolate(None)
        if accused is not None and accused.status is not RequestStatus.FINISHED:
            count, cause = self._suspects[accused].crashes, self._cause.partition("\n")[0]
            reason = f"A stage crashed {count} times in a row while it ran this request, and not on another ({cause})."
            self._scheduler.set_aside(accused, reason)

    def _clear_those_that_progressed(self) -> None:
        self._suspects = {
            request: suspicion
            for request, suspicion in self._suspects.items()
            if request.status is not RequestStatus.FINISHED and suspicion.progress == _progress(request)
        }


def _progress(request: RequestState) -> int:
    return sum(seq.num_computed for seq in request.sequences)
