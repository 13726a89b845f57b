import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from rayresume.core.options import GENERATOR, Options
from rayresume.core.prompt import PromptLayout
from rayresume.core.random import splitmix64
from rayresume.core.runner import OutputKind, SequenceInfo, Span
from rayresume.errors import ErrorCode
from rayresume.sample import draws as sampling_draws
from rayresume.sample.rules import Choice
from rayresume.sample.sampler import sample
from tests.decoding import decode, random_model, span_of, stock_tokens

PROMPT = [3, 9, 4, 3, 9, 7]


@pytest.fixture(scope="module")
def model():
    return random_model(vocab_size=24, num_hidden_layers=1)


def noise(rows, vocabulary, seed=0, scale=3.0):
    return torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(seed)) * scale


def choices_of(spans):
    return [Choice(span, span.stop, row) for row, span in enumerate(spans)]


def only_even(ids, scores):
    return scores.masked_fill(torch.arange(scores.shape[1]) % 2 != ids.shape[1] % 2, -math.inf)


# Each builds options that change the `plain` greedy continuation.
RULES = {
    "repetition": lambda plain: {"repetition_penalty": 3.0},
    "reward for repeats": lambda plain: {"repetition_penalty": 0.3},
    "no 1-grams": lambda plain: {"no_repeat_ngram_size": 1},
    "no 2-grams": lambda plain: {"no_repeat_ngram_size": 2, "repetition_penalty": 0.3},
    "bad words": lambda plain: {"bad_words_ids": [[PROMPT[-1], plain[0]], [plain[3]], [1] * 40]},
    "an EOS is no bad word": lambda plain: {"bad_words_ids": [[plain[2]]], "eos_token_id": [plain[2]]},
    "min_new_tokens": lambda plain: {"min_new_tokens": 3, "eos_token_id": plain[:4]},
    "min_length": lambda plain: {"min_length": len(PROMPT) + 3, "eos_token_id": plain[:4]},
    "min_new_tokens wins": lambda plain: {"min_length": 18, "min_new_tokens": 1, "eos_token_id": plain[1:4]},
    "suppress": lambda plain: {"suppress_tokens": plain[1:3]},
    "suppress at first": lambda plain: {"begin_suppress_tokens": plain[:3]},
    "bias, then penalty": lambda plain: {"sequence_bias": [[[5], 6.0], [[5, 6], 9.0]], "repetition_penalty": 4.0},
    "forced EOS": lambda plain: {"forced_eos_token_id": [plain[-1] ^ 1], "bad_words_ids": [[plain[-1] ^ 1]]},
    "processor": lambda plain: {"logits_processor": [only_even], "repetition_penalty": 1.5},
    "criterion": lambda plain: {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] == plain[4]]},
}


@pytest.mark.parametrize("rule", RULES)
def test_greedy_rules_match_transformers(model, rule):
    [plain] = stock_tokens(model, PROMPT, max_new_tokens=14)
    options = RULES[rule](plain) | {"max_new_tokens": 14}
    [expected] = stock_tokens(model, PROMPT, **options)
    assert decode(model, PROMPT, **options) == expected != plain


@pytest.mark.parametrize("prompt", [[3], PROMPT])
def test_forced_bos_follows_only_a_lone_token_and_delays_suppression(model, prompt):
    [forced] = stock_tokens(model, prompt, forced_bos_token_id=11, max_new_tokens=4)
    options = {"forced_bos_token_id": 11, "begin_suppress_tokens": forced[:2], "max_new_tokens": 4}
    assert [decode(model, prompt, **options)] == stock_tokens(model, prompt, **options) != [forced]


def test_presence_and_frequency_count_new_tokens_only():
    def choose(**options):
        span = span_of([0, 0, 0, 1, 1, 2], prompt_length=3, **options)
        return sample([span], torch.tensor([[1.0, 3.0, 2.5, 0.0]]))[0].tokens

    assert choose(presence_penalty=1.9) == [1]
    assert choose(presence_penalty=2.1) == [0]
    assert choose(frequency_penalty=0.4) == [1]
    assert choose(frequency_penalty=0.6) == [2]
    assert choose(logit_bias={3: 3.1}) == [3]


def test_rules_do_not_see_the_prefix():
    span = span_of([2, 2, 1], prefix=2, no_repeat_ngram_size=1, min_length=2, eos_token_id=[0, 99])
    assert sample([span], torch.tensor([[9.0, 8.0, 7.0, 6.0]]))[0].tokens == [2]


