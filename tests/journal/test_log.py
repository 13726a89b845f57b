import asyncio

import pytest

from rayresume.core.request import Output, Result
from rayresume.errors import JournalError, OwnershipError, StoreError, UsageError
from rayresume.journal.format import RUN, DamagedError, encode_run, finish_record, numbered, seal
from rayresume.journal.log import Log
from rayresume.journal.ownership import RunFinder
from rayresume.journal.reader import read_state
from rayresume.journal.salvage import salvage
from rayresume.journal.view import RunView
from rayresume.storage.retry import Retrier
from tests.simulation.clock import Loop
from tests.simulation.store import FakeStore

IDENTITY = {"model": "digest", "inputs": "digest", "options": {"top_k": 5}}


@pytest.fixture
def store():
    return FakeStore()


def simulated(test):
    def run(store):
        with asyncio.Runner(loop_factory=lambda: Loop(lambda _: (0.001, 0.001))) as runner:
            runner.run(test(store))

    return run


def finder(**changes):
    return RunFinder(IDENTITY | changes, {"model": "first-model", "total": 1000}, Retrier(5))


async def claimed(store, **how):
    return await finder().claim(await finder().named(store), {"pid": 1, "host": "here"}, take_over=True, **how)


def admit(number):
    return {"type": "admit", "request": number, "id": number, "prompt": [1], "options": {}, "error": None}


def tokens(number, offset, ids):
    return {
        "type": "tokens",
        "request": number,
        "sequence": 0,
        "offset": offset,
        "ids": ids,
        "scores": [],
        "finish": None,
    }


def finish(number):
    return finish_record(number, Result(number, [1], [Output("", [number], "length")]))


@simulated
async def test_a_claim_fences_the_driver_before_it_even_after_compactions(store):
    old = await claimed(store)
    new = await claimed(store)
    for number in range(2):
        await new.commit([admit(number)])
        await new.compact()
    with pytest.raises(OwnershipError, match="taken over"):
        await old.commit([admit(0)])


@simulated
async def test_a_claim_in_the_place_of_a_compacted_entry_is_void(store):
    old = await claimed(store)
    new = Log(store, old.run_id, "new", Retrier(5))
    append = new._append

    async def overtaken(records):  # between the new driver's reading and its claim
        new._append = append
        await old.commit([admit(0)])
        await old.compact()
        return await append(records)

    new._append = overtaken
    await new.claim({})
    assert (new.state.number, list(new.state.live)) == (2, [0])
    with pytest.raises(OwnershipError):
        await old.commit([admit(1)])


@simulated
async def test_of_two_drivers_that_start_together_one_is_refused(store):
    runs = [await finder().named(store) for _ in range(2)]
    await finder().claim(runs[0], {})
    with pytest.raises(OwnershipError, match="just taken"):
        await finder().claim(runs[1], {})


@simulated
async def test_a_resume_reads_the_live_requests_and_not_the_history(store):
    log = await claimed(store)
    await log.commit([admit(0)])
    for number in range(1, 700):
        await log.commit([admit(number), finish(number), tokens(0, number - 1, [7])])
        if log.is_long:
            await log.compact()
    read = []
    get = store.get
    store.get = lambda key: read.append(key) or get(key)

    state = read_state(store, log.run_id)

    assert (state.done, state.live[0].sequences[0]["ids"]) == (699, [7] * 699)
    assert len(read) <= Log.MAX_ENTRIES + 1 and not [key for key in read if key.startswith("results")]
    assert len(store.list("log")) <= Log.MAX_ENTRIES + 1 and len(store.list("snapshots")) == 1
    assert [result.id for result in RunView(store).results()] == list(range(1, 700))


@simulated
async def test_results_expire_if_asked(store):
    log = await claimed(store, retain=3600)
    for number in range(3):
        log.state.results = [[at, when - 2000] for at, when in log.state.results]
        await log.commit([admit(number), finish(number)])
        await log.compact()
    assert [result.id for result in RunView(store).results()] == [1, 2] and len(store.list("results")) == 2


