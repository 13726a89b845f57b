"""Finds the run that a call belongs to, or makes one, and claims it."""

import asyncio
import contextlib
from datetime import datetime
from importlib.metadata import version

from rayresume.core.request import Json
from rayresume.core.rules import FIRST_RULES, rules_of
from rayresume.driver.call_spec import CallSpec
from rayresume.driver.driver import Driver
from rayresume.driver.revisions import FIRST_CONTACT
from rayresume.driver.suitability import mismatch
from rayresume.errors import OwnershipError, UsageError
from rayresume.inputs.options import resolve
from rayresume.journal.log import Log
from rayresume.journal.ownership import Run, RunFinder
from rayresume.journal.reader import read_run
from rayresume.journal.upgrade import identity_under
from rayresume.storage.retry import Retrier
from rayresume.storage.store import Store


class Claimant:
    def __init__(self, driver: Driver, spec: CallSpec, store: Store, rules: int) -> None:
        """`store` is the run directory, or for an unnamed run the folder of all such runs."""
        self._driver = driver
        self._spec = spec
        self._store = store
        about = {
            "model": driver.source.name,
            "total": spec.total,
            "local_time": datetime.now().isoformat(),
            "llguidance": version("llguidance"),
            **spec.about,
        }
        retry = Retrier(min(FIRST_CONTACT, driver.settings.store_timeout), quiet=True)
        self._finder = RunFinder(self._identity(rules), about, retry)
        self._existing: Run | None = None  # the named run, if it has been begun
        self._revision: Json | None = None  # the log's record of a change to the inputs

    def _identity(self, rules: int) -> Json:
        """This call's identity, as a run under these rules records it."""
        spec = self._spec
        options = resolve(self._driver.defaults, spec.options, rules=rules).identity()
        identity = {**self._driver.identity, "inputs": spec.inputs, "options": options, **spec.identity}
        return identity_under(rules, identity)

    # Before the stages start

    def look(self) -> Run | None:
        """Refuse a named run that belongs to another call. Returns the run if it has nothing left to do."""
        run = None if self._spec.run_dir is None else self._driver.background.wait(self._read_named())
        if run is None:
            return None
        self._existing = run
        if self._spec.revise:
            self._revision = self._spec.revise(run, run.state)
        is_done = run.state.closed == "done" and not self._revision
        change = mismatch(self._driver, run.provenance, is_done) if run.provenance else None
        if change:
            raise UsageError(
                f"{self._store.url} belongs to another call. Changed: {change} to resume, or use another run_dir."
            )
        return run if is_done else None

    async def _read_named(self) -> Run | None:
        if not await self._finder.retry(read_run, self._store):
            return None
        return await self._finder.named(self._store, any_inputs=bool(self._spec.revise))

    async def check_writable(self) -> None:
        await self._finder.check_writable(self._store)

    # Claiming

    async def claim(self, owner: Json) -> tuple[Run, Log]:
        if self._spec.run_dir is None:
            return await self._claim_unnamed(owner)
        run = self._existing or await self._finder.named(self._store)
        return run, await self._claim_named(run, owner)

    async def _claim_named(self, run: Run, owner: Json) -> Log:
        spec = self._spec
        journal = await self._finder.claim(run, owner, spec.take_over, spec.retain, reopen=bool(self._revision))
        # The claim is one entry. If the log has grown by more, another driver was still at work when we read it.
        if spec.revise and journal.state.number > run.state.number + 1:
            self._revision = await asyncio.to_thread(spec.revise, run, journal.state)
        if self._revision and journal.state.closed != "done":
            await journal.commit([self._revision])
        return journal

    async def _claim_unnamed(self, owner: Json) -> tuple[Run, Log]:
        finder = self._finder
        run = await self._adopt() or await finder.fresh(self._store)
        try:
            return run, await finder.claim(run, owner, retain=self._spec.retain)
        except OwnershipError:  # Another driver has adopted it first.
            run = await finder.fresh(self._store)
            return run, await finder.claim(run, owner, retain=self._spec.retain)

    async def _adopt(self) -> Run | None:
        """An unnamed run that an earlier driver left, and that these stages can go on with."""
        if self._spec.code:  # An unnamed run's identity leaves out the code, so the run may have had other code.
            return None
        finders = [self._finder]
        first_identity = self._identity(FIRST_RULES)
        if first_identity != self._finder.identity:
            finders.append(RunFinder(first_identity, self._finder.about, self._finder.retry))
        for finder in finders:
            async with contextlib.aclosing(finder.abandoned(self._store, self._driver.urls)) as runs:
                async for run in runs:
                    if await self._suits(run):
                        return run
        return None

    async def _suits(self, run: Run) -> bool:
        if run.fields["identity"] != self._identity(rules_of(run.fields)):
            return False
        if run.provenance is None:
            return True
        return await asyncio.to_thread(mismatch, self._driver, run.provenance, is_done=False) is None
