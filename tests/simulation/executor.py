"""Real `Stage`s and engines in simulated processes, behind the interface that Ray actors serve."""

import asyncio
import inspect
import math
import pickle

from rayresume.aio import now, spawn
from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.messages import PLACEHOLDER, Failure, Reuse, StageStatus
from rayresume.core.stats import Metrics, Worker
from rayresume.engine.protocol import Invoke
from rayresume.engine.server import EngineServer
from rayresume.executor.interface import Notice, StageLostError
from rayresume.worker.stage import Stage, StartedStep
from tests.simulation.clock import Process, settle
from tests.simulation.model import POISON, FakeRunner


def _sent(message):
    """A message as another process would get it."""
    return pickle.loads(pickle.dumps(message))


def _has_placeholder(step):
    return any(tokens == PLACEHOLDER for _, _, tokens, *_ in step.pieces)


def _has_poison(step):
    return any(POISON in tokens for _, _, tokens, *_ in step.pieces)


def _has_repeats(blocks):
    return len(set(blocks)) < len(blocks)


def _answer_in(future):
    if future.done() and not future.exception():
        return future.result()
    return Failure(0, "upstream")


class FakeExecutor:
    spares_ready = 0
    room_for_a_stage = "a node"

    def __init__(self, world, config):
        self.world = world
        self.config = config
        self.reservations = []
        self.engines = []
        self.handles = {}  # the latest handle of each stage, by its index

    async def reserve(self, count):
        await asyncio.sleep(self.world.delay())
        while self.world.room < count:
            await asyncio.sleep(0.5)
        self.world.room -= count
        new = [FakeReservation(self) for _ in range(count)]
        self.reservations += new
        return new

    def launch(self, part):
        self.handles[part.stage] = FakeHandle(self.world, part)
        return self.handles[part.stage]

    def launch_engine(self, replica, split, node):
        server = EngineServer(self.config, self.world.processor, split, Metrics())
        self.engines = [engine for engine in self.engines if not engine.death]
        is_beside_driver = replica < self.world.engines_beside_driver
        self.engines.append(FakeEngine(self.world, server, "driver" if is_beside_driver else node))
        return self.engines[-1]

    def refill_spares(self):
        pass

    def actors(self):
        """The stages and engines that are alive."""
        actors = [reservation.handle for reservation in self.reservations] + self.engines
        return [actor for actor in actors if actor and not actor.death]


class FakeReservation:
    """A node with one GPU."""

    def __init__(self, executor):
        self.executor = executor
        self.world = executor.world
        self.node = f"{self.world.rng.getrandbits(32):08x}"
        self.handle = None
        self.is_dead = False
        self.notice = None
        self._lost = self.world.loop.create_future()

    def launch(self, part):
        self.handle = self.executor.launch(part)
        self.handle.process.halted = self.is_dead or bool(self.notice)  # There, it never starts.
        return self.handle

    def die(self):
        self.is_dead = True
        engines = [engine for engine in self.executor.engines if engine.node == self.node]
        for actor in (self.handle, *engines):
            if actor:
                actor.die("its node died")
        self.world.loop.later(self.world.rng.uniform(0, 0.5), settle, self._lost, "its node died")

    def drain(self, seconds=math.inf):
        """It dies when the time is up."""
        self.notice = Notice("its node is being drained", now() + seconds)
        if seconds < math.inf:
            self.world.loop.later(seconds, self.die)

    async def lost(self):
        return await asyncio.shield(self._lost)

    def release(self):
        self.executor.reservations.remove(self)
        if not (self.is_dead or self.notice):
            self.world.room += 1


class FakeActor:
    """A process that is called over a wire, and may die or freeze."""

    def __init__(self, world):
        self.world = world
        self.loop = world.loop
        self.process = Process()
        self.death = None  # once it has died, the error that its calls get
        self._unanswered = []
        world.actors.append(self)  # Otherwise a dead actor's tasks would be collected, and asyncio would complain.

    def die(self, cause, crashed=False, evidence=False):
        if self.death is None:
            self.death = StageLostError(cause, crashed, evidence)
            for future in self._unanswered:
                self.loop.later(self.world.delay(), settle, future, self.death)
            self._end(crashed)

    def stop(self):
        self.die("killed by ray.kill")

    def _ask(self):
        """The future of a new call, which fails if the actor dies first."""
        future = spawn(self.loop.create_future())
        self._unanswered = [other for other in self._unanswered if not other.done()]
        self._unanswered.append(future)
        if self.death:
            self.loop.later(self.world.delay(), settle, future, self.death)
        return future

    def _answer(self, future, result):
        if self.death is None:
            self.loop.later(self.world.delay(), settle, future, result)

    async def _at_once(self, call, seconds=0):
        """Make a call that takes `seconds`, and does not queue behind steps."""

        async def work():
            await asyncio.sleep(seconds + self.world.delay())
            if self.death is None:
                result = call()
                if inspect.iscoroutine(result):
                    result = await result
                self._answer(future, result)

        future = self._ask()
        self.process.start(work())
        return await future


