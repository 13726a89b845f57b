from hypothesis import given
from hypothesis import strategies as st

from rayresume.core.runner import BLOCK_SIZE, blocks_for
from rayresume.worker.pages import Pages

KEYS, LENGTHS = st.integers(0, 3), st.integers(0, 50)


@given(st.lists(st.tuples(st.sampled_from(["write", "write", "fork", "free"]), KEYS, KEYS, LENGTHS, LENGTHS)))
def test_no_sequence_sees_another_ones_writes_and_no_page_leaks(steps):
    memory, written, tables = {}, {}, {}
    pages = Pages(1000, lambda source, target: memory.update({target: dict(memory[source])}))
    for number, (action, key, other, length, count) in enumerate(steps):
        if action == "write":
            start = min(length, len(written.get(key, [])))
            tables[key] = list(pages.claim(key, start, start + count + 1))
            written[key] = written.get(key, [])[:start] + [number] * (count + 1)
            for at in range(start, start + count + 1):
                memory.setdefault(tables[key][at // BLOCK_SIZE], {})[at % BLOCK_SIZE] = number
        elif action == "fork" and key not in written and other in written:
            written[key] = written[other][:length]
            tables[key] = tables[other][: blocks_for(len(written[key]))]
            pages.fork(key, other, len(written[key]))
        elif action == "free":
            pages.free(key)
            written.pop(key, None)
            tables.pop(key, None)
        for each, values in written.items():
            assert [memory[tables[each][at // BLOCK_SIZE]][at % BLOCK_SIZE] for at in range(len(values))] == values
        assert pages.used == len({page for table in tables.values() for page in table})
