# mypy: allow-untyped-defs
"""Linear layers over weights that stay quantized."""

from collections.abc import Sequence

import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from rayresume.kernels.cpu.linear import Arena, Panels
from rayresume.kernels.cpu.native import inner, kernel
from rayresume.kernels.cpu.quantized_product import I8, LINE, MIDDLE, PANELS, ROUNDED, ROWS, SCALE, START, SUM, tile
from rayresume.kernels.cpu.simd import INTS, LANES, floats, greatest, int32s, int64s, larger, load, store, total, vector
from rayresume.kernels.cpu.thread_pool import bind, parallel, share
from rayresume.kernels.quantized import BLOCK, FP4, FP8, INT4, INT8, Scheme, dequantize
from rayresume.kernels.quantized_tensor import QuantizedTensor, in_order

X_BLOCK = 256 * 1024  # bytes of input that stay in the L2 cache while the panels go by
SMALL = 1 << 16  # multiply-adds that are not worth a second thread
FEW_INPUTS = 1 << 13  # nor is rounding these


@intrinsic
def _store_bytes(typing, address, value, for_nibbles):
    """Whole numbers, a byte each. A word's low nibbles are its even codes, so for those the even inputs go first."""

    def emit(context, b, signature, args):
        octets = b.trunc(b.fptosi(args[1], INTS), ir.VectorType(I8, LANES))
        parted = b.shuffle_vector(octets, octets, INTS([i // 8 * 8 + i % 4 * 2 + i % 8 // 4 for i in range(LANES)]))
        b.store(b.select(args[2], parted, octets), b.inttoptr(args[0], octets.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(types.int64, vector, types.boolean), emit


@inner
def _round_block(a, b, middle, factor, target):
    size = greatest(larger(larger(a, b), larger(0.0 - a, 0.0 - b)))
    inverse = np.float32(127) / size if size > 1e-30 else np.float32(0)
    a, b = a * inverse + 12582912.0 - 12582912.0, b * inverse + 12582912.0 - 12582912.0  # 1.5 * 2**23 rounds them
    added = total(a + b)
    _store_bytes(target, a, middle < 128)
    _store_bytes(target + LANES, b, middle < 128)
    floats(target + SCALE)[0] = added if np.isnan(added) else size * np.float32(factor / 127)
    int32s(target + START)[0], floats(target + SUM)[0] = -middle * np.int32(added), added


@inner
def _prepare(part, parts, job):
    """Lay out rows of input in whole blocks, in the order of the codes, and rounded unless `middle` is 0."""
    x, rows, depth, order, middle, factor, (target, stride) = job
    low, high = share(rows, part, parts)
    for row in range(low, high):
        for start in range(0, depth, BLOCK):
            source, left = x + 4 * (row * depth + start), depth - start
            at = target + row * stride + start // BLOCK * (ROUNDED if middle else 4 * BLOCK)
            if order:  # gathered where the block will be; a row has room past its last
                source = at
                for i in range(min(left, BLOCK)):
                    floats(at)[i] = floats(x)[row * depth + int64s(order)[start + i]]
            a, b = load(source, left), load(source + LINE, left - LANES)
            if middle:
                _round_block(a, b, middle, factor, at)
            else:
                store(at, LANES, a)
                store(at + LINE, LANES, b)


def _multiply_for(encoding):
    def multiply(part, parts, job):
        x, rows, layout, w, size, panels, bias, y = job
        blocks, unit = layout[0], PANELS[ROWS] if rows > ROWS else 1
        low, high = share((panels + unit - 1) // unit, part, parts)
        low, high = low * unit, min(high * unit, panels)
        slabs = (rows * x[1] + X_BLOCK - 1) // X_BLOCK
        slab = ((rows + slabs - 1) // slabs + ROWS - 1) // ROWS * ROWS
        for top in range(0, rows, slab):
            count = min(slab, rows - top)
            tiles = (count + ROWS - 1) // ROWS
            least, extra = divmod(count, tiles)
            pace = (size + tiles * blocks - 1) // (tiles * blocks)  # each block prefetches its share of the next panel
            first, wide = low, PANELS[min(count, ROWS)]
            while first < high:
                run = (high - first) // wide  # a tile's panels lie far apart, as in `product`
                for panel in range(first, first + run):
                    weights, row = w + panel * size, top
                    for index in range(tiles):
                        tile(
                            encoding,
                            least + (index < extra),
                            wide,
                            LINE * run,
                            bias + LINE * panel,
                            layout,
                            (x[0] + row * x[1], x[1]),
                            (weights, size * run),
                            (y + LINE * (row * panels + panel), LINE * panels),
                            (weights + size + index * pace * blocks, pace, (pace + LINE - 1) // LINE),
                        )
                        row += least + (index < extra)
                first, wide = first + run * wide, 1

    multiply.__qualname__ += str(encoding)  # the symbols of cached kernels must differ
    return inner(multiply)


_int8, _int4, _fp8, _fp4 = map(_multiply_for, (INT8, INT4, FP8, FP4))


def _linear_for(encoding):
    """A kernel for each encoding, so that only those which a model has are compiled."""
    middle, factor = MIDDLE.get(encoding, 0), 0.5 if encoding == FP4 else 1.0

    def linear(matrix, x, rows, bias, y, threads):
        field = int64s(matrix)
        depth, order, w, size, panels = field[0], field[1], field[2], field[3], field[4]
        layout = field[5], field[6], field[7], field[8], field[9]
        stride = layout[0] * (ROUNDED if middle else 4 * BLOCK) + 4 * BLOCK
        scratch = np.empty(rows * stride + 1, np.uint8)
        inputs = np.int64(scratch.ctypes.data), stride
        job = x, rows, depth, order, middle, factor, inputs
        parallel(bind(_prepare, job), threads if rows * depth > FEW_INPUTS else 1, threads)
        threads = 1 if rows * depth * panels * LANES < SMALL else threads
        parts = min(panels, threads * (4 if rows > ROWS and threads > 1 else 1)) if rows else 0
        product = inputs, rows, layout, w, size, panels, bias, y
        if encoding == INT8:  # only the branch that is taken is compiled
            parallel(bind(_int8, product), parts, threads)
        elif encoding == INT4:
            parallel(bind(_int4, product), parts, threads)
        elif encoding == FP8:
            parallel(bind(_fp8, product), parts, threads)
        else:
            parallel(bind(_fp4, product), parts, threads)
        scratch[0] = 0  # keeps it alive until here

    linear.__qualname__ += str(encoding)
    return kernel(linear)


_LINEAR = [_linear_for(encoding) for encoding in range(4)]


class QuantizedPanels(Panels):
    """The panels of a matrix of words, which are moved as if they were floats."""

    def __init__(self, words: Panels, scheme: Scheme, depth: int, order: torch.Tensor | None) -> None:
        super().__init__(words.data, words.dtype, words.width, depth)
        self.words, self.scheme, self.order = words, scheme, order
        at = scheme.sections(depth)
        layout = -(-depth // BLOCK), scheme.group_shift, int(scheme.half_scales), at.scales, at.zeros * scheme.has_zeros
        address = 0 if order is None else order.data_ptr()
        self._fields = np.array([depth, address, words.data.data_ptr(), LINE * at.end, self.padded // LANES, *layout])
        self._kernel = _LINEAR[scheme.encoding]

    @staticmethod
    def size_of(weight: torch.Tensor) -> int:
        return Panels.size_of(_words(weight))

    @classmethod
    def pack(cls, weight: torch.Tensor, arena: Arena | None = None, consume: bool = False) -> "QuantizedPanels":
        assert isinstance(weight, QuantizedTensor)
        order = None if weight.order is None else weight.order.contiguous()
        return cls(Panels.pack(_words(weight), arena, consume), weight.scheme, weight.depth, order)

    def followed_by(self, others: Sequence[Panels]) -> "QuantizedPanels | None":
        words = [other.words for other in others if isinstance(other, QuantizedPanels) and self._is_like(other)]
        joined = self.words.followed_by(words) if len(words) == len(others) else None
        return QuantizedPanels(joined, self.scheme, self.depth, self.order) if joined else None

    def rows(self, index: torch.Tensor) -> torch.Tensor:
        return in_order(dequantize(self.scheme, self.words.rows(index).view(torch.int32), self.depth), self.order)

    def _is_like(self, other: "QuantizedPanels") -> bool:
        if self.order is None or other.order is None:
            return (self.scheme, self.depth) == (other.scheme, other.depth) and self.order is other.order
        return self.scheme == other.scheme and torch.equal(self.order, other.order)


def _words(weight: torch.Tensor) -> torch.Tensor:
    assert isinstance(weight, QuantizedTensor)
    return weight.words[:, : weight.scheme.sections(weight.depth).end].view(torch.float32)
