"""Single stories in the simulation, for what a random one can't assert."""

import asyncio
from dataclasses import replace

import pytest

from rayresume.core.runner import DeviceError
from rayresume.errors import StageError, StoreError
from rayresume.journal.activations import read_index
from rayresume.journal.view import RunView
from tests.simulation import driver, executor, model
from tests.simulation.driver import FakeDriver
from tests.simulation.stories import ask, tell, until


def test_a_stage_that_crashes_on_everything_backs_off_stops_and_blames_nobody(world, monkeypatch):
    monkeypatch.setattr(executor, "POISON", 0)
    ask(world, [[0, 1]] * 3, max_new_tokens=5)
    launch = executor.FakeExecutor.launch
    launches = []

    def timed_launch(*args):
        launches.append(world.loop.time())
        return launch(*args)

    monkeypatch.setattr(executor.FakeExecutor, "launch", timed_launch)

    async def story():
        return await FakeDriver(world, stages=1).outcome

    error = tell(world, story)
    assert isinstance(error, StageError) and "10 crashes" in str(error) and "its process died" in str(error)
    assert world.fired["poison"] == 10 and launches[-1] - launches[-2] > 5 > launches[1] - launches[0]
    status = RunView(world.store).status()
    assert (status["state"], status["requests"]["done"], status["error"]) == ("failed", 0, str(error))


@pytest.mark.parametrize("kills", [5, 8])
def test_kills_in_a_row_are_no_evidence_against_the_request_that_they_strike(world, monkeypatch, kills):
    ask(world, [[1, 2, 3]], max_new_tokens=5)
    step = executor.FakeHandle.step

    def killed(handle, *args):
        if world.fired["kill"] < kills and handle.death is None:
            world.fired["kill"] += 1
            handle.die("its process died", crashed=True)
        return step(handle, *args)

    monkeypatch.setattr(executor.FakeHandle, "step", killed)

    async def story():
        driver = FakeDriver(world, stages=1)
        return await driver.outcome, driver.answered

    assert tell(world, story) == (None, {0}) and world.fired["kill"] == kills


@pytest.mark.parametrize(("evidence", "crashes"), [(True, 5), (False, 9)])
def test_a_request_that_crashes_its_stage_stays_open_and_the_next_call_tries_it_again(world, evidence, crashes):
    ask(world, [[1, model.POISON], [1, 2], [3]], max_new_tokens=5)
    world.poison_leaves_evidence = evidence

    async def story():
        first = FakeDriver(world, stages=1)
        first.max_unanswered = 1
        error = await first.outcome
        assert (error.exit_code, first.answered, world.fired["poison"]) == (75, {1, 2}, crashes)
        assert f"Request 0 is still open. A stage crashed {crashes} times" in str(error)
        world.poisoned_layer = None
        second = FakeDriver(world)
        return await second.outcome, second.answered

    assert tell(world, story) == (None, {0})


def test_a_beam_search_s_log_grows_in_proportion_to_its_length(world):
    def logged(tokens):
        ask(world, [[1, 2]], max_new_tokens=tokens, num_beams=4, ignore_eos=True)
        world.store.objects.clear()
        sizes = []

        def created(key, data):
            if b'"beams"' in data:
                sizes.append(len(data))

        world.created = created

        async def story():
            return await FakeDriver(world, stages=1).outcome

        assert tell(world, story) is None
        return sum(sizes)

    world.check = lambda *_: None
    world.check_result = lambda *_: None
    assert 0 < logged(900) < 15 * logged(90)


@pytest.mark.parametrize("change", [{}, {"device": "A100"}, {"exact": False, "notes": ("Its kernels are off.",)}])
def test_a_replacement_of_another_kind_ends_exactness_with_a_warning(world, monkeypatch, caplog, change):
    ask(world, [[1, 2, 3]], max_new_tokens=40, ignore_eos=True)
    world.check_result = lambda *_: None
    launch = executor.FakeExecutor.launch

    def another_kind(*args):
        handle = launch(*args)
        handle.info = replace(handle.info, **change)
        return handle

    async def story():
        driver = FakeDriver(world, stages=2)
        await until(lambda: driver.num_advances > 5)
        assert driver.fleet.stats().exact
        monkeypatch.setattr(executor.FakeExecutor, "launch", another_kind)
        driver.executor.handles[1].stop()
        assert await driver.outcome is None and len(driver.fleet.monitor.recoveries) == 1
        return driver.fleet.stats().exact

    assert tell(world, story) == (not change)
    assert ("Stage 1 moved from CPU to A100" in caplog.text) == ("device" in change)
    assert caplog.text.count("Its kernels are off.") == (1 if "notes" in change else 0)


