"""Text that a grammar fixes is spelled in the tokenizer's own tokens, and goes through the stages as one chunk."""

from unittest import mock

import pytest
from transformers import AutoTokenizer

from rayresume import Request
from rayresume.core import request_state
from rayresume.core.sched.scheduler import Scheduler
from rayresume.sample import sampler
from tests import in_process
from tests.speculators import fitted_heads, save_heads
from tests.tiny import tiny_model

FIELDS = {
    "customer": {"enum": ["Ada", "Grace Hopper"]},
    "quantity": {"type": "integer", "minimum": 1, "maximum": 500},
    "delivery_note": {"type": "string", "maxLength": 12},
    "is_urgent": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
OPTIONS = {"json_schema": SCHEMA, "temperature": 1.0, "seed": 3, "max_new_tokens": 100}
PROMPTS = [f"Order {number}:" for number in range(6)]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def with_real_tokenizer(folder, tokenizer, model_type="llama"):
    tokenizer.save_pretrained(tiny_model(folder, model_type, vocab_size=len(tokenizer)))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    return with_real_tokenizer(tmp_path_factory.mktemp("smol"), tokenizer)


@pytest.fixture(scope="module")
def pipe(model):
    with in_process.pipeline(model) as pipe:
        yield pipe


@pytest.fixture(scope="module")
def expected(pipe):
    return tokens(pipe.generate(PROMPTS, **OPTIONS))


def tokens(results):
    assert all(result.parsed for result in results)
    return [result.token_ids for result in results]


def test_keys_are_spelled_as_the_tokenizer_spells_them(expected, tokenizer):
    for ids in expected:
        pieces = "|".join(tokenizer.batch_decode([[token] for token in ids]))
        for key in FIELDS:
            assert "|".join(tokenizer.batch_decode([[token] for token in tokenizer.encode(key)])) in pieces


def test_fixed_tokens_take_no_steps_of_their_own(pipe, expected):
    def steps(**options):
        with mock.patch.object(Scheduler, "update", autospec=True, side_effect=Scheduler.update) as update:
            assert tokens(pipe.generate(PROMPTS[:1], **OPTIONS, **options)) == expected[:1]
        return sum(bool(call.args[1].pieces) for call in update.call_args_list)

    fixed = sum(len(pipe.tokenizer.encode(key)) for key in FIELDS)
    assert max(steps(), steps(logprobs=0)) <= len(expected[0]) - fixed


@pytest.mark.parametrize("options", [{"logprobs": 0}, {"prompt_lookup_num_tokens": 3}, {"no_repeat_ngram_size": 50}])
def test_scores_and_drafts_change_no_token(pipe, expected, options):
    assert tokens(pipe.generate(PROMPTS, **OPTIONS, **options)) == expected


def test_a_speculator_the_batch_and_the_chunks_change_no_token(model, expected, tmp_path, monkeypatch, steady_depth):
    monkeypatch.setattr(sampler, "MAX_FORCED", 2)
    heads = save_heads(tmp_path / "heads", fitted_heads(model, [1, 2, 3], new=4))
    with in_process.pipeline(model, speculator=heads, max_batch_tokens=4, replicas=2) as pipe:
        alone = [pipe.generate([Request(prompt, id=number)], **OPTIONS)[0] for number, prompt in enumerate(PROMPTS)]
        assert tokens(alone) == expected and pipe.stats().tokens_drafted


@pytest.mark.parametrize(("stage", "at"), [(0, 8), (1, 16)])
def test_a_lost_stage_changes_no_token(model, expected, stage, at):
    with in_process.pipeline(model) as pipe:
        in_process.losing(pipe, stage, at=range(at, at + 6))
        assert tokens(pipe.generate(PROMPTS, **OPTIONS)) == expected and len(pipe.stats().recoveries) == 1


@pytest.mark.parametrize("model_type", ["mistral", "qwen3_5_text"])
def test_windows_and_recurrent_state_take_chunks_too(tmp_path, tokenizer, model_type, monkeypatch):
    with in_process.pipeline(with_real_tokenizer(tmp_path, tokenizer, model_type)) as pipe:
        chunked = tokens(pipe.generate(PROMPTS, **OPTIONS, prompt_lookup_num_tokens=3))
        monkeypatch.setattr(sampler, "MAX_FORCED", 0)
        assert tokens(pipe.generate(PROMPTS, **OPTIONS)) == chunked


def test_running_ahead_of_the_samples_changes_no_token(pipe, expected, monkeypatch):
    monkeypatch.setattr(request_state, "LONG_FREE_TEXT", 0)
    for options in ({}, {"logprobs": 0}, {"prompt_lookup_num_tokens": 3}):
        assert tokens(pipe.generate(PROMPTS, **OPTIONS, **options)) == expected


def test_a_limit_and_a_stop_string_cut_a_chunk(pipe, expected):
    for limit in range(1, 6):
        assert pipe.generate(PROMPTS[:1], **OPTIONS | {"max_new_tokens": limit})[0].token_ids == expected[0][:limit]
    (stopped,) = pipe.generate(PROMPTS[:1], **OPTIONS, stop="_note")
    assert stopped.text.endswith('"delivery') and stopped.finish_reason == "length"


def test_a_ban_does_not_reach_a_fixed_token(pipe, tokenizer):
    results = pipe.generate(PROMPTS, **OPTIONS, bad_words_ids=[tokenizer.encode("customer")], logprobs=0)
    assert tokens(results)
