from dataclasses import replace

import numpy as np
import pytest

from rayresume.core.request import Request
from rayresume.errors import UsageError
from rayresume.inputs.admission import InputProcessor
from rayresume.inputs.options import resolve
from tests.simulation.model import shape

PROCESSOR = InputProcessor(shape(), max_model_len=10)
SEED_OF_A = 4453716986992266975


def admit(prompt, number=0, id=None, processor=PROCESSOR, seed=1, **options):
    request = Request(prompt, id, **options)
    return processor.admit(number, request, given={}, shared=processor.options({}), seed=seed)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ("", "empty"),
        ([1] * 10, "too long"),
        ([1, 9], "token 9"),
        ([-1], "token -1"),
        ([1.5], "integers"),
        (None, "A prompt is"),
        ("text", "no tokenizer"),
    ],
)
def test_a_bad_prompt_is_its_own_error(prompt, message):
    assert message in admit(prompt).error


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, 7),
        ({"max_new_tokens": 2}, 2),
        ({"max_new_tokens": 99}, 7),
        ({"max_length": 5}, 2),
        ({"max_new_tokens": 0}, 0),
    ],
)
def test_the_length_limit_is_settled_at_admission(options, allowed):
    assert admit(np.array([1, 2, 3]), **options).options.max_new_tokens == allowed


def test_a_seed_is_the_requests_own_or_follows_from_the_runs_and_its_id():
    assert admit([1], seed=1, id="a").options.seed == admit([2], number=5, seed=1, id="a").options.seed
    assert len({admit([1], seed=run, id=id).options.seed for run in (1, 2) for id in "ab"}) == 4
    assert PROCESSOR.admit(0, Request([1], seed=42), {}, None, 1).options.seed == 42
    assert admit([1], seed=1, id="a").options.seed == SEED_OF_A  # stored runs depend on this


@pytest.mark.parametrize(
    ("defaults", "given", "samples"),
    [
        ({}, {"temperature": 0.5}, True),
        ({}, {"temperature": 0.5, "do_sample": False}, False),
        ({"do_sample": True}, {"temperature": 0}, False),
        ({"do_sample": True}, {}, True),
        ({"temperature": 0.5}, {}, False),
    ],
)
def test_temperature_decides_about_sampling(defaults, given, samples):
    assert resolve(defaults, given).do_sample is samples


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 1}, "Did you mean 'max_new_tokens'"),
        ({"top_p": 2}, "top_p=2"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stop": ""}, "stop"),
        ({"stop": "x"}, "needs a tokenizer"),
        ({"suppress_tokens": [9]}, "suppress_tokens has the token 9"),
        ({"adapter": "french"}, "Unknown adapter"),
        ({"num_return_sequences": 2}, "needs sampling"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(UsageError, match=message):
        PROCESSOR.options(options)


def test_an_encoders_input_does_not_count_against_the_output():
    processor = replace(PROCESSOR, shape=shape(encoder_layers=2), defaults={"decoder_start_token_id": 3})
    admission = admit([1] * 10, processor=processor, max_length=4)
    request = processor.request(admission.prompt, admission.options)
    assert admission.options.max_new_tokens == 3
    assert (request.prompt.tokens[-1], request.prompt.layout.encoder_length) == (3, 10)
