import copy
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import cpu_offload, disk_offload
from accelerate.utils import OffloadedWeightsLoader
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from rayresume import resumable
from rayresume.resumable.weights import WeightsFingerprint
from tests.resuming.interrupting import assert_same, in_a_child, interrupt, kill, records, resume, run

ROOT = Path(__file__).parents[2]
SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LLAMA = SIZES | {"intermediate_size": 32, "num_key_value_heads": 1, "initializer_range": 0.5}
KINDS = {
    "gpt2": ("gpt2", SIZES | {"n_positions": 64, "initializer_range": 0.5}),
    "llama": ("llama", LLAMA),
    "sliding": ("mistral", LLAMA | {"sliding_window": 4}),
    "dynamic-rope": (
        "llama",
        LLAMA | {"max_position_embeddings": 4, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "mamba": ("mamba", {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 3, "initializer_range": 0.5}),
    "t5": ("t5", SIZES | {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 3, "decoder_start_token_id": 0}),
}
LAST_LAYER = {"gpt2": "transformer.h.2", "t5": "decoder.block.2", "mamba": "backbone.layers.2"}
INPUTS = {
    "input_ids": torch.tensor([[0, 0, 5, 9, 3, 7], [4, 8, 15, 16, 23, 42]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6]),
}


@cache
def original(kind):
    name, fields = KINDS[kind]
    config = transformers.AutoConfig.for_model(name, **fields, **TOKENS)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation="eager").eval()


def build(kind="gpt2"):
    return copy.deepcopy(original(kind))


def forward(model, **options):
    extra = {"decoder_input_ids": INPUTS["input_ids"][:, -3:]} if model.config.is_encoder_decoder else {}
    return model(**INPUTS, **extra, **options)


def generate(model, **options):
    return model.generate(**INPUTS, **{"max_new_tokens": 6} | options)


def last_layer(kind):
    return LAST_LAYER.get(kind, "model.layers.2")


def assert_continued(started, kind, passes):
    """The first of the passes ran only its last layer."""
    assert [started.count(last_layer(kind)[:-1] + layer) for layer in "012"] == [passes - 1, passes - 1, passes]


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_forward_pass_survives_kill_9(kind, tmp_path):
    started = resume(partial(build, kind), forward, tmp_path, (last_layer(kind), 0), how=kill, every=0)
    assert_continued(started, kind, passes=1)
    assert not [name for name in started if name.startswith("encoder")]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("kind", "do_sample"), [("gpt2", False), ("gpt2", True), ("t5", True)])
def test_generate_survives_kill_9(kind, do_sample, tmp_path):
    work = partial(generate, do_sample=do_sample)
    assert_continued(resume(partial(build, kind), work, tmp_path, (last_layer(kind), 1), how=kill, every=0), kind, 5)


