"""A lost stage for each kind of state. CI has most in one process, and `-m slow` really kills all."""

import pytest

import rayresume
from rayresume.errors import UsageError
from rayresume.executor.ray.cluster import connection
from tests.chain import masked_logits
from tests.in_process import losing, pipeline
from tests.pipelines import killed, stock_tokens
from tests.speculators import fitted_heads, model_with_mtp, save_heads
from tests.tiny import REPRESENTATIVE, tiny_model

PROMPTS = [[(7 * n + at) % 200 + 5 for at in range(5 + 9 * n)] for n in range(3)]
HYBRID = "qwen3_5_text"  # recurrent state in slots, beside plain KV
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in REPRESENTATIVE if name != HYBRID]


@pytest.fixture(scope="module", autouse=True)
def one_cluster():
    connection.acquire().result()
    yield
    connection.release().result()


def check(model, stage, rank=0, **settings):
    with rayresume.Pipeline(model, stages=2, max_batch_tokens=16, **settings) as pipe:
        before = pipe.stats().stages
        results = killed(pipe, stage, PROMPTS, at=30, rank=rank, max_new_tokens=20)
        assert [result.token_ids for result in results] == stock_tokens(model, PROMPTS, max_new_tokens=20)
        survivor, replaced = pipe.stats().stages
        assert replaced.tokens_replayed >= sum(map(len, PROMPTS)) and survivor.workers == before[0].workers
        assert survivor.tokens_computed <= sum(len(prompt) + 20 for prompt in PROMPTS)
        return before[1].workers, replaced.workers


@pytest.mark.parametrize("model_type", [HYBRID, *OTHERS])
def test_a_killed_stage_is_replayed(model_type, tmp_path):
    check(tiny_model(tmp_path, model_type, eos_token_id=None, **REPRESENTATIVE[model_type]), stage=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["medusa", "mtp"])
def test_a_speculator_and_a_window_longer_than_the_pool_survive_a_kill(kind, llama, tmp_path):
    prompt, window = [at * at % 7 for at in range(200)], {"max_attention_window_size": 24, "sink_token_length": 4}
    if kind == "mtp":
        model, speculator = model_with_mtp(tmp_path, "deepseek_v3"), kind
    else:
        model, speculator = llama, save_heads(tmp_path, fitted_heads(llama, prompt))
    options = {"max_new_tokens": 60, "logprobs": 0, **window}
    with rayresume.Pipeline(model, stages=2, speculator=speculator, kv_cache_bytes=80_000, max_batch_tokens=16) as pipe:
        (calm,) = pipe.generate([prompt], num_draft_tokens=0, cache_salt="apart", **options)
        (result,) = killed(pipe, 1, [prompt], at=230, **options)
        stats = pipe.stats()
    assert result.logprobs == calm.logprobs and stats.tokens_drafted and stats.recoveries[0].replayed >= 200
    assert result.token_ids == masked_logits(model, prompt + result.token_ids, **window)[199:-1].argmax(-1).tolist()
    assert 16 * stats.kv_pages < len(prompt)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "bloom", "gpt_neo", "mamba", "mbart"])
def test_a_lost_stage_is_replayed(model_type, tmp_path):
    model, options = tiny_model(tmp_path, model_type), {"min_new_tokens": 20, "max_new_tokens": 20}
    options |= {"forced_bos_token_id": 200} if model_type == "mbart" else {}
    with pipeline(model, max_batch_tokens=16) as pipe:
        losing(pipe, 1, at=30)
        results = pipe.generate(PROMPTS, **options)
        assert len(pipe.stats().recoveries) == 1 and pipe.stats().stages[1].tokens_replayed >= sum(map(len, PROMPTS))
    assert [result.token_ids for result in results] == stock_tokens(model, PROMPTS, **options)


@pytest.mark.slow
def test_mbart_is_given_its_language_token_and_survives_a_kill(tmp_path):
    model, options = (
        tiny_model(tmp_path, "mbart"),
        {"forced_bos_token_id": 200, "min_new_tokens": 12, "max_new_tokens": 12},
    )
    with rayresume.Pipeline(model) as pipe:
        results = killed(pipe, 0, PROMPTS, at=6, **options)
    assert [result.token_ids for result in results] == stock_tokens(model, PROMPTS, **options)
    assert {result.token_ids[0] for result in results} == {200}


def test_a_tensor_parallel_stage_is_replaced_as_a_unit(tmp_path):
    old, new = check(tiny_model(tmp_path, "llama", eos_token_id=None), stage=1, rank=1, tensor_parallel=2)
    assert len(new) == 2 and not {worker.pid for worker in old} & {worker.pid for worker in new}


@pytest.mark.parametrize(("setting", "value"), [("quantization", "int4"), ("kv_cache_dtype", "fp8")])
def test_quantized_scores_keep_their_bits_across_a_loss_and_belong_to_the_run(tmp_path, setting, value):
    model, options = tiny_model(tmp_path / "model", "llama", eos_token_id=None), {"max_new_tokens": 20, "logprobs": 0}
    with pipeline(model, max_batch_tokens=16, **{setting: value}) as pipe:
        expected = [pipe.generate([prompt], cache_salt="alone", **options)[0].logprobs for prompt in PROMPTS]
        losing(pipe, 1, at=30)
        assert [each.logprobs for each in pipe.generate(PROMPTS, run_dir=tmp_path / "run", **options)] == expected
        assert len(pipe.stats().recoveries) == 1
        with pytest.raises(UsageError, match=f"without {setting}"):
            pipe.export_stage(0)
    with pipeline(model) as pipe, pytest.raises(UsageError, match=rf"{setting} \(it was {value}"):
        pipe.generate(PROMPTS, run_dir=tmp_path / "run", **options)


@pytest.mark.slow
def test_a_killed_quantized_stage_is_replayed_with_the_same_bits(tmp_path):
    model, options = tiny_model(tmp_path, "llama", eos_token_id=None), {"max_new_tokens": 20, "logprobs": 0}
    with rayresume.Pipeline(model, stages=2, quantization="int8", prefix_cache=False) as pipe:
        expected = pipe.generate(PROMPTS, **options)
        assert killed(pipe, 1, PROMPTS, at=30, **options) == expected and pipe.stats().stages[1].tokens_replayed
