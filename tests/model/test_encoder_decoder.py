from itertools import pairwise

import numpy as np
import pytest
import torch

from rayresume import Request
from rayresume.core.runner import CacheKind, WorkerConfig
from rayresume.errors import UsageError
from rayresume.model.loader.source import open_source
from rayresume.model.verify.chain import span_of
from rayresume.model.verify.comparison import stock_logits
from rayresume.model.verify.support import Method, Support
from rayresume.worker.assembly import assemble
from rayresume.worker.inspection import describe, inspect_model
from rayresume.worker.loading import load
from tests.chain import greedy, load_stages, stock_model
from tests.in_process import losing, pipeline
from tests.pipelines import stock_tokens
from tests.tiny import ENCODER_DECODERS, tiny_model

PREFIX = 9
TOKENS = [*range(40, 40 + PREFIX), 1, *range(90, 100)]


@pytest.fixture(scope="module", params=ENCODER_DECODERS)
def model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), request.param, **ENCODER_DECODERS[request.param])


def span(start, stop, key=0):
    return span_of(key, TOKENS, start, stop, PREFIX + 1, PREFIX)


@pytest.mark.parametrize("cuts", [[], [1, 4, 6], [3, 5]])
def test_tokens_and_logits_are_those_of_transformers(model, cuts):
    stages, stock = load_stages(model, cuts), stock_model(model)
    got = torch.cat([stages.logits([span(*each)]) for each in [(0, 10), (10, 11), (11, 20)]])
    torch.testing.assert_close(got, stock_logits(stock, TOKENS, PREFIX), atol=5e-4, rtol=0)
    options = {"max_new_tokens": 8, "eos_token_id": None, "forced_eos_token_id": None}
    expected = stock.generate(torch.tensor([TOKENS[:PREFIX]]), **options)[0, 1:].tolist()
    assert greedy(stages, TOKENS[: PREFIX + 1], 8, PREFIX) == expected


def test_a_decoder_stage_recovers_from_its_boundary_without_the_encoder(model):
    encoder, lower, upper = stages = load_stages(model, [4, 6])

    def allocated(*piece):
        return stages.allocate([span(*piece)])

    assert describe(open_source(model)).encoder_layers == 4
    assert [each.info.cache_kind for each in (encoder, lower)] == [CacheKind.NOTHING, CacheKind.POSITIONS]
    encoded = encoder.run([span(0, PREFIX)], None)  # a first span may end with the encoder's input
    progress = encoder.progress
    rest = encoder.run([span(PREFIX, 20, key=7)], None)
    assert not rest.any() and encoder.progress == progress

    recorded = np.concatenate([lower.run(allocated(0, PREFIX), encoded), lower.run(allocated(PREFIX, 20), rest)])
    assert np.array_equal(recorded[:PREFIX], encoded)
    expected = stock_logits(stock_model(model), TOKENS, PREFIX)
    torch.testing.assert_close(upper.forward(allocated(0, 20), recorded), expected, atol=5e-4, rtol=0)
    stages.fork(1, 0, 14)
    torch.testing.assert_close(upper.forward(allocated(14, 20, 1), recorded[14:]), expected[5:], atol=5e-4, rtol=0)
    with pytest.raises(ValueError, match="cut through the encoder's input"):
        encoder.run([span(0, PREFIX - 1)], None)


def test_t5_refuses_float16(tmp_path):
    with pytest.raises(UsageError, match="overflow float16"):
        load(open_source(tiny_model(tmp_path, "t5")), WorkerConfig(range(8), dtype="float16"))


@pytest.mark.parametrize(
    ("name", "cuts"),
    [
        ("google/flan-t5-small", [3, 8, 12]),
        pytest.param("facebook/bart-large-cnn", [6, 12, 18], marks=pytest.mark.slow),
    ],
)
def test_a_real_checkpoint(name, cuts):
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(name)("Translate to German: The house by the river is old.").input_ids
    stock = stock_model(name)
    stock.generation_config = type(stock.generation_config)(decoder_start_token_id=stock.config.decoder_start_token_id)
    start, *expected = stock.generate(torch.tensor([prompt]), max_new_tokens=12)[0].tolist()
    assert greedy(load_stages(name, cuts), [*prompt, start], len(expected), len(prompt)) == expected


