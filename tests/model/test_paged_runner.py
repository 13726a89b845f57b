import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.runner import WorkerConfig
from rayresume.errors import ModelError, UsageError
from rayresume.model.loader import weights
from rayresume.model.loader.source import open_source
from rayresume.model.verify.chain import span_of
from rayresume.model.verify.comparison import stock_logits
from rayresume.worker.loading import load
from tests.chain import greedy, load_stages, stock_model
from tests.tiny import tiny_model

ODD = {"vocab_size": 251, "intermediate_size": 77, "hidden_size": 54, "num_attention_heads": 3}
MODELS = {
    "llama": ("llama", {"dtype": "bfloat16", "tie_word_embeddings": True}),
    "odd llama": ("llama", ODD | {"num_key_value_heads": 1}),
    "odd qwen3": ("qwen3", ODD | {"num_key_value_heads": 3, "head_dim": 10, "dtype": "float16"}),
    "odd gpt2": ("gpt2", {"vocab_size": 251, "n_embd": 51, "n_head": 3}),
}
TOKENS = [random.Random(seed).choices(range(3, 250), k=41) for seed in range(3)]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    model_type, overrides = MODELS[request.param]
    return tiny_model(tmp_path_factory.mktemp("model"), model_type, **overrides)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("plain"), "llama")


def whole(stages, tokens, key=9):
    return stages.logits([span_of(key, tokens, 0, len(tokens))])


def test_tokens_and_logits_are_those_of_transformers(model):
    stages, stock = load_stages(model, [1, 3]), stock_model(model)
    expected = stock.generate(torch.tensor([TOKENS[0][:5]]), max_new_tokens=20, eos_token_id=None)[0, 5:].tolist()
    assert len(set(expected)) > 3
    assert greedy(stages, TOKENS[0][:5], 20) == expected
    torch.testing.assert_close(whole(stages, TOKENS[1]), stock_logits(stock, TOKENS[1]), atol=1e-4, rtol=0)


def test_bfloat16_is_no_further_from_float32_than_that_of_transformers(model):
    stages = load_stages(model, [2], dtype="bfloat16")
    expected, narrow = (stock_logits(stock_model(model, each), TOKENS[0]) for each in (torch.float32, torch.bfloat16))
    assert 1e-4 * expected.norm() < (whole(stages, TOKENS[0]) - expected).norm() < (narrow - expected).norm()
    assert (stages[0].info.dtype, stages[0].info.notes) == ("bfloat16", ())
    assert 2 * stages[0].info.block_bytes == load_stages(model, [2])[0].info.block_bytes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bits_do_not_depend_on_the_split_the_neighbours_the_chunks_or_the_threads(model, dtype):
    alone = load_stages(model, dtype=dtype)
    expected = [whole(alone, tokens) for tokens in TOKENS]
    rng, threads = random.Random(0), torch.get_num_threads()
    for cuts in ([2], [1, 2, 3]):
        stages = load_stages(model, cuts, dtype=dtype)
        assert all(stage.info.exact for stage in stages)
        done = [0] * len(TOKENS)
        while keys := [key for key, at in enumerate(done) if at < 41]:
            chosen = rng.sample(keys, rng.randint(1, len(keys)))
            spans = [span_of(k, TOKENS[k], done[k], min(41, done[k] + rng.choice([1, 1, 3, 18]))) for k in chosen]
            stages[0].use_threads(rng.choice([1, 2]))
            assert torch.equal(stages.logits(spans), torch.cat([expected[s.key][s.start : s.stop] for s in spans]))
            for span in spans:
                done[span.key] = span.stop
    alone[0].use_threads(threads)


def test_a_replacement_that_replays_the_boundary_goes_on_with_the_same_bits(model):
    first, second = stages = load_stages(model, [2])
    steps = [stages.allocate([span_of(0, TOKENS[0], at, at + 1)]) for at in range(20)]
    recorded = [first.run(spans, None) for spans in steps]
    expected = [second.forward(spans, rows) for spans, rows in zip(steps, recorded, strict=True)]

    replacement = load(open_source(model), WorkerConfig(range(2, 4)))
    rows = torch.cat([torch.from_numpy(each) for each in recorded[:19]]).numpy()
    rows.flags.writeable = False
    replacement.forward(stages.allocate([span_of(0, TOKENS[0], 0, 19)]), rows)
    assert torch.equal(replacement.forward(steps[19], recorded[19]), expected[19])


def test_the_head_runs_only_where_logits_are_wanted(plain):
    (stage,) = stages = load_stages(plain)
    expected = whole(stages, TOKENS[0])
    spans = [span_of(key, TOKENS[0], 0, 10) for key in range(3)]
    spans[0].scored, spans[1].scored, spans[2].scored, spans[2].samples = 2, 0, 0, 1
    seen = []
    stage.model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output.shape[-2]))
    assert torch.equal(stages.logits(spans), expected[[8, 9, 9]])
    before = stage.progress
    assert [len(answer.tokens) for answer in stage.run(spans[1:2], None)] == [0]
    assert seen == [3]
    assert stage.progress > before


