"""Finding or making a run's directory, and waiting to be sure that no other driver is using it."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass

from rayresume.core.code import CODE
from rayresume.core.options import GENERATOR
from rayresume.core.request import Json
from rayresume.core.rules import CURRENT_RULES, rules_of
from rayresume.errors import JournalError, OwnershipError, UsageError
from rayresume.journal.format import ACTIVATIONS, LOG, RESULTS, RUN, SNAPSHOTS, digest, encode_run
from rayresume.journal.log import Log
from rayresume.journal.provenance import Provenance, read_provenance
from rayresume.journal.reader import read_run, read_state, read_status
from rayresume.journal.state import State
from rayresume.journal.upgrade import LATER_IDENTITY
from rayresume.storage.names import redact
from rayresume.storage.retry import Retrier
from rayresume.storage.store import Store

HEARTBEAT = 1.5  # seconds between a driver's writes of status.json. GCS allows an object one write a second at most.
SILENCE = 4.0  # a driver with no heartbeat for this long counts as dead. If it is alive, the log fences it out.
HUB_COMMIT_LENGTH = 40
LONGEST_VALUES_SHOWN = 200  # An error shows a setting's old and new values if they fit in this many characters.


@dataclass
class Run:
    """A run directory, as it was when first read."""

    store: Store
    fields: Json  # run.json
    named: bool
    state: State
    status: Json
    seen: float  # when it was read, by the event loop's clock
    provenance: Provenance | None = None

    @property
    def id(self) -> str:
        return self.fields["id"]


class RunFinder:
    """Finds the run with a given identity. `about` is the other fields of a new run's run.json."""

    def __init__(self, identity: Json, about: Json, retry: Retrier, rng: random.Random | None = None) -> None:
        self.identity = identity
        self.about = about
        self.retry = retry
        self._rng = rng or random.SystemRandom()

    def token(self) -> str:
        """A random name, for a run, a folder or a writer."""
        return f"{self._rng.getrandbits(64):016x}"

    async def check_writable(self, store: Store) -> None:
        """Fail now if the store can't be written, and not after the stages have started."""
        probe = store.child(f"probe-{self.token()}")
        await self.retry(probe.create, "probe", b"")
        await self.retry(probe.delete, ["probe"])

    async def named(self, store: Store, any_inputs: bool = False) -> Run:
        """The run in a directory that the user named. A missing one is created, and another call's is refused."""
        fields = await self.retry(read_run, store)
        if fields is None:
            existing_keys: list[str] = []
            for folder in (LOG, SNAPSHOTS, RESULTS, ACTIVATIONS):
                existing_keys += await self.retry(store.list, folder)
            if not existing_keys:
                run = await self._create(store, named=True)
                if run is not None:
                    return run
            fields = await self.retry(read_run, store)  # Another driver may have just created it.
            if fields is None:
                raise UsageError(
                    f"{store.url} holds {existing_keys[0]} but no {RUN}, so it is not a run. Use another run_dir."
                )
        provenance = await self.retry(read_provenance, store)
        self._require_same_call(store, fields, provenance, any_inputs)
        return await self._read(store, fields, named=True)

    async def abandoned(self, root: Store, ours: Collection[str] = ()) -> AsyncGenerator[Run, None]:
        """The unnamed runs of this identity that their drivers have left. The URLs in `ours` are in use."""
        home = home_of(root, self.identity)
        for key in await self.retry(home.list):
            if not key.endswith(f"/{RUN}"):
                continue
            name = key.removesuffix(f"/{RUN}")
            store = home.child(name)
            if "/" in name or store.url in ours:
                continue
            try:
                run = await self._read_if_abandoned(store)
            except JournalError:
                continue  # The run may be half removed, and nobody asked for this one.
            if run is not None:
                yield run

    async def _read_if_abandoned(self, store: Store) -> Run | None:
        fields = await self.retry(read_run, store)
        if not fields:
            return None
        run = await self._read(store, fields, named=False)
        has_stopped = run.state.closed in ("interrupted", "failed")
        if not has_stopped and await self._beats(run):
            return None
        if await self.retry(read_run, store) is None:  # It was removed while we waited for a heartbeat.
            return None
        return run

    async def fresh(self, root: Store) -> Run:
        """Create an unnamed run."""
        store = home_of(root, self.identity).child(self.token())
        run = await self._create(store, named=False)
        assert run is not None, "the name is random"
        return run

    async def claim(
        self, run: Run, owner: Json, take_over: bool = False, retain: float | None = None, reopen: bool = False
    ) -> Log:
        """Become the run's driver. If another driver is alive, that is refused, unless `take_over`."""
        may_have_driver = run.named and bool(run.state.claims) and run.state.closed is None
        if may_have_driver and not take_over and await self._beats(run):
            status = await self.retry(read_status, run.store)
            who = status.get("owner") or {}
            raise OwnershipError(
                f"{run.store.url} is being run by process {who.get('pid')} on {who.get('host')}. "
                "Stop that, or take the run from it with take_over=True (--take-over)."
            )
        log = Log(run.store, run.id, writer=self.token(), retry=self.retry, retain=retain)
        await log.claim(owner, since=None if take_over else run.state.number, reopen=reopen)
        return log

    async def _create(self, store: Store, named: bool) -> Run | None:
        """Write run.json. Returns None if another driver has written it first."""
        seed = self.identity["options"].get("seed")
        fields = {
            "id": self.token(),
            "identity": self.identity,
            "seed": self._rng.getrandbits(63) if seed is None else seed,
            "generator": GENERATOR,
            "rules": CURRENT_RULES,
            "named": named,
            "created": round(time.time(), 3),
            **self.about,
        }
        if await self.retry(store.create, RUN, encode_run(fields)):
            return Run(store=store, fields=fields, named=named, state=State(), status={}, seen=_now())
        return None

    async def _read(self, store: Store, fields: Json, named: bool) -> Run:
        status = await self.retry(read_status, store)
        state = await self.retry(read_state, store, fields["id"])
        seen = _now()
        provenance = await self.retry(read_provenance, store)
        return Run(
            store=store, fields=fields, named=named, state=state, status=status, seen=seen, provenance=provenance
        )

    async def _beats(self, run: Run) -> bool:
        """Whether the heartbeat has changed since the run was first read. No two machines' clocks are compared."""
        while True:
            is_last_look = _now() - run.seen >= SILENCE
            status = await self.retry(read_status, run.store)
            if status.get("beat") != run.status.get("beat"):
                return True
            if is_last_look:
                return False
            await asyncio.sleep(HEARTBEAT / 4)

    def _require_same_call(self, store: Store, fields: Json, provenance: Provenance | None, any_inputs: bool) -> None:
        """Refuse a run that this release can't continue, or whose identity differs from this call's."""
        if fields["generator"] != GENERATOR:
            raise JournalError(f"{store.url} samples with {fields['generator']!r}, which this release lacks.")
        if rules_of(fields) > CURRENT_RULES:
            raise JournalError(f"{store.url} was begun by a later release. Please upgrade.")
        old = _flatten(fields["identity"])
        new = _flatten(self.identity)
        if provenance and old.get("dtype") == "auto" and new.get("dtype") == provenance.dtype:
            old["dtype"] = provenance.dtype  # This call names the dtype that "auto" chose, which is no change.
        changes = []
        for name in old | new:
            may_differ = name == "inputs" and any_inputs
            if old.get(name) != new.get(name) and not may_differ:
                changes.append(_describe_change(name, old, new, fields))
        if changes:
            raise UsageError(
                f"{store.url} belongs to another call. Changed: {'; '.join(changes)}. Change that back to resume, "
                "or use another run_dir."
            )


