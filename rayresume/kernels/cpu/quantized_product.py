# mypy: allow-untyped-defs
"""The inner loop of quantized linear layers: a tile of a few rows by a few panels, as in `product.py`.

The weights are rows of 32-bit words, as `kernels/quantized.py` describes them. They are packed as if the words were
floats. So a step of a panel, here called a line, has one word for each of 16 outputs, and a word has 4 or 8 codes.

For all encodings but FP8, `quantized_linear.py` rounds each block of 32 inputs to 8 bits, under a scale of its own.
An output is then

    sum = bias
    for block in range(blocks):
        dot = the sum of the block's 32 products of a rounded input and a code's value, in integers
        value = dot - zero point * (the sum of the rounded inputs)
        sum = fma(value, the weights' scale * the inputs' scale, sum)

The integer sums are exact in any order, and the blocks are added in order. So a row's bits depend neither on its batch
nor on the instructions that the CPU has.

FP8 codes are widened in registers and multiplied as floats, in one chain of fused multiply-adds.
"""

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rayresume.kernels.cpu.native import I32, I64, VNNI, WIDE, call_named, offset, prefetch
from rayresume.kernels.cpu.product import emit_cases
from rayresume.kernels.cpu.simd import F32, FLOATS, INTS, LANES, broadcast
from rayresume.kernels.quantized import BLOCK, FP4, FP8, INT4, INT8

LINE = 4 * LANES  # the bytes in one step of a panel
ROWS = 4  # the most rows in a tile
# `PANELS[n]` is the number of panels in a tile of n rows. Each cell of a tile holds an integer sum and a float sum.
PANELS = (0, 2, 3, 3, 3) if WIDE else (0, 2, 1, 1, 1)

# A rounded block of inputs is 32 signed bytes, followed by three words at these offsets.
SCALE = 32  # a float: the inputs' scale
START = 36  # an integer that the dot product starts at: -MIDDLE times the sum of the bytes
SUM = 40  # a float: the sum of the bytes
ROUNDED = 44  # the size of the whole

# The CPU multiplies signed bytes by unsigned bytes, so a code is its value plus MIDDLE. START takes that off again.
MIDDLE = {INT8: 128, INT4: 8, FP4: 12}
# Twice the value of each FP4 code, which is a whole number. The inputs' scale is halved to make up for it.
DOUBLED_FP4 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]

I8 = ir.IntType(8)
I16 = ir.IntType(16)
SHORTS = ir.VectorType(I16, 2 * LANES)


def _all(value, kind=INTS):
    """A constant vector with `value` in every lane."""
    return kind([value] * kind.count)


def _fma(b, x, y, z):
    return call_named(b, "llvm.fma.v16f32", FLOATS, x, y, z)


def _read(b, kind, base, *terms):
    """Load a value of type `kind` from `offset(b, base, *terms)`."""
    return b.load(b.inttoptr(offset(b, base, *terms), kind.as_pointer()), align=4)


def _dot(b, sums, unsigned, signed):
    """Add to each lane of `sums` the four products of that lane's bytes in `unsigned` and in `signed`."""
    if VNNI:
        return call_named(b, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, unsigned, signed)

    # With no such instruction, the even bytes and the odd bytes are each widened to 16 bits.
    unsigned = b.bitcast(unsigned, SHORTS)
    signed = b.bitcast(signed, SHORTS)
    eight = _all(8, SHORTS)
    even_bytes = (b.and_(unsigned, _all(255, SHORTS)), b.ashr(b.shl(signed, eight), eight))
    odd_bytes = (b.lshr(unsigned, eight), b.ashr(signed, eight))
    wide = ir.VectorType(I32, 2 * LANES)
    for left, right in (even_bytes, odd_bytes):  # Written this way, each round compiles to `pmaddwd`.
        products = b.mul(b.sext(left, wide), b.sext(right, wide))
        firsts = b.shuffle_vector(products, products, INTS(list(range(0, 2 * LANES, 2))))
        seconds = b.shuffle_vector(products, products, INTS(list(range(1, 2 * LANES, 2))))
        sums = b.add(sums, b.add(firsts, seconds))
    return sums


