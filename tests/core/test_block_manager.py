import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.kv_cache.block_manager import BlockManager

KEYS = st.integers(0, 3)
LENGTHS = st.integers(0, 50)
ACTIONS = st.sampled_from(["write", "write", "fork", "free"])


@given(st.booleans(), st.lists(st.tuples(ACTIONS, KEYS, KEYS, LENGTHS)))
def test_no_sequence_sees_another_ones_writes_and_no_block_leaks(sharing, steps):
    blocks = BlockManager(1000, sharing=sharing)
    memory = {}  # what a stage would hold, by block and offset
    written = {}  # what each sequence should read back, by key

    def slot(key, position):
        return blocks.tables[key][position // BLOCK_SIZE], position % BLOCK_SIZE

    for number, (action, key, other, length) in enumerate(steps):
        free = blocks.num_free
        if action == "write":
            start = len(written.setdefault(key, []))
            needed = blocks.num_needed(key, start + length)
            assert len(blocks.allocate(key, start + length)) == needed == free - blocks.num_free
            written[key] += [number] * length
            memory |= {slot(key, at): number for at in range(start, start + length)}
        elif action == "fork" and key not in written and other in written:
            written[key] = written[other][:length]
            length = len(written[key])
            needed = blocks.num_needed(key, length, forked_at=length)
            blocks.fork(key, other, length)
            blocks.allocate(key, length)
            given, ((copies, _), _) = blocks.plan_copies(key, other, length)
            assert given == length and len(copies) == needed == free - blocks.num_free
            assert len(copies) <= 1 or not sharing
            memory |= {(new, at): memory.get((old, at)) for old, new in copies for at in range(BLOCK_SIZE)}
        elif action == "free" and key in written:
            blocks.free(key)
            del written[key]
        for reader, values in written.items():
            assert [memory[slot(reader, at)] for at in range(len(values))] == values
        assert 1000 - blocks.num_free == len({block for table in blocks.tables.values() for block in table})
    for key in written:
        blocks.free(key)
    blocks.pool.check_no_leaks()


def test_a_full_pool_refuses_and_changes_nothing():
    blocks = BlockManager(3)
    blocks.allocate(0, 2 * BLOCK_SIZE)
    with pytest.raises(MemoryError):
        blocks.allocate(1, BLOCK_SIZE + 1)
    assert (blocks.num_free, list(blocks.tables)) == (1, [0])
    assert blocks.allocate(1, BLOCK_SIZE) == [2] and blocks.num_free == 0


def test_freed_blocks_are_used_before_untouched_ones():
    blocks = BlockManager(100)
    first = blocks.allocate(0, 40)
    blocks.allocate(1, 1)
    blocks.free(0)
    assert blocks.allocate(2, 60) == [*first, 4]


def test_a_copy_never_lands_in_a_shared_block():
    blocks = BlockManager(100)
    blocks.allocate(0, 40)
    for child, parent, length in ((1, 0, 20), (2, 1, 35)):
        blocks.fork(child, parent, length)
        blocks.allocate(child, 40)
    assert blocks.plan_copies(2, 0, 20) == (BLOCK_SIZE, ([[], []], (0, 2)))  # its second block is also sequence 1's
    blocks.free(1)
    assert blocks.plan_copies(2, 0, 20) == (20, ([[(1, 3)], []], (0, 2)))


def test_a_smaller_pool_names_the_sequences_outside_it_and_never_hands_their_blocks_out():
    blocks = BlockManager(10)
    for key in range(4):
        blocks.allocate(key, 2 * BLOCK_SIZE)
    blocks.free(3)
    assert blocks.reset(5) == {2}
    blocks.free(2)
    assert blocks.allocate(4, 1) == [4] and blocks.num_free == 0
    assert blocks.reset(7) == set() and blocks.allocate(4, 3 * BLOCK_SIZE) == [5, 6]


def test_a_sequence_gets_the_lowest_free_slot_while_there_is_one():
    blocks = BlockManager(100, num_slots=3)
    for key in range(3):
        blocks.allocate(key, 1)
    with pytest.raises(MemoryError, match="slots"):
        blocks.fork(3, 0, 1)
    for key in (2, 0):
        blocks.free(key)
    blocks.fork(3, 1, 1)
    assert blocks.slots == {1: 1, 3: 0} and blocks.reset(100, num_slots=1) == {1}


def test_a_leak_is_found():
    blocks = BlockManager(10)
    blocks.allocate(0, 20)
    with pytest.raises(AssertionError, match="2 are not free"):
        blocks.pool.check_no_leaks()
