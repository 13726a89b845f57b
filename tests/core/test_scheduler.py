"""The scheduler alone. The test plays the stages, so it decides when each answer comes."""

from dataclasses import replace

import pytest

from rayresume.core.messages import PLACEHOLDER, Extend, Fork, Free, Open, StepOutput
from rayresume.core.options import Options
from rayresume.core.prompt import Prompt
from rayresume.core.request_state import RequestListener, RequestState, RequestStatus
from rayresume.core.runner import CacheKind, RunnerInfo, Sample
from rayresume.core.sched.crashes import ISOLATE_AFTER, CrashTracker
from rayresume.core.sched.scheduler import MAX_PLACEHOLDERS, Scheduler

EOS = 9
RUNNER = RunnerInfo(weight_bytes=0, num_blocks=100, block_bytes=1024, dtype="float32", exact=True)


def scheduler_of(stages=1, num_blocks=100, max_sequences=8):
    scheduler = Scheduler([range(i, i + 1) for i in range(stages)], max_sequences, 64)
    scheduler.end_recovery([replace(RUNNER, num_blocks=num_blocks)] * stages, [{}] * stages)
    return scheduler


def add(scheduler, prompt_length=3, after=0, **options):
    request = RequestState(
        Prompt.of([1] * prompt_length), Options(**{"max_new_tokens": 50, "eos_token_id": EOS} | options)
    )
    scheduler.add(request, RequestListener(), after=after)
    return request


def answer(scheduler, batch, token=5, **details):
    keys = [key for key, _, _, samples, _ in batch.pieces if samples]
    samples = dict.fromkeys(keys, Sample([token], **details)) if details else {}
    scheduler.update(batch, StepOutput(dict.fromkeys(keys, token), samples))


def all_batches(scheduler):
    return list(iter(scheduler.schedule, None))


def contents(batch):
    return [(start, tokens) for _, start, tokens, _, _ in batch.pieces]


def test_positions_are_scheduled_before_their_tokens_are_known_and_steps_carry_only_what_is_new():
    scheduler = scheduler_of()
    request = add(scheduler, 16)
    first, *ahead = all_batches(scheduler)
    key = request.sequences[0].key
    assert [type(op) for op in first.ops] == [Open] and contents(first) == [(0, [1] * 16)]
    assert [contents(batch) for batch in ahead] == [[(16 + n, PLACEHOLDER)] for n in range(MAX_PLACEHOLDERS)]
    assert (ahead[0].ops, ahead[0].depends_on) == ([Extend(key, [1])], {first.number})

    answer(scheduler, first)
    (later,) = all_batches(scheduler)
    assert (later.ops, contents(later)) == ([], [(16 + MAX_PLACEHOLDERS, PLACEHOLDER)])


def test_the_token_after_a_stop_is_dropped_and_none_is_scheduled_past_the_limit():
    scheduler = scheduler_of()
    stopping = add(scheduler)
    limited = add(scheduler, max_new_tokens=1)
    first, *ahead = all_batches(scheduler)
    assert [seq.request for seq in ahead[0].sequences] == [stopping]
    answer(scheduler, first, EOS)
    for batch in ahead:
        answer(scheduler, batch)
    assert [request.outputs()[0].token_ids for request in (stopping, limited)] == [[EOS], [EOS]]
    (last,) = all_batches(scheduler)
    assert [type(op) for op in last.ops] == [Free, Free] and scheduler.caches.blocks.num_free == 100


@pytest.mark.parametrize("stages", [2, 4])
def test_with_enough_sequences_a_batch_waits_only_for_the_one_a_whole_round_before_it(stages):
    scheduler = scheduler_of(stages)
    for _ in range(8):
        add(scheduler)
    in_flight = [scheduler.schedule() for _ in range(stages)]
    for _ in range(20):
        batch = scheduler.schedule()
        in_flight.append(batch)
        assert len(batch.pieces) == 8 // stages and batch.depends_on == {batch.number - stages}
        answer(scheduler, in_flight.pop(0))


def test_a_new_request_is_not_held_up_by_one_that_runs_ahead():
    scheduler = scheduler_of(stages=2)
    add(scheduler)
    first, *_ = all_batches(scheduler)
    late = add(scheduler)
    answer(scheduler, first)
    assert [seq.request for seq in scheduler.schedule().sequences] == [late]


def test_a_placeholder_preempts_nobody_but_a_known_token_does():
    scheduler = scheduler_of(num_blocks=2)
    old = add(scheduler, 16)
    young = add(scheduler)
    first, *ahead = all_batches(scheduler)
    assert {seq.request for batch in ahead for seq in batch.sequences} == {young}

    answer(scheduler, first)
    assert contents(scheduler.schedule()) == [(16, [5])]
    assert (old.status, young.status) == (RequestStatus.RUNNING, RequestStatus.PREEMPTED)
    answer(scheduler, ahead[0], token=6)
    assert young.sequences[0].new_tokens == [5], "a sample of its freed cache was taken"


