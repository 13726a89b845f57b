"""Telling a request that crashes its stage from a stage that dies anyway.

A request that is in flight at two crashes, with no progress between them, runs alone. After three more, a harmless
canary request runs in its place. If that comes through, the request fails. If not, no request is the cause.
"""

from collections.abc import Iterable

from rayresume.core.options import Options
from rayresume.core.request_state import RequestListener, RequestState, RequestStatus
from rayresume.core.scheduler import Scheduler
from rayresume.errors import StageError

ISOLATE_AFTER, FAIL_AFTER = 2, 5
MAX_CRASHES = 10  # in a row, with no progress


def backoff(crashes: int) -> float:
    """Seconds to wait after so many crashes in a row."""
    return 0.0 if crashes < 3 else min(0.1 * 2 ** (crashes - 3), 10.0)


class CrashTracker(RequestListener):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._counts: dict[RequestState, tuple[int, int]] = {}  # its crashes, and its progress at those
        self._canary: RequestState | None = None
        self._suspect: RequestState | None = None
        self._crashes, self._advances, self._cause = 0, 0, ""

    def crashed(self, requests: Iterable[RequestState], cause: str) -> float:
        """Note a crash with `requests` in flight. Returns how long to back off, or raises if that is no use."""
        scheduler = self._scheduler
        if scheduler.num_advances != self._advances or not (scheduler.running or scheduler.waiting):
            self._crashes, self._advances = 0, scheduler.num_advances
        self._crashes, self._cause = self._crashes + 1, cause
        if self._crashes >= MAX_CRASHES:
            raise StageError(f"Stopped after {self._crashes} crashes in a row with no progress. The last: {cause}")
        self._forget_progressed()
        for request in dict.fromkeys(requests):
            if request is not self._canary:
                self._counts[request] = self._counts.get(request, (0, 0))[0] + 1, _progress(request)
        return backoff(self._crashes)

    def isolate(self) -> None:
        """Tell the scheduler which request runs alone next, if any."""
        if self._canary or not self._counts:
            return
        self._forget_progressed()
        suspect = next((request for request, (count, _) in self._counts.items() if count >= ISOLATE_AFTER), None)
        if suspect is not None and self._counts[suspect][0] >= FAIL_AFTER:
            encoder, self._suspect = min(suspect.atomic, 1), suspect
            self._canary = RequestState([0, 0], Options(max_new_tokens=1, seed=0), prefix=encoder, atomic=encoder)
            self._scheduler.add(self._canary, self)
        self._scheduler.isolate(self._canary or suspect)

    def on_finished(self, request: RequestState) -> None:
        """The canary came through."""
        suspect, self._canary, self._suspect = self._suspect, None, None
        self._scheduler.isolate(None)
        if suspect is not None and suspect.status is not RequestStatus.FINISHED:
            cause = self._cause.partition("\n")[0]
            self._scheduler.fail(suspect, f"This request crashed a stage three times when run on its own: {cause}")

    def _forget_progressed(self) -> None:
        self._counts = {
            request: (count, progress)
            for request, (count, progress) in self._counts.items()
            if request.status is not RequestStatus.FINISHED and progress == _progress(request)
        }


def _progress(request: RequestState) -> int:
    return sum(seq.num_computed for seq in request.sequences)