class FakeEngine(FakeActor):
    def __init__(self, world, server, node):
        super().__init__(world)
        self.server = server
        self.node = node

    def _end(self, crashed):
        if self.process.halted:  # A frozen engine outlives its kill, and wakes to send more steps to the stages.
            self.loop.later(self.world.rng.uniform(0, 8), self._wake_after_death)
        self.process.halted = True

    def _wake_after_death(self):
        self.world.fired["zombie engine"] += 1
        self.process.thaw()

    async def start(self):
        worker = Worker(pid=0, node=self.node, weight_bytes=0, name="engine", host="host")
        return await self._at_once(lambda: worker, self.world.rng.uniform(0, 0.5))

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
        self.index = part.stage
        self.layers = part.layers
        self.client = self
        runner = FakeRunner(
            world.shape,
            part.layers,
            num_blocks=world.num_blocks(),
            cache_kind=world.cache_kind(),
            max_rows=world.max_rows,
            paged=world.is_paged(),
            is_async=world.stages_are_async,
            window=world.window,
            num_window_blocks=world.num_blocks(),
        )
        output = world.shape.boundary(part.layers.stop) if part.stage + 1 < part.num_stages else None
        writer = f"{world.rng.getrandbits(32):08x}"
        self.stage = Stage(part.stage, runner, lambda _: world.store, output, writer)
        if self.stage.recorder:
            self.stage.recorder.MAX_BYTES = world.recorder_bytes
        self.info = runner.info
        self.workers = [Worker(pid=0, node="node", weight_bytes=0, name="name", host="host")]
        self.loaded = False
        self.stuck = False
        self.slow = 0  # seconds that the next step takes
        self.activity = "idle"
        self.steps_ahead = 0  # the steps with placeholders that it has yet to run
        self._calls = asyncio.Queue()
        self._tasks = [self.process.start(self._work())]
        self.flusher = self.process.start(self._record())
        self._tasks.append(self.flusher)

    def _end(self, crashed):
        if self.steps_ahead and crashed:
            self.world.fired["death with steps ahead"] += 1
        if self.process.halted:  # A frozen process outlives its kill, and may wake to write once more.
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
            result = await work()
            if not isinstance(result, StartedStep):
                self._answer(future, result)
            elif self.info.is_async:  # The next step may start before this one is finished.
                self._tasks.append(self.process.start(self._finish(future, result, self.world.step_seconds)))
            else:
                await self._finish(future, result, 0)

    async def _finish(self, future, started, seconds):
        await asyncio.sleep(seconds * self.world.rng.uniform(0, 2))
        if seconds and started is not self.stage._latest:
            self.world.fired["two steps in flight"] += 1
        answer = self.stage.finish(started)
        self._check(answer)
        self._answer(future, answer)

    def _check(self, answer):
        if isinstance(answer, Failure):
            self.world.check(answer.kind != "error", f"a step failed: {answer}")

    async def _record(self):
        while True:
            await asyncio.sleep(self.world.record_every)
            self.stage.flush()

    async def _step(self, step, inputs):
        self.activity = "waiting"
        while not all(future.done() for future in inputs) and step.epoch >= self.stage.epoch:
            await asyncio.wait(inputs, timeout=0.5)
        given = [_answer_in(future) for future in inputs]

        self.activity = "working"
        await self._take_time()
        will_run = step.epoch >= self.stage.epoch and not any(isinstance(answer, Failure) for answer in given)
        if will_run and self.world.poisoned_layer in self.layers and _has_poison(step):
            self.world.fired["poison"] += 1
            self.die("its process died", crashed=True, evidence=self.world.poison_leaves_evidence)
            await asyncio.sleep(1)
        answer = self.stage.start(step, lambda: given)

        if isinstance(answer, StartedStep):
            self._count_spans(answer)
        self.activity = "idle"
        if _has_placeholder(step):
            self.steps_ahead -= 1
        self._check(answer)
        return answer

    async def _take_time(self):
        """A slow stage shows progress while it works, and a stuck one does not."""
        while self.stuck:
            await asyncio.sleep(1)
        while self.slow > 0:
            await asyncio.sleep(1)
            self.slow -= 1
            self.stage.runner.progress += 1
        await asyncio.sleep(self.world.step_seconds * self.world.rng.uniform(0.5, 1.5))

    def _count_spans(self, started):
        fired = self.world.fired
        if any(isinstance(op, Reuse) and op.kept_state is not None for op in started.step.ops):
            fired["kept state reused"] += 1
        for span in started.spans:
            if span.stop < started.sequences[span.key].num_cached - BLOCK_SIZE:
                fired["hole"] += 1
            if _has_repeats(span.window_blocks):
                fired["window released"] += 1
            if _has_repeats(span.blocks):
                fired["sink window released"] += 1

    # The handle

    def _in_order(self, work):
        """Make a call that queues behind the earlier steps."""
        future = self._ask()
        self._calls.put_nowait((future, work))
        return future

    async def start(self):
        await self._at_once(lambda: None, self.world.rng.uniform(0, 0.5))

    async def load(self):
        await self._at_once(lambda: None, self.world.rng.uniform(0, 2))
        self.loaded = True

    def step(self, step, inputs):
        if _has_placeholder(step):
            self.steps_ahead += 1
        return self._in_order(lambda: self._step(step, inputs))

    def answer(self, ref):
        return spawn(asyncio.shield(ref))

    async def ping(self, epoch, num_heard):
        def status():
            if not self.loaded:
                return StageStatus()
            return self.stage.ping(epoch, num_heard)._replace(activity=self.activity)

        return await self._at_once(status)

    async def sync(self, epoch, sequences, stages_on_host):
        async def work():
            return self.stage.sync(epoch, sequences, stages_on_host)

        return await self._in_order(work)

    async def replay(self, step):
        async def work():
            self.activity = "working"
            await self._take_time()
            self.activity = "idle"
            self.world.fired["successor replayed"] += 1
            if any(isinstance(op, Reuse) for op in step.ops):
                self.world.fired["successor reused a prefix"] += 1
            failure = self.stage.replay(step)
            self._check(failure)
            return failure

        return await self._in_order(work)

    async def flush(self):
        await self._at_once(self.stage.flush)

    async def sees(self, run):
        return await self._at_once(lambda: self.stage.sees(run))

    async def forget(self, run):
        await self._at_once(lambda: self.stage.forget(run))
