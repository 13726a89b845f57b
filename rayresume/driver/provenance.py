"""Keeps a run's provenance up to date with the stages that work for it."""

import logging
from dataclasses import replace

from rayresume.core.weights import merged
from rayresume.engine.fleet.monitor import Monitor
from rayresume.journal import upgrade
from rayresume.journal.format import PROVENANCE
from rayresume.journal.log import Log
from rayresume.journal.ownership import Run
from rayresume.journal.provenance import Provenance

log = logging.getLogger("rayresume")


class ProvenanceWriter:
    def __init__(self, run: Run, monitor: Monitor, stamps: dict[str, str]) -> None:
        """The caller has checked that the provenance of the run's earlier drivers suits these stages."""
        self._store = run.store
        self._monitor = monitor
        self._earlier = run.provenance
        self._stamps = stamps
        self._written = run.provenance
        self._current: Provenance | None = None
        self._has_unknown_past = run.provenance is None and run.state.tokens > 0
        # Whether these stages give the same bits as the earlier ones.
        self._follows_exactly = bool(run.status.get("exact")) if self._has_unknown_past else True

    @property
    def exact(self) -> bool:
        """Whether the whole run has been bit-exact, under every driver."""
        return self._follows_exactly and self._monitor.exact

    def begin(self) -> None:
        """Call it once the stages are up."""
        monitor = self._monitor
        devices = {runner.device for runner in monitor.runners}
        checksums = monitor.checksums
        earlier = self._earlier
        if earlier:
            if monitor.exact and earlier.exact and devices != set(earlier.devices):
                log.warning(
                    "This run began on %s and goes on with %s, so it is no longer bit-exact.",
                    " and ".join(earlier.devices),
                    " and ".join(sorted(devices)),
                )
            self._follows_exactly = earlier.exact and devices == set(earlier.devices)
            devices.update(earlier.devices)
            checksums = merged([earlier.checksums, checksums])
        elif self._has_unknown_past and devices != upgrade.UNCHANGED_DEVICES:
            self._follows_exactly = False
        self._current = Provenance(
            dtype=monitor.runners[0].dtype,
            devices=sorted(devices),
            exact=self.exact,
            stamps=self._stamps,
            checksums=checksums,
        )

    async def save(self, journal: Log) -> None:
        """Call it before each commit, so that no token is stored without its provenance."""
        if self._current is None:
            return
        if self._current.exact and not self.exact:
            self._current = replace(self._current, exact=False)
        if self._current is not self._written and self._current != self._written:
            await journal.retry(self._store.put, PROVENANCE, self._current.encode())
        self._written = self._current
