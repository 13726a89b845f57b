from dataclasses import replace

import pytest
import torch

from rayresume.core.runner import DeviceError, WorkerConfig
from rayresume.driver.settings import parse_settings
from rayresume.errors import UsageError
from rayresume.kernels.environment import device_index
from rayresume.model.split.architecture import trace_architecture
from rayresume.model.split.pruning import named_tensors
from rayresume.model.split.shape import shape_of
from rayresume.model.verify.chain import span_of
from rayresume.model.verify.comparison import stock_logits
from rayresume.worker import assembly
from rayresume.worker.runner import budget
from rayresume.worker.runner.base import probe_span
from rayresume.worker.runner.paged import PagedRunner
from tests.chain import greedy, load_stages, stock_model
from tests.speculators import model_with_mtp
from tests.tiny import ENCODER_DECODERS, REPRESENTATIVE, tiny_config, tiny_model

TOKENS = list(range(30, 50))
GIB = 1 << 30


def assert_close_in_16_bits(folder, device, dtype):
    """No further from the float32 logits than transformers' own 16-bit ones are, give or take."""
    stages = load_stages(folder, [1, 3], device=device, dtype=dtype, max_sequences=4, max_model_len=64)
    assert all(stage.info.dtype == dtype for stage in stages)
    prefix = 5 * stock_model(folder).config.is_encoder_decoder
    pieces = [(0, 9), (9, 10), (10, 20)]
    got = torch.cat([stages.logits([span_of(0, TOKENS, *each, 9, prefix)]) for each in pieces]).float().cpu()
    expected = stock_logits(stock_model(folder), TOKENS, prefix)
    stock = stock_logits(stock_model(folder, getattr(torch, dtype)), TOKENS, prefix)
    assert (got - expected).abs().max() <= 3 * (stock - expected).abs().max()
    return stages


@pytest.mark.parametrize(
    ("model_type", "dtype", "boundary_bytes"),
    [("llama", "bfloat16", 4), ("gpt2", "float16", 2), ("mamba", "bfloat16", 4), ("t5", "bfloat16", 4)],
)
def test_16_bit_arithmetic(tmp_path, model_type, dtype, boundary_bytes):
    stages = assert_close_in_16_bits(tiny_model(tmp_path, model_type), "cpu", dtype)
    assert all(stage.info.exact == (dtype == "bfloat16") for stage in stages)
    prefix = 5 * (model_type == "t5")
    assert stages[0].run(stages.allocate([span_of(1, TOKENS, 0, 7, 7, prefix)]), None).shape == (7, 64 * boundary_bytes)


@pytest.mark.parametrize("model_type", [*REPRESENTATIVE, "lfm2", "t5"])
def test_a_16_bit_checkpoint_runs_in_float32_on_a_cpu(tmp_path, model_type):
    folder = tiny_model(tmp_path, model_type, dtype="bfloat16", **REPRESENTATIVE.get(model_type, {}))
    stages = load_stages(folder, [2], max_sequences=4, max_model_len=64)
    prefix = 5 * (model_type == "t5")
    got = torch.cat([stages.logits([span_of(0, TOKENS, *each, 9, prefix)]) for each in [(0, 9), (9, 20)]])
    torch.testing.assert_close(got, stock_logits(stock_model(folder), TOKENS, prefix), atol=1e-3, rtol=0)
    assert not any(stage.why_not_paged for stage in stages)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "minicpm3"])
def test_a_step_stays_on_its_device_and_reads_no_value_back(tmp_path, model_type):
    """A meta tensor has no values to read, and can't be mixed with the host's."""
    stages = load_stages(tiny_model(tmp_path, model_type, dtype="bfloat16"), [1, 3], device="meta", max_sequences=4)
    spans, hidden = stages.allocate([span_of(0, TOKENS, 0, 18), span_of(1, TOKENS, 0, 1)]), None
    spans[0].scored = 2
    for stage in stages:
        assert all(tensor.is_meta for _, tensor in named_tensors(stage.model))
        assert stage.info.shares_blocks
        with torch.inference_mode():
            hidden = stage.step(spans, hidden)
    assert (hidden.shape, hidden.dtype, hidden.is_meta) == ((3, 256), torch.bfloat16, True)


@pytest.mark.parametrize(
    ("error", "meaning"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), MemoryError),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), MemoryError),
        (torch.AcceleratorError("an illegal memory access was encountered"), DeviceError),
        (RuntimeError("Triton Error [CUDA]: misaligned address"), DeviceError),
        (RuntimeError("shapes cannot be multiplied"), RuntimeError),
    ],
)
def test_an_error_says_whether_to_retry_or_replace(tmp_path, error, meaning):
    (stage,) = stages = load_stages(tiny_model(tmp_path, "llama"))
    expected = greedy(stages, TOKENS, 3)

    def fail(*_):
        raise error

    with stage.model.model.norm.register_forward_hook(fail), pytest.raises(meaning):
        greedy(stages, TOKENS, 3)
    stages.free(0)
    assert greedy(stages, TOKENS, 3) == expected


