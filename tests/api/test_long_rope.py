"""Phi-3's `generate` runs everything again on its long rotary factors, once a sequence outgrows the short ones."""

import itertools
from functools import partial

import pytest
import torch
from transformers import GenerationMixin

from rayresume.core.rules import FIRST_RULES
from rayresume.core.search import labels
from rayresume.model.loader.source import open_source
from rayresume.worker.inspection import describe
from tests.chain import stock_model
from tests.in_process import losing, pipeline
from tests.pipelines import stock_tokens
from tests.tiny import LONGROPE, talking_model, tiny_model

SWITCH = 20
PROMPTS = [[(7 * at + length) % 9 + 3 for at in range(length)] for length in (3, 19, 20, 21)]


def long_model(folder, model_type="phi3", **overrides):
    rope = LONGROPE | {"original_max_position_embeddings": SWITCH}
    return tiny_model(folder, model_type, rope_parameters=rope, eos_token_id=None, **overrides)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return long_model(tmp_path_factory.mktemp("phi3"), original_max_position_embeddings=SWITCH)


@pytest.fixture(scope="module")
def pipe(model):
    with pipeline(model) as pipe:
        yield pipe


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
def test_the_tokens_are_those_of_stock_generate(pipe, model, options):
    results = pipe.generate(PROMPTS, max_new_tokens=30, **options)
    assert [result.token_ids for result in results] == stock_tokens(model, PROMPTS, max_new_tokens=30, **options)


def test_every_sample_is_scored_as_a_whole_pass_would_with_drafts_too(pipe, model):
    options = {"max_new_tokens": 30, "temperature": 0.3, "seed": 1, "num_return_sequences": 3, "logprobs": 0}
    (result,) = pipe.generate(PROMPTS[:1], **options)
    assert pipe.generate(PROMPTS[:1], **options, prompt_lookup_num_tokens=4) == [result]
    for output in result.outputs:
        with torch.no_grad():
            logits = stock_model(model)(torch.tensor([PROMPTS[0] + output.token_ids[:-1]])).logits[0, -1]
        assert output.logprobs[-1] == pytest.approx(float(logits.log_softmax(0)[output.token_ids[-1]]), abs=1e-3)


@pytest.mark.parametrize("at", [SWITCH - 4, SWITCH + 5])
def test_a_lost_stage_changes_no_bit_on_either_side_of_the_switch(model, at):
    with pipeline(model) as pipe:
        expected = pipe.generate(PROMPTS[:1], max_new_tokens=30, logprobs=0, cache_salt="clean")
        losing(pipe, 1, at=at)
        assert pipe.generate(PROMPTS[:1], max_new_tokens=30, logprobs=0) == expected
        (recovery,) = pipe.stats().recoveries
        assert recovery.replayed


def test_a_fleet_and_a_resumed_run_switch_too(model, tmp_path):
    with pipeline(model, replicas=2) as pipe:
        stream = pipe.stream(PROMPTS[:2], tmp_path, max_new_tokens=300)
        next(chunk for chunk in stream if chunk.offset > SWITCH)
        stream.close()
        results = pipe.generate(PROMPTS[:2], tmp_path, max_new_tokens=300)
    assert [result.token_ids for result in results] == stock_tokens(model, PROMPTS[:2], max_new_tokens=300)


def test_a_run_of_the_first_rules_keeps_its_cache(pipe, model, monkeypatch):
    monkeypatch.setattr("rayresume.driver.call.rules_of", lambda fields: FIRST_RULES)
    stock = stock_model(model)
    stock.prepare_inputs_for_generation = partial(GenerationMixin.prepare_inputs_for_generation, stock)
    kept = stock.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=30)[0, len(PROMPTS[0]) :].tolist()
    assert pipe.generate(PROMPTS[:1], max_new_tokens=30)[0].token_ids == kept
    assert [kept] != stock_tokens(model, PROMPTS[:1], max_new_tokens=30)


def test_labels_that_cross_the_switch_are_scored_token_by_token_as_stock_would(tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "MAX_WIDTH_WHOLE", 2)
    rope = LONGROPE | {"original_max_position_embeddings": SWITCH}
    model = talking_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=SWITCH)
    choices = ["".join(letters) for letters in itertools.product("ab", repeat=4)]
    prompt = PROMPTS[1][:-1]
    with pipeline(model) as pipe:
        (result,) = pipe.generate([prompt], choice=choices)
        spellings = pipe.tokenizer(choices).input_ids
    stock = stock_model(model)

    @torch.no_grad()
    def logprob(tokens, at):
        return stock(torch.tensor([prompt + tokens[:at]])).logits[0, -1].log_softmax(0)[tokens[at]]

    expected = torch.tensor([sum(logprob(tokens, at) for at in range(4)) for tokens in spellings]).softmax(0)
    assert list(result.probs.values()) == pytest.approx(expected.tolist(), rel=5e-3)


def test_as_transformers_switches_too(pipe, model):
    tokens = pipe.as_transformers().generate(torch.tensor(PROMPTS[:1]), max_new_tokens=30)
    assert tokens[:, len(PROMPTS[0]) :].tolist() == stock_tokens(model, PROMPTS[:1], max_new_tokens=30)


def test_a_model_whose_generate_keeps_its_cache_keeps_it_here(tmp_path):
    assert describe(open_source(long_model(tmp_path, "llama"))).rope_switch is None
