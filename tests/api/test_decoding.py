"""Every way to decode, in one batch on real stages: against transformers and peft, and across faults."""

import subprocess
import sys

import peft
import pytest
import torch
from ray import cloudpickle

import rayresume
from rayresume import Request
from tests.chain import stock_model
from tests.decoding import save_adapter, search, stock_tokens
from tests.gate import Gate, until
from tests.pipelines import kill, killed

PROMPT = [11, 72, 35, 200, 9, 64, 18, 150, 3, 77, 120, 41, 11, 72, 35, 8, 250, 99, 11, 72]  # longer than a block
NEW, MIDWAY = 24, len(PROMPT) + 12
EOS = list(range(1, 256, 16))
ADAPTERS = {
    "lora": peft.LoraConfig(r=4, target_modules="all-linear"),
    "table": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
AS_TRANSFORMERS = {
    "greedy": {},
    "penalties": {"repetition_penalty": 0.5, "no_repeat_ngram_size": 3, "sequence_bias": [[[5], 2.0]]},
    "constraints": {"suppress_tokens": list(range(128)), "forced_eos_token_id": [207]},
    "minimum": {"eos_token_id": list(range(200)), "min_new_tokens": 15},
    "processor": {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)]},
    "criterion": {"stopping_criteria": [lambda ids, scores, **_: torch.tensor([ids.shape[1] == 37])]},
    "drafts": {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1, "repetition_penalty": 0.5},
    "beams": {"num_beams": 3, "num_return_sequences": 3, "repetition_penalty": 1.3},
    "ending beams": {"num_beams": 4, "num_return_sequences": 2, "eos_token_id": EOS, "length_penalty": 2.0},
}
SAMPLING = {"temperature": 1.5, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": -1.0, "seed": 5}
CASES = AS_TRANSFORMERS | {
    "scores": {"logprobs": 2, "prompt_logprobs": 1, "output_logits": True},
    "only scores": {"prompt_logprobs": 1, "max_new_tokens": 0},
    "samples": SAMPLING | {"num_return_sequences": 3, "logprobs": 0},
    "sample with drafts": SAMPLING | {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1},
    "sampled beams": {"num_beams": 3, "num_return_sequences": 2, "do_sample": True, "seed": 5, "logprobs": 1},
    "diverse beams": {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 2.0, "num_return_sequences": 4},
    "lora": {"adapter": "lora"},
    "lora beams": {"adapter": "lora", "num_beams": 2},
    "table": {"adapter": "table", "repetition_penalty": 1.3, "prompt_logprobs": 0},
    "failure": {"logits_processor": [lambda ids, scores: scores if ids.shape[1] < 40 else 1 / 0]},
}
REQUESTS = [Request(PROMPT, name, **options) for name, options in CASES.items()]
cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    """For each, its folder and peft's model."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ADAPTERS}
    return {name: (folder, save_adapter(llama, folder, ADAPTERS[name])) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def pipe(llama, adapters):
    with rayresume.Pipeline(llama, stages=2, adapters={name: each[0] for name, each in adapters.items()}) as pipe:
        yield pipe


@pytest.fixture(scope="module")
def stock(llama):
    return stock_model(llama)


@pytest.fixture(scope="module")
def calm(pipe):
    assert pipe.stats().exact
    return by_id(pipe.generate(REQUESTS, max_new_tokens=NEW))


def by_id(results):
    return {result.id: result for result in results}


def tokens_of(result):
    return [output.token_ids for output in result.outputs]


def logprobs_of(model, tokens):
    """Each position's, for the token after it."""
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0, -len(tokens) : -1].log_softmax(1)


def wait_for_free_pages(pipe):
    until(lambda: (stats := pipe.stats()).kv_pages_free == stats.kv_pages, 20)


@pytest.mark.parametrize("name", AS_TRANSFORMERS)
def test_tokens_match_transformers(calm, stock, name):
    options = {key: value for key, value in CASES[name].items() if key != "prompt_lookup_num_tokens"}
    assert tokens_of(calm[name]) == stock_tokens(stock, PROMPT, max_new_tokens=NEW, **options)
    assert name == "greedy" or calm[name].token_ids != calm["greedy"].token_ids


@pytest.mark.parametrize("name", ["sampled beams", "diverse beams"])
def test_other_beams_match_a_search_in_one_process(calm, stock, name):
    expected = search(stock, PROMPT, max_new_tokens=NEW, **CASES[name])
    assert tokens_of(calm[name]) == [tokens for tokens, _, _ in expected]


@pytest.mark.parametrize("name", ["lora", "lora beams", "table"])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_adapters_match_peft(calm, adapters, name):
    options = {key: value for key, value in CASES[name].items() if key not in ("adapter", "prompt_logprobs")}
    reference = adapters[CASES[name]["adapter"]][1]
    assert tokens_of(calm[name]) == stock_tokens(reference, PROMPT, max_new_tokens=NEW, **options)
    assert calm[name].token_ids != calm["greedy"].token_ids