@pytest.mark.parametrize(("share", "free", "expected"), [(1.0, 60, 53), (1.0, 20, 13), (0.5, 60, 15.5)])
def test_a_gpu_budget_is_what_weights_and_activations_leave(monkeypatch, share, free, expected):
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 16 * GIB)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 19 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, 80 * GIB))
    worker_config = WorkerConfig(range(1), "cuda:0", device_share=share)
    assert budget.cache_budget(worker_config, GIB // 64).num_blocks == pytest.approx(expected * 64, abs=1)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "glm4_moe"])
def test_a_probe_fills_the_largest_batch_with_several_sequences(tmp_path, monkeypatch, model_type):
    """As on a GPU, where the probe's peak decides how much memory the cache may take."""
    has_mtp = model_type == "glm4_moe"
    model = (model_with_mtp if has_mtp else tiny_model)(tmp_path, model_type)
    allocate, rows = PagedRunner._allocate, []

    def probe_first(runner):
        with runner.parts[0].modules[0].register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1])):
            runner.probe([probe_span(0, 8, scored=8)] * 3, drafts=True)
        return allocate(runner)

    monkeypatch.setattr(PagedRunner, "_allocate", probe_first)
    stages = load_stages(model, [2], max_model_len=8, speculator="mtp" if has_mtp else None)
    assert rows == [24, 24] and len(greedy(stages, [1, 2], 3)) == 3


def test_the_last_of_four_stages_in_one_process_has_its_own_share(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 58 * GIB)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 58 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (22 * GIB, 80 * GIB))
    worker_config = WorkerConfig(range(1), "cuda:0", device_share=0.25)
    assert budget.cache_budget(worker_config, GIB // 4, others=54 * GIB).num_blocks == 4 * (19 - 4) - 1


def test_recurrent_state_takes_at_most_half_of_the_budget():
    config = WorkerConfig(range(1), kv_cache_bytes=10_000)
    assert [budget.cache_budget(config, *sizes) for sizes in [(100, 0), (100, 900), (100, 10)]] == [
        (100, None),
        (55, 5),
        (74, 256),
    ]
    assert budget.cache_budget(config, 0, 900).num_slots == 11


@pytest.mark.parametrize(
    ("model_type", "stated", "capability", "expected"),
    [
        ("gpt_oss", None, (9, 0), torch.bfloat16),
        ("llama", torch.float32, (9, 0), torch.float32),
        ("llama", torch.bfloat16, (7, 5), torch.float16),
        ("llama", None, (7, 5), torch.float16),
        ("t5", torch.bfloat16, (7, 5), torch.float32),
    ],
)
def test_the_default_dtype_on_a_gpu(monkeypatch, model_type, stated, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    architecture = replace(trace_architecture(tiny_config(model_type)), dtype=stated)
    assert assembly._arithmetic(architecture, WorkerConfig(range(1), "cuda:0")) == expected
    assert stated or shape_of(architecture, True, True, {}).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("visible", "gpu", "index"), [(None, "3", 3), ("2,3", "3", 1), ("3", "3", 0), ("GPU-a,GPU-b", "GPU-b", 1)]
)
def test_a_gpu_is_chosen_among_those_that_the_process_has_always_seen(monkeypatch, visible, gpu, index):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv(
        "CUDA_VISIBLE_DEVICES", False
    )
    assert device_index(gpu) == index


@pytest.mark.parametrize("gpus", [0.5, 1])
def test_two_ranks_are_never_put_on_one_gpu(gpus):
    with pytest.raises(UsageError, match="a whole GPU for each rank"):
        parse_settings({"tensor_parallel": 2, "gpus_per_stage": gpus})


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", REPRESENTATIVE | ENCODER_DECODERS)
def test_on_a_gpu(tmp_path, model_type):
    overrides = (REPRESENTATIVE | ENCODER_DECODERS)[model_type]
    assert_close_in_16_bits(tiny_model(tmp_path, model_type, **overrides), "cuda:0", "bfloat16")


@pytest.mark.gpu
def test_on_a_gpu_a_step_never_waits_for_the_device(tmp_path):
    stages = load_stages(tiny_model(tmp_path, "llama", dtype="bfloat16"), device="cuda:0", max_sequences=4)
    stages.logits([span_of(0, TOKENS, 0, 9)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = stages.logits([span_of(0, TOKENS, 9, 10), span_of(1, TOKENS, 0, 20)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


@pytest.mark.gpu
def test_on_a_gpu_running_out_of_memory_can_be_retried(tmp_path):
    (stage,) = stages = load_stages(tiny_model(tmp_path, "llama"), device="cuda:0", max_sequences=4)
    expected = greedy(stages, TOKENS, 3)
    hook = stage.model.model.norm.register_forward_hook(lambda *_: torch.empty(1 << 40, device="cuda:0"))
    with hook, pytest.raises(MemoryError):
        greedy(stages, TOKENS, 3)
    assert greedy(stages, TOKENS, 3) == expected
