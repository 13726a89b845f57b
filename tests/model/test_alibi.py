"""Models that write their attention out, with ALiBi."""

from itertools import pairwise

import pytest
import torch

from rayresume.model.verify.chain import span_of
from rayresume.model.verify.comparison import stock_logits
from rayresume.model.verify.support import NotPageableError
from rayresume.worker.layers.written_attention import _alibi
from tests.chain import load_stages, stock_model
from tests.tiny import tiny_model

TOKENS = [(7 * at) % 200 + 5 for at in range(150)]


@pytest.mark.parametrize(("model_type", "overrides"), [("bloom", {"hidden_size": 60, "n_head": 6}), ("mpt", {})])
def test_a_long_sequence_has_stock_logits_and_the_same_bits_in_any_batch(tmp_path, model_type, overrides):
    stages = load_stages(tiny_model(tmp_path, model_type, **overrides), [2], max_model_len=150)
    assert [(stage.info.exact, stage.info.notes) for stage in stages] == [(True, ())] * 2
    whole = stages.logits([span_of(0, TOKENS, 0, 150)])
    torch.testing.assert_close(whole, stock_logits(stock_model(tmp_path), TOKENS), atol=5e-4, rtol=0)
    for start, stop in pairwise([0, 1, 40, 140, 149, 150]):
        got = stages.logits([span_of(2, TOKENS[5:], 0, 7), span_of(1, TOKENS, start, stop)])
        assert torch.equal(got[7:], whole[start:stop])


@pytest.mark.parametrize("bias", [torch.tensor([[[0.0, 1.0, 4.0]]]), torch.zeros(1, 3, 3)], ids=["curved", "by query"])
def test_another_bias_is_not_taken_for_alibi(bias):
    with pytest.raises(NotPageableError, match="not ALiBi"):
        _alibi(bias, reach=20)


def test_alibi_that_is_part_of_the_mask_runs_on_the_models_own_cache(tmp_path):
    (stage,) = stages = load_stages(tiny_model(tmp_path, "falcon", alibi=True))
    assert stage.why_not_paged
    expected = stock_logits(stock_model(tmp_path), TOKENS[:20])
    torch.testing.assert_close(stages.logits([span_of(0, TOKENS, 0, 20)]), expected, atol=5e-4, rtol=0)
