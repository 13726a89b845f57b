"""Real `Stage`s and engines in simulated processes, behind the interface that Ray actors serve."""

import asyncio
import inspect
import pickle

from rayresume.aio import spawn
from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.messages import PLACEHOLDER, Failure, StageStatus
from rayresume.core.stats import Metrics, Worker
from rayresume.engine.protocol import Invoke
from rayresume.engine.server import EngineServer
from rayresume.executor.interface import StageLostError
from rayresume.worker.stage import Stage, StartedStep
from tests.simulation.clock import Process, settle
from tests.simulation.model import POISON, FakeRunner


def _sent(message):
    return pickle.loads(pickle.dumps(message))


def _has_placeholder(step):
    return any(piece[2] == PLACEHOLDER for piece in step.pieces)


class FakeExecutor:
    spares_ready, room_for_a_stage = 0, "a node"

    def __init__(self, world, config):
        self.world, self.config = world, config
        self.reservations, self.engines = [], []
        self.handles = {}  # the latest of each stage

    async def reserve(self, count):
        await asyncio.sleep(self.world.delay())
        while self.world.room < count:
            await asyncio.sleep(0.5)
        self.world.room -= count
        self.reservations += (new := [FakeReservation(self) for _ in range(count)])
        return new

    def launch(self, part):
        self.handles[part.stage] = FakeHandle(self.world, part)
        return self.handles[part.stage]

    def launch_engine(self, replica, split, node):
        server = EngineServer(self.config, self.world.processor, split, Metrics())
        self.engines = [*(engine for engine in self.engines if not engine.death), FakeEngine(self.world, server, node)]
        return self.engines[-1]

    def refill_spares(self):
        pass

    def actors(self):
        actors = [*(each.handle for each in self.reservations), *self.engines]
        return [actor for actor in actors if actor and not actor.death]


class FakeReservation:
    """A node with one GPU."""

    def __init__(self, executor):
        self.executor, self.world, self.node = executor, executor.world, f"{executor.world.rng.getrandbits(32):08x}"
        self.handle, self.is_dead, self._lost = None, False, executor.world.loop.create_future()

    def launch(self, part):
        self.handle = self.executor.launch(part)
        self.handle.process.halted = self.is_dead  # it never starts
        return self.handle

    def die(self):
        self.is_dead = True
        for actor in (self.handle, *(engine for engine in self.executor.engines if engine.node == self.node)):
            if actor:
                actor.die("its node died")
        self.world.loop.later(self.world.rng.uniform(0, 0.5), settle, self._lost, "its node died")

    def drain(self):
        settle(self._lost, "its node is being drained")

    async def lost(self):
        return await asyncio.shield(self._lost)

    def release(self):
        self.executor.reservations.remove(self)
        self.world.room += not self._lost.done()


class FakeActor:
    """A process that is called over a wire, and may die or freeze."""

    def __init__(self, world):
        self.world, self.loop, self.process = world, world.loop, Process()
        self.death, self._unanswered = None, []
        world.actors.append(self)  # or the tasks of a dead one would be collected, and say so

    def die(self, cause, crashed=False, evidence=False):
        if self.death is None:
            self.death = StageLostError(cause, crashed, evidence)
            for future in self._unanswered:
                self.loop.later(self.world.delay(), settle, future, self.death)
            self._end(crashed)

    def stop(self):
        self.die("killed by ray.kill")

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

    async def _at_once(self, call, seconds=0):
        async def work():
            await asyncio.sleep(seconds + self.world.delay())
            if self.death is None:
                result = call()
                self._answer(future, await result if inspect.iscoroutine(result) else result)

        future = self._ask()
        self.process.start(work())
        return await future


class FakeEngine(FakeActor):
    def __init__(self, world, server, node):
        super().__init__(world)
        self.server, self.node = server, node

    def _end(self, crashed):
        if self.process.halted:  # it outlives its kill, and wakes to go on sending steps to the stages
            self.loop.later(self.world.rng.uniform(0, 8), self._wake_after_death)
        self.process.halted = True

    def _wake_after_death(self):
        self.world.fired["zombie engine"] += 1
        self.process.thaw()

    async def start(self):
        return await self._at_once(lambda: Worker(0, self.node, 0, "engine", "host"), self.world.rng.uniform(0, 0.5))

    async def send(self, commands):
        copies = [command if isinstance(command, Invoke) else _sent(command) for command in commands]
        await self._at_once(lambda: self.server.send(copies))

    async def poll(self):
        async def report():
            return _sent(await self.server.poll())

        return await self._at_once(report)


class FakeHandle(FakeActor):
    def __init__(self, world, part):
        super().__init__(world)
        self.index, self.layers, self.client = part.stage, part.layers, self
        kind = (world.num_blocks(), world.cache_kind(), world.max_rows, world.is_paged(), world.stages_are_async)
        runner = FakeRunner(world.shape, part.layers, *kind, world.window, world.num_blocks())
        output = world.shape.boundary(part.layers.stop) if part.stage + 1 < part.num_stages else None
        self.stage = Stage(part.stage, runner, lambda _: world.store, output, f"{world.rng.getrandbits(32):08x}")
        if self.stage.recorder:
            self.stage.recorder.MAX_BYTES = world.recorder_bytes
        self.info, self.workers = runner.info, [Worker(0, "node", 0, "name", "host")]
        self.loaded = self.stuck = False
        self.activity, self.placeholders = "idle", 0  # the steps with any that it has yet to run
        self.slow = 0  # seconds that the next step takes
        self._calls = asyncio.Queue()
        self._tasks = [self.process.start(self._work()), self.process.start(self._record())]

    def _end(self, crashed):
        self.world.fired["death with steps ahead"] += bool(self.placeholders and crashed)
        if self.process.halted:  # a frozen process outlives its kill, and may wake to write once more
            self.loop.later(self.world.rng.uniform(0, 20), self._wake_after_death)
        for task in self._tasks:
            task.cancel()

    def _wake_after_death(self):
        self.world.fired["zombie stage"] += 1
        self.stage.flush()
        self.process.thaw()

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
            self.world.fired["sink window released"] += len(set(span.blocks)) < len(span.blocks)
        self.activity = "idle"
        self.placeholders -= _has_placeholder(step)
        self._check(answer)
        return answer

    # The handle

    def _in_order(self, work):
        self._calls.put_nowait((future := self._ask(), work))
        return future

    async def start(self):
        await self._at_once(lambda: None, self.world.rng.uniform(0, 0.5))

    async def load(self):
        await self._at_once(lambda: None, self.world.rng.uniform(0, 2))
        self.loaded = True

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
