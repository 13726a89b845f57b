"""Which blocks the scheduler shares, keeps and frees. tests/engine/test_prefixes.py has real models."""

from dataclasses import replace
from unittest import mock

import pytest

from rayresume.core.messages import Reuse, StepOutput
from rayresume.core.options import Options
from rayresume.core.prompt import Prompt
from rayresume.core.request_state import RequestListener, RequestState, RequestStatus
from rayresume.core.runner import CacheKind, RunnerInfo
from rayresume.core.sched.queues import MAX_PASSES
from rayresume.core.sched.scheduler import Scheduler

RUNNER = RunnerInfo(weight_bytes=0, num_blocks=100, block_bytes=1024, dtype="float32", exact=True)


def scheduler_of(max_sequences=8, prefix_cache=True, **runner):
    scheduler = Scheduler([range(1)], max_sequences, 64, prefix_cache)
    scheduler.end_recovery([replace(RUNNER, **runner)], [{}])
    return scheduler


def add(scheduler, prompt, max_new_tokens=1, **options):
    request = RequestState(Prompt.of(prompt), Options(max_new_tokens=max_new_tokens, **options))
    scheduler.add(request, RequestListener())
    return request


def steps(scheduler):
    """Yield each batch, and answer it with the token 5, until nothing is left to run."""
    while batch := scheduler.schedule():
        yield batch
        scheduler.update(batch, StepOutput({key: 5 for key, *_ in batch.pieces}, {}))


def run(scheduler, *prompts, **options):
    """Run the prompts to their end, and return how many tokens of each came from the prefix cache."""
    requests = [add(scheduler, prompt, **options) for prompt in prompts]
    list(steps(scheduler))
    return [request.cached_tokens for request in requests]


def test_requests_that_arrive_together_take_one_copy_and_even_share_a_batch():
    scheduler = scheduler_of()
    _, *others = (add(scheduler, [1] * 32 + [n] * 3) for n in range(4))
    batch = scheduler.schedule()
    assert [(start, len(tokens)) for _, start, tokens, _, _ in batch.pieces] == [(0, 35), (32, 3), (32, 3), (32, 3)]
    assert batch.ops[-3:] == [Reuse(request.sequences[0].key, 32) for request in others]
    assert scheduler.caches.blocks.num_free == 100 - 2 - 4 and scheduler.totals.tokens_cached == 96


def test_a_hit_is_whole_blocks_from_the_start_and_leaves_the_last_token_to_run():
    prompts = [1] * 48, [1] * 48, [1] * 49, [1] * 31 + [2] * 30, [2] + [1] * 60
    assert run(scheduler_of(), *prompts) == [0, 32, 48, 16, 0]


def test_the_next_turn_of_a_conversation_reuses_the_answer():
    scheduler = scheduler_of()
    run(scheduler, [1] * 10, max_new_tokens=38)
    assert run(scheduler, [1] * 10 + [5] * 38 + [2] * 9) == [32]  # the answer's last token was never run


@pytest.mark.parametrize("option", ["adapter", "cache_salt"])
def test_a_hit_stays_within_its_adapter_and_salt(option):
    scheduler = scheduler_of()
    hits = [run(scheduler, [1] * 20, **{option: value})[0] for value in (None, "a", "", "b", "a", None)]
    assert hits == [0, 0, 0, 0, 16, 16]


@pytest.mark.parametrize("how", [{"prefix_cache": False}, {"cache_kind": CacheKind.STATE}, {"shares_blocks": False}])
def test_nothing_is_reused_when_the_cache_is_off_or_the_model_cannot_share(how):
    assert run(scheduler_of(**how), [1] * 40, [1] * 40) == [0, 0]


@pytest.mark.parametrize("room", [{"num_blocks": 7}, {"max_idle_blocks": 6}])
def test_the_least_recently_used_prefix_goes_first_and_from_its_end(room):
    scheduler = scheduler_of(**room)
    for token in (1, 2, 1):
        run(scheduler, [token] * 49)
    run(scheduler, [3] * 17)
    assert [run(scheduler, [token] * 49) for token in (1, 2)] == [[48], [32]]


def test_waiting_requests_are_grouped_by_prefix():
    scheduler = scheduler_of(max_sequences=1, num_blocks=4)
    assert run(scheduler, *([n % 3] * 48 + [n] for n in range(30))) == [0] * 3 + [48] * 27


