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
from rayresume.storage.names import redact
from rayresume.storage.retry import Retrier
from rayresume.storage.store import Store

HEARTBEAT = 1.5  # seconds between a driver's writes of status.json. GCS allows an object one write a second at most.
SILENCE = 4.0  # a driver with no heartbeat for this long counts as dead. If it is alive, the log fences it out.
LATER_IDENTITY = ("chat_templates", *CODE)  # which the first rules did not record


@dataclass
class Run:
    """A run directory, as it was when first read."""

    store: Store
    fields: Json  # run.json
    named: bool
    state: State
    status: Json
    seen: float  # on the loop's clock
    provenance: Provenance | None = None

    @property
    def id(self) -> str:
        return self.fields["id"]


class RunFinder:
    """Finds the run with a given identity. `about` is the other fields of a new run's run.json."""

    def __init__(self, identity: Json, about: Json, retry: Retrier, rng: random.Random | None = None) -> None:
        self.identity, self.about, self.retry = identity, about, retry
        self._rng = rng or random.SystemRandom()

    def token(self) -> str:
        return f"{self._rng.getrandbits(64):016x}"

    async def check_writable(self, store: Store) -> None:
        """Fail now, and not after the stages have started."""
        probe = store.child(f"probe-{self.token()}")
        await self.retry(probe.create, "probe", b"")
        await self.retry(probe.delete, ["probe"])

    async def named(self, store: Store, any_inputs: bool = False) -> Run:
        fields = await self.retry(read_run, store)
        if fields is None:
            taken = [key for top in (LOG, SNAPSHOTS, RESULTS, ACTIVATIONS) for key in await self.retry(store.list, top)]
            if not taken and (run := await self._create(store, named=True)):
                return run
            if (fields := await self.retry(read_run, store)) is None:
                raise UsageError(f"{store.url} holds {taken[0]} but no {RUN}, so it is not a run. Use another run_dir.")
        self._compare(store, fields, await self.retry(read_provenance, store), any_inputs)
        return await self._look(store, fields, named=True)

    async def abandoned(self, root: Store, ours: Collection[str] = ()) -> AsyncGenerator[Run, None]:
        """The unnamed runs of this identity that their drivers have left. The URLs in `ours` are in use."""
        home = home_of(root, self.identity)
        for name in (key.removesuffix(f"/{RUN}") for key in await self.retry(home.list) if key.endswith(f"/{RUN}")):
            store = home.child(name)
            try:
                if "/" not in name and store.url not in ours and (fields := await self.retry(read_run, store)):
                    run = await self._look(store, fields, named=False)
                    left = run.state.closed in ("interrupted", "failed") or not await self._beats(run)
                    if left and await self.retry(read_run, store) is not None:
                        yield run
            except JournalError:
                continue  # it may be half removed, and nobody asked for this one

    async def fresh(self, root: Store) -> Run:
        run = await self._create(home_of(root, self.identity).child(self.token()), named=False)
        assert run is not None, "the name is random"
        return run

    async def claim(
        self, run: Run, owner: Json, take_over: bool = False, retain: float | None = None, reopen: bool = False
    ) -> Log:
        unclosed = run.named and run.state.claims and run.state.closed is None
        if unclosed and not take_over and await self._beats(run):
            who = (await self.retry(read_status, run.store)).get("owner") or {}
            raise OwnershipError(
                f"{run.store.url} is being run by process {who.get('pid')} on {who.get('host')}. "
                "Stop that, or take the run from it with take_over=True (--take-over)."
            )
        log = Log(run.store, run.id, self.token(), self.retry, retain)
        await log.claim(owner, since=None if take_over else run.state.number, reopen=reopen)
        return log

    async def _create(self, store: Store, named: bool) -> Run | None:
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
            return Run(store, fields, named, State(), {}, _now())
        return None

    async def _look(self, store: Store, fields: Json, named: bool) -> Run:
        status = await self.retry(read_status, store)
        state = await self.retry(read_state, store, fields["id"])
        return Run(store, fields, named, state, status, _now(), await self.retry(read_provenance, store))

    async def _beats(self, run: Run) -> bool:
        """Whether the heartbeat has changed since the run was first read. No two machines' clocks are compared."""
        while True:
            late = _now() - run.seen >= SILENCE
            if (await self.retry(read_status, run.store)).get("beat") != run.status.get("beat"):
                return True
            if late:
                return False
            await asyncio.sleep(HEARTBEAT / 4)

    def _compare(self, store: Store, fields: Json, provenance: Provenance | None, any_inputs: bool) -> None:
        if fields["generator"] != GENERATOR:
            raise JournalError(f"{store.url} samples with {fields['generator']!r}, which this release lacks.")
        if rules_of(fields) > CURRENT_RULES:
            raise JournalError(f"{store.url} was begun by a later release. Please upgrade.")
        old, new = _flatten(fields["identity"]), _flatten(self.identity)
        if provenance and old.get("dtype") == "auto" and new.get("dtype") == provenance.dtype:
            old["dtype"] = provenance.dtype  # the call names what "auto" came to
        changes = []
        for name in dict.fromkeys([*old, *new]):
            if old.get(name) == new.get(name) or (name == "inputs" and any_inputs):
                continue
            if name == "model":
                revision = f" at revision={old[name]!r}" if len(old[name]) == 40 else ""  # a Hub commit
                changes.append(
                    f"model (it was {redact(fields['model'])}{revision}, and the content of this one differs)"
                )
            elif name in CODE and name in old and name in new:
                changes.append(f"{name} (if it does the same as before, set its run_identity to {old[name]!r})")
            elif name in ("inputs", "adapters", *LATER_IDENTITY) or len(f"{old.get(name)}{new.get(name)}") > 200:
                changes.append(name)
            else:
                changes.append(f"{name} (it was {old.get(name, 'the default')}, now {new.get(name, 'the default')})")
        if changes:
            raise UsageError(
                f"{store.url} belongs to another call. Changed: {'; '.join(changes)}. Change that back to resume, "
                "or use another run_dir."
            )


def _flatten(identity: Json) -> Json:
    return {name: value for name, value in identity.items() if name != "options"} | identity["options"]


def _now() -> float:
    return asyncio.get_running_loop().time()


def home_of(root: Store, identity: Json) -> Store:
    """The folder of the unnamed runs with this identity."""
    return root.child(digest(identity)[:32])


def remove(home: Store, name: str) -> None:
    """Remove an unnamed run, run.json first, so that a partly removed run is never resumed."""
    home.delete([f"{name}/{RUN}"])
    home.delete(home.list(name))
