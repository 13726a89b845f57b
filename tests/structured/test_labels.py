"""`choice` compares whole labels. The reference is stock transformers, with one pass for each label."""

import csv
import itertools
import math
import random
import string
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rayresume
from rayresume import Request
from rayresume.core.options import Options
from rayresume.core.request import Score
from rayresume.core.search import labels
from rayresume.core.search.labels import LabelSearch, LabelTrie
from tests import commands, in_process, instant
from tests.chain import stock_model
from tests.gate import until
from tests.small_tokenizer import save_sentencepiece
from tests.structured.models import ASK
from tests.tiny import talking_model, tiny_model

LABELS = ["yes", "no", "not sure", "none", "yes!", "x"]
PROMPTS = ["Hi", "A prompt that fills more than two blocks of the cache."]


@torch.no_grad()
def stock_probs(model, prompt, spellings):
    """`spellings` has each label's tokens. No label may begin more than one other."""
    stock = stock_model(model)
    likelihoods = {}
    for label, tokens in spellings.items():
        if stock.config.is_encoder_decoder:
            start = [stock.config.decoder_start_token_id]
            logits = stock(torch.tensor([prompt]), decoder_input_ids=torch.tensor([start + tokens[:-1]])).logits[0]
        else:
            logits = stock(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :]
        likelihoods[label] = math.exp(logits.double().log_softmax(1)[range(len(tokens)), tokens].sum())
    left = dict(likelihoods)
    for short, long in itertools.permutations(spellings, 2):
        if spellings[long][: len(spellings[short])] == spellings[short]:
            left[short] -= likelihoods[long]
    return {label: value / sum(left.values()) for label, value in left.items()}


def assert_as_stock(model, pipe, result, choices=LABELS, before=()):
    spellings = {label: pipe.tokenizer.encode(label, add_special_tokens=False) for label in choices}
    expected = stock_probs(model, [*result.prompt_token_ids, *before], spellings)
    assert list(result.probs) == list(choices) and result.probs == pytest.approx(expected, rel=2e-3)
    assert result.text == max(expected, key=expected.get) and result.finish_reason == "stop"
    assert result.token_ids == [*before, *spellings[result.text]]


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3_5_text", "gpt_neo", "t5"])
def test_probs_are_those_of_stock_transformers_for_each_kind_of_cache(tmp_path, model_type):
    model = talking_model(tmp_path, model_type)
    with in_process.pipeline(model) as pipe:
        for result in pipe.generate(PROMPTS, choice=LABELS):
            assert_as_stock(model, pipe, result)


def test_the_labels_share_the_prompt_and_those_of_one_token_need_no_step(pipe):
    def positions(**options):
        before = pipe.stats().stages[0].tokens_computed
        pipe.generate(PROMPTS[1], cache_salt=str(options), **options)
        return pipe.stats().stages[0].tokens_computed - before

    assert positions(choice=["a", "b", "c"]) == positions(max_new_tokens=1) == len(PROMPTS[1])
    assert positions(choice=["abc", "abd", "xy"]) == len(PROMPTS[1]) + len(["a", "ab", "x"])


@pytest.mark.parametrize("stage", [0, 1])
def test_a_lost_stage_and_the_batch_change_no_bit(thinker, stage):
    with in_process.pipeline(thinker) as pipe:
        expected = [pipe.generate([Request(each, id=n)], choice=LABELS)[0] for n, each in enumerate(PROMPTS)]
        in_process.losing(pipe, stage, at=len(PROMPTS[1]) + 2)
        assert pipe.generate(PROMPTS, choice=LABELS) == expected and len(pipe.stats().recoveries) == 1


def test_a_fleet_a_small_cache_and_a_stored_run_give_the_same(pipe, thinker, tmp_path):
    prompts = PROMPTS * 4
    expected = pipe.generate(prompts, tmp_path, choice=LABELS, logprobs=1)
    assert rayresume.open_run(tmp_path).results() == expected
    for setting in ({"replicas": 2}, {"kv_cache_bytes": 12 * 8192, "prefix_cache": False}):
        with in_process.pipeline(thinker, **setting) as other:
            assert other.generate(prompts, choice=LABELS, logprobs=1) == expected
    (last,) = [chunk for chunk in pipe.stream(PROMPTS[0], choice=LABELS) if chunk.finish_reason]
    assert last.probs == expected[0].probs


