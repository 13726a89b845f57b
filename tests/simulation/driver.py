"""One life of a driver: the production fleet and run, and a caller that checks all that it is told."""

import asyncio
import random

from rayresume.aio import spawn
from rayresume.core.planning.partition import partition
from rayresume.driver.run import ActiveRun, RunClient
from rayresume.engine.engine import EngineConfig
from rayresume.engine.fleet.fleet import Fleet, FleetConfig
from rayresume.engine.timeouts import Timeouts
from rayresume.errors import OwnershipError, ResumableError, StageError
from rayresume.journal.format import DamagedError
from rayresume.journal.ownership import RunFinder
from rayresume.storage.retry import Retrier
from tests.simulation.clock import Process
from tests.simulation.executor import FakeExecutor

TIMEOUTS = Timeouts(frozen=4, stuck=8, capacity=20, resplit=3, store=15)


class FakeDriver:
    def __init__(self, world, take_over=False, stages=None, replicas=1, min_stages=None, **engine):
        self.world, self.take_over, rng = world, take_over, world.rng
        stages = stages or rng.randint(1, 4)
        splits = [partition(world.shape, count) for count in range(min_stages or stages, stages + 1)]
        engine = {"max_sequences": rng.randint(1, 10), "max_batch_tokens": rng.choice([5, 16, 64])} | engine
        self.config = FleetConfig(splits, EngineConfig(**engine, prefix_cache=world.prefix_cache()), replicas, TIMEOUTS)
        self.executor = FakeExecutor(world, self.config.engine)
        self.streams, self.window = rng.random() < 0.5, rng.choice([2, 6, 100])
        self.active_run = self.fleet = None
        self.heard, self.answered, self.unanswered = {}, set(), 0
        self.process = Process()
        self.outcome = self.process.start(self._live())

    @property
    def scheduler(self):
        """A lone replica's, once it has one."""
        return self.fleet and (engine := self.fleet.replicas[0].engine) and engine.scheduler

    @property
    def num_advances(self):
        return sum(replica.status.num_advances for replica in self.fleet.replicas) if self.fleet else 0

    def kill(self):
        self.process.halted = True
        for actor in self.executor.actors():
            self.world.loop.later(3, actor.stop)  # actors notice in their own time
        self.world.room += len(self.executor.reservations)

    async def _live(self):
        self.fleet = Fleet(self.executor, self.config)
        work = spawn(self.fleet.run())
        try:
            await self._call(work)
        except (OwnershipError, ResumableError, DamagedError, StageError) as error:
            return error
        finally:
            work.cancel()
            self.world.room += len(self.executor.reservations)
            self.world.fired["prefix hit"] += any(each.status.totals.tokens_cached for each in self.fleet.replicas)
            self.world.fired["records dropped"] += bool(self.fleet.monitor.records_dropped)
            for recovery in self.fleet.monitor.recoveries:
                self.world.check_cause(recovery.cause)
                self.world.fired["moved after a loss"] += bool(recovery.moved)

    async def _call(self, work):
        world = self.world
        finder = RunFinder({"model": "fake", "options": {"seed": 1}}, {"model": "fake", "total": len(world.admissions)},
                        Retrier(TIMEOUTS.store), random.Random(world.rng.random()))  # fmt: skip
        run = await finder.named(world.store)
        journal = await finder.claim(run, {"pid": 0}, self.take_over)
        if journal.state.closed == "done":
            return
        journal.MAX_ENTRIES = world.rng.choice([2, 5, 64])
        self.remaining = [admission for admission in world.admissions if journal.state.wants(admission.number)]
        self.unanswered = len(journal.state.live)
        on_chunk = self._on_chunk if self.streams else None
        client = RunClient(self._on_result, on_chunk, self._on_set_aside, window=self.window)
        self.active_run = ActiveRun(self.fleet, world.processor, run, journal, client)
        work.add_done_callback(lambda done: done.cancelled() or self.active_run.stop(done.exception()))
        self._feed()
        await self.active_run.run()
        if journal.state.closed != "done":
            raise ResumableError("interrupted")
        if self.config.replicas == 1 and self.scheduler:
            self.scheduler.caches.check_no_leaks()

    def _feed(self):
        while self.remaining and self.unanswered < self.window:
            self.active_run.admit(self.remaining.pop(0))
            self.unanswered += 1
        if not self.remaining:
            self.active_run.end_input()

    def _on_chunk(self, chunk):
        tokens, text, over = self.heard.get((chunk.index, chunk.output_index), ([], "", False))
        self.world.check(chunk.offset == len(tokens) and not over, f"a stream lost or repeated tokens: {chunk}")
        self.world.check(not chunk.finish_reason or chunk.index in self.world.finishes, "a stream ended uncommitted")
        self.heard[chunk.index, chunk.output_index] = (tokens + chunk.token_ids, text + chunk.text, chunk.finish_reason)

    def _on_result(self, number, result):
        world = self.world
        world.check(number in world.finishes, f"result {number} was told before it was committed")
        world.check(number not in self.answered, f"result {number} was told twice")
        world.check_result(number, result)
        for index, output in enumerate(result.outputs if self.streams and not result.error else ()):
            whole = (output.token_ids, output.text, output.finish_reason)
            world.check(self.heard[number, index] == whole, f"stream {number} differs from its result")
        self.answered.add(number)
        self._make_room()

    def _on_set_aside(self, number, reason):
        self.world.check_set_aside(number, reason)
        self._make_room()

    def _make_room(self):
        self.unanswered -= 1
        asyncio.get_running_loop().call_soon(self._feed)
