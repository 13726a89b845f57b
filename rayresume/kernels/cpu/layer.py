# mypy: allow-untyped-defs
"""Pre-norm transformer layers in one kernel call.

Between two linear layers the caches hold little but weights, so Python runs several times slower than usual. Hence a
layer is described once, as a record of addresses and sizes, and compiled code walks a table of such records.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.kernels.cpu import attention
from rayresume.kernels.cpu.linear import SIGNATURE, Panels
from rayresume.kernels.cpu.native import caller, inner, kernel
from rayresume.kernels.cpu.rows import activate, add, normalize, rotate

BEFORE, ATTEND, AFTER = 1, 2, 4  # the parts of a layer


def _record(**fields):
    return np.dtype(list(fields.items()), align=True)


NORM = _record(width="i8", weight="i8", bias="i8", eps="f8", centered="?")  # a width of 0 is no norm
LINEAR = _record(entry="i8", matrix="i8", bias="i8", depth="i8", padded="i8")
HEADS = _record(number="i8", length="i8", column="i8", norm=NORM)
CACHE = _record(entry="i8", keys="i8", values="i8", scale="f8", window="i8", chunk="i8", softcap="f8", sinks="i8")
LAYER = _record(
    **{"first_norm": NORM, "qkv": LINEAR, "q": HEADS, "k": HEADS, "v": HEADS, "output": LINEAR, "attention_norm": NORM},
    **{"second_norm": NORM, "up": LINEAR, "gate": "i8", "times": "i8", "activation": "i8", "down": LINEAR},
    **{"mlp_norm": NORM, "cache": CACHE, "is_windowed": "i8"},
)
NO_NORM = (0, 0, 0, 0.0, False)
NO_BATCHES = ((0, 0, 0, 0),) * 2
_call_linear, _call_attention = caller(SIGNATURE), caller(attention.SIGNATURE)

NormArguments = tuple[int, int, int, float, bool]  # of `rows.normalize`: width, weight, bias, eps, centered
Angles = tuple[torch.Tensor, torch.Tensor] | None


class Linear(NamedTuple):
    panels: Panels
    bias: torch.Tensor  # padded

    @property
    def record(self) -> tuple[int, ...]:
        return self.panels.entry, self.panels.matrix, self.bias.data_ptr(), self.panels.depth, self.panels.padded


class Heads(NamedTuple):
    """The queries, keys or values among the columns of their joint projection."""

    number: int
    size: int
    column: int
    norm: NormArguments = NO_NORM


class Scratch:
    """Memory for the layers of one model, which run one at a time."""

    def __init__(self) -> None:
        self._floats = torch.empty(0, dtype=torch.float32)

    def take(self, count: int) -> torch.Tensor:
        if len(self._floats) < count:
            self._floats = torch.empty(count, dtype=torch.float32)
        return self._floats


@inner
def _linear(linear, x, rows, y, threads):
    _call_linear(linear.entry, (linear.matrix, x, rows, linear.bias, y, threads))


@inner
def _norm(norm, x, y, rows, width, threads):
    if norm.width:
        normalize(x, y, rows, width // norm.width, norm.width, norm.weight, norm.bias, norm.eps, norm.centered, threads)


@inner
def _attend(layer, projected, rows, batch, out, threads):
    q, k, v, cache, stride = layer.q, layer.k, layer.v, layer.cache, layer.qkv.padded
    pool = cache.keys, cache.values, k.number, k.length, v.length
    queries = projected + 4 * q.column, stride, q.length, q.number // k.number
    rule = cache.scale, cache.window, cache.chunk, cache.softcap, cache.sinks, out
    keys, values = (projected + 4 * k.column, stride, k.length), (projected + 4 * v.column, stride, v.length)
    is_small = rows * batch[3] * BLOCK_SIZE * q.number * q.length < attention.SMALL
    _call_attention(cache.entry, (pool + batch + queries + rule, keys, values, 1 if is_small else threads))


@kernel
def _run(layers, parts, x, y, rows, scratch, mixed, angles, batches, threads):
    """Some `parts` of each layer, from `x` to `y`. `mixed` is what attention gave, or 0 if it runs here."""
    for index in range(len(layers)):
        layer = layers[index]
        width, wide, inner_width = layer.qkv.depth, max(layer.qkv.padded, layer.up.padded), layer.down.depth
        written = scratch + 4 * rows * wide, 4 * layer.down.padded
        hidden = written[0] + rows * written[1], 4 * width
        read, source = (hidden[0] + rows * hidden[1], 4 * width), (y if index else x, 4 * width)
        if parts & BEFORE:
            _norm(layer.first_norm, source, read, rows, width, threads)
            _linear(layer.qkv, read[0], rows, scratch, threads)
            for heads in (layer.q, layer.k):
                part, (cos, sin, turned) = (scratch + 4 * heads.column, 4 * layer.qkv.padded), angles[index]
                _norm(heads.norm, part, part, rows, heads.number * heads.length, threads)
                rotate(part, rows, heads.number, heads.length, cos, sin, turned)
        if parts & ATTEND:
            _attend(layer, scratch, rows, batches[layer.is_windowed], read[0], threads)
        if parts & AFTER:
            _linear(layer.output, mixed or read[0], rows, written[0], threads)
            _norm(layer.attention_norm, written, written, rows, width, threads)
            add(source, written, hidden, rows, width)
            _norm(layer.second_norm, hidden, read, rows, width, threads)
            _linear(layer.up, read[0], rows, scratch, threads)
            gate = scratch + 4 * layer.gate, 4 * layer.up.padded
            times = scratch + 4 * layer.times if layer.times >= 0 else 0, gate[1]
            activate(layer.activation, gate, times, (read[0], 4 * inner_width), rows, inner_width, threads)
            _linear(layer.down, read[0], rows, written[0], threads)
            _norm(layer.mlp_norm, written, written, rows, width, threads)
            add(hidden, written, (y, 4 * width), rows, width)


def warm_up() -> None:
    """Load the kernel, or compile it, by running it on no layers."""
    _run(np.zeros(0, LAYER), 0, 0, 0, 0, 0, 0, np.zeros((0, 3), np.int64), NO_BATCHES, 1)


def _addresses(angles: Angles) -> tuple[int, int, int]:
    return (angles[0].data_ptr(), angles[1].data_ptr(), angles[0].shape[-1]) if angles else (0, 0, 0)


class CpuLayer:
    """One layer, around an attention function that is called from Python."""

    def __init__(
        self,
        norms: Sequence[NormArguments],
        linears: Sequence[Linear],
        heads: Sequence[Heads],
        halves: Sequence[int],
        activation: int,
        scratch: Scratch,
    ) -> None:
        """`norms` and `linears` come in the order that they run in, with `NO_NORM` after attention or the MLP.

        `halves` are the columns of the third linear layer at which the gate, and what it multiplies if anything, begin.
        """
        self.linears, self.heads, self.scratch = linears, heads, scratch
        qkv, output, up, down = (linear.panels for linear in linears)
        self.floats = max(qkv.padded, up.padded) + down.padded + qkv.depth + max(qkv.depth, output.depth, down.depth)
        attending = norms[0], linears[0].record, *heads, linears[1].record, norms[1]
        mlp = norms[2], linears[2].record, *[*halves, -1][:2], activation, linears[3].record, norms[3]
        self.table = np.array([(*attending, *mlp, (0,) * len(CACHE), 0)], LAYER)
        self._angles = np.zeros((1, 3), np.int64)

    def before_attention(self, x: torch.Tensor, angles: Angles) -> list[torch.Tensor]:
        """From contiguous `[1, rows, width]` to q, k and v as `[1, heads, rows, size]`."""
        rows, stride = x.shape[1], self.linears[0].panels.padded
        self._angles[0], scratch = _addresses(angles), self.scratch.take(rows * self.floats)
        self._call(BEFORE, x, x, 0)
        return [
            scratch.as_strided((1, count, rows, size), (0, size, stride, 1), at) for count, size, at, _ in self.heads
        ]

    def after_attention(self, x: torch.Tensor, mixed: torch.Tensor) -> torch.Tensor:
        """The layer's output, from the same `x` and what attention made of it."""
        y, rows, depth = torch.empty_like(x), x.shape[1], self.linears[1].panels.depth
        if mixed.dtype is not torch.float32 or not mixed.is_contiguous() or mixed.numel() != rows * depth:
            mixed = mixed.reshape(rows, depth).float().contiguous()
        self._call(AFTER, x, y, mixed.data_ptr())
        return y

    def _call(self, part: int, x: torch.Tensor, y: torch.Tensor, mixed: int) -> None:
        rows, threads = x.shape[1], torch.get_num_threads()
        scratch = self.scratch.take(rows * self.floats).data_ptr()
        _run(self.table, part, x.data_ptr(), y.data_ptr(), rows, scratch, mixed, self._angles, NO_BATCHES, threads)


class CpuLayers:
    """Consecutive layers, with their paged attention. `caches` has the `CACHE` of each, but for its entry."""

    def __init__(
        self, layers: Sequence[CpuLayer], caches: Sequence[tuple[float, ...]], windowed: Sequence[bool]
    ) -> None:
        self._table = np.concatenate([layer.table for layer in layers], dtype=LAYER)
        self._table["cache"] = [(attention.entry(), *cache) for cache in caches]
        self._table["is_windowed"] = windowed
        self._floats, self._scratch = max(layer.floats for layer in layers), layers[0].scratch

    def __call__(self, x: torch.Tensor, angles: Sequence[Angles], batches: tuple[tuple[int, ...], ...]) -> torch.Tensor:
        """`batches` are the `addresses` of the metadata for full layers and for windowed ones."""
        y, rows, threads = torch.empty_like(x), x.shape[1], torch.get_num_threads()
        table, scratch = (
            np.array([*map(_addresses, angles)], np.int64),
            self._scratch.take(rows * self._floats).data_ptr(),
        )
        _run(
            self._table, BEFORE | ATTEND | AFTER, x.data_ptr(), y.data_ptr(), rows, scratch, 0, table, batches, threads
        )
        return y
