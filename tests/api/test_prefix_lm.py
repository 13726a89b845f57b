"""A prompt that attends to itself both ways, against stock transformers with `token_type_ids`."""

import pytest
import torch

import rayresume
from rayresume import Request
from rayresume.errors import UsageError
from rayresume.model.split import token_types
from rayresume.model.split.architecture import trace_architecture
from rayresume.model.verify.comparison import check_tiny_copy, stock_logits
from rayresume.worker.assembly import assemble
from rayresume.worker.layers import attention as paged_attention
from tests.chain import stock_model
from tests.in_process import losing, pipeline
from tests.pipelines import killed
from tests.tiny import tiny_config, tiny_model

LONG = [(7 * at) % 200 + 5 for at in range(70)]  # more than a micro-batch, and several blocks
NEW = 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "hrm_text", eos_token_id=None, prefix_lm=True)


def stock_tokens(model, prompt, prefix):
    stock, tokens = stock_model(model), list(prompt)
    for _ in range(NEW):
        types = [1] * prefix + [0] * (len(tokens) - prefix)
        tokens.append(int(stock_logits(stock, tokens, token_types=types)[-1].argmax()))
    return tokens[len(prompt) :]


def test_neither_chunks_nor_the_prefix_cache_nor_a_loss_cut_the_prefix(model):
    cases = [(LONG, None), (LONG[:50], None), (LONG, 40), (LONG[:60], 40), (LONG, 0), (LONG[:1], None)]
    requests = [
        Request(prompt, token_type_ids=None if prefix is None else [1] * prefix + [0] * (len(prompt) - prefix))
        for prompt, prefix in cases
    ]
    expected = [stock_tokens(model, prompt, len(prompt) if prefix is None else prefix) for prompt, prefix in cases]
    assert len({tuple(expected[index]) for index in (0, 2, 4)}) == 3
    with pipeline(model, stages=1, max_batch_tokens=16) as pipe:
        results = [pipe.generate([request], max_new_tokens=NEW, logprobs=0)[0] for request in requests]
        assert [result.token_ids for result in results] == expected and pipe.stats().exact
        assert [result.cached_tokens for result in results] == [0, 0, 0, 48, 0, 0]
        beams = pipe.generate([LONG], max_new_tokens=4, num_beams=2)[0].token_ids
        ids = torch.tensor([LONG])
        stock = stock_model(model).generate(ids, token_type_ids=torch.ones_like(ids), max_new_tokens=4, num_beams=2)
        assert beams == stock[0, len(LONG) :].tolist()
        losing(pipe, 0, at=75)
        together = pipe.generate(requests, max_new_tokens=NEW, logprobs=0, cache_salt="anew")
        assert [each.logprobs for each in together] == [each.logprobs for each in results]
        assert len(pipe.stats().recoveries) == 1


def test_types_that_mark_no_prefix_fail_their_request(model, llama):
    with pipeline(model, stages=1) as pipe:
        requests = [Request([5, 6, 7], token_type_ids=types) for types in ([1, 1], [1, 0, 1], [1, 1, 0])]
        requests.append(Request([5, 6, 7], max_attention_window_size=2))
        short, scattered, fine, narrow = pipe.generate(requests, max_new_tokens=1)
    assert (
        "2 token_type_ids for a prompt of 3" in short.error and "must come first" in scattered.error and not fine.error
    )
    assert "prefix of 3 tokens must fit" in narrow.error
    with pipeline(llama) as pipe, pytest.raises(UsageError, match="takes no token_type_ids"):
        pipe.generate([[5, 6]], token_type_ids=[1, 1])


def test_a_scored_prompt_does_not_see_the_tokens_that_it_predicts(model):
    expected = stock_logits(stock_model(model), LONG).log_softmax(-1)[range(len(LONG) - 1), LONG[1:]]
    with pipeline(model, stages=1) as pipe:
        (result,) = pipe.generate([LONG], max_new_tokens=0, prompt_logprobs=0)
    assert result.prompt_logprobs[1:] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_types_that_a_model_embeds_are_stock_beside_other_types_and_none(model_type, tmp_path):
    model, ids = tiny_model(tmp_path, model_type, eos_token_id=None), torch.tensor([LONG])
    given = [[0] * 70, None, [0] * 30 + [1] * 40]
    keywords = [{} if types is None else {"token_type_ids": torch.tensor([types])} for types in given]
    expected = [stock_model(model).generate(ids, max_new_tokens=NEW, **each)[0, 70:].tolist() for each in keywords]
    with pipeline(model) as pipe:
        losing(pipe, 0, at=75)
        results = pipe.generate([Request(LONG, token_type_ids=types) for types in given], max_new_tokens=NEW)
        assert [result.token_ids for result in results] == expected and expected[0] != expected[2]
        assert len(pipe.stats().recoveries) == 1
        with pytest.raises(UsageError, match="has the type 256"):
            pipe.generate([[5]], token_type_ids=[256])


@pytest.mark.slow
def test_a_prefix_survives_a_real_kill(model):
    with rayresume.Pipeline(model, stages=1, max_batch_tokens=16) as pipe:
        (result,) = killed(pipe, 0, [LONG], at=75, max_new_tokens=NEW)
    assert result.token_ids == stock_tokens(model, LONG, len(LONG))


@pytest.mark.parametrize(
    ("model_type", "overrides", "expected"),
    [
        ("hrm_text", {"prefix_lm": True}, 1),
        ("hrm_text", {"prefix_lm": False}, None),
        ("paligemma", {}, 0),
        ("gemma3", {}, None),  # whose type 1 is for images
        ("bert", {}, None),  # which embeds its types
    ],
)
def test_a_prefix_lm_is_known_by_its_mask(model_type, overrides, expected):
    assert trace_architecture(tiny_config(model_type, **overrides)).prefix_type == expected


def test_the_start_up_check_notices_a_prefix_that_is_run_causally(monkeypatch):
    config, metadata = tiny_config("hrm_text", prefix_lm=True), paged_attention.AttentionMetadata
    support = check_tiny_copy(config, assemble)
    assert support.paged and support.general and support.exact
    monkeypatch.setattr(paged_attention, "AttentionMetadata", lambda *args: metadata(*args[:4]))
    assert "paged: the logits differ at position 0" in check_tiny_copy(config, assemble).reason


def test_it_also_notices_a_prefix_that_no_mask_has_shown(monkeypatch):
    monkeypatch.setattr(token_types, "_sees_ahead", lambda *_: False)
    support = check_tiny_copy(tiny_config("hrm_text", prefix_lm=True), assemble)
    assert not (support.paged or support.general) and "type 1 attend to later ones" in support.reason
