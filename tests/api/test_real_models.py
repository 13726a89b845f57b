"""Pretrained models against stock transformers."""

import pytest

import rayresume
from tests.pipelines import killed, stock_tokens

SMOLLM, GPT2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google/flan-t5-small"
QUESTIONS = ["Why is the sky blue?", "Write a haiku about a lighthouse in a storm.", "Say only: yes."]


@pytest.mark.parametrize(
    ("model", "other_counts"),
    [(SMOLLM, []), *(pytest.param(model, [1, 3], marks=pytest.mark.slow) for model in (SMOLLM, GPT2))],
)
def test_greedy_tokens_are_transformers_and_logits_the_same_bits_after_a_kill_or_a_new_split(model, other_counts):
    prompts = [[{"role": "user", "content": text}] for text in QUESTIONS] if model == SMOLLM else QUESTIONS
    options = {"max_new_tokens": 20, "output_logits": True}

    with rayresume.Pipeline(model, stages=2, max_batch_tokens=7) as pipe:
        clean = pipe.generate(prompts, **options)
        ids = [result.prompt_token_ids for result in clean]
        assert [result.token_ids for result in clean] == stock_tokens(model, ids, max_new_tokens=20)
        assert killed(pipe, 1, prompts, at=len(ids[1]) + 10, cache_salt="again", **options) == clean
        assert pipe.stats().exact and pipe.stats().stages[1].tokens_replayed > len(ids[1])
        for count in other_counts:
            assert rayresume.generate(model, prompts[:count], stages=count, **options) == clean[:count]


@pytest.mark.slow
def test_an_encoder_decoder_survives_kills_in_both_stacks_without_running_its_encoder_again():
    prompts = ["Translate to German: The house by the lake is very old, and nobody lives there.", QUESTIONS[0]]
    with rayresume.Pipeline(T5, stages=[4, 4, 8]) as pipe:
        for stage in (1, 2):
            before = pipe.stats().stages
            results = killed(pipe, stage, prompts, at=5, max_new_tokens=16)
            ids = [result.prompt_token_ids for result in results]
            assert [result.token_ids for result in results] == stock_tokens(T5, ids, max_new_tokens=16)

            after, generated = pipe.stats().stages, sum(len(result.token_ids) for result in results)
            assert after[0].tokens_computed - before[0].tokens_computed < sum(map(len, ids)) + 2 * generated
            if stage == 1:
                assert after[1].tokens_computed <= generated
            else:
                assert after[2].tokens_replayed == sum(map(len, ids))
                assert after[1].tokens_computed - before[1].tokens_computed < sum(map(len, ids)) + 2 * generated
