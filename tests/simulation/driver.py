"""One life of a driver: the production engine and run, and a caller that checks all that it is told."""

import asyncio
import random

from rayresume.aio import spawn
from rayresume.core.partition import partition
from rayresume.core.scheduler import Scheduler
from rayresume.engine.engine import Engine
from rayresume.engine.run import ActiveRun, RunClient
from rayresume.engine.supervisor import Supervisor, Timeouts
from rayresume.errors import OwnershipError, ResumableError, StageError
from rayresume.journal.format import DamagedError
from rayresume.journal.ownership import RunFinder
from rayresume.storage.retry import Retrier
from tests.simulation.clock import Process
from tests.simulation.executor import FakeExecutor

TIMEOUTS = Timeouts(frozen=4, stuck=8, capacity=20, store=15)


class FakeDriver:
    def __init__(self, world, take_over=False, stages=None, max_batch_tokens=None):
        self.world, self.take_over, rng = world, take_over, world.rng
        layers = partition(world.shape, stages or rng.randint(1, 4))
        self.executor = FakeExecutor(world, layers)
        max_batch_tokens = max_batch_tokens or rng.choice([5, 16, 64])
        self.scheduler = Scheduler(layers, rng.randint(1, 10), max_batch_tokens, world.prefix_cache())
        self._count_evictions()
        self.streams, self.window = rng.random() < 0.5, rng.choice([2, 6, 100])
        self.active_run = self.engine = None
        self.heard, self.answered, self.unanswered = {}, set(), 0
        self.process = Process()
        self.outcome = self.process.start(self._live())

    def _count_evictions(self):
        pool, take = self.scheduler.caches.blocks.pool, self.scheduler.caches.blocks.pool._take

        def counted():
            idle, block = len(pool._idle), take()
            self.world.fired["eviction"] += len(pool._idle) < idle
            return block

        pool._take = counted

    def kill(self):
        self.process.halted = True
        for handle in self.executor.handles.values():
            self.world.loop.later(3, handle.stop)  # actors notice in their own time

    async def _live(self):
        self.engine = Engine(Supervisor(self.executor, len(self.scheduler.layers), TIMEOUTS), self.scheduler)
        work = spawn(self.engine.run())
        try:
            await self._call(work)
        except (OwnershipError, ResumableError, DamagedError, StageError) as error:
            return error
        finally:
            work.cancel()
            self.world.fired["prefix hit"] += bool(self.scheduler.tokens_cached)
            self.world.fired["records dropped"] += bool(self.engine.supervisor.records_dropped)
            for recovery in self.engine.recoveries:
                self.world.check_cause(recovery.cause)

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
        self.active_run = ActiveRun(self.engine, world.processor, run, journal, client)
        work.add_done_callback(lambda done: done.cancelled() or self.active_run.stop(done.exception()))
        self._feed()
        await self.active_run.run()
        if journal.state.closed != "done":
            raise ResumableError("interrupted")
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