def test_a_new_interpreter_recognizes_the_calls(tmp_path):
    work = partial(generate, do_sample=True)
    kill(partial(build, "llama"), work, tmp_path, stop_at=("model.layers.2.self_attn.o_proj", 3), number=signal.SIGTERM)
    script = f"""
from tests.resuming.test_transformers import *
torch.set_num_threads(1)
tokens, started = run(partial(build, "llama"), partial(generate, do_sample=True), {str(tmp_path)!r})
assert_continued(started, "llama", 3)
assert started.count("model.layers.2.self_attn.q_proj") == 2
assert tokens.tolist() == {run(partial(build, "llama"), work)[0].tolist()}
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "7"})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"do_sample": True, "repetition_penalty": 1.5, "output_scores": True}),
        ("llama", {"num_beams": 3, "num_return_sequences": 2}),
        ("llama", {"use_cache": False}),
        ("llama", {"cache_implementation": "static"}),
        ("llama", {"max_new_tokens": None, "max_length": 12, "min_length": 12, "eos_token_id": 3}),
        ("gpt2", {"output_hidden_states": True, "output_attentions": True}),
        ("sliding", {}),
        ("dynamic-rope", {}),
        ("mamba", {}),
        ("t5", {"num_beams": 2}),
    ],
    ids=str,
)
def test_generate_continues_in_the_middle_of_a_pass(kind, options, mode, tmp_path):
    work = partial(generate, return_dict_in_generate=True, **options)
    assert_continued(resume(partial(build, kind), work, tmp_path, (last_layer(kind), 3), mode=mode), kind, 3)


def test_hidden_states_and_attentions_of_skipped_layers(tmp_path):
    work = partial(forward, output_hidden_states=True, output_attentions=True)
    assert_continued(resume(build, work, tmp_path, ("transformer.h.2", 0)), "gpt2", 1)


@pytest.mark.parametrize("kind", ["llama", "sliding"])
def test_a_tokens_record_does_not_hold_the_whole_cache(kind, tmp_path):
    run(partial(build, kind), partial(generate, max_new_tokens=12), tmp_path, keep=True)
    stored = [path.read_bytes() for path in tmp_path.glob("calls/*")]
    tensor_bytes = sorted(len(data) - 8 - int.from_bytes(data[:8], "little") for data in stored)
    logits = 2 * 64 * 4
    keys_and_values = 3 * 2 * (2 * 8 * 4)
    assert tensor_bytes[:-1] == [logits + keys_and_values] * 11


def test_finished_calls_in_a_block_are_not_repeated(tmp_path):
    def work(model):
        first = generate(model, do_sample=True)
        return first, generate(model, do_sample=True), model(first).logits

    assert_continued(resume(build, work, tmp_path, ("transformer.h.2", 12)), "gpt2", 1)


def test_another_seed_or_a_longer_limit_gets_its_own_answer(tmp_path):
    def work(model, seed, limit):
        torch.manual_seed(seed)
        return generate(model, do_sample=True, max_new_tokens=limit, temperature=5.0)

    first, _ = run(build, partial(work, seed=1, limit=4), tmp_path, keep=True)
    for seed, limit, passes in [(2, 4, 3), (1, 6, 2)]:
        actual, started = run(build, partial(work, seed=seed, limit=limit), tmp_path, keep=True)
        assert_same(actual, run(build, partial(work, seed=seed, limit=limit))[0])
        assert started.count("") == passes and not torch.equal(actual, first)


def test_a_streamer_fed_from_a_thread_gets_every_token(tmp_path):
    def work(model, failures):
        class Streamer(list):
            put = list.append
            end = list.reverse

        def target():
            try:
                model.generate(INPUTS["input_ids"][1:], max_new_tokens=6, streamer=streamer)
            except Exception as error:
                failures.append(error)

        streamer = Streamer()
        thread = threading.Thread(target=target)
        thread.start()
        thread.join()
        return list(streamer)

    failures = []
    work = partial(work, failures=failures)
    assert_continued(resume(build, work, tmp_path, ("transformer.h.2", 3), how=run), "gpt2", 3)
    assert len(failures) == 1


def test_assisted_generation(tmp_path):
    def work(model):
        return model.generate(INPUTS["input_ids"][1:], max_new_tokens=6, assistant_model=build("llama"))

    passes = run(build, work)[1].count("")
    assert_continued(resume(build, work, tmp_path, ("transformer.h.2", passes - 1)), "gpt2", 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("every", [0, 300])
def test_a_layer_that_edits_another_layers_cache(mode, every, tmp_path):
    def meddling():
        model = build("llama")
        layer = model.model.layers[1]

        def edit(*args, cache, **kwargs):
            cache.layers[0].keys.mul_(2)
            return type(layer).forward(layer, *args, cache=cache, **kwargs)

        layer.forward = edit
        return model

    assert not torch.equal(run(meddling, generate)[0], run(partial(build, "llama"), generate)[0])
    resume(
        meddling, partial(generate, return_dict_in_generate=True), tmp_path, ("model.norm", 2), mode=mode, every=every
    )


def test_a_peft_model(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted():
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(build("llama"), config).eval()

    def work(model):
        with model.disable_adapter():
            plain = generate(model, max_new_tokens=2)
        return plain, generate(model)

    started = resume(adapted, work, tmp_path, ("base_model.model.model.layers.2", 7))
    assert [name for name in started if name[-9:-1] == ".layers."] == ["base_model.model.model.layers.2"]


def test_another_adapter_gets_no_stale_output(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(active):
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(build("llama"), config, "one")
        model.add_adapter("two", config)
        model.set_adapter(active)
        return model.eval()

    stop_at = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.one", 0
    interrupt(partial(adapted, "one"), forward, tmp_path, stop_at=stop_at)
    assert_same(run(partial(adapted, "two"), forward, tmp_path)[0], run(partial(adapted, "two"), forward)[0])


@pytest.fixture
def loads(monkeypatch):
    loaded = []
    load = OffloadedWeightsLoader.__getitem__
    monkeypatch.setattr(OffloadedWeightsLoader, "__getitem__", lambda self, key: loaded.append(key) or load(self, key))
    return loaded


def offloaded(how, folder, model=None):
    model = model or build("llama")
    if how == "device_map":
        if not (folder / "config.json").exists():
            model.save_pretrained(folder)
        places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.norm": "cpu"}
        places |= {"model.layers": "disk", "lm_head": "disk"}
        return type(model).from_pretrained(folder, device_map=places, offload_folder=folder / "offload")
    if how == "cpu":
        return cpu_offload(model, "cpu")
    whole = ["LlamaDecoderLayer"] if how == "whole layers" else None
    return disk_offload(model, folder, "cpu", offload_buffers=bool(whole), preload_module_classes=whole)


@pytest.mark.parametrize("how", ["disk", "whole layers", "device_map"])
def test_a_skipped_module_never_loads_its_weights(how, loads, tmp_path):
    model = partial(offloaded, how, tmp_path / "weights")
    work = partial(generate, max_new_tokens=3)
    expected, _ = run(model, work)
    kill(model, work, tmp_path, stop_at=("model.layers.2", 2), every=0)
    actual, _ = run(model, lambda model: (loads.clear(), work(model))[1], tmp_path)
    assert_same(actual, expected)
    assert {key.split(".")[2] for key in loads if ".layers." in key} == {"2"}
    assert loads.count("lm_head.weight") == 1


def test_entering_the_block_loads_no_weights(loads, tmp_path):
    model = offloaded("disk", tmp_path / "weights")
    for expected in (True, False):
        loads.clear()
        with resumable(model, tmp_path, keep=True), torch.no_grad():
            forward(model)
        assert bool(loads) is expected


@pytest.mark.parametrize("how", ["disk", "cpu", "device_map"])
def test_other_offloaded_weights_get_no_stale_output(how, tmp_path):
    def other():
        model = build("llama")
        model.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1
        return offloaded(how, tmp_path / "weights", model)

    interrupt(partial(offloaded, how, tmp_path / "weights"), forward, tmp_path, stop_at=("lm_head", 0))
    assert records(tmp_path) == ["0.0"]
    shutil.rmtree(tmp_path / "weights", ignore_errors=True)
    actual, started = run(other, forward, tmp_path)
    assert_same(actual, run(other, forward)[0])
    assert "model.layers.0" in started


def test_an_offloaded_square_weight_is_told_from_its_transposed_view(tmp_path):
    def transposed():
        model = build("llama")
        weight = model.model.layers[0].self_attn.o_proj.weight
        weight.data = weight.data.T
        return offloaded("cpu", tmp_path, model)

    run(partial(offloaded, "cpu", tmp_path), forward, tmp_path, keep=True)
    assert_same(run(transposed, forward, tmp_path)[0], run(transposed, forward)[0])


def test_weights_may_be_offloaded_differently_on_resuming(tmp_path):
    interrupt(partial(build, "llama"), generate, tmp_path, stop_at=("model.layers.2", 0))
    _, started = run(partial(offloaded, "disk", tmp_path / "weights"), generate, tmp_path)
    assert_continued(started, "llama", 6)


def tokenizer(letter="w", **settings):
    vocabulary = {f"{letter}{number}": number for number in range(63)} | {"abcdef": 63}  # which stop strings need
    words = Tokenizer(WordLevel(vocabulary, unk_token=f"{letter}9"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **settings)


def test_a_generation_with_stop_strings_resumes(tmp_path):
    def job(model):  # transformers hands the tokenizer on to every layer
        return generate(model, stop_strings=["w1 w1 w1 w1 w1 w1"], tokenizer=tokenizer())

    assert_continued(resume(partial(build, "llama"), job, tmp_path, ("model.layers.2", 3)), "llama", 3)


class Tokenizing(torch.nn.Module):
    def forward(self, words):
        return torch.tensor(words(["w1 w2 new", "w3"], padding=True).input_ids)


@pytest.mark.parametrize("other", [{"letter": "v"}, {"padding_side": "left"}, {"pad_token": "w4"}], ids=str)
def test_another_tokenizer_gets_no_stale_output(other, tmp_path):
    def job(model, **settings):
        return model(tokenizer(**{"pad_token": "w0"} | settings))

    assert [run(Tokenizing, job, tmp_path, keep=True)[1] for _ in range(2)] == [[""], []]
    assert_same(run(Tokenizing, partial(job, **other), tmp_path), run(Tokenizing, partial(job, **other)))


def test_a_tokenizer_is_read_again_when_it_gains_a_token(tmp_path):
    def job(model, token):
        words = tokenizer(pad_token="w0")
        model(words)
        words.add_tokens(token)
        return model(words)

    run(Tokenizing, partial(job, token="old"), tmp_path, keep=True)
    other = partial(job, token="new")
    assert_same(run(Tokenizing, other, tmp_path)[0], run(Tokenizing, other)[0])


def test_the_example(tmp_path, monkeypatch, capsys):
    original("llama").save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", "--model", "model", "--max-new-tokens", "3"])
    example = partial(runpy.run_path, str(ROOT / "examples/resumable_forward.py"), run_name="__main__")

    def killed():
        sys.argv += ["--kill-after", "5"]
        example()

    example()
    expected = capsys.readouterr().out
    assert in_a_child(killed) == -signal.SIGKILL
    assert records(tmp_path / "checkpoints")
    example()
    assert capsys.readouterr().out == expected and len(expected.split()) == 4
    assert records(tmp_path / "checkpoints") == []


def test_a_large_weight_has_the_same_samples_on_disk_as_in_memory(tmp_path):
    def model(factor=1):
        torch.manual_seed(0)
        linear = torch.nn.Linear(1024, 512)
        linear.weight.data[256:] *= factor
        return torch.nn.Sequential(linear)

    on_disk = [
        WeightsFingerprint(disk_offload(model(factor), tmp_path / str(factor), "cpu")).digest for factor in (1, 2)
    ]
    assert WeightsFingerprint(model()).digest == on_disk[0] != on_disk[1]
