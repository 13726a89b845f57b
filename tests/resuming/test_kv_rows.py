"""A KV cache that is described by its rows, in a decoding loop that does anything to it."""

import copy
import itertools
import random
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import torch
from transformers.cache_utils import DynamicLayer

from rayresume.resumable import policy, saver
from rayresume.resumable.snapshot import Snapshot
from tests.resuming.interrupting import Interrupted, assert_same, interrupt, on_call, records, resume, run, throw
from tests.resuming.networks import Decoder, decode

pytestmark = pytest.mark.usefixtures("as_a_larger_model")

EDITS = {
    "a row is changed in place": lambda layer: layer.keys[1, 1, 0].add_(1),
    "a row is changed unseen": lambda layer: layer.values.data[0, 1, -1].add_(1),
    "the keys are rewritten": lambda layer: setattr(layer, "keys", layer.keys + 1),
    "the keys are copied": lambda layer: setattr(layer, "keys", layer.keys.clone()),
    "the keys get other strides": lambda layer: setattr(layer, "keys", layer.keys.mT.contiguous().mT),
    "the keys get another type": lambda layer: setattr(layer, "keys", layer.keys.double()),
    "the keys get an attribute": lambda layer: setattr(layer.keys, "note", 1),
    "the keys are broadcast": lambda layer: setattr(layer, "keys", layer.keys[:1].expand_as(layer.keys)),
    "rows are added unseen": lambda layer: [
        setattr(each, "data", torch.cat([each, each], -2)) for each in (layer.keys, layer.values)
    ],
    "it is cropped": lambda layer: layer.crop(-1),
    "it is reordered": lambda layer: layer.reorder_cache(torch.tensor([1, 0])),
    "it is reset": DynamicLayer.reset,
    "it gets an attribute": lambda layer: setattr(layer, "note", layer.get_seq_length()),
}


def edit_by(edits, step, layers):
    if step in edits and layers[1].get_seq_length():
        EDITS[edits[step]](layers[1])


class Editing(Decoder):
    inside = ()

    def forward(self, tokens, layers):
        output = super().forward(tokens, layers)
        edit_by(self.inside, int(tokens[0, 0]), layers)
        return output


def edited(model, between=(), inside=()):
    """Each of the two maps steps to the edits that the second layer gets."""
    model.inside = inside
    return decode(model, 8, between=partial(edit_by, between))


def by_rows(directory):
    return len(list(directory.glob("calls/kv*")))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("stop_at", ["embedding", "head"], ids=["before the cache grows", "after"])
def test_a_loop_of_your_own_resumes(stop_at, mode, tmp_path):
    assert resume(Decoder, decode, tmp_path, (stop_at, 4), mode=mode, keep=True).count("") == 2
    assert by_rows(tmp_path) == 5


@pytest.mark.parametrize("steps", [[3], range(8)], ids=["once", "each time"])
@pytest.mark.parametrize("where", ["between", "inside"])
@pytest.mark.parametrize("edit", EDITS)
def test_edits_cost_two_steps_at_most(edit, where, steps, tmp_path):
    """One shows that rows can't be trusted, and another may show the same of whole tensors' digests."""
    work = partial(edited, **{where: dict.fromkeys(steps, edit)})
    assert resume(Editing, work, tmp_path, ("embedding", 7)).count("") <= 1 + 2


def test_an_edit_that_follows_the_check_gets_no_stale_output(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "MAX_UNVERIFIED_SECONDS", 0)
    run(Decoder, decode, tmp_path, keep=True)
    run(Decoder, partial(decode, steps=3), tmp_path)  # Its clean exit removes the records that it has used.
    work = partial(decode, between=partial(edit_by, {3: "a row is changed unseen"}))
    assert_same(run(Decoder, work, tmp_path)[0], run(Decoder, work)[0])


@pytest.mark.parametrize("seed", range(40))
def test_other_edits_and_another_pace_get_no_stale_output(seed, tmp_path, monkeypatch):
    def edits():
        return {chance.randrange(1, 8): chance.choice(list(EDITS)) for _ in range(chance.randrange(3))}

    chance = random.Random(seed)
    monkeypatch.setattr(policy.RecordingPolicy, "follows_quick_pass", lambda _: chance.random() < 0.8)
    inside = edits()
    mode = chance.choice([torch.no_grad, torch.inference_mode])
    for _ in range(3):
        work = partial(edited, between=edits(), inside=inside)
        interrupt(Editing, lambda model, work=work: (work(model), throw()), tmp_path, mode=mode)
        assert_same(run(Editing, work, tmp_path, mode=mode, keep=True)[0], run(Editing, work, mode=mode)[0])


@pytest.mark.parametrize("was_quick", [False, True])
def test_records_are_found_whatever_the_pace_was(was_quick, tmp_path, monkeypatch):
    monkeypatch.setattr(policy.RecordingPolicy, "follows_quick_pass", lambda _: was_quick)
    interrupt(Decoder, decode, tmp_path, stop_at=("embedding", 5))
    assert by_rows(tmp_path) == 4 * was_quick
    monkeypatch.setattr(policy.RecordingPolicy, "follows_quick_pass", lambda _: not was_quick)
    actual, started = run(Decoder, decode, tmp_path)
    assert started.count("") == 1 and records(tmp_path) == []
    assert_same(actual, run(Decoder, decode)[0])


