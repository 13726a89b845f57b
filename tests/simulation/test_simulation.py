import asyncio
import logging
from collections import Counter
from unittest import mock

import pytest

from rayresume.core import recovery, request_state
from rayresume.core.blocks import blocks_for, root_name
from rayresume.core.kv_cache import kept_states
from rayresume.core.kv_cache.block_manager import BlockManager
from rayresume.core.kv_cache.block_pool import BlockPool
from rayresume.core.kv_cache.window_manager import WindowManager
from rayresume.core.runner import CacheKind
from rayresume.core.sched.succession import Round
from rayresume.driver.run import ActiveRun
from rayresume.engine.fleet.supervisor import Supervisor
from rayresume.journal import activations, span_index
from rayresume.worker import sequences
from rayresume.worker.stage import Stage
from tests.simulation import faults, world
from tests.simulation.faults import FAULTS
from tests.simulation.store import FakeStore
from tests.simulation.world import ViolationError, World


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "rayresume")


def too_rare(seeds, kinds):
    """Those of the `kinds` that these seeds' stories hardly reach."""
    fired = Counter()
    for seed in seeds:
        try:
            fired += World(seed).run().fired
        except ViolationError as error:
            pytest.fail(f"python -m tests.simulation 1 --first {seed}\n{error}")
    return {name: fired[name] for name in kinds if fired[name] < 3}


def test_the_invariants_hold_and_the_work_finishes():
    kinds = {fault.__name__ for fault in FAULTS} | {"reply lost", "late write", "zombie stage", "poison", "salvage"}
    kinds |= {"death with steps ahead", "two steps in flight", "set aside for its size", "set aside for its crashes"}
    kinds |= {"prefix hit", "eviction", "hole", "records dropped", "window released", "sink window released"}
    kinds |= {f"store {condition}" for condition in ("down", "frozen", "full")}
    assert not too_rare(range(200), kinds)


def test_they_hold_in_fleets_that_keep_losing_nodes_and_engines(monkeypatch):
    often(monkeypatch, faults.break_every_replica, faults.lose_capacity, faults.kill_engine, faults.freeze_engine)
    monkeypatch.setattr(world, "REPLICAS", [1, 2, 2, 3])
    kinds = {"moved after a loss", "moved with records", "rebalanced", "regroup"}
    assert not too_rare(range(70, 120), kinds | {"zombie engine", "mended in a fleet"})


def test_they_hold_while_a_lone_replica_lacks_room(monkeypatch):
    often(monkeypatch, faults.lose_capacity)
    monkeypatch.setattr(world, "REPLICAS", [1])
    assert not too_rare(range(150), {"re-split", "spread out"})


def test_they_hold_while_stages_hand_over(monkeypatch):
    often(monkeypatch, faults.drain_node, faults.drain_replica)
    assert not too_rare(range(200, 260), {"handed over", "successor replayed", "successor reused a prefix"})


def test_they_hold_while_recurrent_states_are_kept_and_reused(monkeypatch):
    monkeypatch.setattr(World, "cache_kind", lambda _: CacheKind.STATE)
    monkeypatch.setattr(kept_states, "LEAST_GAIN", 1)  # The stories' prefixes are short.
    assert not too_rare(range(60), {"kept state reused"})


def test_a_stage_whose_load_ends_as_it_is_cancelled_is_not_offered():
    """Before Python 3.12, `asyncio.wait_for` drops a cancellation that comes in the same turn as its result."""

    async def cancel_as_the_load_ends():
        loaded = asyncio.get_running_loop().create_future()
        supervisor = mock.Mock(handle=None, _timeouts=mock.Mock(load=60), _assigned=asyncio.Event())
        serving = asyncio.create_task(Supervisor._serve(supervisor, mock.Mock(load=lambda: loaded), launched=0))
        await asyncio.sleep(0)
        loaded.set_result(None)
        serving.cancel()
        await asyncio.wait([serving])
        return serving.cancelled(), supervisor.handle

    assert asyncio.run(cancel_as_the_load_ends()) == (True, None)


def test_a_seed_tells_the_same_story_each_time():
    def story(seed):
        ended = World(seed).run()
        return ended.story, ended.ended, sorted(ended.store.objects)

    stories = [story(seed) for seed in range(5)]
    assert stories == [story(seed) for seed in range(5)] and any(events for events, *_ in stories)


def often(patch, *chosen):
    """Allow only these faults, so that a planted bug which needs them shows within a few seeds."""
    patch.setattr(world, "FAULTS", chosen)


# Each of these plants one bug.