@pytest.mark.parametrize("scale", [0.5, 4.0])  # top-p ends beyond the shortlist, and within it
def test_filters_keep_what_transformers_keeps(scale):
    settings = [
        {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "num_beams": beams}
        for temperature in (0.6, 1.0)
        for top_k in (0, 1, 40, 700, 5000)
        for top_p in (0.0, 0.8, 1.0)
        for min_p in (0.0, 0.05)
        for beams in (1, 2)
    ]
    logits = noise(len(settings), 2003, scale=scale)
    scores = logits.clone()
    floors = sampling_draws.warp(scores, choices_of([span_of([1], do_sample=True, **row) for row in settings]))
    for row, expected, kept in zip(settings, logits[:, None], scores >= floors, strict=True):
        warpers = [
            transformers.TemperatureLogitsWarper(row["temperature"]),
            transformers.TopKLogitsWarper(row["top_k"] or 2003, min_tokens_to_keep=row["num_beams"]),
            transformers.TopPLogitsWarper(row["top_p"], min_tokens_to_keep=row["num_beams"]),
            transformers.MinPLogitsWarper(row["min_p"], min_tokens_to_keep=row["num_beams"]),
        ]
        assert kept.equal(transformers.LogitsProcessorList(warpers)(None, expected)[0].isfinite()), row


@pytest.mark.parametrize("varied", ["seed", "index", "step"])
def test_draws_follow_the_distribution(varied):
    count = 3000
    logits = torch.tensor([1.0, -9.0, 0.0, 2.0, 0.5, -1.0])
    options = {"do_sample": True, "temperature": 2.0, "top_k": 4}
    if varied == "step":
        spans = [span_of([0] * (1 + step), prompt_length=1, **options) for step in range(count)]
    else:
        spans = [span_of([0], **{varied: value}, **options) for value in range(count)]
    seen = Counter(answer.tokens[0] for answer in sample(spans, logits.expand(count, -1)))
    expected = dict(zip([0, 2, 3, 4], (logits[[0, 2, 3, 4]] / 2).softmax(0) * count, strict=True))
    assert seen.keys() == expected.keys()
    assert sum((seen[token] - mean) ** 2 / mean for token, mean in expected.items()) < 16.3  # chi-squared, p = 0.001


def test_the_draw_for_accelerators_agrees_with_the_cpus():
    scores = noise(64, 300)
    choices = choices_of([span_of([1], do_sample=True, seed=i, top_k=i % 3 * 20, top_p=0.9) for i in range(64)])
    floors = sampling_draws.warp(scores, choices)
    points = torch.from_numpy(sampling_draws.uniforms(choices, 1))
    assert sampling_draws._draw_batch(scores, floors, points) == sampling_draws.draw(scores, floors, choices)