@pytest.mark.parametrize("was_quick", [False, True])
def test_a_retry_at_another_pace_finds_the_calls_inside_the_failed_pass(was_quick, tmp_path, monkeypatch):
    def retried(model):
        on_call(model.head, lambda: next(calls) == 1 and throw())
        with suppress(Interrupted):
            decode(model, 2)
        return decode(model, 2)

    calls = itertools.count()
    pace = iter([False, was_quick, False, not was_quick])
    monkeypatch.setattr(policy.RecordingPolicy, "follows_quick_pass", lambda _: next(pace))
    monkeypatch.setattr(policy.RecordingPolicy, "watches", lambda *_: True)
    actual, started = run(Decoder, retried, tmp_path)
    assert (started.count(""), started.count("embedding")) == (4, 3)
    assert_same(actual, run(Decoder, partial(decode, steps=2))[0])


def test_once_all_is_resumed_a_pass_is_described_by_rows_only(tmp_path, monkeypatch):
    monkeypatch.setattr(policy.RecordingPolicy, "follows_quick_pass", lambda _: False)
    interrupt(Decoder, decode, tmp_path, stop_at=("embedding", 3))
    monkeypatch.setattr(policy.RecordingPolicy, "follows_quick_pass", lambda _: True)
    with mock.patch.object(Snapshot, "pass_digest", autospec=True, side_effect=Snapshot.pass_digest) as described:
        run(Decoder, decode, tmp_path)
    assert [call.args[0].kv is None for call in described.call_args_list].count(True) == 3


def test_equal_passes_that_draw_numbers_keep_their_order_at_any_pace(tmp_path, monkeypatch):
    def repeated(model):
        model.head = torch.nn.Dropout()
        _, layers = decode(Decoder(), 2)
        return [model(torch.tensor([[1], [2]]), copy.deepcopy(layers)) for _ in range(7)]

    pace = iter([False, False, True, False, True, False, False] + [True] * 7)
    monkeypatch.setattr(policy.RecordingPolicy, "follows_quick_pass", lambda _: next(pace))
    actual, _ = run(Decoder, repeated, tmp_path, keep=True)
    again, started = run(Decoder, repeated, tmp_path)
    assert started == [] and by_rows(tmp_path) == 0 and not torch.equal(*actual[:2])
    assert_same(again, run(Decoder, repeated)[0])


def test_an_edit_that_the_script_undoes_after_the_pass_is_part_of_the_pass(tmp_path):
    def work(model):
        model.inside = {3: "a row is changed in place"}
        return decode(model, between=lambda step, layers: step == 4 and layers[1].keys[1, 1, 0].sub_(1))

    resume(Editing, work, tmp_path, ("embedding", 5))


class Exposing(Decoder):
    def forward(self, tokens, layers):
        return super().forward(tokens, layers), layers[0].keys[0]


def test_an_output_that_is_a_view_of_the_cache_stays_one(tmp_path):
    def work(model):
        outputs, layers = decode(model)
        return outputs[-1][1].data_ptr() == layers[0].keys.data_ptr()

    run(Exposing, work, tmp_path, keep=True)
    is_a_view, started = run(Exposing, work, tmp_path)
    assert is_a_view and started.count("") == 1


class Erasing(Decoder):
    def forward(self, tokens, layers, scratch):
        scratch.zero_()
        return super().forward(tokens, layers)


@pytest.mark.parametrize("first", [torch.clone, torch.detach], ids=["a copy first", "a view first"])
def test_an_argument_that_is_a_view_of_the_cache_is_told_from_a_copy(first, tmp_path):
    def work(model, make):
        layer = DynamicLayer()
        layer.update(torch.ones(1, 2, 3, 4), torch.ones(1, 2, 3, 3, dtype=torch.int8))
        return model(torch.tensor([[1]]), [layer], make(layer.keys))

    run(Erasing, partial(work, make=first), tmp_path, keep=True)
    for make in (torch.detach, torch.clone):
        job = partial(work, make=make)
        assert_same(run(Erasing, job, tmp_path, keep=True)[0], run(Erasing, job)[0])


class Ignoring(Decoder):
    def forward(self, tokens, layers, _):
        return super().forward(tokens, layers)


def test_calls_that_are_handed_a_view_of_the_cache_are_recorded_after_the_first(tmp_path):
    def work(model):
        return decode(lambda tokens, layers: model(tokens, layers, layers[0].keys))

    assert resume(Ignoring, work, tmp_path, ("embedding", 5)).count("") == 2


class Reading(Decoder):
    def forward(self, layer):
        return layer.keys.sum()


def test_a_cache_that_is_only_read_keeps_its_tensors(tmp_path):
    def work(model):
        layer = DynamicLayer()
        keys, _ = layer.update(torch.ones(1, 2, 3, 4), torch.ones(1, 2, 3, 4))
        return model(layer), layer.keys is keys

    run(Reading, work, tmp_path, keep=True)
    assert run(Reading, work, tmp_path, keep=True) == ((24, True), []) and by_rows(tmp_path) == 1
