import logging
from collections import Counter

import pytest

from rayresume.core import recovery
from rayresume.core.block_manager import BlockManager, blocks_for
from rayresume.engine.run import ActiveRun
from rayresume.journal import activations, catalog
from rayresume.worker import stage
from rayresume.worker.stage import Stage
from tests.simulation.faults import FAULTS
from tests.simulation.store import FakeStore
from tests.simulation.world import ViolationError, World


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "rayresume")


def test_the_invariants_hold_and_the_work_finishes():
    fired = Counter()
    for seed in range(200):
        try:
            fired += World(seed).run().fired
        except ViolationError as error:
            pytest.fail(f"python -m tests.simulation 1 --first {seed}\n{error}")

    faults = {fault.__name__ for fault in FAULTS} | {"reply lost", "late write", "zombie stage", "poison", "salvage"}
    faults |= {"death with steps ahead", "two steps in flight", "set aside for its size", "set aside for its crashes"}
    faults |= {f"store {condition}" for condition in ("down", "frozen", "full")}
    assert not {name for name in faults if fired[name] < 3}


def test_a_seed_tells_the_same_story_each_time():
    def story(seed):
        world = World(seed).run()
        return world.story, world.ended, sorted(world.store.objects)

    stories = [story(seed) for seed in range(8)]
    assert stories == [story(seed) for seed in range(8)] and any(events for events, *_ in stories)


def no_fence(patch):
    create = FakeStore.create
    patch.setattr(FakeStore, "create", lambda self, key, data: create(self, key, data) or key.startswith("log"))


def results_told_before_their_commit(patch):
    finish = ActiveRun._finish
    patch.setattr(ActiveRun, "_finish", lambda self, entry: (finish(self, entry), self._deliver(entry, entry.result())))


def checksums_unchecked(patch):
    patch.setattr(activations.xxhash, "xxh3_64_hexdigest", lambda _: "")


def records_trusted_whatever_their_tokens(patch):
    patch.setattr(catalog, "common_prefix", lambda recorded, tokens: min(len(recorded), len(tokens)))


def recurrent_state_cut_back(patch):
    for module in (recovery, stage):
        patch.setattr(module, "cut", lambda kind, filled, length, atomic=0: 0 if length < atomic else length)


def blocks_kept_beyond_a_smaller_pool(patch):
    resize = BlockManager.resize
    patch.setattr(BlockManager, "resize", lambda self, *sizes: resize(self, *sizes) and set())


def a_partly_filled_block_shared(patch):
    patch.setattr(BlockManager, "_num_shared", lambda self, length: blocks_for(length) * self.sharing)


def placeholders_given_the_wrong_token(patch):
    answer = Stage._answer

    def wrong(self, started, output):
        result = answer(self, started, output)
        for span in started.spans:
            started.sequences[span.key].next_token = span.tokens[-1]
        return result

    patch.setattr(Stage, "_answer", wrong)


def slots_kept_beyond_a_smaller_pool(patch):
    resize = BlockManager.resize
    patch.setattr(BlockManager, "resize", lambda self, blocks, slots: resize(self, blocks))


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
    ],
)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(ViolationError):
        for seed in range(1500):
            World(seed).run()