def test_random_numbers_never_change():
    """A resumed run must draw what its first driver would have. To change these, name a new generator."""

    def output(state, number):
        bits = (state + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    assert GENERATOR == "splitmix64"
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert splitmix64(np.uint64([1234567]), np.uint64([0, 1, 2])).tolist() == published
    for seed in (0, -1, 2**64 - 2):
        choices = choices_of([span_of([7] * 9, prompt_length=4, index=3, seed=seed)])
        stream = output(output(seed % 2**64, 3), 5)
        assert sampling_draws.uniforms(choices, 2).tolist() == [
            [((output(stream, n) >> 12) + 0.5) / 2**52 for n in (0, 1)]
        ]
    spans = [span_of([0] * (1 + step), prompt_length=1, seed=42, do_sample=True) for step in range(8)]
    answers = sample(spans, torch.linspace(0, 2, 20).expand(8, -1))
    assert [answer.tokens[0] for answer in answers] == [12, 2, 11, 6, 17, 12, 13, 0]


def mixed_batch(vocabulary):
    rng = random.Random(0)
    spans = []
    for seed in range(40):
        beams = rng.choice([1, 1, 1, 3])
        options = {
            "do_sample": rng.random() < 0.7,
            "temperature": rng.uniform(0.5, 2),
            "top_k": rng.choice([0, 7, 50, 900]),
            "top_p": rng.choice([1, 0.5, 0.95]),
            "min_p": rng.choice([0, 0.01]),
            "repetition_penalty": rng.choice([1, 1.3]),
            "frequency_penalty": rng.choice([0, 0.2]),
            "logprobs": rng.choice([None, 0, 3, 20]),
            "prompt_logprobs": 2,
        }
        tokens = rng.choices(range(vocabulary), k=9)
        spans.append(span_of(tokens, prompt_length=8, scored=rng.choice([0, 4]), seed=seed, num_beams=beams, **options))
    return spans, [noise(max(1, span.scored), vocabulary, seed) for seed, span in enumerate(spans)]


@pytest.mark.parametrize(("vocabulary", "dtype"), [(1001, torch.bfloat16), (40_003, torch.float32)])  # with ties; large
def test_a_row_is_bit_identical_whatever_its_neighbours_and_threads(vocabulary, dtype):
    spans, logits = mixed_batch(vocabulary)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = [sample([span], rows.to(dtype))[0] for span, rows in zip(spans, logits, strict=True)]
        torch.set_num_threads(2)
        batch = torch.cat(logits).to(dtype)
        together = sample(spans, batch)
    finally:
        torch.set_num_threads(threads)
    assert together == alone
    assert not any(answer.error for answer in alone)
    assert batch.equal(torch.cat(logits).to(dtype))


@pytest.mark.gpu
def test_a_gpu_chooses_as_the_cpu_does():
    spans, logits = mixed_batch(40_003)
    for here, there in zip(sample(spans, torch.cat(logits)), sample(spans, torch.cat(logits).cuda()), strict=True):
        assert here.tokens == there.tokens
        assert [pick.token for pick in here.candidates] == [pick.token for pick in there.candidates]


def test_scores_are_the_models_own():
    logits = noise(3, 50)
    options = {"do_sample": True, "temperature": 0.5, "repetition_penalty": 2.0, "output_logits": True}
    [answer] = sample([span_of([5, 6, 7], scored=3, logprobs=2, prompt_logprobs=1, **options)], logits)
    logprobs = logits.log_softmax(1)
    assert [score.logprob for score in answer.prompt_scores] == [logprobs[0, 6], logprobs[1, 7]]
    assert [score.top[0][0] for score in answer.prompt_scores] == logits[:2].argmax(1).tolist()
    [score] = answer.scores
    top = logprobs[2].topk(2)
    assert score.logprob == logprobs[2, answer.tokens[0]]
    assert score.top == tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    assert score.logits == logits[2].numpy().tobytes()


def test_spans_that_choose_nothing():
    logits = noise(4, 50)
    tokens = [5, 6, 7, 8, 9]
    idle = Span(0, SequenceInfo(Options(), PromptLayout(5)), tokens, 0, 2)
    chunk = Span(1, SequenceInfo(Options(prompt_logprobs=0), PromptLayout(5)), tokens, 1, 3, scored=2)
    raw = Span(2, SequenceInfo(Options(), PromptLayout(5), output_kind=OutputKind.LOGITS), tokens, 0, 5, scored=2)
    first, second, third = sample([idle, chunk, raw], logits)
    assert not any(first)
    assert [score.logprob for score in second.prompt_scores] == logits.log_softmax(1)[[0, 1], [7, 8]].tolist()
    assert (third.logits == logits[2:].numpy()).all() and not third.prompt_scores


@pytest.mark.parametrize("right", range(4))
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 3.0, "presence_penalty": 2.0}])
def test_drafts_change_nothing(model, options, right):
    expected = decode(model, PROMPT, max_new_tokens=4, **options)
    tokens = PROMPT + [token if i != right else token ^ 1 for i, token in enumerate(expected[:3])]
    logits = model(torch.tensor([tokens])).logits[0, -4:].detach()
    logits[right + 1 :] = math.nan  # what follows a wrong draft must not matter
    [answer] = sample([span_of(tokens, prompt_length=len(PROMPT), samples=4, logprobs=0, **options)], logits)
    assert answer.tokens == expected[: right + 1]
    assert len(answer.scores) == right + 1


def test_drafts_end_at_a_criterion_and_before_a_failure():
    logits = torch.eye(4)[1:]
    span = span_of([0, 1, 2], prompt_length=1, samples=3, stopping_criteria=lambda ids, _: ids[0, -1] == 2)
    [answer] = sample([span], logits)
    assert (answer.tokens, answer.stopped) == ([1, 2], True)
    logits[1] = math.nan
    [answer] = sample([span], logits)
    assert (answer.tokens, answer.error) == ([1], None)


@pytest.mark.parametrize("method", [{}, {"do_sample": True, "top_p": 0.5, "top_k": 0}, {"num_beams": 2}])
@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (math.nan, {}, "not finite"),
        (math.inf, {}, "not finite"),
        (0, {"suppress_tokens": range(8)}, "rule out"),
        (0, {"logits_processor": lambda ids, scores: 1 / 0}, "logits_processor raised ZeroDivisionError"),
        (0, {"logits_processor": lambda ids, scores: None}, "must return a tensor"),
        (0, {"stopping_criteria": lambda ids, scores: {}[1]}, "stopping_criteria raised KeyError"),
    ],
)
def test_a_failure_stays_with_its_span(method, value, options, message):
    good = span_of([1], logprobs=1, **method)
    logits = noise(2, 8)
    logits[0, 3] = value
    failed, fine = sample([span_of([1], logprobs=1, **method, **options), good], logits)
    assert message in failed.error and not failed.tokens and not failed.candidates
    assert failed.error_code is (ErrorCode.NO_TOKEN if message == "rule out" else None)
    assert [fine] == sample([good], logits[1:]) and not fine.error


def test_a_prompt_with_nan_logits_fails():
    assert "not finite" in sample([span_of([1, 2], samples=0, scored=2)], torch.full((2, 4), math.nan))[0].error


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"logit_bias": {2: 1e300}, "temperature": 0.1}])
def test_extreme_settings_choose_the_best_token(options):
    span = span_of([0], do_sample=True, top_p=0.9, **options)
    assert sample([span], torch.tensor([[1.0, 30.0, 31.0, -4.0]]))[0].tokens == [2]
