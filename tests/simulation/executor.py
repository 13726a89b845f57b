"""Real `Stage`s in simulated processes, behind the interface that Ray actors serve."""

import asyncio

from rayresume.aio import spawn
from rayresume.core.block_manager import BLOCK_SIZE
from rayresume.core.messages import PLACEHOLDER, Failure, StageStatus
from rayresume.core.stats import Worker
from rayresume.executor.interface import StageLostError
from rayresume.worker.stage import Stage, StartedStep
from tests.simulation.clock import Process, settle
from tests.simulation.model import POISON, FakeRunner


def _has_placeholder(step):
    return any(piece[2] == PLACEHOLDER for piece in step.pieces)


class FakeExecutor:
    spares_ready = 0

    def __init__(self, world, layers):
        self.world, self.layers, self.handles = world, layers, {}

    def launch(self, stage):
        self.handles[stage] = FakeHandle(self.world, stage, self.layers)
        return self.handles[stage]

    def refill_spares(self):
        pass


class FakeHandle:
    def __init__(self, world, index, layers):
        self.world, self.index, self.loop = world, index, world.loop
        kind = (world.num_blocks(), world.cache_kind(), world.max_rows, world.is_paged(), world.stages_are_async)
        runner = FakeRunner(world.shape, layers[index], *kind, world.window, world.num_blocks())
        output = world.shape.boundary(layers[index].stop) if layers[index + 1 :] else None
        self.stage = Stage(index, runner, lambda _: world.store, output, f"{world.rng.getrandbits(32):08x}")
        if self.stage.recorder:
            self.stage.recorder.MAX_BYTES = world.recorder_bytes
        self.info, self.workers = runner.info, [Worker(0, "node", 0, "name", "host")]
        self.layers = layers[index]
        self.death = None
        self.loaded = self.draining = self.stuck = False
        self.activity, self.placeholders = "idle", 0  # the steps with any that it has yet to run
        self.slow = 0  # seconds that the next step takes
        self.process, self._calls, self._unanswered = Process(), asyncio.Queue(), []
        self._tasks = [self.process.start(self._work()), self.process.start(self._record())]

    # What may happen to it

    def die(self, cause, crashed=False, evidence=False):
        if self.death is None:
            self.death = StageLostError(cause, crashed, evidence)
            self.world.fired["death with steps ahead"] += bool(self.placeholders and crashed)
            for future in self._unanswered:
                self.loop.later(self.world.delay(), settle, future, self.death)
            if self.process.halted:  # a frozen process outlives its kill, and may wake to write once more
                self.loop.later(self.world.rng.uniform(0, 20), self._wake_after_death)
            for task in self._tasks:
                task.cancel()

    def _wake_after_death(self):
        self.world.fired["zombie stage"] += 1
        self.stage.flush()
        self.process.thaw()

    def stop(self):
        self.die("killed by ray.kill")

    # Inside the process

    async def _work(self):
        while True:
            future, work = await self._calls.get()
            if not isinstance(result := await work(), StartedStep):
                self._answer(future, result)
            elif self.info.is_async:  # the next step may start before this one is finished
                self._tasks.append(self.process.start(self._finish(future, result, self.world.step_seconds)))
            else:
                await self._finish(future, result, 0)

    async def _finish(self, future, started, seconds):
        await asyncio.sleep(seconds * self.world.rng.uniform(0, 2))
        self.world.fired["two steps in flight"] += started is not self.stage._latest and bool(seconds)
        answer = self.stage.finish(started)
        self._check(answer)
        self._answer(future, answer)

    def _check(self, answer):
        if isinstance(answer, Failure):
            self.world.check(answer.kind != "error", f"a step failed: {answer}")

    async def _record(self):
        while True:
            await asyncio.sleep(1)
            self.stage.flush()

    async def _step(self, step, inputs):
        self.activity = "waiting"
        while not all(each.done() for each in inputs) and step.epoch >= self.stage.epoch:
            await asyncio.wait(inputs, timeout=0.5)
        given = [each.result() if each.done() and not each.exception() else Failure(0, "upstream") for each in inputs]
        self.activity = "working"
        while self.stuck:
            await asyncio.sleep(1)
        while self.slow > 0:
            await asyncio.sleep(1)
            self.slow, self.stage.runner.progress = self.slow - 1, self.stage.runner.progress + 1
        await asyncio.sleep(self.world.step_seconds * self.world.rng.uniform(0.5, 1.5))
        runs = step.epoch >= self.stage.epoch and not any(isinstance(each, Failure) for each in given)
        if runs and self.world.poisoned_layer in self.layers and any(POISON in piece[2] for piece in step.pieces):
            self.world.fired["poison"] += 1
            self.die("its process died", crashed=True, evidence=self.world.poison_leaves_evidence)
            await asyncio.sleep(1)
        answer = self.stage.start(step, lambda: given)
        for span in answer.spans if isinstance(answer, StartedStep) else ():
            self.world.fired["hole"] += span.stop < answer.sequences[span.key].num_cached - BLOCK_SIZE
            self.world.fired["window released"] += len(set(span.window_blocks)) < len(span.window_blocks)
        self.activity = "idle"
        self.placeholders -= _has_placeholder(step)
        self._check(answer)
        return answer

    # The wire

    def _ask(self):
        future = self.loop.create_future()
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._unanswered = [*(other for other in self._unanswered if not other.done()), future]
        if self.death:
            self.loop.later(self.world.delay(), settle, future, self.death)
        return future

    def _answer(self, future, result):
        if self.death is None:
            self.loop.later(self.world.delay(), settle, future, result)

    def _in_order(self, work):
        self._calls.put_nowait((future := self._ask(), work))
        return future

    async def _at_once(self, call, seconds=0):
        async def work():
            await asyncio.sleep(seconds + self.world.delay())
            if self.death is None:
                self._answer(future, call())

        future = self._ask()
        self.process.start(work())
        return await future

    # The handle

    async def start(self):
        while not self.world.has_room:
            await asyncio.sleep(0.5)
        await self._at_once(lambda: None, self.world.rng.uniform(0, 0.5))

    async def lacks(self):
        return None if self.world.has_room else "a node"

    async def load(self):
        await self._at_once(lambda: None, self.world.rng.uniform(0, 2))
        self.loaded = True

    async def is_draining(self):
        return self.draining

    def step(self, step, inputs):
        self.placeholders += _has_placeholder(step)
        return self._in_order(lambda: self._step(step, inputs))

    def answer(self, ref):
        return spawn(asyncio.shield(ref))

    async def ping(self, epoch):
        return await self._at_once(
            lambda: self.stage.ping(epoch)._replace(activity=self.activity) if self.loaded else StageStatus()
        )

    async def sync(self, epoch, sequences, stages_on_host):
        async def work():
            return self.stage.sync(epoch, sequences, stages_on_host)

        return await self._in_order(work)

    async def flush(self):
        await self._at_once(self.stage.flush)

    async def sees(self, run):
        return await self._at_once(lambda: self.stage.sees(run))

    async def forget(self, run):
        await self._at_once(lambda: self.stage.forget(run))
