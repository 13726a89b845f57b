import pytest
from transformers import GenerationConfig

from rayresume.core.options import Options, resolve
from rayresume.model.loader.defaults import generation_defaults


def test_a_typical_config_becomes_options_quietly(caplog):
    config = GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=[1, 2], pad_token_id=1, stop_strings=["a"])
    stored = config.to_dict() | {"typical_p": 1.0, "epsilon_cutoff": 0.0, "cache_implementation": "hybrid"}
    assert resolve(generation_defaults(stored)) == Options(
        do_sample=True, temperature=0.6, eos_token_id=(1, 2), stop="a"
    )
    assert not caplog.records


def test_a_models_temperature_does_not_turn_sampling_on():
    assert not resolve(generation_defaults({"temperature": 0.7})).do_sample


@pytest.mark.parametrize(
    "setting",
    [{"typical_p": 0.5}, {"encoder_no_repeat_ngram_size": 3}, {"renormalize_logits": True}, {"seed": 1}, {"new": 2}],
)
def test_what_cannot_be_honoured_is_named(setting, caplog):
    assert generation_defaults(setting | {"top_k": 4}) == {"top_k": 4}
    [(name, value)] = setting.items()
    assert f"{name}={value}" in caplog.text
