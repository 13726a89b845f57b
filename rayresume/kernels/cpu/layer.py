# mypy: allow-untyped-defs
"""Whole pre-norm transformer layers in one kernel call.

A linear layer fills the CPU's caches with weights, so the Python code after it runs several times slower than usual.
To avoid that code, a layer is described once, as a record of addresses and sizes, and compiled code walks a table of
such records. A layer has these parts:

    BEFORE    q, k, v = qkv(first_norm(x)); then q and k get their own norms and the rotary embedding
    ATTEND    mixed = attention(q, k, v)
    OUTPUT    hidden = x + attention_norm(output(mixed))
              normed = second_norm(hidden)
    MLP       gate, times = up(normed)
              delta = down(activation(gate) * times)
    ADD       y = hidden + mlp_norm(delta)

`CpuLayer` returns to Python for attention, and for a mixture of experts in the MLP's place. `CpuLayers` runs all parts
of many layers in one call. Both use the same kernels as a layer that is not fused, so the bits are the same.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rayresume.kernels.cpu import attention
from rayresume.kernels.cpu.batch import BatchAddresses
from rayresume.kernels.cpu.linear import SIGNATURE, Panels
from rayresume.kernels.cpu.native import caller, inner, kernel
from rayresume.kernels.cpu.rowwise import activate, add, normalize, rotate

# The parts of a layer, as bits.
BEFORE = 1
ATTEND = 2
OUTPUT = 4
MLP = 8
ADD = 16


def _record(**fields):
    return np.dtype(list(fields.items()), align=True)


# A width of 0 means that there is no norm.
NORM = _record(width="i8", weight="i8", bias="i8", eps="f8", centered="?")
# `entry` is the address of a kernel. The other fields but `bias` are those of a `Panels`.
LINEAR = _record(entry="i8", matrix="i8", bias="i8", depth="i8", padded="i8")
# This is a `Heads`. `length` is the size of a head: numpy's records have a `size` of their own.
HEADS = _record(number="i8", length="i8", column="i8", norm=NORM)
# The attention kernel, the layer's KV cache, and its `AttentionOptions` with 0 for None.
CACHE = _record(
    entry="i8",
    keys="i8",
    values="i8",
    itemsize="i8",
    scale="f8",
    window="i8",
    chunk="i8",
    softcap="f8",
    sinks="i8",
    bias="i8",
    reach="i8",
)
LAYER = _record(
    first_norm=NORM,
    qkv=LINEAR,
    q=HEADS,
    k=HEADS,
    v=HEADS,
    output=LINEAR,
    attention_norm=NORM,
    second_norm=NORM,
    up=LINEAR,
    gate="i8",  # the column of `up` at which the gate begins
    times="i8",  # the column at which what the gate multiplies begins, or NOT_GATED
    activation="i8",
    down=LINEAR,
    mlp_norm=NORM,
    cache=CACHE,
    is_windowed="i8",  # which of a step's two batches it attends with
)
NOT_GATED = -1
NO_NORM = (0, 0, 0, 0.0, False)
NO_BATCHES = ((0,) * len(BatchAddresses._fields),) * 2

_call_linear = caller(SIGNATURE)
_call_attention = caller(attention.SIGNATURE)

NormArguments = tuple[int, int, int, float, bool]  # as in NORM: width, weight, bias, eps, centered
Angles = tuple[torch.Tensor, torch.Tensor] | None  # the rotary embedding's cosines and sines, for each row


class Linear(NamedTuple):
    """A linear layer for the kernels."""

    panels: Panels
    bias: torch.Tensor  # padded as the panels are

    @property
    def record(self) -> tuple[int, ...]:
        """This layer as a LINEAR."""
        return self.panels.entry, self.panels.matrix, self.bias.data_ptr(), self.panels.depth, self.panels.padded


class CpuMlp(NamedTuple):
    up: Linear
    halves: Sequence[int]  # the column of `up` at which the gate begins, and if it is gated, that of what it multiplies
    activation: int
    down: Linear


class Heads(NamedTuple):
    """Where the queries, the keys or the values are among the columns of their joint projection."""

    number: int
    size: int
    column: int  # the first
    norm: NormArguments = NO_NORM  # applied to each head


class Scratch:
    """Working memory that the layers of one model share, as they run one at a time."""

    def __init__(self) -> None:
        self._floats = torch.empty(0, dtype=torch.float32)

    def take(self, count: int) -> torch.Tensor:
        """At least `count` floats. They keep their values unless `count` is larger than ever before."""
        if len(self._floats) < count:
            self._floats = torch.empty(count, dtype=torch.float32)
        return self._floats


@inner
def _linear(linear, x, rows, y, threads):
    _call_linear(linear.entry, (linear.matrix, x, rows, linear.bias, y, threads))


@inner
def _norm(norm, x, y, rows, width, threads):
    """Normalize rows of `width`, in runs of the norm's own width. With no norm, `y` is left as it is."""
    if norm.width:
        normalize(x, y, rows, width // norm.width, norm.width, norm.weight, norm.bias, norm.eps, norm.centered, threads)


@inner
def _attend(layer, projected, rows, batch, out, threads):
    """Call the attention kernel on the q, k and v in `projected`. `batch` is an `AttentionMetadata.addresses`."""
    q = layer.q
    k = layer.k
    v = layer.v
    cache = layer.cache
    row_stride = layer.qkv.padded

    pool = (cache.keys, cache.values, cache.itemsize, k.number, k.length, v.length)
    options = (cache.scale, cache.window, cache.chunk, cache.softcap, cache.sinks, cache.bias, cache.reach)
    queries = (projected + 4 * q.column, row_stride, q.length)
    keys = (projected + 4 * k.column, row_stride, k.length)
    values = (projected + 4 * v.column, row_stride, v.length)
    _call_attention(cache.entry, (pool, batch, options, queries, keys, values, rows, q.number, out, threads))


@kernel
def _run(layers, parts, x, y, rows, scratch, mixed, angles, batches, threads):
    """Run the given `parts` of each layer, from `x` to `y`. Both are `[rows, width]`.

    `mixed` is the address of attention's output, or 0 if attention runs here. `angles` has a row of `_addresses` for
    each layer. `batches` has the metadata for full layers, and then that for windowed layers.
    """
    for index in range(len(layers)):
        layer = layers[index]
        width = layer.qkv.depth
        projected_width = max(layer.qkv.padded, layer.up.padded)
        mlp_width = layer.down.depth

        # `scratch` is four matrices, one after the other. `CpuLayer.floats` counts one row of each.
        projected_at = scratch  # the output of `qkv`, and later of `up`
        delta_at = projected_at + 4 * rows * projected_width  # the output of `output`, and later of `down`
        hidden_at = delta_at + 4 * rows * layer.output.padded  # the residual stream after attention
        inputs_at = hidden_at + 4 * rows * width  # the input of whichever linear layer comes next

        # The row kernels take a matrix as (address, bytes between rows).
        delta = (delta_at, 4 * layer.output.padded)
        hidden = (hidden_at, 4 * width)
        normed = (inputs_at, 4 * width)
        source = (y if index else x, 4 * width)  # Layers after the first go from `y` to `y`.

        if parts & BEFORE:
            _norm(layer.first_norm, source, normed, rows, width, threads)
            _linear(layer.qkv, inputs_at, rows, projected_at, threads)
            for heads in (layer.q, layer.k):
                columns = (projected_at + 4 * heads.column, 4 * layer.qkv.padded)
                cos, sin, rotary_width = angles[index]
                _norm(heads.norm, columns, columns, rows, heads.number * heads.length, threads)
                rotate(columns, rows, heads.number, heads.length, cos, sin, rotary_width, threads)

        if parts & ATTEND:
            _attend(layer, projected_at, rows, batches[layer.is_windowed], inputs_at, threads)

        if parts & OUTPUT:
            _linear(layer.output, mixed or inputs_at, rows, delta_at, threads)
            _norm(layer.attention_norm, delta, delta, rows, width, threads)
            add(source, delta, hidden, rows, width, threads)
            _norm(layer.second_norm, hidden, normed, rows, width, threads)

        if parts & MLP:
            _linear(layer.up, inputs_at, rows, projected_at, threads)
            up_row_bytes = 4 * layer.up.padded
            gate = (projected_at + 4 * layer.gate, up_row_bytes)
            times_at = projected_at + 4 * layer.times if layer.times >= 0 else 0
            activated = (inputs_at, 4 * mlp_width)
            activate(layer.activation, gate, (times_at, up_row_bytes), activated, rows, mlp_width, threads)
            _linear(layer.down, inputs_at, rows, delta_at, threads)

        if parts & ADD:
            _norm(layer.mlp_norm, delta, delta, rows, width, threads)
            add(hidden, delta, (y, 4 * width), rows, width, threads)


def warm_up() -> None:
    """Load the kernel, or compile it, by running it on no layers."""
    no_layers = np.zeros(0, LAYER)
    no_angles = np.zeros((0, 3), np.int64)
    _run(no_layers, parts=0, x=0, y=0, rows=0, scratch=0, mixed=0, angles=no_angles, batches=NO_BATCHES, threads=1)


def _addresses(angles: Angles) -> tuple[int, int, int]:
    """The addresses of the cosines and the sines, and their width. A width of 0 rotates nothing."""
    if not angles:
        return 0, 0, 0
    cos, sin = angles
    return cos.data_ptr(), sin.data_ptr(), cos.shape[-1]


class CpuLayer:
    """One fused layer, around an attention function that is called from Python."""

    def __init__(
        self,
        norms: Sequence[NormArguments],
        qkv: Linear,
        heads: Sequence[Heads],
        output: Linear,
        mlp: CpuMlp | Callable[[torch.Tensor], torch.Tensor],
        scratch: Scratch,
    ) -> None:
        """`norms` come in the order that they run in. The second and the fourth may be `NO_NORM`.

        `heads` describes q, k and v. An `mlp` that is a function takes and returns `[rows, width]`.
        """
        self.qkv = qkv
        self.heads = heads
        self.output = output
        self.mlp = mlp
        self.scratch = scratch

        self.table = np.zeros(1, LAYER)  # `CpuLayers` fills in the fields for attention.
        record = self.table[0]
        record["first_norm"], record["attention_norm"], record["second_norm"], record["mlp_norm"] = norms
        record["qkv"] = qkv.record
        record["q"], record["k"], record["v"] = heads
        record["output"] = output.record
        if isinstance(mlp, CpuMlp):
            record["up"] = mlp.up.record
            record["gate"] = mlp.halves[0]
            record["times"] = mlp.halves[1] if len(mlp.halves) > 1 else NOT_GATED
            record["activation"] = mlp.activation
            record["down"] = mlp.down.record

        # The scratch memory for one row, as `_run` divides it.
        projected = max(qkv.panels.padded, int(record["up"]["padded"]))
        delta = output.panels.padded
        hidden = qkv.panels.depth
        inputs = max(qkv.panels.depth, output.panels.depth, int(record["down"]["depth"]))
        self.floats = projected + delta + hidden + inputs
        self._delta_at = projected
        self._inputs_at = projected + delta + hidden
        self._angles = np.zeros((1, 3), np.int64)

    def before_attention(self, x: torch.Tensor, angles: Angles) -> list[torch.Tensor]:
        """From contiguous `[1, rows, width]` to q, k and v as `[1, heads, rows, size]`, which are views of scratch."""
        rows = x.shape[1]
        row_stride = self.qkv.panels.padded
        self._angles[0] = _addresses(angles)
        scratch = self.scratch.take(rows * self.floats)
        self._call(BEFORE, x, x, 0)
        return [
            scratch.as_strided((1, number, rows, size), (0, size, row_stride, 1), column)
            for number, size, column, _ in self.heads
        ]

    def after_attention(self, x: torch.Tensor, mixed: torch.Tensor) -> torch.Tensor:
        """The layer's output, from the same `x` and from attention's output `mixed`."""
        y = torch.empty_like(x)
        rows = x.shape[1]
        depth = self.output.panels.depth
        if mixed.dtype is not torch.float32 or not mixed.is_contiguous() or mixed.numel() != rows * depth:
            mixed = mixed.reshape(rows, depth).float().contiguous()
        if isinstance(self.mlp, CpuMlp):
            self._call(OUTPUT | MLP | ADD, x, y, mixed.data_ptr())
            return y
        self._call(OUTPUT, x, y, mixed.data_ptr())
        width = x.shape[2]
        scratch = self.scratch.take(rows * self.floats)
        normed = scratch.as_strided((rows, width), (width, 1), rows * self._inputs_at)
        delta = scratch.as_strided((rows, width), (self.output.panels.padded, 1), rows * self._delta_at)
        delta.copy_(self.mlp(normed))
        self._call(ADD, x, y, 0)
        return y

    def _call(self, part: int, x: torch.Tensor, y: torch.Tensor, mixed: int) -> None:
        rows = x.shape[1]
        threads = torch.get_num_threads()
        scratch = self.scratch.take(rows * self.floats).data_ptr()
        _run(self.table, part, x.data_ptr(), y.data_ptr(), rows, scratch, mixed, self._angles, NO_BATCHES, threads)


class CpuLayers:
    """Consecutive fused layers with their paged attention, as one call."""

    def __init__(
        self, layers: Sequence[CpuLayer], caches: Sequence[tuple[float, ...]], windowed: Sequence[bool]
    ) -> None:
        """For each layer, `caches` has the fields of CACHE that follow `entry`."""
        self._table = np.concatenate([layer.table for layer in layers], dtype=LAYER)
        self._table["cache"] = [(attention.entry(), *cache) for cache in caches]
        self._table["is_windowed"] = windowed
        self._floats = max(layer.floats for layer in layers)
        self._scratch = layers[0].scratch

    def __call__(self, x: torch.Tensor, angles: Sequence[Angles], batches: tuple[tuple[int, ...], ...]) -> torch.Tensor:
        """Run contiguous `[1, rows, width]` through the layers, each with its own entry of `angles`.

        `batches` has two `AttentionMetadata.addresses`: for full layers, and for windowed layers.
        """
        y = torch.empty_like(x)
        rows = x.shape[1]
        threads = torch.get_num_threads()
        angle_table = np.array(list(map(_addresses, angles)), np.int64)
        scratch = self._scratch.take(rows * self._floats).data_ptr()
        parts = BEFORE | ATTEND | OUTPUT | MLP | ADD
        _run(self._table, parts, x.data_ptr(), y.data_ptr(), rows, scratch, 0, angle_table, batches, threads)
        return y
