"""Requests that attend to a sink and a window, against stock transformers under an explicit mask."""

import pytest
import torch

from rayresume import Request
from rayresume.errors import ResumableError, UsageError
from tests.chain import masked_logits
from tests.in_process import losing, pipeline
from tests.pipelines import stock_tokens
from tests.tiny import tiny_model

LONG = [(7 * at + at // 11) % 200 + 5 for at in range(260)]
WINDOW = {"max_attention_window_size": 36, "sink_token_length": 4}
BLOCK_BYTES = 8192  # on each of a tiny Llama's two stages


def assert_as_stock(model, prompt, output, window=WINDOW):
    tokens = output.token_ids
    logits = masked_logits(model, prompt + tokens[:-1], **window)[len(prompt) - 1 :]
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
    torch.testing.assert_close(torch.tensor(output.logprobs), expected, rtol=0, atol=2e-4)
    return logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("gpt2", {}), ("gemma2", {"sliding_window": 20}), ("mistral", {"sliding_window": 100}), ("qwen3_5_text", {})],
    ids=["learned positions", "a shorter window in some layers", "a longer one in all", "recurrent layers"],
)
def test_it_is_stock_under_a_mask_beside_other_windows_and_none(model_type, overrides, tmp_path):
    model, prompt = tiny_model(tmp_path, model_type, eos_token_id=None, **overrides), LONG[:90]
    windows = [WINDOW, {"max_attention_window_size": 1}, {"max_attention_window_size": 40, "sink_token_length": 39}]
    with pipeline(model) as pipe:
        requests = [Request(prompt, **window) for window in [*windows, {}]]
        *windowed, whole = pipe.generate(requests, max_new_tokens=30, logprobs=0)
    for window, result in zip(windows, windowed, strict=True):
        assert result.token_ids == assert_as_stock(model, prompt, result.outputs[0], window) != whole.token_ids
    assert [whole.token_ids] == stock_tokens(model, [prompt], max_new_tokens=30)


def test_a_sequence_far_longer_than_the_pool_keeps_its_bits_across_losses(llama):
    options = {"max_new_tokens": 240, "logprobs": 0, **WINDOW}
    with pipeline(llama, kv_cache_bytes=8 * BLOCK_BYTES, prefix_cache=False) as pipe:
        (calm,) = pipe.generate([LONG], **options)
        assert calm.token_ids == assert_as_stock(llama, LONG, calm.outputs[0])
        for stage in (1, 0):
            losing(pipe, stage, at=450)
            assert pipe.generate([LONG], **options)[0].logprobs == calm.logprobs
        stats = pipe.stats()
        assert [each.stage for each in stats.recoveries] == [1, 0] and stats.recoveries[0].replayed > 400
        assert stats.kv_pages == stats.kv_pages_free == 8
        with pytest.raises(ResumableError, match="Raise kv_cache_bytes"):
            pipe.generate([LONG], max_new_tokens=1)


def test_samples_beams_drafts_and_cached_prefixes_keep_to_the_window(llama):
    prompt, options = LONG[:100], {"max_new_tokens": 40, "logprobs": 0, **WINDOW}
    with pipeline(llama) as pipe:
        pipe.generate([prompt], max_new_tokens=1)
        first, again = (pipe.generate([prompt], **options)[0] for _ in range(2))
        assert (first.cached_tokens, again.cached_tokens) == (0, 96) and first.logprobs == again.logprobs
        drafted = {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1}
        assert pipe.generate([prompt], **options, **drafted)[0].logprobs == first.logprobs
        for several in ({"temperature": 1.0, "seed": 0}, {"num_beams": 3}):
            (result,) = pipe.generate([prompt], num_return_sequences=3, **several, **options)
            assert len({tuple(output.token_ids) for output in result.outputs}) == 3
            for output in result.outputs:
                assert_as_stock(llama, prompt, output)


def test_what_cannot_have_a_window_is_refused(llama, tmp_path):
    with pipeline(llama) as pipe:
        for sizes in ({"sink_token_length": 4}, {"sink_token_length": 4, "max_attention_window_size": 4}):
            with pytest.raises(UsageError, match="sink_token_length needs a max_attention_window_size above it"):
                pipe.generate([LONG], **sizes)
    with pipeline(tiny_model(tmp_path, "gpt_neo")) as pipe, pytest.raises(UsageError, match="needs paged attention"):
        pipe.generate([LONG], **WINDOW)
