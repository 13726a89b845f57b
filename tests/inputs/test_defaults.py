import json

import pytest
from transformers import GenerationConfig

from rayresume import Request
from rayresume.core.options import Options
from rayresume.core.rules import FIRST_RULES
from rayresume.errors import UsageError
from rayresume.inputs.defaults import generation_defaults, lacking_settings
from rayresume.inputs.options import resolve
from tests.in_process import pipeline
from tests.pipelines import stock_tokens
from tests.tiny import tiny_model


def test_a_typical_config_becomes_options():
    config = GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=[1, 2], pad_token_id=1, stop_strings=["a"])
    stored = config.to_dict() | {"typical_p": 1.0, "epsilon_cutoff": 0.0, "cache_implementation": "hybrid"}
    assert resolve(generation_defaults(stored)) == Options(
        do_sample=True, temperature=0.6, eos_token_id=(1, 2), stop="a"
    )
    assert not lacking_settings(stored)


def test_a_models_temperature_does_not_turn_sampling_on():
    assert not resolve(generation_defaults({"temperature": 0.7})).do_sample


@pytest.mark.parametrize(
    ("layers", "samples"),
    [
        ([{"top_p": 0.9}], True),
        ([{"top_k": 5}], True),
        ([{}, {"min_p": 0.1}], True),
        ([{"top_p": 1, "top_k": 0, "min_p": 0.0}], False),
        ([{"top_p": 0.9, "temperature": 0}], False),
        ([{"do_sample": False}, {"top_p": 0.9}], False),
    ],
)
def test_a_filter_turns_sampling_on_as_a_temperature_does(layers, samples):
    assert resolve({"top_k": 20}, *layers).do_sample == samples
    assert not resolve({"top_k": 20}, *layers, rules=FIRST_RULES).do_sample


def with_config(folder, model_type="llama", **settings):
    file = tiny_model(folder, model_type) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def test_a_setting_that_we_lack_is_refused_where_it_would_change_the_answer(tmp_path):
    model = with_config(tmp_path, typical_p=0.5, chat_format="unknown to transformers", seed=1)
    with pipeline(model) as pipe:
        assert [pipe.generate([1, 2], max_new_tokens=5)[0].token_ids] == stock_tokens(model, [[1, 2]], max_new_tokens=5)
        with pytest.raises(UsageError, match=r"typical_p=0\.5.*override_generation_config"):
            pipe.generate([1, 2], temperature=1)
        assert "typical_p" in pipe.generate([Request([1, 2], temperature=1)])[0].error
    with pipeline(model, override_generation_config={"typical_p": False}) as pipe:
        assert not pipe.generate([1, 2], temperature=1, max_new_tokens=5)[0].error


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [
        ("bart", {"encoder_no_repeat_ngram_size": 1}),
        ("llama", {"encoder_no_repeat_ngram_size": 1}),
        ("llama", {"renormalize_logits": True}),
    ],
)
def test_a_models_setting_is_applied_as_in_transformers(tmp_path, model_type, setting):
    model = with_config(tmp_path, model_type, **setting)
    prompts = [list(range(start, start + 150)) for start in range(3, 100, 20)]
    options = {
        "max_new_tokens": 12,
        "num_beams": 3,
        "repetition_penalty": 1.5,
        "suppress_tokens": list(range(200, 256)),
    }
    with pipeline(model) as pipe:
        applied = [result.token_ids for result in pipe.generate(prompts, **options)]
        without = [result.token_ids for result in pipe.generate(prompts, **options, **dict.fromkeys(setting, 0))]
    assert applied == stock_tokens(model, prompts, **options) != without
