# mypy: allow-untyped-defs
"""The inner loop of quantized linear layers, over panels whose steps are words of `kernels/quantized.py`.

For all but FP8, each block of 32 inputs is rounded to 8 bits under a scale of its own, and meets its 32 codes in
integers. Those sums are exact, and the blocks are added in order, so a row's bits depend neither on its batch nor on
the instructions that the CPU has. FP8 codes are widened in registers, and multiplied as floats.
"""

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rayresume.kernels.cpu.native import BYTES, I32, I64, VNNI, WIDE, call_named
from rayresume.kernels.cpu.simd import F32, FLOATS, INTS, LANES, broadcast
from rayresume.kernels.quantized import BLOCK, FP4, FP8, INT4, INT8

LINE = 4 * LANES  # bytes of one step of a panel
ROWS = 4
PANELS = (0, 2, 3, 3, 3) if WIDE else (0, 2, 1, 1, 1)  # in a tile of that many rows, which has two sums for each cell
# A rounded block of inputs is 32 bytes and three words: the scale, the integer that a sum starts at, and the sum.
SCALE, START, SUM, ROUNDED = 32, 36, 40, 44
MIDDLE = {INT8: 128, INT4: 8, FP4: 12}  # the unsigned byte that stands for zero
DOUBLED_FP4 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
I8, I16 = ir.IntType(8), ir.IntType(16)
SHORTS = ir.VectorType(I16, 2 * LANES)


def _all(value, kind=INTS):
    return kind([value] * kind.count)


def _dot(b, sums, unsigned, signed):
    """Add to each lane the four products of its bytes."""
    if VNNI:
        return call_named(b, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, unsigned, signed)
    u, s, eight = b.bitcast(unsigned, SHORTS), b.bitcast(signed, SHORTS), _all(8, SHORTS)
    wide = ir.VectorType(I32, 2 * LANES)
    even = b.and_(u, _all(255, SHORTS)), b.ashr(b.shl(s, eight), eight)
    for left, right in (even, (b.lshr(u, eight), b.ashr(s, eight))):  # the form that compiles to `pmaddwd`
        products = b.mul(b.sext(left, wide), b.sext(right, wide))
        halves = (b.shuffle_vector(products, products, INTS([*range(i, 2 * LANES, 2)])) for i in (0, 1))
        sums = b.add(sums, b.add(*halves))
    return sums


def _doubled_fp4(b, codes):
    """Twice the value of the code in each byte, plus `MIDDLE`."""
    octets = ir.VectorType(I8, LINE)
    codes = b.bitcast(codes, octets)
    if VNNI:
        table = octets([value + MIDDLE[FP4] for value in DOUBLED_FP4] * 4)
        return b.bitcast(call_named(b, "llvm.x86.avx512.pshuf.b.512", octets, table, codes), INTS)
    size = code = b.and_(codes, _all(7, octets))
    for above, more in ((4, 1), (5, 1), (6, 3)):
        size = b.select(b.icmp_signed(">", code, _all(above, octets)), b.add(size, _all(more, octets)), size)
    signed = b.select(b.icmp_signed(">", codes, _all(7, octets)), b.neg(size), size)
    return b.bitcast(b.add(signed, _all(MIDDLE[FP4], octets)), INTS)


def _bytes(b, encoding, line):
    """A step of a panel as unsigned bytes: one vector of them, or those of the low and of the high nibbles."""
    if encoding == INT8:
        return [line]
    halves = [b.and_(each, _all(0x0F0F0F0F)) for each in (line, b.lshr(line, _all(4)))]
    return [_doubled_fp4(b, half) for half in halves] if encoding == FP4 else halves


def _fp8(b, line, byte):
    """A 256th of one of each lane's four codes. As float16, even subnormal codes are exact."""
    narrow = ir.VectorType(I16, LANES)
    signed = b.trunc(b.ashr(b.shl(line, _all(24 - 8 * byte)), _all(17)), narrow)
    return b.fpext(b.bitcast(b.and_(signed, _all(-0x4080, narrow)), ir.VectorType(ir.HalfType(), LANES)), FLOATS)