@pytest.mark.parametrize(("model_type", "overrides"), [("t5", {"relative_attention_max_distance": 20}), ("marian", {})])
def test_bits_depend_on_neither_the_batch_the_chunks_nor_the_split(tmp_path, model_type, overrides):
    """The sources end inside a block, at a block's end, and past a partition of keys and the reach of the bias."""
    folder = tiny_model(tmp_path, model_type, **overrides)
    lengths = [5, 32, 150]
    tokens = [[(7 * at + length) % 200 + 5 for at in range(length + 45)] for length in lengths]

    def piece(key, start, stop):
        return span_of(key, tokens[key], start, stop, lengths[key] + 1, lengths[key])

    whole = load_stages(folder).logits([piece(key, 0, length + 45) for key, length in enumerate(lengths)]).split(45)
    stages = load_stages(folder, [2, 4, 7])
    assert all(stage.info.exact for stage in stages)
    for key, length in enumerate(lengths):
        expected = stock_logits(stock_model(folder), tokens[key], length)
        torch.testing.assert_close(whole[key], expected, atol=5e-4, rtol=0)
        stages.logits([piece(key, 0, length)])
        edges = pairwise(length + offset for offset in (0, 1, 12, 15, 16, 17, 45))
        assert torch.equal(torch.cat([stages.logits([piece(key, *each)]) for each in edges]), whole[key])


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"no_repeat_ngram_size": 2}], ids=str)
def test_a_batch_with_decoder_input_ids_is_that_of_transformers_across_a_loss(model, options):
    prompts = [TOKENS[:PREFIX], list(range(10, 45)), list(range(10, 45))]
    options = options | {"min_new_tokens": 12, "max_new_tokens": 12, "logprobs": 0}
    with pipeline(model, stages=3) as pipe:
        calm = pipe.generate(prompts, decoder_input_ids=[70, 71], cache_salt="apart", **options)
        losing(pipe, 2, at=42)
        results = pipe.generate(prompts, decoder_input_ids=[1, 70, 71], **options)
        assert len(pipe.stats().recoveries) == 1
    assert [result.logprobs for result in results] == [result.logprobs for result in calm]
    del options["logprobs"]
    expected = stock_tokens(model, prompts, decoder_input_ids=torch.tensor([[70, 71]]), **options)
    assert [[70, 71, *result.token_ids] for result in results] == expected


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {"decoder_input_ids": [5]}, "needs an encoder-decoder"),
        ("t5", {"decoder_input_ids": [5000]}, "decoder_input_ids"),
        ("t5", {"max_attention_window_size": 8}, "decoder-only"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, model_type, options, message):
    with (
        pipeline(tiny_model(tmp_path, model_type), max_model_len=128) as pipe,
        pytest.raises(UsageError, match=message),
    ):
        pipe.generate([TOKENS], **options)


def test_a_model_whose_positions_skip_padding_runs_on_its_own_cache(tmp_path):
    folder = tiny_model(tmp_path, "m2m_100")
    source = open_source(folder)
    support = Support(paged=True, general=Method.CHUNKED)
    stage = assemble(inspect_model(source)[0], source.tensors(), WorkerConfig(range(8)), support)
    assert stage.why_not_paged == "its positions skip padding tokens"
    expected = stock_logits(stock_model(folder), TOKENS, PREFIX)
    torch.testing.assert_close(stage.forward([span(0, 20)], None), expected, atol=5e-4, rtol=0)


def test_decoder_input_ids_count_towards_the_decoders_length(tmp_path):
    with pipeline(tiny_model(tmp_path, "t5", eos_token_id=None), max_model_len=32) as pipe:
        fits, too_long = pipe.generate([Request(TOKENS, decoder_input_ids=[5] * count) for count in (28, 31)])
    assert len(fits.token_ids) == 3 and "32 tokens leave no room" in too_long.error