def _describe_change(name: str, old: Json, new: Json, fields: Json) -> str:
    """Say how one part of the identity has changed. `fields` is the run's run.json."""
    if name == "model":
        revision = f" at revision={old[name]!r}" if len(old[name]) == HUB_COMMIT_LENGTH else ""
        return f"model (it was {redact(fields['model'])}{revision}, and the content of this one differs)"
    if name in CODE and name in old and name in new:
        return f"{name} (if it does the same as before, set its run_identity to {old[name]!r})"
    is_digest = name in ("inputs", "adapters", *LATER_IDENTITY)
    if is_digest or len(f"{old.get(name)}{new.get(name)}") > LONGEST_VALUES_SHOWN:
        return name
    return f"{name} (it was {old.get(name, 'the default')}, now {new.get(name, 'the default')})"


def _flatten(identity: Json) -> Json:
    """The identity, with its options beside its other parts."""
    others = {name: value for name, value in identity.items() if name != "options"}
    return others | identity["options"]


def _now() -> float:
    return asyncio.get_running_loop().time()


def home_of(root: Store, identity: Json) -> Store:
    """The folder of the unnamed runs with this identity."""
    return root.child(digest(identity)[:32])


def remove(home: Store, name: str) -> None:
    """Remove an unnamed run, run.json first, so that a partly removed run is never resumed."""
    home.delete([f"{name}/{RUN}"])
    home.delete(home.list(name))