def test_an_interrupted_comparison_goes_on_from_its_checkpoint(pipe, thinker, tmp_path):
    expected = pipe.generate(PROMPTS[:1], choice=LABELS)
    with in_process.pipeline(thinker) as held:
        in_process.holding(held, at=6)
        stream = held.stream([PROMPTS[0], Request("a", choice=["a"])], tmp_path, choice=LABELS)
        next(stream)
        until(lambda: any(b'"expanded":[[[]' in entry.read_bytes() for entry in tmp_path.glob("log/*.jsonl")))
        stream.close()
    assert pipe.generate([PROMPTS[0], Request("a", choice=["a"])], tmp_path, choice=LABELS)[:1] == expected


def test_samples_are_drawn_from_the_probs_and_beams_are_the_best(pipe):
    choices = ["a", "b", "c", "d"]
    (greedy,) = pipe.generate("Hi", choice=choices)
    (sampled,) = pipe.generate("Hi", choice=choices, temperature=1, seed=0, num_return_sequences=1000)
    counts = Counter(output.text for output in sampled.outputs)
    assert {label: counts[label] / 1000 for label in choices} == pytest.approx(greedy.probs, abs=0.04)
    (beams,) = pipe.generate("Hi", choice=choices, num_beams=3, num_return_sequences=3)
    assert [output.text for output in beams.outputs] == sorted(choices, key=greedy.probs.get, reverse=True)[:3]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_ten_thousand_labels_are_searched(thinker, prefix_cache):
    choices = [f"{number:04}" for number in range(10_000)]
    with in_process.pipeline(thinker, prefix_cache=prefix_cache) as pipe:
        (result,) = pipe.generate(PROMPTS[1], choice=choices)
        spellings = torch.tensor(pipe.tokenizer(choices[::10], add_special_tokens=False).input_ids)
        digits = pipe.tokenizer.encode("0123456789", add_special_tokens=False)
    with torch.no_grad():
        ids = torch.cat([torch.tensor(result.prompt_token_ids).expand(1000, -1), spellings[:, :3]], 1)
        logprobs = stock_model(thinker)(ids, logits_to_keep=4).logits.log_softmax(-1)
    heads = logprobs[:, :3].gather(2, spellings[:, :3, None]).sum(1)
    assert result.text == choices[(heads + logprobs[:, 3, digits]).argmax()]
    assert 1 < len(result.probs) < 10_000


@settings(max_examples=60)
@given(
    paths=st.lists(
        st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple), min_size=1, max_size=30, unique=True
    ),
    options=st.sampled_from(
        [
            Options(),
            Options(num_beams=3, num_return_sequences=3),
            Options(do_sample=True, temperature=0.5, num_return_sequences=3, seed=1),
        ]
    ),
    seed=st.integers(0, 100),
)
def test_a_search_finds_what_scoring_every_label_does(paths, options, seed):
    def winners(most_scored_whole):
        with mock.patch.multiple(labels, MAX_SCORED_WHOLE=most_scored_whole, MAX_WIDTH_SEARCHED=2):
            trie = LabelTrie({str(path): path for path in paths})
        search = LabelSearch(trie, options)
        while nodes := search.next_nodes():
            for node in nodes:
                rng = random.Random(f"{seed}{node}")
                weights = [rng.random() ** 3 for _ in range(3)]
                search.expand(
                    node, [Score(math.log(weights[token] / sum(weights) * 0.999)) for token in trie.children[node]]
                )
        return search.winners()

    assert winners(0) == winners(100)


