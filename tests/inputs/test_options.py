import json

import pytest

from rayresume.core.options import Options
from rayresume.errors import UsageError
from rayresume.inputs.options import resolve


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": -1}, "temperature=-1"),
        ({"temperature": False}, "temperature=False"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"top_p": 1.5}, "top_p=1.5"),
        ({"top_k": 2.5}, "top_k=2.5"),
        ({"repetition_penalty": 0}, "repetition_penalty=0"),
        ({"stop": [""]}, "stop="),
        ({"bad_words_ids": [[]]}, "bad_words_ids="),
        ({"logit_bias": {-1: 2}}, "logit_bias="),
        ({"logits_processor": ["text"]}, "logits_processor="),
        ({"num_return_sequences": 2}, "needs sampling or num_beams"),
        ({"num_return_sequences": 3, "num_beams": 2}, "can't exceed num_beams"),
        ({"num_beams": 3, "num_beam_groups": 2, "diversity_penalty": 1}, "must divide"),
        ({"num_beams": 4, "num_beam_groups": 2}, "need each other"),
        ({"num_beams": 2, "prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens can't"),
        ({"min_new_tokens": 3, "max_new_tokens": 2}, "min_new_tokens can't"),
        ({"forced_bos_token_id": 0, "suppress_tokens": [0]}, "forced_bos_token_id"),
        ({"forced_eos_token_id": 2, "suppress_tokens": [1, 2]}, "forced_eos_token_id"),
    ],
)
def test_a_bad_option_is_refused_by_name(given, message):
    with pytest.raises(UsageError, match=message):
        resolve({}, given)


@pytest.mark.parametrize("zero", [0, 0.0, "0", "0.0"])
def test_a_temperature_of_zero_is_greedy(zero):
    assert resolve({"do_sample": True}, {"temperature": zero}) == Options()


def test_a_temperature_turns_sampling_on_unless_told_not_to():
    assert resolve({}, {"temperature": 0}, {"temperature": 0.5}).do_sample
    assert not resolve({}, {"temperature": 0.5, "do_sample": False}).do_sample


def test_later_layers_win_and_none_changes_nothing():
    options = resolve({"top_k": 1, "top_p": 0.5, "max_new_tokens": 9}, {"top_k": 2}, {"top_p": None, "max_length": 30})
    assert options == Options(do_sample=True, top_k=2, top_p=0.5, max_length=30)


def test_options_survive_storage_but_for_their_code():
    given = {"sequence_bias": {(1, 2): -1.5}, "logit_bias": {"3": 2}, "stop_strings": "a", "early_stopping": "never"}
    options = resolve({}, given | {"logits_processor": print})
    assert options.logits_processor == (print,)
    assert Options(**json.loads(json.dumps(options.to_json()))) == resolve({}, given)
