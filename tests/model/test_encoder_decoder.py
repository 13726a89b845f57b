import numpy as np
import pytest
import torch

from rayresume.core.runner import CacheKind, WorkerConfig
from rayresume.errors import UsageError
from rayresume.model.loader.source import open_source
from rayresume.model.verify.chain import span_of
from rayresume.model.verify.comparison import stock_logits
from rayresume.worker.inspection import describe
from rayresume.worker.loading import load
from tests.chain import greedy, load_stages, stock_model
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
    encoder, lower, upper = load_stages(model, [4, 6])
    assert describe(open_source(model)).encoder_layers == 4
    assert [each.info.cache_kind for each in (encoder, lower)] == [CacheKind.NOTHING, CacheKind.POSITIONS]
    encoded = encoder.run([span(0, PREFIX)], None)  # a first span may end with the encoder's input
    progress = encoder.progress
    rest = encoder.run([span(PREFIX, 20, key=7)], None)
    assert not rest.any() and encoder.progress == progress

    recorded = np.concatenate([lower.run([span(0, PREFIX)], encoded), lower.run([span(PREFIX, 20)], rest)])
    assert np.array_equal(recorded[:PREFIX], encoded)
    expected = stock_logits(stock_model(model), TOKENS, PREFIX)
    torch.testing.assert_close(upper.forward([span(0, 20)], recorded), expected, atol=5e-4, rtol=0)
    upper.fork(1, 0, 14)
    torch.testing.assert_close(upper.forward([span(14, 20, 1)], recorded[14:]), expected[5:], atol=5e-4, rtol=0)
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
