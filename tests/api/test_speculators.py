"""Drafts from Medusa heads and prediction layers change nothing but the number of steps."""

import subprocess
import sys
from pathlib import Path

import pytest

from rayresume import Request
from rayresume.errors import UsageError
from tests.in_process import losing, pipeline
from tests.pipelines import stock_tokens
from tests.speculators import fitted_heads, model_with_mtp, save_heads
from tests.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("steady_depth")

PROMPT = [(5 * at + at // 3) % 8 for at in range(37)]
NEW = {"max_new_tokens": 40, "logprobs": 0}
KINDS = [
    {},
    {"temperature": 0.3, "seed": 1},
    {"temperature": 0.3, "seed": 1, "num_return_sequences": 2},
    {"repetition_penalty": 1.1, "prompt_logprobs": 0},
    {"prompt_lookup_num_tokens": 4},
    {"max_attention_window_size": 40, "sink_token_length": 2},
    {"num_beams": 2},
]


@pytest.fixture(scope="module", params=["medusa", "mtp"])
def speculating(request, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "mtp":
        return model_with_mtp(folder, "deepseek_v3"), "mtp"
    return llama, save_heads(folder, fitted_heads(llama, PROMPT))


def test_the_output_is_the_same_with_any_options_and_across_losses(speculating):
    model, speculator = speculating
    with pipeline(model, speculator=speculator) as pipe:
        plain = pipe.generate([Request(PROMPT, **kind) for kind in KINDS[:4] + KINDS[5:]], num_draft_tokens=0, **NEW)
        assert (pipe.stats().tokens_drafted, pipe.stats().acceptance_rate) == (0, None)
        assert [plain[0].token_ids] == stock_tokens(model, [PROMPT], max_new_tokens=40)
        for kind, expected in zip(KINDS, [*plain[:4], plain[0], *plain[4:]], strict=True):
            before = pipe.stats().tokens_drafted
            assert pipe.generate([Request(PROMPT, **kind)], **NEW)[0].outputs == expected.outputs, kind
            assert (pipe.stats().tokens_drafted > before) == ("num_beams" not in kind)
        assert 0 < pipe.stats().acceptance_rate < 1
        for stage in (0, 1):
            losing(pipe, stage, at=range(50, 55))
            assert pipe.generate([PROMPT], **NEW)[0].outputs == plain[0].outputs
        assert [each.stage for each in pipe.stats().recoveries] == [0, 1]


@pytest.mark.parametrize("model_type", ["llama", "gpt_neo"], ids=["paged", "with a cache of its own"])
@pytest.mark.parametrize("limit", [None, 1])
def test_heads_that_are_right_save_steps(model_type, limit, tmp_path):
    model = tiny_model(tmp_path / "model", model_type, eos_token_id=None)
    with pipeline(model, speculator=save_heads(tmp_path / "heads", fitted_heads(model, PROMPT))) as pipe:
        (result,) = pipe.generate([PROMPT], max_new_tokens=43, num_draft_tokens=limit)
        stats = pipe.stats()
    assert [result.token_ids] == stock_tokens(model, [PROMPT], max_new_tokens=43)
    assert (stats.tokens_drafted, stats.acceptance_rate) == (20 if limit else 30, 1)


def test_a_run_resumes_with_or_without_drafts(llama, tmp_path):
    other = Request(PROMPT, repetition_penalty=1.1)
    with pipeline(llama, speculator=save_heads(tmp_path / "heads", fitted_heads(llama, PROMPT))) as pipe:
        first = pipe.generate(
            [Request(PROMPT, num_draft_tokens=1), other], run_dir=tmp_path / "run", num_draft_tokens=2, **NEW
        )
    with pipeline(llama) as pipe:
        assert pipe.generate([PROMPT, other], run_dir=tmp_path / "run", **NEW) == first
        with pytest.raises(UsageError, match="needs a pipeline with a speculator"):
            pipe.generate([PROMPT], num_draft_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--independent"]])
def test_the_example_trains_heads_that_beat_chance(llama, tmp_path, flags):
    script = Path(__file__).parents[2] / "examples" / "train_medusa.py"
    subprocess.run([sys.executable, script, tmp_path, "--model", llama, "--questions", "600", *flags], check=True)
    with pipeline(llama, speculator=tmp_path) as pipe:
        pipe.generate([[{"role": "user", "content": "Why not?"}]], max_new_tokens=100, num_draft_tokens=1)
        assert pipe.stats().acceptance_rate > 4 / 256  # four times chance: a random model is hard to foresee