def _emit_tile(b, encoding, rows, panels, layout, apart, x, w, bias, y, fetch):
    blocks, shift, half, scales, zeros = layout
    lines, size = (4 if encoding in (INT4, FP4) else 8), (4 * BLOCK if encoding == FP8 else ROUNDED)

    def at(base, *terms):
        for stride, index in terms:
            base = b.add(base, b.mul(*(I64(each) if isinstance(each, int) else each for each in (stride, index))))
        return base

    def read(kind, base, *terms):
        return b.load(b.inttoptr(at(base, *terms), kind.as_pointer()), align=4)

    def fma(*args):
        return call_named(b, "llvm.fma.v16f32", FLOATS, *args)

    def each_group(section, group, panel):
        """A scale or zero point. Two bfloat16 share a word."""
        word = read(INTS, w[0], (w[1], panel), (LINE, b.add(section, b.lshr(group, half))))
        up, mask = b.shl(b.and_(b.not_(group), half), I64(4)), b.shl(I64(-1), b.shl(half, I64(4)))
        return b.bitcast(b.and_(b.shl(word, broadcast(b, b.trunc(up, I32))), broadcast(b, b.trunc(mask, I32))), FLOATS)

    cells = [(row, panel) for row in range(rows) for panel in range(panels)]
    sums = {c: cgutils.alloca_once_value(b, read(FLOATS, bias, (apart, c[1]))) for c in cells}
    with cgutils.for_range(b, blocks) as loop:
        group, codes = b.lshr(loop.index, shift), at(w[0], (lines * LINE, loop.index))
        inputs = [at(x[0], (x[1], row), (size, loop.index)) for row in range(rows)]
        with cgutils.for_range(b, fetch[2]) as line:
            for panel in range(panels):
                ahead = b.inttoptr(at(fetch[0], (fetch[1], loop.index), (LINE, line.index), (w[1], panel)), BYTES)
                call_named(b, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(2), I32(1))
        if encoding == FP8:
            scale = [b.fmul(each_group(scales, group, panel), _all(256.0, FLOATS)) for panel in range(panels)]
            with cgutils.for_range(b, I64(lines)) as line:
                words = [read(INTS, codes, (w[1], panel), (LINE, line.index)) for panel in range(panels)]
                for byte in range(4):
                    weights = [b.fmul(_fp8(b, word, byte), each) for word, each in zip(words, scale, strict=True)]
                    for row, panel in cells:
                        value = broadcast(b, read(F32, inputs[row], (16, line.index), (4, byte)))
                        b.store(fma(value, weights[panel], b.load(sums[row, panel])), sums[row, panel])
        else:
            dots = {c: cgutils.alloca_once_value(b, broadcast(b, read(I32, inputs[c[0]], (START, 1)))) for c in cells}
            with cgutils.for_range(b, I64(lines)) as line:
                words = [_bytes(b, encoding, read(INTS, codes, (w[1], p), (LINE, line.index))) for p in range(panels)]
                for part in range(8 // lines):
                    for row, panel in cells:
                        four = broadcast(b, read(I32, inputs[row], (BLOCK // lines, line.index), (4, part)))
                        b.store(_dot(b, b.load(dots[row, panel]), words[panel][part], four), dots[row, panel])
            values = {c: cgutils.alloca_once_value(b, b.sitofp(b.load(dots[c]), FLOATS)) for c in cells}
            with b.if_then(b.icmp_signed(">", zeros, I64(0)), likely=False):
                for row, panel in cells:
                    added, zero = broadcast(b, read(F32, inputs[row], (SUM, 1))), each_group(zeros, group, panel)
                    b.store(fma(b.fneg(zero), added, b.load(values[row, panel])), values[row, panel])
            scale = [each_group(scales, group, panel) for panel in range(panels)]
            for row, panel in cells:
                both = b.fmul(scale[panel], broadcast(b, read(F32, inputs[row], (SCALE, 1))))
                b.store(fma(b.load(values[row, panel]), both, b.load(sums[row, panel])), sums[row, panel])
    for row, panel in cells:
        target = b.inttoptr(at(y[0], (y[1], row), (apart, panel)), FLOATS.as_pointer())
        b.store(b.load(sums[row, panel]), target, align=4)


@intrinsic
def tile(typing, encoding, rows, panels, apart, bias, layout, x, w, y, fetch):
    """Jump to the loop that was unrolled for this shape. `encoding` is a constant."""
    if not isinstance(encoding, types.IntegerLiteral):
        return None

    def emit(context, b, signature, args):
        layout, x, w, y, fetch = (cgutils.unpack_tuple(b, arg) for arg in args[5:])
        done = b.append_basic_block()
        switch = b.switch(b.add(b.mul(args[1], I64(16)), args[2]), done)
        for rows in range(1, ROWS + 1):
            for panels in {1, PANELS[rows], PANELS[ROWS]}:
                block = b.append_basic_block()
                switch.add_case(I64(rows * 16 + panels), block)
                b.position_at_end(block)
                _emit_tile(b, encoding.literal_value, rows, panels, layout, args[3], x, w, args[4], y, fetch)
                b.branch(done)
        b.position_at_end(done)
        return context.get_dummy_value()

    tuples = (types.UniTuple(types.int64, count) for count in (5, 2, 2, 2, 3))
    return types.void(encoding, *[types.int64] * 4, *tuples), emit