@pytest.mark.parametrize(
    ("layers", "ends"),
    [(range(0, 1), {"wte", "wpe"}), (range(1, 3), set()), (range(3, 4), {"wte", "ln_f"})],
)
def test_a_stage_reads_only_its_own_weights(tmp_path, monkeypatch, layers, ends):
    read, original = [], weights.Shard.read
    monkeypatch.setattr(weights.Shard, "read", lambda self, key, index: read.append(key) or original(self, key, index))
    stage = load(open_source(tiny_model(tmp_path, "gpt2")), WorkerConfig(layers))
    owners = {key.removeprefix("transformer.").removeprefix("h.").split(".")[0] for key in read}
    assert owners == {*map(str, layers), *ends}
    stored = load_file(tmp_path / "model.safetensors")
    assert stage.info.weight_bytes == pytest.approx(sum(stored[key].nbytes for key in read), rel=0.05)


def test_a_checkpoint_is_not_rounded_to_the_dtype_that_its_config_claims(tmp_path):
    tiny_model(tmp_path, "llama")
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    expected = stock_logits(stock_model(tmp_path), TOKENS[0])
    torch.testing.assert_close(whole(load_stages(tmp_path), TOKENS[0]), expected, atol=1e-4, rtol=0)


def test_a_missing_or_misshapen_weight_is_named_by_the_stage_that_needs_it(tmp_path):
    file = tiny_model(tmp_path, "llama") / "model.safetensors"
    stored = load_file(file)
    del stored["model.layers.2.mlp.up_proj.weight"]
    stored["model.layers.1.mlp.up_proj.weight"] = torch.zeros(5, 64)
    save_file(stored, file)
    source = open_source(tmp_path)
    load(source, WorkerConfig(range(1)))
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj\.weight has the shape \[5, 64\]"):
        load(source, WorkerConfig(range(1, 2)))
    with pytest.raises(ModelError, match=r"lacks model\.layers\.2\.mlp\.up_proj\.weight"):
        load(source, WorkerConfig(range(2, 4)))


@pytest.mark.parametrize(
    ("worker_config", "message"),
    [
        (WorkerConfig(range(2, 9)), "starts and stops"),
        (WorkerConfig(range(2, 2)), "starts and stops"),
        (WorkerConfig(range(4), dtype="int8"), "dtype must be"),
        (WorkerConfig(range(4), kv_cache_bytes=100), "Raise kv_cache_bytes"),
    ],
)
def test_an_impossible_config_is_refused(plain, worker_config, message):
    with pytest.raises(UsageError, match=message):
        load(open_source(plain), worker_config)


def test_the_cache_keeps_to_its_budget_and_forks_share_blocks(plain):
    block_bytes = 4 * 2 * 2 * 16 * BLOCK_SIZE * 4  # layers, keys and values, heads, size
    (stage,) = stages = load_stages(plain, kv_cache_bytes=5 * block_bytes + 1)
    assert stage.info.num_blocks == 5
    branch = TOKENS[0][:20] + TOKENS[1][20:]
    expected = {0: whole(stages, TOKENS[0]), 1: whole(stages, branch)}
    stages.free(9)

    whole(stages, TOKENS[0][:25], key=0)
    stages.fork(1, 0, 20)
    assert stages.blocks.num_free == 2
    assert torch.equal(stages.logits([span_of(1, branch, 20, 30)]), expected[1][20:30])
    assert stages.blocks.num_free == 2
    assert torch.equal(stages.logits([span_of(0, TOKENS[0], 25, 41)]), expected[0][25:])
    with pytest.raises(MemoryError):
        stages.run([span_of(2, TOKENS[2], 0, 41)])
    stages.free(0)
    assert torch.equal(stages.logits([span_of(1, branch, 30, 41)]), expected[1][30:])
    stages.free(1)
    assert stages.blocks.num_free == 5


def test_the_default_budget_is_no_more_than_the_sequences_can_use(plain):
    (stage,) = load_stages(plain, max_sequences=3, max_model_len=40)
    assert stage.info.num_blocks == 9


def test_a_fork_of_a_fork_that_has_not_run_has_the_first_parents_cache(plain):
    stages = load_stages(plain)
    expected = whole(stages, TOKENS[0])
    whole(stages, TOKENS[0][:25], key=0)
    stages.fork(1, 0, 20)
    stages.fork(2, 1, 19)
    stages.free(0)
    spans = [span_of(2, TOKENS[0], 19, 41), span_of(3, TOKENS[2], 0, 41)]  # The second takes the freed block.
    assert torch.equal(stages.logits(spans)[:22], expected[19:])