def test_a_stage_that_dies_whenever_it_loads_stops_the_run(world, monkeypatch):
    async def load(handle):
        raise executor.StageLostError("killed because its node ran out of memory", crashed=True)

    monkeypatch.setattr(executor.FakeHandle, "load", load)
    ask(world, [[1]], max_new_tokens=5)

    async def story():
        return await FakeDriver(world, stages=1).outcome

    assert "10 times in a row while loading: killed because its node ran out of memory" in str(tell(world, story))


@pytest.mark.parametrize(
    ("load_timeout", "message"), [(3600, "10 times in a row while loading"), (12, "did not load in 12 s. Its last try")]
)
def test_a_stage_that_freezes_whenever_it_loads_stops_the_run(world, monkeypatch, load_timeout, message):
    async def load(handle):
        handle.process.halted = True
        await asyncio.Event().wait()

    monkeypatch.setattr(executor.FakeHandle, "load", load)
    monkeypatch.setattr(driver, "TIMEOUTS", replace(driver.TIMEOUTS, load=load_timeout))
    ask(world, [[1]], max_new_tokens=5)

    async def story():
        return await asyncio.wait_for(FakeDriver(world, stages=1).outcome, 1000)

    assert f"{message}: frozen" in str(tell(world, story))


def test_out_of_memory_shrinks_the_batch_and_a_device_error_replaces_the_stage(world, monkeypatch):
    ask(world, [[1, 2, 3] * 20] * 3, max_new_tokens=5)
    world.max_rows = 10
    run = model.FakeRunner.start
    errors = [DeviceError("an illegal memory access")]

    def faulty(runner, spans, *others):
        if spans[0].start > 30 and errors:
            raise errors.pop()
        return run(runner, spans, *others)

    monkeypatch.setattr(model.FakeRunner, "start", faulty)

    async def story():
        driver = FakeDriver(world, stages=2, max_batch_tokens=64)
        scheduler = await until(lambda: driver.scheduler)
        assert await driver.outcome is None and len(driver.answered) == 3
        assert scheduler.max_batch_tokens <= 10
        return driver

    driver = tell(world, story)
    assert ["an illegal memory access" in recovery.cause for recovery in driver.fleet.monitor.recoveries] == [True]


@pytest.mark.parametrize("condition", ["down", "frozen", "full"])
def test_while_the_store_is_out_no_more_is_admitted_and_then_the_run_stops_resumably(world, condition, caplog):
    ask(world, [[1, 2]] * 60, max_new_tokens=3)

    async def story():
        driver = FakeDriver(world, stages=2)
        driver.max_unanswered = 6
        await until(lambda: len(driver.answered) >= 6)
        world.store.condition = condition
        error = await driver.outcome
        assert isinstance(error, StoreError) and f"The store is {condition}" in str(error)
        assert len(driver.remaining) == 60 - len(driver.answered) - 6 > 30
        world.store.condition = None
        return await FakeDriver(world).outcome

    assert tell(world, story) is None and len(RunView(world.store).results()) == 60
    assert caplog.text.count("Stage 0 can't record its output") == 1


def test_scoring_goes_on_from_the_last_recorded_boundary_after_everything_is_lost(world):
    ask(world, [[1, 2, 3, 4] * 10], max_new_tokens=0, prompt_logprobs=0)

    async def story():
        first = FakeDriver(world, stages=3, max_batch_tokens=64)
        await until(lambda: len(first.executor.handles) == 3)
        first.executor.handles[2].slow = 100
        await until(lambda: any("decoder-002" in key or "decoder-003" in key for key in world.store.objects))
        await asyncio.sleep(2)
        first.kill()
        second = FakeDriver(world, stages=3)
        assert await second.outcome is None and second.answered == {0}
        statuses = [handle.stage.ping() for handle in second.executor.handles.values()]
        return [(status.tokens_computed, status.tokens_replayed) for status in statuses]

    assert tell(world, story) == [(0, 0), (0, 0), (40, 40)]


def test_a_draining_stage_flushes_its_record_before_it_moves(world):
    ask(world, [[1, 2, 3]], max_new_tokens=200, ignore_eos=True)
    world.check_result = lambda *_: None

    async def story():
        driver = FakeDriver(world, stages=2)
        await until(lambda: driver.num_advances > 20)
        old = driver.executor.handles[0]
        old.flusher.cancel()  # From now on, only the drain flushes it.
        await until(lambda: driver.num_advances > 60)
        written = len(world.store.list("activations"))
        next(node for node in driver.executor.reservations if node.handle is old).drain()
        await until(lambda: old.death)
        assert len(world.store.list("activations")) == written + 1
        assert await driver.outcome is None
        return [recovery.cause for recovery in driver.fleet.monitor.recoveries]

    assert tell(world, story) == ["its node is being drained"]


