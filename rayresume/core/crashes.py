"""Telling a request that kills its stage from a stage that dies anyway.

A job that is in flight at two crashes without getting anywhere runs alone. After three more, a harmless canary
runs in its place. If that comes through, the job is guilty and fails. If not, the crashes are nobody's fault.
"""

from collections.abc import Iterable

from rayresume.core.options import Options
from rayresume.core.request_state import Job
from rayresume.core.scheduler import Scheduler
from rayresume.errors import StageError

SUSPECT, GUILTY = 2, 5
MAX_CRASHES = 10  # in a row, with no progress


def backoff(crashes: int) -> float:
    """Seconds to wait after so many crashes in a row."""
    return 0.0 if crashes < 3 else min(0.1 * 2 ** (crashes - 3), 10.0)


class CrashTracker:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._suspects: list[Job] = []
        self._canary: Job | None = None
        self._crashes, self._advances, self._cause = 0, 0, ""

    def crashed(self, jobs: Iterable[Job], cause: str) -> float:
        """Note a crash with `jobs` in flight. Returns how long to back off, or raises if that is no use."""
        scheduler = self._scheduler
        if scheduler.advances != self._advances or not (scheduler.running or scheduler.waiting):
            self._crashes, self._advances = 0, scheduler.advances
        self._crashes, self._cause = self._crashes + 1, cause
        if self._crashes >= MAX_CRASHES:
            raise StageError(f"Stopped after {self._crashes} crashes in a row with no progress. The last: {cause}")
        for job in dict.fromkeys(jobs):
            if job is not self._canary:
                job.strikes += 1
                if job.strikes >= SUSPECT and job not in self._suspects:
                    self._suspects.append(job)
        return backoff(self._crashes)

    def isolate(self) -> None:
        """Tell the scheduler who runs alone next, if anybody."""
        if not self._suspects:
            return
        self._suspects = [job for job in self._suspects if job.strikes >= SUSPECT and not job.done]
        job = self._suspects[0] if self._suspects else None
        if self._canary is None and job is not None and job.strikes >= GUILTY:
            encoder = min(job.atomic, 1)
            self._canary = Job([0, 0], Options(max_new_tokens=1, seed=0), prefix=encoder, atomic=encoder)
            self._canary.on_done = lambda _: self._convict(job)
            self._scheduler.add(self._canary)
        self._scheduler.isolate(self._canary or job)

    def _convict(self, job: Job) -> None:
        self._canary = None
        self._scheduler.isolate(None)
        if not job.done:
            cause = self._cause.partition("\n")[0]
            self._scheduler.fail(job, f"This request crashed a stage three times when run on its own: {cause}")