def test_it_runs_ahead_of_drafts_by_the_most_that_they_may_take():
    scheduler = scheduler_of()
    seq = add(scheduler, 7).sequences[0]
    for batch in all_batches(scheduler):
        answer(scheduler, batch, drafts=[7, 8])
    checking, *ahead = all_batches(scheduler)
    assert contents(checking) == [(9, [5, 7, 8])]
    assert [batch.pieces for batch in ahead] == [[(seq.key, start, PLACEHOLDER, 3, 0)] for start in (12, 15)]
    assert [type(op) for op in ahead[1].ops] == [Extend]

    samples = [Sample([7, 6], drafts=[1]), Sample([1, 2]), Sample([3])]
    for batch, sample in zip([checking, *ahead], samples, strict=True):
        scheduler.update(batch, StepOutput({}, {seq.key: sample}))
    assert (scheduler.totals.tokens_drafted, scheduler.totals.drafts_accepted) == (3, 2)
    assert [contents(batch) for batch in all_batches(scheduler)][:2] == [[(14, [3])], [(15, PLACEHOLDER)]]


def test_samples_share_their_prompt_once_it_has_been_sent():
    scheduler = scheduler_of()
    request = add(scheduler, 40, num_return_sequences=3, do_sample=True)
    prompt, forks, *_ = all_batches(scheduler)
    first, *others = (seq.key for seq in request.sequences)
    assert contents(prompt) == [(0, [1] * 40)] and scheduler.caches.blocks.num_free == 100 - 3 - 2
    assert forks.ops == [Fork(key, first, 39, ([[(2, 2 + n)], []], (0, n))) for n, key in enumerate(others, 1)]
    assert contents(forks) == [(40, PLACEHOLDER), (39, [1]), (39, [1])]


def test_an_idle_scheduler_checks_for_leaks():
    scheduler = scheduler_of()
    scheduler.caches.blocks.allocate(-1, 5)
    with pytest.raises(AssertionError, match="leaked"):
        scheduler.schedule()


def test_callers_take_turns():
    scheduler = scheduler_of()

    def add_from_one_caller(count):
        requests = [add(scheduler)]
        while len(requests) < count:
            requests.append(add(scheduler, after=requests[-1].priority))
        return requests

    large = add_from_one_caller(4)
    small = add_from_one_caller(2)
    assert list(scheduler.waiting) == [large[0], small[0], large[1], small[1], *large[2:]]


def test_a_wide_request_neither_waits_for_all_slots_nor_takes_them():
    scheduler = scheduler_of(max_sequences=8)
    requests = [add(scheduler), add(scheduler, num_beams=20), add(scheduler)]
    scheduler.schedule()
    assert scheduler.running == requests


def test_a_request_that_outgrows_the_cache_is_set_aside_with_what_it_needs_in_the_end():
    scheduler = scheduler_of(num_blocks=2)
    reasons = []
    request = add(scheduler, 32, max_new_tokens=593)
    request.listener.on_set_aside = lambda _, reason: reasons.append(reason)
    answer(scheduler, scheduler.schedule())
    all_batches(scheduler)
    assert request.error is None and scheduler.caches.blocks.num_free == 2
    assert reasons == [
        "The request needs a KV cache of up to 624 tokens (39,936 bytes on a stage), and there is room for 32 "
        "(2,048 bytes). Raise kv_cache_bytes to 39936, or add stages."
    ]


def test_requests_wait_for_slots_and_one_that_needs_more_than_all_is_set_aside():
    scheduler = scheduler_of()
    reasons = []
    scheduler.end_recovery([replace(RUNNER, cache_kind=CacheKind.STATE, num_slots=2, slot_bytes=5000)], [{}])
    wide = add(scheduler, num_return_sequences=3, do_sample=True)
    others = [add(scheduler) for _ in range(3)]
    wide.listener.on_set_aside = lambda _, reason: reasons.append(reason)
    assert [op.slot for op in scheduler.schedule().ops] == [0, 1] and scheduler.running == others[:2]
    assert "recurrent state for 3 sequences" in reasons[0] and "kv_cache_bytes to 30000" in reasons[0]


def test_the_others_run_again_once_the_last_suspect_is_cancelled():
    scheduler = scheduler_of()
    suspect = add(scheduler)
    crashes = CrashTracker(scheduler)
    for _ in range(ISOLATE_AFTER):
        crashes.crashed([suspect], "a cause", evidence=False)
    crashes.isolate()
    others = [add(scheduler), add(scheduler)]
    assert scheduler.isolated is suspect

    scheduler.abort(suspect)
    crashes.crashed([], "another cause", evidence=False)
    crashes.isolate()
    assert [seq.request for seq in scheduler.schedule().sequences] == others