def test_a_run_that_stops_before_it_has_taken_its_input_is_not_done(world, monkeypatch):
    ask(world, [[1, 2]], max_new_tokens=3)
    feed = FakeDriver._feed

    def stop_and_feed(driver):
        driver.active_run.stop(StageError("no such layer"))
        feed(driver)

    monkeypatch.setattr(FakeDriver, "_feed", stop_and_feed)

    async def story():
        return await FakeDriver(world).outcome

    assert str(tell(world, story)) == "no such layer" and RunView(world.store).status()["state"] == "failed"


def test_micro_batches_grow_back_when_memory_has_been_enough_for_a_while(world):
    ask(world, [[1, 2, 3] * 5], max_new_tokens=600, ignore_eos=True)
    world.max_rows = 10
    world.check_result = lambda *_: None

    async def story():
        driver = FakeDriver(world, stages=1, max_batch_tokens=64)
        scheduler = await until(lambda: driver.scheduler)
        await until(lambda: scheduler.max_batch_tokens == 7)
        await driver.outcome
        return scheduler.max_batch_tokens

    assert tell(world, story) == 14


def recorded(world, boundary="decoder-002"):
    """The extents of a boundary's records."""
    objects = world.store.list(f"activations/{boundary}")
    return [extent for name, size in objects.items() for _, extent in read_index(world.store, name, size)]


def computed(driver):
    return [handle.stage.ping().tokens_computed for handle in driver.executor.handles.values()]


@pytest.mark.parametrize("lost", [0, 1])
def test_a_shared_prefix_is_computed_recorded_and_replayed_once(world, lost):
    ask(world, [[1, 2, 3, 4] * 80 + [n] * 4 for n in range(6)], max_new_tokens=40, ignore_eos=True)
    world.check_result = lambda *_: None
    positions = 320 + 6 * (4 + 39)

    async def story():
        driver = FakeDriver(world, stages=2, max_batch_tokens=64, max_sequences=6)
        driver.max_unanswered = 6
        await until(lambda: driver.num_advances > 100)
        assert sum(extent.length for extent in recorded(world)) in range(320, positions)
        driver.executor.handles[lost].stop()
        assert await driver.outcome is None and len(driver.fleet.monitor.recoveries) == 1
        return driver

    driver = tell(world, story)
    assert computed(driver)[lost] == positions and computed(driver)[1 - lost] <= positions + 6 * 3
    assert driver.executor.handles[1].stage.ping().tokens_replayed in (range(320, positions) if lost else range(19))
    assert driver.fleet.stats().tokens_cached == RunView(world.store).status()["tokens_cached"] == 5 * 320


def test_a_hole_in_a_record_costs_only_the_hole(world):
    ask(world, [[1, 2, 3, 4] * 200], max_new_tokens=30, ignore_eos=True)
    world.check_result = lambda *_: None

    async def story():
        driver = FakeDriver(world, stages=4, max_batch_tokens=16)
        await until(lambda: len(driver.executor.handles) == 4)
        for handle in driver.executor.handles.values():
            if handle.stage.recorder:
                handle.stage.recorder.OBJECT_BYTES = 1
        await until(lambda: driver.num_advances > 55)
        for boundary in ("decoder-002", "decoder-003"):
            world.store.delete(extent.name for extent in recorded(world, boundary) if extent.start == 32)
        driver.executor.handles[3].stop()
        assert await driver.outcome is None
        return [count - 829 for count in computed(driver)]

    first, *above_holes, replacement = tell(world, story)
    in_flight = range(4)
    assert first in in_flight and all(count - 16 in in_flight for count in above_holes) and replacement == 0


def test_dropped_records_are_counted_across_a_replacement_and_warned_of_once(world, caplog):
    ask(world, [[1, 2, 3, 4] * 50], max_new_tokens=60, ignore_eos=True)
    world.check_result = lambda *_: None
    world.recorder_bytes = 200

    async def story():
        driver = FakeDriver(world, stages=2, max_batch_tokens=16)
        await until(lambda: driver.fleet and driver.fleet.monitor.records_dropped)
        before = driver.fleet.stats().records_dropped
        driver.executor.handles[0].stop()
        assert await driver.outcome is None
        return before + driver.executor.handles[0].stage.recorder.num_dropped

    dropped = tell(world, story)
    assert RunView(world.store).status()["records_dropped"] == dropped > 100
    assert caplog.text.count("some are dropped") == 1
