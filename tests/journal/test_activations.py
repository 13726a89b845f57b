import asyncio

import numpy as np
import pytest
import safetensors.numpy

from rayresume.core.messages import Origin, RunRef
from rayresume.journal import activations
from rayresume.journal.activations import History, SpanLabel, read_rows
from rayresume.journal.catalog import ActivationIndex
from rayresume.journal.recorder import ActivationRecorder
from tests.simulation.store import FakeStore

RUN, BOUNDARY, TOKENS = RunRef("id", "url"), "decoder-002", list(range(100, 140))


def rows(request, start, stop):
    return np.repeat(np.arange(start, stop, dtype=np.uint8)[:, None] + request, 64, axis=1)


def record(recorder, request, start, stop, tokens=TOKENS):
    label = SpanLabel(request, 0, start, tokens[start:stop], History("salt", BOUNDARY).before(tokens, start))
    piece = (Origin(RUN, request, ""), request, start, tokens[start:stop], 0)
    recorder.add(rows(request, start, stop), [piece], lambda *_: label)


@pytest.fixture
def store():
    return FakeStore()


@pytest.fixture
def recorder(store):
    return ActivationRecorder(BOUNDARY, "writer", lambda _: store)


def catalog_of(store):
    asyncio.run((catalog := ActivationIndex(store, "driver")).refresh())
    return catalog


def found(catalog, tokens=TOKENS, salt="salt", request=0):
    return [(read.start, read.stop) for read in catalog.find(BOUNDARY, request, salt, tokens)]


def test_a_span_counts_only_as_far_as_its_history_and_tokens_match(store, recorder):
    for start, stop in ((0, 10), (10, 11), (11, 20), (25, 30)):
        record(recorder, 0, start, stop)
    recorder.flush()
    catalog = catalog_of(store)

    assert found(catalog) == [(0, 20), (25, 30)]
    assert found(catalog, [*TOKENS[:15], 0, *TOKENS[16:]]) == [(0, 15)]
    assert found(catalog, salt="other weights") == found(catalog, request=1) == []
    (data,) = store.objects.values()
    assert np.array_equal(safetensors.numpy.load(data)["rows"][:20], rows(0, 0, 20))


def test_another_version_is_a_miss(store, recorder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(activations, "VERSION", "later")
        record(recorder, 0, 0, 10)
        recorder.flush()
    assert store.objects and found(catalog_of(store)) == []


def test_no_flipped_bit_gives_other_rows(store, recorder):
    record(recorder, 0, 0, 2)
    recorder.flush()
    ((name, data),) = store.objects.items()
    for at in range(len(data)):
        store.objects[name] = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        for extent, start, stop in catalog_of(store).find(BOUNDARY, 0, "salt", TOKENS):
            try:
                (part,) = read_rows(store, [extent])
            except ValueError:
                continue
            assert np.array_equal(part[start - extent.start : stop - extent.start], rows(0, start, stop))


def test_while_the_store_is_down_rows_wait_up_to_a_bound_and_then_drop(store, recorder):
    recorder.MAX_BYTES, store.condition = 3000, "down"
    for position in range(40):
        record(recorder, 0, position, position + 1)
        recorder.flush()
    store.condition = None
    recorder.flush()

    assert sum(store.list().values()) <= 3000 + 400
    assert 0 < len(reads := found(catalog_of(store))) < 40 and reads[0] == (0, 1)


def test_finished_requests_are_deleted_and_a_long_one_does_not_pin_them(store, recorder):
    for start in range(0, 40, 10):
        for request in range(8):
            record(recorder, request, start, start + 10)
        recorder.flush()
    catalog, before = catalog_of(store), sum(store.list().values())

    asyncio.run(catalog.sweep(lambda request: request > 3, is_catching_up=lambda: False))
    assert sum(store.list().values()) == before  # half is live
    asyncio.run(catalog.sweep(lambda request: request > 0, is_catching_up=lambda: True))
    assert len(store.objects) == 5  # a replay may be reading the old ones
    asyncio.run(catalog.sweep(lambda request: request > 0, is_catching_up=lambda: False))
    assert len(store.objects) == 1 and sum(store.list().values()) < before / 7
    extents = [read.extent for read in catalog_of(store).find(BOUNDARY, 0, "salt", TOKENS)]
    assert np.array_equal(np.concatenate(read_rows(store, extents)), rows(0, 0, 40))
    asyncio.run(catalog.sweep(lambda request: True, is_catching_up=lambda: False))
    assert not store.objects