def test_scores_match_transformers(calm, stock, adapters):
    for name in ("scores", "samples", "sampled beams"):
        for output in calm[name].outputs:
            expected = logprobs_of(stock, PROMPT + output.token_ids)[-NEW:]
            assert output.logprobs == pytest.approx(expected[range(NEW), output.token_ids].tolist(), abs=1e-3)
    for name, model in {"scores": stock, "only scores": stock, "table": adapters["table"][1]}.items():
        expected = logprobs_of(model, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
        assert calm[name].prompt_logprobs == pytest.approx([None, *expected.tolist()], abs=1e-3)

    [output] = calm["scores"].outputs
    expected = logprobs_of(stock, PROMPT + output.token_ids)[-NEW:]
    assert [list(top) for top in output.top_logprobs] == expected.topk(2).indices.tolist()
    torch.testing.assert_close(torch.from_numpy(output.logits).log_softmax(1), expected, atol=1e-3, rtol=0)


def test_samples_differ_but_not_with_drafts_or_neighbours(pipe, calm):
    assert len({tuple(tokens) for tokens in tokens_of(calm["samples"])}) == 3
    [alone] = pipe.generate(Request(PROMPT, **SAMPLING), max_new_tokens=NEW)
    assert alone.token_ids == calm["samples"].token_ids == calm["sample with drafts"].token_ids


def test_right_drafts_save_rounds(pipe):
    chunks = list(pipe.stream(PROMPT, max_new_tokens=NEW, logit_bias={5: 100}, prompt_lookup_num_tokens=8))
    assert [token for chunk in chunks for token in chunk.token_ids] == [5] * NEW
    assert len(chunks) <= NEW // 2


def test_a_processor_that_raises_fails_alone(pipe, calm):
    assert [name for name, result in calm.items() if result.error] == ["failure"]
    assert "ZeroDivisionError" in calm["failure"].error
    wait_for_free_pages(pipe)


@pytest.mark.parametrize("stage", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_stage_kill_changes_nothing(pipe, calm, stage):
    assert by_id(killed(pipe, stage, REQUESTS, MIDWAY, max_new_tokens=NEW, cache_salt=str(stage))) == calm


def assert_resumes(pipe, calm, run_dir, gate):
    status = rayresume.open_run(run_dir).status()
    assert status["tokens_committed"] > len(CASES) and status["requests"]["done"] < len(CASES) // 2
    gate.open()
    assert by_id(pipe.generate(REQUESTS, run_dir, take_over=True, max_new_tokens=NEW, logits_processor=gate)) == calm


def test_a_run_resumes_from_its_journal_unchanged(pipe, calm, tmp_path):
    gate = Gate(tmp_path, MIDWAY)
    chunks = pipe.stream(REQUESTS, tmp_path / "run", max_new_tokens=NEW, logits_processor=gate)
    try:
        next(chunks)
        gate.wait()
        chunks.close()
        assert_resumes(pipe, calm, tmp_path / "run", gate)
    finally:
        gate.open()


@pytest.mark.slow
def test_a_driver_kill_changes_nothing(llama, adapters, pipe, calm, tmp_path, request):
    gate, run_dir = Gate(tmp_path, MIDWAY), tmp_path / "run"
    settings = {"stages": 1, "adapters": {name: each[0] for name, each in adapters.items()}, "run_dir": run_dir}
    script = "import pickle, sys, rayresume; a, k = pickle.load(sys.stdin.buffer); rayresume.generate(*a, **k)"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, cwd=request.config.rootpath) as driver:
        try:
            cloudpickle.dump(
                ((llama, REQUESTS), settings | {"max_new_tokens": NEW, "logits_processor": gate}), driver.stdin
            )
            driver.stdin.close()
            gate.wait()
            until(lambda: rayresume.open_run(run_dir).status()["tokens_committed"] > 5 * len(CASES))
        finally:
            driver.kill()
    assert driver.returncode == -9
    assert_resumes(pipe, calm, run_dir, gate)


def test_as_transformers_matches_through_a_stage_kill(pipe, stock):
    model, before = pipe.as_transformers(), len(pipe.stats().recoveries)
    ids = torch.tensor([PROMPT, [0] * 6 + PROMPT[6:]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "max_new_tokens": 12, "pad_token_id": 0}

    def kill_midway(ids, scores):
        if ids.shape[1] == len(PROMPT) + 6:
            kill(pipe, 0)
        return scores

    beams = model.generate(**inputs, num_beams=3, logits_processor=[kill_midway])
    assert beams.equal(stock.generate(**inputs, num_beams=3))
    assert [recovery.stage for recovery in pipe.stats().recoveries[before:]] == [0]

    one = {"input_ids": ids[:1], "max_new_tokens": 12}
    assert model.generate(**one, prompt_lookup_num_tokens=3).equal(stock.generate(**one))
    torch.testing.assert_close(model(ids[:1]).logits, stock(ids[:1]).logits, atol=1e-3, rtol=0)
    wait_for_free_pages(pipe)


def test_as_transformers_keeps_its_cache_on_the_stages_until_an_error(pipe):
    def fail_midway(ids, scores):
        stats = pipe.stats()
        assert stats.kv_pages_free < stats.kv_pages
        return scores if ids.shape[1] < len(PROMPT) + 5 else 1 / 0

    before, uncached = pipe.stats().stages[0].tokens_computed, PROMPT[::-1]
    with pytest.raises(ZeroDivisionError) as caught:
        pipe.as_transformers().generate(torch.tensor([uncached]), max_new_tokens=12, logits_processor=[fail_midway])
    wait_for_free_pages(pipe)
    assert caught.tb
    assert pipe.stats().stages[0].tokens_computed - before == len(PROMPT) + 5