@pytest.mark.parametrize("max_sequences", [1, 8], ids=["one at a time", "with preemption"])
def test_requests_with_no_hit_are_passed_over_only_so_often(max_sequences):
    scheduler = scheduler_of(max_sequences, num_blocks=10)
    run(scheduler, [1] * 17)
    odd = [add(scheduler, [n] * 17) for n in (2, 3, 4)]
    for _ in range(2 * MAX_PASSES):
        add(scheduler, [1] * 30, max_new_tokens=5)
    started = list(dict.fromkeys(seq.request for batch in steps(scheduler) for seq in batch.sequences))
    assert [started.index(request) for request in odd] == [MAX_PASSES, MAX_PASSES + 1, MAX_PASSES + 2]


def test_a_request_that_does_not_fit_is_not_looked_up_again_on_every_step():
    scheduler = scheduler_of(num_blocks=10)
    first = add(scheduler, [1] * 16, max_new_tokens=15)
    second = add(scheduler, [2] * 150)
    with mock.patch.object(scheduler.caches, "has_room", wraps=scheduler.caches.has_room) as has_room:
        assert len(list(steps(scheduler))) > 15
    assert has_room.call_count <= 4 and first.status == second.status == RequestStatus.FINISHED


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("window", [128, 256])
def test_samples_share_the_window_of_their_prompt(prefix_cache, window):
    scheduler = scheduler_of(prefix_cache=prefix_cache, window=window, num_window_blocks=16)
    request = add(scheduler, list(range(200)), max_new_tokens=4, num_return_sequences=4, do_sample=True)
    list(steps(scheduler))
    assert [output.token_ids for output in request.outputs()] == [[5] * 4] * 4


def test_a_sequence_keeps_only_its_window_and_may_be_far_longer_than_that_pool():
    scheduler = scheduler_of(window=32, num_window_blocks=10)
    request = add(scheduler, list(range(500)), max_new_tokens=500)
    pool = scheduler.caches.layer_windows.pool
    in_use = [10 - pool.num_free for _ in steps(scheduler)]
    assert len(request.outputs()[0].token_ids) == 500 and max(in_use[10:]) == 3 and pool.num_free == 10


def test_a_hit_needs_the_window_at_its_end_and_no_more():
    scheduler = scheduler_of(window=32, num_window_blocks=6)
    prompt = list(range(321))
    assert run(scheduler, prompt) == [0]
    assert run(scheduler, prompt) == [320]
    assert run(scheduler, prompt[:161]) == [0]


def test_a_request_whose_window_does_not_fit_is_set_aside():
    scheduler = scheduler_of(window=64, num_window_blocks=3, window_block_bytes=100)
    request = add(scheduler, [1] * 20, max_new_tokens=99)
    reasons = []
    request.listener.on_set_aside = lambda _, reason: reasons.append(reason)
    list(steps(scheduler))
    assert len(reasons) == 1 and "a windowed KV cache of up to 80 tokens (500 bytes" in reasons[0]


def recurrent_scheduler(num_kept_states=2):
    return scheduler_of(cache_kind=CacheKind.STATE, num_slots=8, num_kept_states=num_kept_states)


def test_the_second_row_with_a_prefix_keeps_its_state_and_the_others_wait_for_that():
    prompts = [[1] * 40 + [n] * 3 for n in range(2, 7)]
    assert run(recurrent_scheduler(), *prompts) == [0, 0, 32, 32, 32]
    assert run(recurrent_scheduler(num_kept_states=0), *prompts) == [0] * 5


def test_the_state_that_was_used_longest_ago_makes_room():
    scheduler = recurrent_scheduler()
    one, two, three = ([token] * 33 for token in (1, 2, 3))
    prompts = [one, one, two, two, one, three, three, one, two]
    assert [run(scheduler, prompt)[0] for prompt in prompts] == [0, 0, 0, 0, 32, 0, 0, 32, 0]


def test_rows_stop_waiting_for_a_state_whose_row_has_gone():
    scheduler = recurrent_scheduler()
    prompt = [1] * 100
    run(scheduler, prompt)
    keeper, waiting = add(scheduler, prompt), add(scheduler, prompt)
    batch = scheduler.schedule()
    assert batch.sequences == keeper.sequences
    scheduler.abort(keeper)
    list(steps(scheduler))
    assert waiting.sequences[0].new_tokens == [5]
