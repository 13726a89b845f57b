import random
from collections import Counter

import pytest
import torch

from rayresume.core.options import Options
from rayresume.core.request import Score
from rayresume.core.runner import Candidate
from rayresume.core.search.beams import BeamSearch
from rayresume.sample.sampler import sample
from tests.decoding import ending, random_model, search, span_of, stock_tokens


@pytest.fixture(scope="module")
def model():
    return random_model(vocab_size=16, num_hidden_layers=1, initializer_range=0.15)


def tokens_of(outputs):
    return [tokens for tokens, _, _ in outputs]


@pytest.mark.parametrize("seed", range(40))
def test_beams_match_transformers(model, seed):
    rng = random.Random(seed)
    prompt, beams, eos = rng.choices(range(16), k=rng.choice([1, 5])), rng.randint(2, 5), rng.sample(range(16), 3)
    extras = {
        "repetition_penalty": 1.4,
        "no_repeat_ngram_size": 2,
        "min_new_tokens": 3,
        "forced_bos_token_id": min({*range(16)} - {*eos}),
        "forced_eos_token_id": eos[:1],
        "bad_words_ids": [[4], [5, 6]],
        "stopping_criteria": [lambda ids, scores, **_: ids[:, -2:].sum(1) == 13],
    }
    options = dict(rng.sample(sorted(extras.items()), 2)) | {
        "num_beams": beams,
        "num_return_sequences": rng.randint(1, beams),
        "length_penalty": rng.choice([-1.0, 0.0, 1.0, 2.0]),
        "early_stopping": rng.choice([True, False, "never"]),
        "eos_token_id": eos[: rng.randint(1, 3)],
        "max_new_tokens": 10,
    }
    ours, theirs = tokens_of(search(model, prompt, **options)), stock_tokens(model, prompt, **options)
    if "stopping_criteria" in options:  # transformers pads these with an EOS
        padded = [[*tokens, eos[0]] for tokens in ours]
        theirs = [row[:-1] if row == pad else row for row, pad in zip(theirs, padded, strict=True)]
    assert ours == theirs


@torch.inference_mode()
def diverse_search(model, prompt, groups, width, penalty, steps):
    """Diverse beam search with a Hamming penalty (Vijayakumar et al., 2016), over the whole vocabulary."""
    beams = [[(0.0, [])] for _ in range(groups)]
    for _ in range(steps):
        taken = []
        for group in beams:
            offers = [
                (total + logprob - penalty * taken.count(token), [*new, token])
                for total, new in group
                for token, logprob in enumerate(
                    model(torch.tensor([prompt + new])).logits[0, -1].log_softmax(0).tolist()
                )
            ]
            group[:] = sorted(offers, reverse=True)[:width]
            taken += [new[-1] for _, new in group]
    return [new for _, new in sorted((beam for group in beams for beam in group), reverse=True)]


@pytest.mark.parametrize(("groups", "width", "penalty"), [(2, 2, 0.7), (3, 1, 5.0), (2, 3, 100.0)])
def test_diverse_groups_match_a_plain_search(model, groups, width, penalty):
    options = {"num_beams": groups * width, "num_return_sequences": groups * width, "max_new_tokens": 5}
    found = tokens_of(search(model, [1, 2], num_beam_groups=groups, diversity_penalty=penalty, **options))
    assert found == diverse_search(model, [1, 2], groups, width, penalty, 5)
    assert found != tokens_of(search(model, [1, 2], **options))


def test_the_first_group_is_a_plain_search_even_as_others_finish(model):
    options = {"eos_token_id": [3, 7, 11], "max_new_tokens": 8, "length_penalty": 0.0}
    for prompt in ([1], [2, 5], [9, 9, 4]):
        found = search(
            model, prompt, num_beams=6, num_beam_groups=3, diversity_penalty=1.0, num_return_sequences=6, **options
        )
        assert all(
            row in tokens_of(found)
            for row in stock_tokens(model, prompt, num_beams=2, num_return_sequences=2, **options)
        )


def test_beam_sampling_has_the_distribution_of_transformers(model):
    count, prompt = 1500, [1, 2]
    options = {"num_beams": 2, "do_sample": True, "temperature": 3.0, "top_k": 8, "max_new_tokens": 2}
    with torch.random.fork_rng(), torch.inference_mode():
        torch.manual_seed(0)
        theirs = Counter(
            map(tuple, model.generate(torch.tensor([prompt] * count), pad_token_id=0, **options)[:, 2:].tolist())
        )
        table = model(torch.tensor([[*prompt, token] for token in range(16)])).logits

    searches = [BeamSearch(Options(**options)) for _ in range(count)]
    for _ in range(2):
        live = [(seed, i, new) for seed, each in enumerate(searches) for i, new in enumerate(each.beams)]
        spans = [span_of(prompt + new, prompt_length=2, seed=seed, index=i, **options) for seed, i, new in live]
        answers = iter(sample(spans, torch.stack([table[new[0], 2] if new else table[0, 1] for _, _, new in live])))
        for each in searches:
            each.advance([next(answers).candidates for _ in each.beams], ending(options))
    ours = Counter(tuple(each.best()[0][0]) for each in searches)

    common = [key for key, seen in (ours + theirs).items() if seen >= 20]
    statistic = sum((ours[key] - theirs[key]) ** 2 / (ours[key] + theirs[key]) for key in common)
    assert len(common) > 10
    assert statistic < len(common) + 4 * (2 * len(common)) ** 0.5  # four deviations of chi-squared


def test_outputs_carry_the_models_scores_and_their_endings(model):
    options = {"num_beams": 4, "num_return_sequences": 4, "eos_token_id": [3], "max_new_tokens": 4}
    for tokens, scores, reason in search(model, [1, 2], logprobs=1, repetition_penalty=2.0, **options):
        logprobs = model(torch.tensor([[1, 2, *tokens]])).logits[0, 1:-1].log_softmax(1).detach()
        assert [score.logprob for score in scores] == pytest.approx(logprobs[range(len(tokens)), tokens], abs=1e-4)
        assert reason == ("stop" if tokens[-1] == 3 else "length")


def test_too_few_outputs_are_repeated(model):
    outputs = search(model, [1], num_beams=3, num_return_sequences=2, forced_eos_token_id=5, max_new_tokens=1)
    assert tokens_of(outputs) == [[5], [5]]


def test_a_search_with_no_new_tokens_has_empty_outputs():
    beams = BeamSearch(Options(num_beams=2, max_new_tokens=0))
    assert beams.advance([()], lambda tokens: None) == []
    assert beams.best() == [([], [], "length")]


def test_the_stored_state_never_changes():
    beams = BeamSearch(Options(num_beams=2))
    offers = [Candidate(7, -0.5, 0, Score(-0.25, ((7, -0.25),))), Candidate(8, -1.0, 0, None)]
    assert beams.advance([offers], lambda tokens: "stop" if tokens == [8] else None) == [0]
    live = {"tokens": [7], "scores": [[-0.25, ((7, -0.25),)]], "total": -0.5, "ending": None}
    finished = {"tokens": [8], "scores": [], "total": -1.0, "ending": "stop"}
    assert beams.to_json() == {"groups": [{"live": [live], "finished": [finished]}]}