def _doubled_fp4(b, codes):
    """Replace the FP4 code in each byte by twice its value, plus `MIDDLE`."""
    octets = ir.VectorType(I8, LINE)
    codes = b.bitcast(codes, octets)
    if VNNI:
        table = octets([value + MIDDLE[FP4] for value in DOUBLED_FP4] * 4)
        return b.bitcast(call_named(b, "llvm.x86.avx512.pshuf.b.512", octets, table, codes), INTS)

    # Codes 0 to 4 are their own doubled values. Codes 5, 6 and 7 become 6, 8 and 12. The fourth bit is the sign.
    low_bits = b.and_(codes, _all(7, octets))
    magnitude = low_bits
    for threshold, increase in ((4, 1), (5, 1), (6, 3)):
        is_above = b.icmp_signed(">", low_bits, _all(threshold, octets))
        magnitude = b.select(is_above, b.add(magnitude, _all(increase, octets)), magnitude)
    is_negative = b.icmp_signed(">", codes, _all(7, octets))
    signed = b.select(is_negative, b.neg(magnitude), magnitude)
    return b.bitcast(b.add(signed, _all(MIDDLE[FP4], octets)), INTS)


def _bytes(b, encoding, line):
    """A line as vectors of unsigned bytes. Codes of 8 bits give one vector. Codes of 4 bits give two: low, and high."""
    if encoding == INT8:
        return [line]
    shifted = b.lshr(line, _all(4))
    nibbles = [b.and_(words, _all(0x0F0F0F0F)) for words in (line, shifted)]
    if encoding == FP4:
        return [_doubled_fp4(b, codes) for codes in nibbles]
    return nibbles


def _fp8(b, line, byte):
    """The value of the FP8 code in one `byte` of each word, divided by 256.

    The code's bits are moved into a float16, whose exponent has a bias that is larger by 8. Even subnormals are exact.
    """
    narrow = ir.VectorType(I16, LANES)
    at_top = b.shl(line, _all(24 - 8 * byte))
    sign_extended = b.trunc(b.ashr(at_top, _all(17)), narrow)
    bits = b.and_(sign_extended, _all(-0x4080, narrow))  # This is 0xBF80: it keeps one sign bit and the other 7 bits.
    return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)


