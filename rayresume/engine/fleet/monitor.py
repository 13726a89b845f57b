"""What a fleet has been through, over all its replicas: warnings, recoveries, and whether its bits still hold."""

import logging
from collections.abc import Iterable, Sequence

from rayresume.core.runner import RunnerInfo
from rayresume.core.stats import Metrics, Recovery
from rayresume.core.weights import Checksums, differing_file, merged
from rayresume.errors import ModelError, ResumableError

log = logging.getLogger("rayresume")


class Monitor:
    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics
        self.recoveries: list[Recovery] = []
        self.records_dropped = 0  # by all stages, past and present
        self.runners: Sequence[RunnerInfo] = ()  # of the replica that came up last
        self.checksums: Checksums = {}  # of all the weights that stages have read
        self._devices: dict[int, str] = {}  # the kind that first ran each layer
        self._exact = True  # once lost, it stays lost
        self._warned: set[str] = set()

    @property
    def exact(self) -> bool:
        return bool(self.runners) and self._exact

    def warn_once(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._warned:
                self._warned.add(note)
                log.warning("%s", note)

    def recovered(self, recovery: Recovery) -> None:
        self.recoveries.append(recovery)
        self.metrics.recovered(recovery)

    def take_runners(self, split: Sequence[range], runners: Sequence[RunnerInfo]) -> None:
        self.warn_once(note for runner in runners for note in runner.notes)
        if len(dtypes := {runner.dtype for runner in (*self.runners, *runners)}) > 1:  # a boundary would be misread
            raise ResumableError(
                f"The stages' GPUs default to {' and '.join(sorted(dtypes))}. Use one kind of GPU, or set dtype."
            )
        for runner in runners:
            if file := differing_file(self.checksums, runner.checksums):
                raise ModelError(f"{file} has changed since the model was opened, or differs between nodes.")
            self.checksums = merged([self.checksums, runner.checksums])
        for index, (layers, runner) in enumerate(zip(split, runners, strict=True)):
            others = {self._devices.setdefault(layer, runner.device) for layer in layers} - {runner.device}
            if self._exact and others:
                log.warning(
                    "Stage %d moved from %s to %s, so this run is no longer bit-exact.",
                    *(index, min(others), runner.device),
                )
                self._exact = False
        self.runners, self._exact = runners, self._exact and all(runner.exact for runner in runners)
