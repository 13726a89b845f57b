"""What loading a quantized stage puts on its device. The meta device stands in for a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import modeling_utils

from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.loader import quantizing
from rayresume.model.loader.layers import load_layers
from rayresume.model.loader.source import open_source
from rayresume.worker.inspection import inspect_model
from tests.quantized import PUBLISHED
from tests.tiny import tiny_model

DEVICE = torch.device("meta")


def load_on_device(folder, quantization=None):
    source = open_source(folder)
    architecture = inspect_model(source)[0]
    layers = range(architecture.size)
    return load_layers(architecture, layers, source.tensors(), torch.bfloat16, DEVICE, quantization=quantization)


@pytest.fixture
def warmed_up(monkeypatch):
    """The bytes that transformers would allocate on a GPU before it loads anything."""
    sizes = []

    def note(model, device_map, quantizer):
        sizes.extend(modeling_utils.get_total_byte_count(model, device_map, quantizer).values())

    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", note)
    return sizes


def test_only_a_plain_stage_warms_the_allocator_up_with_its_unpacked_size(tmp_path, warmed_up):
    folder = tiny_model(tmp_path, "llama")
    load_on_device(folder, "int4")
    load_on_device(PUBLISHED / "gptq")
    assert warmed_up == []
    plain = load_on_device(folder)
    assert warmed_up == [sum(each.nbytes for each in plain.parameters())]


class Transfers(TorchDispatchMode):
    """Notes the size of each floating-point tensor that goes from the host to the device."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            self.sizes.append(result.numel())
        return result


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])  # One's experts are merged, and the other's have biases.
def test_a_matrix_that_is_quantized_on_loading_goes_to_the_device_in_slabs(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(quantizing, "SLAB", 1024)
    folder = tiny_model(tmp_path, model_type, tie_word_embeddings=True)
    with Transfers() as transfers:
        model = load_on_device(folder, "int4")
    packed = [each for each in model.parameters() if isinstance(each, QuantizedTensor)]
    assert max(transfers.sizes) < 2048 <= min(each.numel() for each in packed)
    assert sum(transfers.sizes) >= sum(each.numel() for each in model.parameters())
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {DEVICE}


def test_slabs_change_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(quantizing, "SLAB", 200)
    source = open_source(tiny_model(tmp_path, "gpt_oss"))
    arguments = inspect_model(source)[0], range(4), source.tensors(), torch.float32, torch.device("cpu")
    plain = load_layers(*arguments)
    packed = load_layers(*arguments, quantization="int4")
    for name in ("model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.self_attn.q_proj.weight"):
        weight = packed.get_parameter(name)
        whole = QuantizedTensor.of(plain.get_parameter(name), weight.scheme, weight.transposed)
        assert torch.equal(weight.words, whole.words)
