# mypy: allow-untyped-defs
"""Linear layers over weights that stay quantized.

A call has two passes. The first copies the input rows into blocks of 32, and rounds each block to bytes unless the
weights are FP8. The second divides the product into tiles, which `quantized_product.py` computes. A block's scale
comes from its own 32 inputs, so the rounding of a row does not depend on the rest of the batch.
"""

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

X_BLOCK = 256 * 1024  # This many bytes of input stay in the L2 cache while the panels go by.
SMALL = 1 << 16  # Fewer multiply-adds than this are not worth a second thread.
FEW_INPUTS = 1 << 13  # Rounding this many inputs is not worth a second thread either.
ROUNDER = 1.5 * 2**23  # Adding this to a float32, and subtracting it again, rounds to the nearest whole number.


@intrinsic
def _store_bytes(typing, address, value, for_nibbles):
    """Store a vector of whole numbers as 16 signed bytes.

    In a word of 4-bit codes, the low nibbles are the even codes and the high nibbles are the odd codes. With
    `for_nibbles`, each 8 inputs are stored in the order 0, 2, 4, 6, 1, 3, 5, 7 to match them.
    """

    def emit(context, b, signature, args):
        address, value, for_nibbles = args
        in_turn = b.trunc(b.fptosi(value, INTS), ir.VectorType(I8, LANES))
        order = [start + i for start in (0, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
        evens_first = b.shuffle_vector(in_turn, in_turn, INTS(order))
        octets = b.select(for_nibbles, evens_first, in_turn)
        b.store(octets, b.inttoptr(address, in_turn.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(types.int64, vector, types.boolean), emit


@inner
def _round_block(a, b, middle, factor, target):
    """Round the 32 inputs in the vectors `a` and `b` to -127..127, and write them to `target` as a rounded block."""
    magnitude = greatest(larger(larger(a, b), larger(0.0 - a, 0.0 - b)))
    inverse_scale = np.float32(127) / magnitude if magnitude > 1e-30 else np.float32(0)
    a = a * inverse_scale + ROUNDER - ROUNDER
    b = b * inverse_scale + ROUNDER - ROUNDER
    input_sum = total(a + b)
    for_nibbles = middle < 128
    _store_bytes(target, a, for_nibbles)
    _store_bytes(target + LANES, b, for_nibbles)
    # A byte can't hold a NaN, so the scale carries it to the outputs.
    floats(target + SCALE)[0] = input_sum if np.isnan(input_sum) else magnitude * np.float32(factor / 127)
    int32s(target + START)[0] = -middle * np.int32(input_sum)
    floats(target + SUM)[0] = input_sum


@inner
def _prepare(part, parts, job):
    """The first pass: copy rows of input into whole blocks, in the order of the codes.

    `order` is the address of `QuantizedTensor.order`, or 0. If `middle` is 0, the blocks stay floats.
    """
    x, rows, depth, order, middle, factor, prepared = job
    prepared_address, prepared_row_bytes = prepared
    low, high = share(rows, part, parts)
    for row in range(low, high):
        for start in range(0, depth, BLOCK):
            source = x + 4 * (row * depth + start)
            remaining = depth - start
            block_bytes = ROUNDED if middle else 4 * BLOCK
            target = prepared_address + row * prepared_row_bytes + start // BLOCK * block_bytes
            if order:  # The floats are gathered where the block will be. A row has room for that past its last block.
                source = target
                for i in range(min(remaining, BLOCK)):
                    floats(target)[i] = floats(x)[row * depth + int64s(order)[start + i]]
            a = load(source, remaining)
            b = load(source + LINE, remaining - LANES)
            if middle:
                _round_block(a, b, middle, factor, target)
            else:
                store(target, LANES, a)
                store(target + LINE, LANES, b)


def _multiply_for(encoding):
    def multiply(part, parts, job):
        """The second pass, for one share of the panels. It is divided as in `linear._multiply` and `product`."""
        x, rows, layout, w, panel_bytes, panels, bias, y = job
        x_address, x_row_bytes = x
        blocks = layout[0]

        # With many rows, a share is whole tiles.
        unit = PANELS[ROWS] if rows > ROWS else 1
        first_unit, stop_unit = share((panels + unit - 1) // unit, part, parts)
        low = first_unit * unit
        high = min(stop_unit * unit, panels)

        # The input is cut into slabs of rows that fit the cache.
        slabs = (rows * x_row_bytes + X_BLOCK - 1) // X_BLOCK
        even_rows = (rows + slabs - 1) // slabs
        slab_rows = (even_rows + ROWS - 1) // ROWS * ROWS

        for first_row in range(0, rows, slab_rows):
            count = min(slab_rows, rows - first_row)
            row_tiles = (count + ROWS - 1) // ROWS
            least_rows, longer_tiles = divmod(count, row_tiles)
            # Each block of each row tile prefetches this many bytes of the next panel.
            pace = (panel_bytes + row_tiles * blocks - 1) // (row_tiles * blocks)
            first_panel = low
            tile_panels = PANELS[min(count, ROWS)]
            while first_panel < high:
                spacing = (high - first_panel) // tile_panels  # between a tile's panels
                for panel in range(first_panel, first_panel + spacing):
                    weights = w + panel * panel_bytes
                    row = first_row
                    for index in range(row_tiles):
                        is_longer = index < longer_tiles
                        tile_rows = least_rows + is_longer  # This adds 1 or 0, with no branch.
                        tile(
                            encoding,
                            tile_rows,
                            tile_panels,
                            LINE * spacing,
                            bias + LINE * panel,
                            layout,
                            (x_address + row * x_row_bytes, x_row_bytes),
                            (weights, panel_bytes * spacing),
                            (y + LINE * (row * panels + panel), LINE * panels),
                            (weights + panel_bytes + index * pace * blocks, pace, (pace + LINE - 1) // LINE),
                        )
                        row += tile_rows
                # The panels that are left over go one to a tile.
                first_panel += spacing * tile_panels
                tile_panels = 1

    multiply.__qualname__ += str(encoding)  # The symbols of cached kernels must differ.
    return inner(multiply)


_int8 = _multiply_for(INT8)
_int4 = _multiply_for(INT4)
_fp8 = _multiply_for(FP8)
_fp4 = _multiply_for(FP4)


def _linear_for(encoding):
    """The kernel for one encoding. Each has its own, so that only those which a model uses are compiled."""
    middle = MIDDLE.get(encoding, 0)
    factor = 0.5 if encoding == FP4 else 1.0  # FP4 values are doubled, to make them whole numbers.

    def linear(matrix, x, rows, bias, y, threads):
        """The arguments are those of `linear._linear`. `matrix` is a `QuantizedPanels.matrix`."""
        fields = int64s(matrix)
        depth = fields[0]
        order = fields[1]
        w = fields[2]
        panel_bytes = fields[3]
        panels = fields[4]
        layout = (fields[5], fields[6], fields[7], fields[8], fields[9])

        blocks = layout[0]
        block_bytes = ROUNDED if middle else 4 * BLOCK
        row_bytes = blocks * block_bytes + 4 * BLOCK  # with room for `_prepare` to gather the last block
        scratch = np.empty(rows * row_bytes + 1, np.uint8)
        prepared = (np.int64(scratch.ctypes.data), row_bytes)
        preparation = (x, rows, depth, order, middle, factor, prepared)
        parallel(bind(_prepare, preparation), threads if rows * depth > FEW_INPUTS else 1, threads)

        threads = 1 if rows * depth * panels * LANES < SMALL else threads
        parts = 0
        if rows:
            parts_per_thread = 4 if rows > ROWS and threads > 1 else 1
            parts = min(panels, threads * parts_per_thread)
        product = (prepared, rows, layout, w, panel_bytes, panels, bias, y)
        if encoding == INT8:  # `encoding` is a constant, so only one of these branches is compiled.
            parallel(bind(_int8, product), parts, threads)
        elif encoding == INT4:
            parallel(bind(_int4, product), parts, threads)
        elif encoding == FP8:
            parallel(bind(_fp8, product), parts, threads)
        else:
            parallel(bind(_fp4, product), parts, threads)
        scratch[0] = 0  # This keeps the array alive until here: Numba frees an array after its last mention.

    linear.__qualname__ += str(encoding)
    return kernel(linear)


_LINEAR = [_linear_for(encoding) for encoding in range(4)]


class QuantizedPanels(Panels):
    """A quantized matrix, packed for the kernel. `words` is its matrix of words, packed as if they were floats."""

    def __init__(self, words: Panels, scheme: Scheme, depth: int, order: torch.Tensor | None) -> None:
        super().__init__(words.data, words.dtype, words.width, depth)
        self.words = words
        self.scheme = scheme
        self.order = order

        sections = scheme.sections(depth)
        blocks = -(-depth // BLOCK)
        zeros = sections.zeros if scheme.has_zeros else 0
        layout = (blocks, scheme.group_shift, int(scheme.half_scales), sections.scales, zeros)  # as `tile` takes it
        order_address = 0 if order is None else order.data_ptr()
        panel_bytes = LINE * sections.end
        panels = self.padded // LANES
        self._fields = np.array([depth, order_address, words.data.data_ptr(), panel_bytes, panels, *layout])
        self._kernel = _LINEAR[scheme.encoding]

    @staticmethod
    def size_of(weight: torch.Tensor) -> int:
        return Panels.size_of(_words(weight))

    @classmethod
    def pack(cls, weight: torch.Tensor, arena: Arena | None = None, consume: bool = False) -> "QuantizedPanels":
        assert isinstance(weight, QuantizedTensor)
        order = None if weight.order is None else weight.order.contiguous()
        words = Panels.pack(_words(weight), arena, consume)
        return cls(words, weight.scheme, weight.depth, order)

    def followed_by(self, others: Sequence[Panels]) -> "QuantizedPanels | None":
        other_words = []
        for other in others:
            if not isinstance(other, QuantizedPanels) or not self._is_like(other):
                return None
            other_words.append(other.words)
        joined = self.words.followed_by(other_words)
        return QuantizedPanels(joined, self.scheme, self.depth, self.order) if joined else None

    def rows(self, index: torch.Tensor) -> torch.Tensor:
        words = self.words.rows(index).view(torch.int32)
        return in_order(dequantize(self.scheme, words, self.depth), self.order)

    def _is_like(self, other: "QuantizedPanels") -> bool:
        """Whether both matrices have the same scheme, and take the same inputs in the same order."""
        if self.scheme != other.scheme:
            return False
        if self.order is None or other.order is None:
            return self.depth == other.depth and self.order is other.order
        return torch.equal(self.order, other.order)


def _words(weight: torch.Tensor) -> torch.Tensor:
    """A quantized matrix's words, without the padding at the end of each row, viewed as floats."""
    assert isinstance(weight, QuantizedTensor)
    end = weight.scheme.sections(weight.depth).end
    return weight.words[:, :end].view(torch.float32)
