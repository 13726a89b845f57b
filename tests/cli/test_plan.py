"""`plan`, and the arithmetic that it shares with `stages="auto"`."""

import json

import pytest
from transformers import LlamaConfig

from rayresume.core.kv_cache.capacity import Capacity
from rayresume.core.options import Options
from rayresume.core.planning.shape import LayerShape, ModelShape
from rayresume.core.planning.sizing import GIB, Gpus, Sizing
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import SequenceInfo, Span
from rayresume.errors import UsageError
from rayresume.journal.ownership import HEARTBEAT
from rayresume.model.loader.source import open_source
from rayresume.worker.inspection import describe
from tests.chain import load_stages
from tests.commands import rayresume, write_rows
from tests.tiny import tiny_model

# 16 layers of 1 GiB, whose cache of 65,536 positions takes a quarter as much.
SIXTEEN = ModelShape("fake", (LayerShape(GIB // 2, GIB // 2, 2048),) * 16, 0, 0, False, 8, 8, 4096, "bfloat16", 2)


def cards(usable_gib, most=None):
    return Gpus(*[(usable_gib + 2) * GIB / 0.95] * 2, most)


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    """Its config, and nothing else."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    LlamaConfig(**sizes, **heads, dtype="bfloat16").save_pretrained(folder := tmp_path_factory.mktemp("70b"))
    return folder


def plan(model, *flags):
    outcome = rayresume("plan", "-m", model, "--json", *flags)
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def test_a_70b_model_from_its_config(llama_70b):
    made = plan(llama_70b, "--gpu", "L40S", "--max-model-len", 8192)
    assert made["gpus"] == len(made["stages"]) == 4
    assert sum(stage["weight_bytes"] for stage in made["stages"]) == 2 * 70_553_706_496
    assert sum(stage["kv_bytes_per_token"] for stage in made["stages"]) == 320 << 10
    assert made["journal"]["activation_bytes_per_token"] == 48 << 10
    assert made["journal"]["bytes_per_hour"] == pytest.approx(48 * 1024 * 1000 * 3600, rel=0.01)
    records = 48 * 1024 * 1000 * 3600 / (64 << 20)
    assert made["journal"]["requests_per_hour"]["put"] == pytest.approx(records + 3600 + 3600 / HEARTBEAT, rel=0.02)
    assert 4 < made["journal"]["peak_activation_bytes"] / (48 * 1024 * made["stages"][0]["cache_tokens"]) < 6
    assert 0.044 < made["journal"]["dollars_per_hour"] < 0.05
    assert len(plan(llama_70b, "--gpu", "L40S")["stages"]) == 5  # one sequence of 131,072 tokens takes 40 GiB

    text = rayresume("plan", "-m", llama_70b, "--gpu", 80, "--gpus", 2).out
    assert "2 stages on 2 GPUs of 80.0 GiB, in bfloat16" in text and "fewer than the longest" in text


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--gpu", "H100"], [8192, 1024]),
        (["--gpu", "L40S"], [4096, 512]),
        (["--gpu", "L4", "--stages", 1], [512, 256]),
        (["--gpu", "L4", "--stages", 1, "--quantization", "int4"], [2048, 256]),
        (["--gpu", "H100", "--setting", "max_batch_tokens=100"], [100, 1024]),
        (["--gpus-per-stage", 0], [512, 256]),
    ],
)
def test_batches_are_sized_by_the_card_and_the_model(tmp_path, flags, expected):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    LlamaConfig(**sizes, num_key_value_heads=8, dtype="bfloat16").save_pretrained(tmp_path)
    made = plan(tmp_path, *flags)
    assert [made["max_batch_tokens"], made["max_live_requests"]] == expected
    assert f"up to {expected[0]:,} positions" in rayresume("plan", "-m", tmp_path, *flags).out


def test_a_fleet(llama_70b):
    flags = ["--gpu", "L40S", "--max-model-len", 8192, "--replicas"]
    assert [plan(llama_70b, *flags, "auto", "--gpus", 30)[name] for name in ("replicas", "gpus")] == [7, 28]
    text = rayresume("plan", "-m", llama_70b, *flags, 3, "--stages", 6, "--setting", "min_stages=4").out
    assert "3 replicas of 6 stages on 18 GPUs" in text and "re-splits over as few as 4" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "H200", "--gpus", 5, "--stages", 2, "--replicas", 3], "3 replicas of 2 stages need 6"),
        (["--replicas", "0"], "replicas"),
        (["--replicas", "many"], "replicas"),
        (["--stages", 2, "--setting", "min_stages=3"], "only 2 stages"),
        (["--gpu", "L40S", "--stages", 2], "at least 4 stages"),
        (["--gpu", "L4", "--gpus", 4], "there can be 4"),
        (["--gpu", "3"], "No split fits"),
        (["--gpu", "H100", "--gpus", 2, "--stages", 4], "Too few GPUs"),
        (["--gpu", "nan"], "Unknown GPU"),
        (["--stages", 81], "Too many stages"),
        (["--tokens-per-second", "nan"], "positive"),
    ],
)
def test_refusals(llama_70b, flags, message):
    outcome = rayresume("plan", "-m", llama_70b, *flags)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize(("model_type", "dtype"), [("llama", "bfloat16"), ("gpt2", "float32")])
def test_the_figures_are_those_of_loaded_stages(tmp_path, model_type, dtype):
    model = tiny_model(tmp_path, model_type, dtype=dtype)
    made = plan(model, "--stages", "1,3", "--gpus-per-stage", 0)
    stages = load_stages(model, [1])
    for planned, stage in zip(made["stages"], stages, strict=True):
        assert planned["weight_bytes"] == pytest.approx(stage.info.weight_bytes, rel=0.05)
    rows = stages[0].run(stages.allocate([Span(0, SequenceInfo(Options(), PromptLayout(3)), [1, 2, 3], 0, 3)]), None)
    assert rows.nbytes == 3 * made["journal"]["activation_bytes_per_token"]


@pytest.mark.parametrize(
    ("gpus", "settings", "stages"),
    [
        (cards(20.1), {}, 1),
        (cards(19.9), {}, 2),  # the weights fit, but not a fair batch
        (cards(19.9, most=1), {}, 1),  # which has to do if there is no more
        (cards(19.9), {"max_sequences": 8}, 1),
        (cards(5.1), {}, 4),
        (cards(5.1), {"ranks": 2}, 2),
        (cards(20.1), {"share": 0.5}, 2),
        (cards(20.1), {"dtype": "float32"}, 2),
        (Gpus(cards(5.1).smallest, 80 * GIB), {}, 4),  # a stage may land on the smallest
        (cards(5.1), {"share": 0}, 1),
        (None, {}, 1),
    ],
)
def test_auto_takes_the_fewest_roomy_stages(gpus, settings, stages):
    assert len(Sizing(SIXTEEN, 4096, **settings).split("auto", gpus)) == stages


@pytest.mark.parametrize("kind", ["llama", "gpt_neo"])
def test_the_planned_kv_cache_is_that_of_a_cpu_stage_in_bfloat16(tmp_path, kind):
    model = tiny_model(tmp_path, kind)
    stages = load_stages(model, [2], dtype="bfloat16")
    sizing = Sizing(describe(open_source(model)), 512, share=0, dtype="bfloat16")
    assert stages[0].info.block_bytes == 16 * sizing.kv_bytes(range(2))


def test_only_what_surely_does_not_fit_is_refused():
    sizing = Sizing(SIXTEEN, 4096)
    assert len(sizing.split(2, Gpus(GIB, cards(8.1).largest))) == 2
    with pytest.raises(UsageError, match=r"8\.0 GiB of weights, and its GPU has room for 7\.9 GiB.*at least 3"):
        sizing.split(2, cards(7.9))

    on_cpus = Sizing(SIXTEEN, 4096, share=0)
    halves = on_cpus.split(2, None)
    on_cpus.check_hosts(halves, [9 * GIB, 9 * GIB])
    for memories, message in (([15 * GIB], "its weights are 16.0"), ([7 * GIB] * 3, "one stage's weights are 8.0")):
        with pytest.raises(UsageError, match=message):
            on_cpus.check_hosts(halves, memories)


@pytest.mark.parametrize("model_type", ["llama", "mamba", "qwen3_5_text", "lfm2", "gpt_neo", "t5"])
def test_it_says_whether_the_stages_will_share_prefixes(tmp_path, model_type):
    shares = Capacity.of([stage.info for stage in load_stages(tiny_model(tmp_path, model_type))]).sharing
    assert plan(tmp_path)["prefix_cache"]["enabled"] == shares == (model_type != "gpt_neo")
    assert f"The prefix cache is {'on.' if shares else 'off: the model'}" in rayresume("plan", "-m", tmp_path).out
    assert not plan(tmp_path, "--setting", "prefix_cache=false")["prefix_cache"]["enabled"]


def test_a_row_that_names_an_unknown_adapter_is_reported_as_run_would(llama, tmp_path):
    bodies = [{"model": name, "prompt": "a"} for name in ("sql", "sqll")]
    rows = write_rows(tmp_path / "in.jsonl", [{"custom_id": body["model"], "body": body} for body in bodies])
    (failure,) = plan(llama, "-i", rows, "--setting", 'adapters={"sql": "unread"}')["input"]["failures"]
    assert "Unknown model 'sqll'" in json.dumps(failure)
