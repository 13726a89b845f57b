"""The prefix cache and freed windows on real models, against transformers. The stages are in this process."""

import re

import peft
import pytest
import torch

from rayresume import RayResumeError, Request
from tests.decoding import save_adapter
from tests.in_process import losing, pipeline
from tests.pipelines import stock_tokens
from tests.tiny import LONGROPE, REPRESENTATIVE, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PREFIX = [(7 * at + 3) % 250 for at in range(70)]
PROMPTS = [PREFIX + [n + 5] * 3 * n for n in range(4)]


def tokens(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mistral", "deepseek_v3"])
def test_the_cache_changes_no_bit(tmp_path, model_type):
    model = tiny_model(tmp_path, model_type, eos_token_id=None, **REPRESENTATIVE[model_type])
    ways = [{}, {"prompt_logprobs": 1}, {"num_beams": 3}, {"temperature": 1.0, "num_return_sequences": 3}]
    ways += [{"prompt_lookup_num_tokens": 4, "repetition_penalty": 0.3}]
    requests = [Request(prompt, **way) for way in ways for prompt in PROMPTS]
    options = {"max_new_tokens": 20, "logprobs": 2, "seed": 0}
    with pipeline(model, prefix_cache=False) as plain, pipeline(model) as pipe:
        expected = plain.generate(requests, **options)
        results = pipe.generate(requests, **options)
        assert results == expected and tokens(results[:4]) == stock_tokens(model, PROMPTS, max_new_tokens=20)
        assert [result.cached_tokens for result in results] == [0] + [64] * 3 + [0] * 4 + [64] * 12
        assert (plain.stats().tokens_cached, pipe.stats().tokens_cached) == (0, 15 * 64)
        assert plain.stats().stages[1].tokens_computed - pipe.stats().stages[1].tokens_computed >= 14 * 64

        losing(pipe, 1, at=85)
        assert pipe.generate(requests, **options) == expected
        assert len(pipe.stats().recoveries) == 1


def test_a_hit_never_crosses_an_adapter_or_a_prompt_table(tmp_path):
    model = tiny_model(tmp_path / "model", "llama", eos_token_id=None)
    table = {"task_type": "CAUSAL_LM"}
    configs = {"lora": peft.LoraConfig(r=4, target_modules="all-linear")}
    configs |= {f"table{n}": peft.PromptTuningConfig(**table, num_virtual_tokens=n) for n in (19, 20)}
    for name, config in configs.items():
        save_adapter(model, tmp_path / name, config)
    prompt = [0] * 40  # as a table's virtual tokens are numbered
    requests = [Request(prompt, adapter=name) for name in (None, *configs)] * 2
    settings = {"adapters": {name: tmp_path / name for name in configs}}
    with pipeline(model, prefix_cache=False, **settings) as plain, pipeline(model, **settings) as pipe:
        expected = plain.generate(requests, max_new_tokens=4, logprobs=0)
        results = pipe.generate(requests, max_new_tokens=4, logprobs=0)
    assert results == expected and len({tuple(result.logprobs) for result in results}) == 4
    assert [result.cached_tokens for result in results] == [0, 0, 0, 0, 32, 32, 48 - 19, 48 - 20]


@pytest.mark.parametrize(
    ("config", "hits"),
    [
        ({"rope_parameters": LONGROPE | {"original_max_position_embeddings": 74}}, [0, 64, 0, 64]),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 74}, [0, 64, 0, 0]),
    ],
    ids=["longrope", "dynamic"],
)
def test_a_hit_never_crosses_rotary_frequencies(tmp_path, config, hits):
    model = tiny_model(tmp_path, "llama", eos_token_id=None, **config)
    with pipeline(model, max_model_len=99) as pipe:
        results = pipe.generate(PROMPTS, max_new_tokens=1, logprobs=0)
        alone = [pipe.generate([p], max_new_tokens=1, logprobs=0, cache_salt=str(p))[0].logprobs for p in PROMPTS]
    assert [result.logprobs for result in results] == alone and [result.cached_tokens for result in results] == hits
    assert tokens(results) == [stock_tokens(model, [prompt], max_new_tokens=1)[0] for prompt in PROMPTS]


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt_oss"])
def test_windowed_layers_free_their_blocks_so_a_longer_sequence_fits(tmp_path, model_type):
    """The sequence takes 15 blocks, and the cache is the size of 12."""
    model = tiny_model(tmp_path, model_type, eos_token_id=None, max_position_embeddings=240)
    with pipeline(model) as roomy:
        block_bytes = max(info.block_bytes + info.window_block_bytes for info in roomy._driver.fleet.monitor.runners)
    with pipeline(model, kv_cache_bytes=12 * block_bytes) as pipe:
        losing(pipe, 1, at=225)
        results = pipe.generate([PREFIX * 3], max_new_tokens=30)
        assert len(pipe.stats().recoveries) == 1
    assert tokens(results) == stock_tokens(model, [PREFIX * 3], max_new_tokens=30)


def test_the_advice_for_a_window_that_does_not_fit_is_enough(tmp_path):
    model = tiny_model(tmp_path, "gemma2", eos_token_id=None, sliding_window=100)
    request = Request(PREFIX * 2, num_beams=3, max_new_tokens=10)
    with pipeline(model, kv_cache_bytes=110_000) as pipe, pytest.raises(RayResumeError, match="windowed") as refusal:
        pipe.generate(request)
    with pipeline(model, kv_cache_bytes=int(re.findall(r"kv_cache_bytes to (\d+)", str(refusal.value))[0])) as pipe:
        assert tokens(pipe.generate(request)) == stock_tokens(model, [request.prompt], **request.options)


def test_a_tight_budget_keeps_a_whole_window(tmp_path):
    model = tiny_model(tmp_path, "gemma2", eos_token_id=None, sliding_window=256, max_position_embeddings=2048)
    with pipeline(model, kv_cache_bytes=16 * 8192) as pipe:
        assert pipe.stats().kv_pages == 16
        assert tokens(pipe.generate([PREFIX * 3], max_new_tokens=4)) == stock_tokens(
            model, [PREFIX * 3], max_new_tokens=4
        )


def test_forward_passes_keep_their_rotation_and_share_it_with_nobody(tmp_path):
    config = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 74}
    model = tiny_model(tmp_path, "llama", eos_token_id=None, **config)
    with pipeline(model, max_model_len=99) as pipe:
        (whole,) = pipe.as_transformers().generate(torch.tensor([PREFIX]), max_new_tokens=25).tolist()
        assert [whole[70:]] == stock_tokens(model, [PREFIX], max_new_tokens=25)
        assert pipe.stats().stages[0].tokens_computed == 94
        assert [result.cached_tokens for result in pipe.generate([PREFIX, whole], max_new_tokens=1)] == [0, 0]
