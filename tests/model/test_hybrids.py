"""Models with recurrent state: one for each operator."""

from itertools import pairwise

import pytest
import torch

from rayresume.kernels.cpu.backend import NumbaBackend
from rayresume.model.verify.chain import span_of
from rayresume.model.verify.comparison import stock_logits
from tests.chain import load_stages, stock_model
from tests.in_process import losing, pipeline
from tests.kernels.threads import threads
from tests.pipelines import stock_tokens
from tests.tiny import tiny_model

HYBRIDS = ("qwen3_5_moe_text", "kimi_linear", "jamba", "mamba2", "lfm2")
TOKENS = [[(7 * at + 11 * key) % 200 + 5 for at in range(150)] for key in range(3)]
PREFIX = TOKENS[0][:70]
PROMPTS = [PREFIX + TOKENS[1][number : 2 * number + 3] for number in range(5)]


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), request.param, eos_token_id=None)


def test_bits_depend_on_neither_chunks_neighbours_threads_nor_the_split(model):
    with threads(2):
        whole = load_stages(model).logits([span_of(0, TOKENS[0], 0, 150)])
    expected = stock_logits(stock_model(model), TOKENS[0])
    torch.testing.assert_close(whole, expected, atol=2e-4 * float(expected.abs().max()), rtol=0)

    stages = load_stages(model, [1, 3])
    assert [(stage.info.exact, stage.info.notes) for stage in stages] == [(True, ())] * 3
    stages.logits([span_of(0, TOKENS[2], 0, 9)])  # This leaves a state in the slot, which a new sequence must not see.
    for number, (start, stop) in enumerate(pairwise([0, 1, 2, 5, 70, 71, 149, 150])):
        neighbour = span_of(1, TOKENS[1], 3 * number, 3 * number + 3)
        assert torch.equal(stages.logits([neighbour, span_of(0, TOKENS[0], start, stop)])[3:], whole[start:stop])


def test_rows_share_the_state_after_their_prefix_and_no_bit_changes_across_a_loss(model):
    options = {"max_new_tokens": 12, "logprobs": 0}
    with pipeline(model, prefix_cache=False) as pipe:
        apart = pipe.generate(PROMPTS, **options)
    with pipeline(model) as pipe:
        losing(pipe, 1, at=83)
        shared = pipe.generate(PROMPTS, **options)
        (recovery,) = pipe.stats().recoveries
    assert recovery.replayed and [result.cached_tokens for result in shared] == [0, 0, 64, 64, 64]
    assert [result.logprobs for result in shared] == [result.logprobs for result in apart]
    assert [result.token_ids for result in shared] == stock_tokens(model, PROMPTS, max_new_tokens=12)


def test_beams_that_share_blocks_are_those_of_transformers(model):
    options = {"max_new_tokens": 20, "num_beams": 3}
    with pipeline(model) as pipe:
        results = pipe.generate(PROMPTS[:3], **options)
        before = pipe.stats().stages[0].tokens_computed
        pipe.generate(PROMPTS[:1], **options)  # Its beams' blocks are all in the cache, which must cost no state.
        assert pipe.stats().stages[0].tokens_computed - before == len(PROMPTS[0]) - 64 + 3 * 19
    assert [result.token_ids for result in results] == stock_tokens(model, PROMPTS[:3], **options)


def test_without_the_kernels_a_mixer_runs_on_a_cache_and_is_not_called_exact(model, monkeypatch):
    monkeypatch.setattr(NumbaBackend, "recurrent", lambda *_: None)
    (stage,) = stages = load_stages(model)
    got = torch.cat([stages.logits([span_of(0, TOKENS[0], *piece)]) for piece in [(0, 9), (9, 10), (10, 14)]])
    expected = stock_logits(stock_model(model), TOKENS[0][:14])
    torch.testing.assert_close(got, expected, atol=2e-4 * float(expected.abs().max()), rtol=0)
    assert not stage.info.exact and not stage.info.num_kept_states