@pytest.mark.parametrize(
    ("key", "kept", "redone"),
    [(("log", 5), [0, 1, 2, 4], {3}), (("snapshots", 3), [0, 1, 2, 3, 4], set()), (("results", 3), [3, 4], {0, 1, 2})],
)
@pytest.mark.parametrize("harm", [lambda data: data.replace(b"0", b"1", 1), lambda data: data[:-9], None])
def test_damage_is_named_and_what_is_sound_is_salvaged(store, key, kept, redone, harm):
    async def write(store):
        log = await claimed(store)
        for records in [[admit(n), finish(n)] for n in range(3)]:
            await log.commit(records)
        await log.compact()
        for records in ([admit(3)], [finish(3)], [admit(4), finish(4)]):
            await log.commit(records)

    simulated(write)(store)
    name = numbered(*key)
    data = store.objects.pop(name)
    if harm:
        store.objects[name] = harm(data)
    named = numbered("log", 1) if key[0] == "snapshots" and not harm else name  # a lost snapshot leaves a gap

    with pytest.raises(DamagedError, match=f"{named}.*rayresume salvage"):
        RunView(store).results()
    salvage(store)

    assert [result.id for result in RunView(store).results()] == kept
    state = read_state(store, RunView(store)._fields["id"])
    assert {n for n in range(5) if state.wants(n) or n in state.live} == redone and state.done == len(kept)


@pytest.mark.parametrize("compacts", [False, True])
def test_a_salvage_keeps_the_last_failure_and_none_that_is_being_retried(store, compacts):
    def failed(number, error):
        return [admit(number), finish(number) | {"error": error}]

    async def write(store):
        log = await claimed(store)
        retry = {"type": "input", "digest": "new", "total": 3, "batch": None, "redo": [0, 1, 2]}
        for records in [*(failed(n, "first") for n in range(3)), [retry], failed(0, "second"), [admit(1)]]:
            await log.commit(records)
            if compacts:
                await log.compact()

    simulated(write)(store)
    salvage(store)
    assert [(result.id, result.error) for result in RunView(store).results()] == [(0, "second")]
    state = read_state(store, RunView(store)._fields["id"])
    assert (state.failed, list(state.live), state.redo) == (1, [1], {2})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "other"}, r"model \(it was first-model"),
        ({"inputs": "other"}, "Changed: inputs"),
        ({"options": {"top_k": 6}}, r"top_k \(it was 5, now 6\)"),
        ({"options": {"top_k": 5, "seed": 1}}, r"seed \(it was the default, now 1\)"),
    ],
)
def test_another_call_is_refused_by_what_changed(store, change, message):
    async def resume(store):
        await finder().named(store)
        with pytest.raises(UsageError, match=message):
            await finder(**change).named(store)

    simulated(resume)(store)


@simulated
async def test_a_folder_with_other_things_where_a_run_would_go_is_left_alone(store):
    store.put("results/thesis.pdf", b"")
    with pytest.raises(UsageError, match=r"thesis\.pdf but no run\.json"):
        await finder().named(store)
    assert list(store.objects) == ["results/thesis.pdf"]


@simulated
async def test_a_store_that_is_down_is_never_an_empty_one(store):
    await claimed(store)
    store.condition = "down"
    with pytest.raises(StoreError, match="Gave up on the store"):
        await finder().named(store)


@simulated
async def test_what_a_later_release_wrote_is_ignored_or_refused(store):
    log = await claimed(store)
    await log.commit([admit(0) | {"novelty": 1}])
    assert list(read_state(store, log.run_id).live) == [0]

    header = {"run": log.run_id, "number": 2, "previous": log.state.checksum}
    store.put(numbered("log", 2), seal(header, [{"type": "novelty"}])[0])
    with pytest.raises(JournalError, match="'novelty', from a later release"):
        read_state(store, log.run_id)
    store.put(RUN, encode_run({"format": 2}))
    with pytest.raises(JournalError, match="format 2"):
        RunView(store)