def test_labels_follow_the_reasoning(thinker):
    with in_process.pipeline(thinker) as pipe:
        options = {"chat_template_kwargs": {"opened": True}, "temperature": 1.5, "top_k": 0, "max_new_tokens": 600}
        results = pipe.generate([ASK] * 8, choice=LABELS, seed=0, **options)
        closer = pipe.tokenizer.convert_tokens_to_ids("</think>")
        whole = [result for result in results if result.finish_reason == "stop"]
        for result in whole:
            thought = result.token_ids[: result.token_ids.index(closer) + 3]
            spellings = {label: pipe.tokenizer.encode(label, add_special_tokens=False) for label in LABELS}
            expected = stock_probs(thinker, result.prompt_token_ids + thought, spellings)
            assert result.probs == pytest.approx(expected, rel=5e-3) and result.reasoning
            assert result.token_ids == thought + spellings[result.text]
        (cut,) = pipe.generate(ASK, choice=LABELS, **options | {"max_new_tokens": 10, "seed": 0})
    assert whole and (cut.finish_reason, cut.text, cut.probs) == ("length", "", None)


def test_a_model_that_may_reason_does_so_only_if_that_is_its_likeliest_start(pipe, thinker):
    prompt = pipe.generate(ASK, max_new_tokens=1)[0].prompt_token_ids
    with torch.no_grad():
        logits = stock_model(thinker)(torch.tensor([prompt])).logits[0, -1]
    opener = pipe.tokenizer.convert_tokens_to_ids("<think>")
    letters = sorted(string.ascii_letters, key=lambda letter: logits[pipe.tokenizer.convert_tokens_to_ids(letter)])
    (direct,) = pipe.generate(ASK, choice=letters[-1:], max_new_tokens=5)
    (reasoned,) = pipe.generate(ASK, choice=letters[:1], max_new_tokens=5)
    assert (direct.text, direct.reasoning) == (letters[-1], None)
    assert (reasoned.token_ids[0], len(reasoned.token_ids), reasoned.finish_reason) == (opener, 5, "length")


def test_sentencepiece_adds_no_space_to_a_label(tmp_path):
    model = save_sentencepiece(tiny_model(tmp_path, "llama", vocab_size=300))
    with in_process.pipeline(model) as pipe:
        results = pipe.generate([Request("a", choice=[label]) for label in ("red", " red", "red fox")])
        spelled = [pipe.tokenizer.convert_ids_to_tokens(result.token_ids) for result in results]
    assert [result.text for result in results] == ["red", " red", "red fox"]
    assert spelled == [["r", "e", "d"], ["▁red"], ["r", "e", "d", "▁fox"]]


def test_a_label_that_does_not_fit_is_refused_and_a_bias_steers_token_by_token(pipe):
    (refused,) = pipe.generate("Hi", choice=LABELS, max_new_tokens=3)
    assert "longest label has 8 tokens" in refused.error
    (steered,) = pipe.generate("Hi", choice=LABELS, logit_bias={pipe.tokenizer.convert_tokens_to_ids("x"): 100})
    assert (steered.text, steered.probs) == ("x", None)


def test_a_ban_leaves_a_label_out(pipe):
    (result,) = pipe.generate("Hi", choice=LABELS, bad_words_ids=[pipe.tokenizer.encode("no")])
    assert list(result.probs) == ["yes", "yes!", "x"]


def test_a_table_has_a_column_for_each_label(pipe, thinker, tmp_path):
    rows = commands.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}, {"prompt": "Hi", "choice": ["a", "b"]}])
    with mock.patch.object(instant, "InstantDriver", in_process.LocalDriver):
        flags = ["-i", rows, "-o", tmp_path / "out.csv", "--option", 'choice=["yes", "Yes", " no"]', "--no-chat"]
        outcome = commands.rayresume("run", "-m", thinker, *flags)
    assert outcome.code == 0, outcome.err
    first, second = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    (expected,) = pipe.generate("Hi", choice=["yes", "Yes", " no"])
    assert [float(first[name]) for name in ("prob_yes", "prob_Yes_2", "prob_no")] == list(expected.probs.values())
    assert second["prob_yes"] == "" and '"a"' in second["probs"]