def no_fence(patch):
    create = FakeStore.create

    def always_succeeding(self, key, data):
        created = create(self, key, data)
        return created or key.startswith("log")

    patch.setattr(FakeStore, "create", always_succeeding)


def results_told_before_their_commit(patch):
    finish = ActiveRun._finish

    def finish_and_tell(self, tracked):
        finish(self, tracked)
        self._deliver(tracked, tracked.result(None))

    patch.setattr(ActiveRun, "_finish", finish_and_tell)


def checksums_unchecked(patch):
    patch.setattr(activations.xxhash, "xxh3_64_hexdigest", lambda _: "")


def records_trusted_whatever_their_tokens(patch):
    patch.setattr(span_index, "common_prefix", lambda recorded, tokens: min(len(recorded), len(tokens)))


def recurrent_state_cut_back(patch):
    for module in (recovery, sequences):
        patch.setattr(module, "cut", lambda kind, filled, length, atomic=0: 0 if length < atomic else length)
    patch.setattr(World, "cache_kind", lambda _: CacheKind.STATE)
    often(patch, faults.damage_activations)


def blocks_kept_beyond_a_smaller_pool(patch):
    reset = BlockManager.reset

    def losing_nothing(self, *sizes):
        reset(self, *sizes)
        return set()

    patch.setattr(BlockManager, "reset", losing_nothing)
    patch.setattr(World, "num_blocks", lambda self: self.rng.randint(8, 30))
    often(patch, faults.kill_stage)


def a_partly_filled_block_shared(patch):
    patch.setattr(BlockManager, "num_shared", lambda self, length: blocks_for(length) if self.sharing else 0)


def placeholders_given_the_wrong_token(patch):
    answer = Stage._answer

    def wrong(self, started, output):
        result = answer(self, started, output)
        for span in started.spans:
            started.sequences[span.key].following = span.tokens[-1]
        return result

    patch.setattr(Stage, "_answer", wrong)


def slots_kept_beyond_a_smaller_pool(patch):
    reset = BlockManager.reset
    patch.setattr(BlockManager, "reset", lambda self, blocks, slots, max_idle: reset(self, blocks))
    patch.setattr(World, "cache_kind", lambda _: CacheKind.STATE)
    often(patch, faults.kill_stage)


def blocks_still_trusted_after_a_fault(patch):
    reset = BlockPool.reset

    def forgetful(self, *sizes):
        holders = {block: stages for block, stages in self._holders.items() if self.references(block)}
        reset(self, *sizes)
        self._holders = holders

    patch.setattr(BlockPool, "reset", forgetful)


def a_hit_across_salts(patch):
    patch.setattr(request_state, "root_name", lambda adapter, salt, *others: root_name(*others))


def an_evicted_block_still_held(patch):
    discard = BlockPool._discard

    def keeping(self, block):
        holders = self.holders(block)
        discard(self, block)
        self._holders[block] = holders

    patch.setattr(BlockPool, "_discard", keeping)


def a_released_window_resumed(patch):
    patch.setattr(WindowManager, "can_resume", lambda *_: True)
    patch.setattr(World, "cache_kind", lambda _: CacheKind.POSITIONS)
    patch.setattr(world, "WINDOWS", [5])
    often(patch, faults.damage_activations)


def a_sink_released(patch):
    patch.setattr(world, "WITH_SINK_WINDOWS", 1)
    opened = WindowManager.open
    patch.setattr(WindowManager, "open", lambda self, key, window: opened(self, key, window._replace(sink=0)))


def a_hit_across_windows(patch):
    patch.setattr(world, "WITH_SINK_WINDOWS", 1)
    patch.setattr(request_state, "root_name", lambda *determinants: root_name(*determinants[:4]))


def a_successor_trusts_blocks_that_it_never_filled(patch):
    often(patch, faults.drain_node)
    patch.setattr(Round, "_note_filled", lambda self, opened, _: self._filled.update(opened.blocks))


@pytest.mark.parametrize(
    "plant",
    [
        no_fence,
        results_told_before_their_commit,
        checksums_unchecked,
        records_trusted_whatever_their_tokens,
        recurrent_state_cut_back,
        blocks_kept_beyond_a_smaller_pool,
        a_partly_filled_block_shared,
        placeholders_given_the_wrong_token,
        slots_kept_beyond_a_smaller_pool,
        blocks_still_trusted_after_a_fault,
        a_hit_across_salts,
        an_evicted_block_still_held,
        a_released_window_resumed,
        a_sink_released,
        a_hit_across_windows,
        a_successor_trusts_blocks_that_it_never_filled,
    ],
)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(ViolationError):
        for seed in range(300):
            World(seed).run()