class _TileEmitter:
    """Writes the loop in this module's docstring, unrolled for `rows` and `panels`. `tile` explains the arguments."""

    def __init__(self, b, encoding, rows, panels, layout, w):
        self.b = b
        self.encoding = encoding
        self.rows = range(rows)
        self.panels = range(panels)
        self.cells = [(row, panel) for row in self.rows for panel in self.panels]
        self.blocks, self.group_shift, self.half_scales, self.scales, self.zeros = layout
        self.w_address, self.panel_bytes = w
        self.lines = 4 if encoding in (INT4, FP4) else 8  # in one block

    def emit(self, apart, x, bias, y, fetch):
        b = self.b
        x_address, x_row_bytes = x
        y_address, y_row_bytes = y
        input_bytes = 4 * BLOCK if self.encoding == FP8 else ROUNDED  # of one block

        sums = {}
        for row, panel in self.cells:
            sums[row, panel] = cgutils.alloca_once_value(b, _read(b, FLOATS, bias, (apart, panel)))

        with cgutils.for_range(b, self.blocks) as loop:
            block = loop.index
            group = b.lshr(block, self.group_shift)
            codes = offset(b, self.w_address, (self.lines * LINE, block))
            inputs = [offset(b, x_address, (x_row_bytes, row), (input_bytes, block)) for row in self.rows]
            self._prefetch(fetch, block)
            if self.encoding == FP8:
                self._add_float_block(sums, inputs, codes, group)
            else:
                self._add_integer_block(sums, inputs, codes, group)

        for row, panel in self.cells:
            target = b.inttoptr(offset(b, y_address, (y_row_bytes, row), (apart, panel)), FLOATS.as_pointer())
            b.store(b.load(sums[row, panel]), target, align=4)

    def _prefetch(self, fetch, block):
        b = self.b
        address, block_bytes, lines = fetch
        with cgutils.for_range(b, lines) as line:
            for panel in self.panels:
                prefetch(b, offset(b, address, (block_bytes, block), (LINE, line.index), (self.panel_bytes, panel)))

    def _add_float_block(self, sums, inputs, codes, group):
        b = self.b
        # The factor makes up for the division in `_fp8`.
        scales = [b.fmul(self._group_values(self.scales, group, panel), _all(256.0, FLOATS)) for panel in self.panels]
        with cgutils.for_range(b, I64(self.lines)) as line:
            words = [self._line(codes, panel, line.index) for panel in self.panels]
            for byte in range(4):
                weights = [b.fmul(_fp8(b, words[panel], byte), scales[panel]) for panel in self.panels]
                for row, panel in self.cells:
                    value = broadcast(b, _read(b, F32, inputs[row], (16, line.index), (4, byte)))
                    b.store(_fma(b, value, weights[panel], b.load(sums[row, panel])), sums[row, panel])

    def _add_integer_block(self, sums, inputs, codes, group):
        b = self.b
        dots = self._integer_dots(inputs, codes)
        values = {cell: cgutils.alloca_once_value(b, b.sitofp(b.load(dots[cell]), FLOATS)) for cell in self.cells}

        has_zeros = b.icmp_signed(">", self.zeros, I64(0))
        with b.if_then(has_zeros, likely=False):
            for row, panel in self.cells:
                input_sum = broadcast(b, _read(b, F32, inputs[row], (SUM, 1)))
                zero_point = self._group_values(self.zeros, group, panel)
                b.store(_fma(b, b.fneg(zero_point), input_sum, b.load(values[row, panel])), values[row, panel])

        weight_scales = [self._group_values(self.scales, group, panel) for panel in self.panels]
        for row, panel in self.cells:
            input_scale = broadcast(b, _read(b, F32, inputs[row], (SCALE, 1)))
            scale = b.fmul(weight_scales[panel], input_scale)
            b.store(_fma(b, b.load(values[row, panel]), scale, b.load(sums[row, panel])), sums[row, panel])

    def _integer_dots(self, inputs, codes):
        """For each cell, a variable with the dot products of one block's inputs and codes."""
        b = self.b
        dots = {}
        for row, panel in self.cells:
            start = broadcast(b, _read(b, I32, inputs[row], (START, 1)))
            dots[row, panel] = cgutils.alloca_once_value(b, start)

        inputs_per_line = BLOCK // self.lines
        with cgutils.for_range(b, I64(self.lines)) as line:
            weights = [_bytes(b, self.encoding, self._line(codes, panel, line.index)) for panel in self.panels]
            for part in range(inputs_per_line // 4):
                for row, panel in self.cells:
                    four_inputs = broadcast(b, _read(b, I32, inputs[row], (inputs_per_line, line.index), (4, part)))
                    b.store(_dot(b, b.load(dots[row, panel]), weights[panel][part], four_inputs), dots[row, panel])
        return dots

    def _line(self, base, panel, line):
        """Load a line of one panel. `line` counts from `base`, which is an address in the tile's first panel."""
        return _read(self.b, INTS, base, (self.panel_bytes, panel), (LINE, line))

    def _group_values(self, section, group, panel):
        """A group's 16 scales or zero points as float32. `section` is the line at which those of all groups begin."""
        b = self.b
        half = self.half_scales
        words = self._line(self.w_address, panel, b.add(section, b.lshr(group, half)))
        # Two bfloat16 share a word: an even group's value is shifted into the upper half, and the lower half is
        # cleared. For float32, `half` is 0 and both steps change nothing. So the loop needs no branch.
        is_lower_half = b.and_(b.not_(group), half)
        shift = b.shl(is_lower_half, I64(4))  # 16 or 0
        mask = b.shl(I64(-1), b.shl(half, I64(4)))
        shifted = b.shl(words, broadcast(b, b.trunc(shift, I32)))
        return b.bitcast(b.and_(shifted, broadcast(b, b.trunc(mask, I32))), FLOATS)


@intrinsic
def tile(typing, encoding, rows, panels, apart, bias, layout, x, w, y, fetch):
    """Compute one tile, by a jump to the loop that was unrolled for this shape. `encoding` is a constant.

    - `apart` is the bytes between the tile's panels, in `bias` and in `y`.
    - `layout` is (blocks in a row, `Scheme.group_shift`, 1 if the scales are bfloat16, the first line of the scales,
      the first line of the zero points or else 0).
    - `x` and `y` are (address, bytes between rows). `w` is (address, bytes between the tile's panels).
    - `fetch` is (address, bytes for each block, lines for each block) of what to prefetch.
    """
    if not isinstance(encoding, types.IntegerLiteral):
        return None

    def emit(context, b, signature, args):
        _, given_rows, given_panels, apart, bias, *tuples = args
        layout, x, w, y, fetch = (cgutils.unpack_tuple(b, packed) for packed in tuples)

        def emit_tile(rows, panels):
            emitter = _TileEmitter(b, encoding.literal_value, rows=rows, panels=panels, layout=layout, w=w)
            emitter.emit(apart, x, bias, y, fetch)

        shapes = [(rows, panels) for rows in range(1, ROWS + 1) for panels in {1, PANELS[rows], PANELS[ROWS]}]
        emit_cases(b, (given_rows, given_panels), shapes, emit_tile)
        return context.get_dummy_value()

    layout_type = types.UniTuple(types.int64, 5)
    pair = types.UniTuple(types.int64, 2)
    triple = types.UniTuple(types.int64, 3)
    return types.void(encoding, *[types.int64] * 4, layout_type, pair, pair, pair, triple), emit
