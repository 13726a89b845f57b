"""The Triton kernels compile for real cards, with the arguments that their launchers give. tests/gpu runs them."""

import re
import subprocess
from unittest import mock

import pytest
import torch

from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.quantized import FP4, FP8, INT4, INT8, ON_LOAD, Scheme
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.kernels.recurrent import Convolution, DeltaInputs, SelectiveInputs, SelectiveWeights
from rayresume.kernels.reference import AttentionOptions
from rayresume.kernels.rowwise import GELU, SILU, NormWeights

triton = pytest.importorskip("triton")

from rayresume.kernels.cuda import attention, card, experts, kv_cache, linear, recurrent, rowwise, sampling, tuning  # noqa: E402
from rayresume.kernels.cuda.rounding import Rounding  # noqa: E402

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(heads, kv_heads, key_size, value_size, dtype=torch.bfloat16, cache_dtype=None, **options):
    """A prefill, a lone long decode, many decodes, and many that share their keys."""
    pool = kv_cache.allocate(1, kv_heads, key_size, value_size, cache_dtype or dtype, "meta")
    for starts, stops in (([0], [64]), ([4000], [4001]), ([9] * 600, [10] * 600), ([300] * 600, [301] * 600)):
        batch = AttentionMetadata(starts, stops, [[0] * 256] * len(stops), "meta")
        shapes = (heads, key_size), (kv_heads, key_size), (kv_heads, value_size)
        q, k, v = (empty(batch.size, *shape, dtype=dtype) for shape in shapes)
        attention.attend(*pool, batch, q, k, v, AttentionOptions(1.0, **options))


def with_every_tile(weight):
    for tile in tuning.linear_tiles(card.STAND_IN, linear.operands_of(card.STAND_IN, weight)):
        linear.with_tile(tile, empty(tile.rows, 4096, dtype=weight.dtype), weight, None)


def products(dtype=torch.bfloat16):
    with_every_tile(empty(6144, 4096, dtype=dtype))


def quantized(scheme, *shape, order=None):
    words = empty(*shape[:-1], scheme.sections(shape[-1]).stride, dtype=torch.int32)
    return QuantizedTensor(words, scheme, shape[-1], order, dtype=torch.bfloat16)


def quantized_products(*schemes, order=None):
    for scheme in schemes:
        with_every_tile(quantized(scheme, 6144, 4096, order=order))


def grouped(weights, biases=None):
    for rows in (16, 64, 512):
        groups = linear.Groups(empty(128 * rows, dtype=torch.int64), empty(129, dtype=torch.int64))
        linear.grouped_linear(empty(16 * rows, 2048), weights, biases, groups)


def row_kernels():
    x, weight = empty(2, 8192), empty(8192, dtype=torch.float32)
    rowwise.add_and_normalize(x, x, NormWeights(weight, weight, 1e-5, True))
    rowwise.row_sums(x)
    rowwise.add(x, x)
    for rounding in (Rounding(FP8, 0), Rounding(FP8, 128), Rounding(INT8, 0)):
        rowwise.add_and_normalize(x, x, NormWeights(weight, None, 1e-5, False), rounding)
        rowwise.activate(SILU, *empty(2, 28672).chunk(2, 1), rounding=rounding)
    for kind in (SILU, GELU):
        rowwise.activate(kind, x, x)
    rowwise.normalize_and_rotate(empty(2, 40, 128), 32, weight, 1e-5, (empty(2, 128),) * 2)
    latent_norm = NormWeights(weight[:512], None, 1e-5, False)
    rowwise.rotate_latent(empty(2, 1, 576), latent_norm, (empty(2, 64),) * 2, True)
    rowwise.rotate_latent(empty(2, 128, 192), None, (empty(2, 64),) * 2, False)
    experts.combine(empty(16, 2048), empty(2, 8))
    sampling.sample(empty(2, 128256), empty(5, 2, dtype=torch.float64))


