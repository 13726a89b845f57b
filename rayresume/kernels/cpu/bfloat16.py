# mypy: allow-untyped-defs
"""bfloat16 arithmetic: both factors of a product are rounded to bfloat16, and the sums stay float32.

AVX-512 BF16 multiplies in pairs. A 32-bit word holds the values at two consecutive depths, and one instruction adds
both products to a lane's sum, the upper one first. Any other CPU does the same with two fused multiply-adds, so the
bits are the same there. The one difference is that the instruction takes numbers below 1e-38 for 0.
"""

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from rayresume.kernels.cpu.native import BF16, I32, I64, call_named, inner
from rayresume.kernels.cpu.simd import F32, FLOATS, INTS, LANES, broadcast, vector

# The size of a rounded input. Without the instruction it stays a float, which saves widening it again for each use.
INPUT_BYTES = 2 if BF16 else 4
UPPER_HALF = -1 << 16
QUIET_NAN = 0x7FC00000


class _Bfloat(ir.Type):
    """LLVM has this type, and llvmlite has no name for it."""

    def _to_string(self):
        return "bfloat"


_BFLOAT = _Bfloat()


def _all(value):
    return INTS([value] * LANES)


@inner
def bfloat16_bits(x):
    """The nearest bfloat16 to one float32. A tie goes to the even one."""
    bits = QUIET_NAN if np.isnan(x) else np.float32(x).view(np.int32)
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


@intrinsic
def store_inputs(typing, address, value):
    """Round a vector as `bfloat16_bits` does, and store it as 16 inputs of a product."""

    def emit(context, b, signature, args):
        address, value = args
        if BF16:
            rounded = call_named(b, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOAT, LANES), value)
        else:
            bits = b.select(b.fcmp_unordered("uno", value, value), _all(QUIET_NAN), b.bitcast(value, INTS))
            is_odd = b.and_(b.lshr(bits, _all(16)), _all(1))
            rounded = b.and_(b.add(b.add(bits, _all(0x7FFF)), is_odd), _all(UPPER_HALF))
        b.store(rounded, b.inttoptr(address, rounded.type.as_pointer()), align=2)
        return context.get_dummy_value()

    return types.void(types.int64, vector), emit


def emit_pair_products(b, sums, inputs, steps):
    """Write `sums[row, panel] += the pair at inputs[row] · each pair at steps[panel]`, for addresses and variables."""
    words = [b.load(b.inttoptr(step, INTS.as_pointer()), align=4) for step in steps]
    if BF16:
        pairs = ir.VectorType(_BFLOAT, 2 * LANES)
        for row, address in enumerate(inputs):
            value = b.bitcast(broadcast(b, b.load(b.inttoptr(address, I32.as_pointer()))), pairs)
            for panel, word in enumerate(words):
                operands = (b.load(sums[row, panel]), b.bitcast(word, pairs), value)
                b.store(call_named(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, *operands), sums[row, panel])
        return

    for half in (1, 0):
        widened = [b.and_(word, _all(UPPER_HALF)) if half else b.shl(word, _all(16)) for word in words]
        for row, address in enumerate(inputs):
            value = broadcast(b, b.load(b.inttoptr(b.add(address, I64(4 * half)), F32.as_pointer())))
            for panel, weight in enumerate(widened):
                operands = (value, b.bitcast(weight, FLOATS), b.load(sums[row, panel]))
                b.store(call_named(b, "llvm.fma.v16f32", FLOATS, *operands), sums[row, panel])