def scans():
    """With the sizes of Qwen3.5, Kimi Linear, Jamba and Nemotron-H."""
    spans = empty(4, 2, dtype=torch.int64)

    def floats(*shape):
        return empty(*shape, dtype=torch.float32)

    recurrent.convolve(empty(2, 8192), Convolution(floats(4, 8192), floats(8192), SILU), spans, floats(2, 3, 8192))
    for decays in (1, 128):
        inputs = DeltaInputs(*empty(2, 2, 16, 128), empty(2, 32, 128), floats(2, 32, decays), empty(2, 32))
        recurrent.delta_rule(inputs, spans, floats(2, *inputs.state_shape))
    for groups, size, decays in ((1, 16, 16), (8, 128, 1)):
        inputs = SelectiveInputs(*empty(2, 2, 8192), *empty(2, 2, groups, size))
        weights = SelectiveWeights(floats(decays, 8192), floats(8192), floats(8192))
        recurrent.selective_scan(inputs, weights, spans, floats(2, *inputs.state_shape))


QUICK = {
    "scans": scans,
    "products": products,
    "experts": lambda: grouped(empty(128, 1536, 2048)),
    "int4 products": lambda: quantized_products(ON_LOAD["int4"]),
    "fp8 products": lambda: quantized_products(ON_LOAD["fp8"]),
    "attention on fp8": lambda: attend(32, 8, 128, 128, cache_dtype=torch.float8_e4m3fn),
    "rows and sampling": row_kernels,
    "attention": lambda: attend(32, 8, 128, 128),
}
SLOW = {
    "attention with a bias": lambda: attend(16, 16, 64, 64, bias=empty(16, 289, dtype=torch.float32)),
    "latent attention": lambda: attend(128, 1, 576, 512),
    "int8 products": lambda: quantized_products(ON_LOAD["int8"]),
    "products of fp8 blocks": lambda: quantized_products(Scheme(FP8, 128, rounds_inputs=True)),
    "fp8 experts": lambda: grouped(quantized(Scheme(FP8, 128, rounds_inputs=True), 128, 1536, 2048)),
    "widened products": lambda: quantized_products(Scheme(INT8), Scheme(FP8, 128), Scheme(FP4, 32, True)),
    "reordered products": lambda: quantized_products(
        Scheme(INT4, 128, False, True), order=empty(4096, dtype=torch.int64)
    ),
    "float32 products": lambda: products(torch.float32),
    "transposed experts": lambda: grouped(empty(128, 2048, 1536).mT, empty(128, 1536)),
    "attention with sinks": lambda: attend(64, 8, 64, 64, torch.float16, sinks=empty(64, dtype=torch.float16)),
    "attention in a window": lambda: attend(32, 8, 128, 128, window=4096),
    "wide attention with a cap": lambda: attend(16, 8, 256, 256, softcap=50.0),
    "float32 attention": lambda: attend(12, 12, 64, 64, torch.float32),
}


def launches(work):
    """Each kernel that `work` would launch, specialized as Triton would, and its options."""
    found = {}

    def note(kernel, *args, grid, warmup, **keywords):
        given = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        signature, constants, aligned = {}, {}, {}
        for index, parameter in enumerate(kernel.params):
            value, special = given.pop(parameter.name), not parameter.do_not_specialize
            if parameter.is_constexpr or value is None or (special and type(value) is int and value == 1):
                signature[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            is_tensor = torch.is_tensor(value)
            signature[parameter.name] = (
                f"*{TYPES[value.dtype]}" if is_tensor else {int: "i32", float: "fp32"}[type(value)]
            )
            if is_tensor or (special and type(value) is int and value % 16 == 0):
                aligned[index,] = [["tt.divisibility", 16]]
        found[str((kernel, signature, constants))] = (
            triton.compiler.ASTSource(kernel, signature, constants, aligned),
            given,
        )

    with mock.patch.object(triton.JITFunction, "run", note):
        work()
    return list(found.values())


@pytest.mark.parametrize("architecture", SHARED_BYTES)
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_it_fits_the_shared_memory_and_the_registers(name, architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(card, "STAND_IN", card.Card(architecture, 108))
    found = launches((QUICK | SLOW)[name])
    assert found
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    monkeypatch.setattr(triton.runtime.driver, "_active", mock.Mock(get_current_target=lambda: target))
    for source, options in found:
        kernel = triton.compile(source, target, options)
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (architecture >= 90), kernel.name
        (tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"], text=True
        )
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        print(kernel.name, registers, stack, kernel.metadata.shared)
        assert stack == 0, f"{kernel.name} spills {stack} bytes beside {registers} registers"
        assert kernel.metadata.shared <= SHARED_BYTES[architecture], kernel.name
