# mypy: allow-untyped-defs
"""A vector of 16 floats for Numba, which LLVM maps to the machine's registers: one, two or four of them.

A lane is one of the 16 places. Every operation rounds as IEEE 754 says and nothing is reordered, so a lane's bits
depend on that lane's inputs alone. A row's tail goes through the same instructions as the rest of it.

Vectors support `+`, `-`, `*` and `/`. A number in place of a vector is rounded to float32 and copied to every lane.
"""

import operator

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from rayresume.kernels.cpu.native import I32, I64, call_named, inner, prefetch
from rayresume.kernels.quantized import FP8_LARGEST

LANES = 16
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)


class _Vector(types.Type):
    """The vector's type in Numba."""

    def __init__(self):
        super().__init__("Vector")


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    """Tells Numba that the vector's type in LLVM is `FLOATS`."""

    def __init__(self, manager, kind):
        super().__init__(manager, kind, FLOATS)


vector = _Vector()


def broadcast(b, value, lanes=LANES):
    """Write the instructions that copy the LLVM scalar `value` to every lane."""
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    in_first_lane = b.insert_element(empty, value, I32(0))
    return b.shuffle_vector(in_first_lane, empty, ir.VectorType(I32, lanes)([0] * lanes))


def _vectors(context, b, signature, args):
    """The arguments, with each number spread over all lanes."""
    return [
        arg if kind == vector else broadcast(b, context.cast(b, arg, kind, types.float32))
        for kind, arg in zip(signature.args, args, strict=True)
    ]


def _lanewise(function, build):
    """Define `function(a, b)` for two vectors, or a vector and a number. `build` writes its instructions."""

    @type_callable(function)
    def typer(context):
        return lambda a, b: vector if vector in (a, b) else None

    def emit(context, b, signature, args):
        return build(b, *_vectors(context, b, signature, args))

    for kinds in ((vector, vector), (vector, types.Number), (types.Number, vector)):
        lower_builtin(function, *kinds)(emit)


def _emit_larger(b, x, y):
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def larger(a, b):
    """In each lane, `a` if it is greater, and else `b`. So a NaN in `b` is kept. Only a kernel can call this."""
    raise NotImplementedError


_lanewise(operator.add, ir.IRBuilder.fadd)
_lanewise(operator.sub, ir.IRBuilder.fsub)
_lanewise(operator.mul, ir.IRBuilder.fmul)
_lanewise(operator.truediv, ir.IRBuilder.fdiv)
_lanewise(larger, _emit_larger)


@intrinsic
def splat(typing, value):
    """A vector with `value` in every lane."""

    def emit(context, b, signature, args):
        return _vectors(context, b, signature, args)[0]

    return vector(value), emit


@intrinsic
def fma(typing, x, y, z):
    """The fused multiply-add: `x * y + z`, rounded once."""

    def emit(context, b, signature, args):
        return call_named(b, "llvm.fma.v16f32", FLOATS, *_vectors(context, b, signature, args))

    return vector(x, y, z), emit


@intrinsic
def if_below(typing, x, limit, then, otherwise):
    """In each lane, `then if x < limit else otherwise`."""

    def emit(context, b, signature, args):
        x, limit, then, otherwise = _vectors(context, b, signature, args)
        return b.select(b.fcmp_ordered("<", x, limit), then, otherwise)

    return vector(x, limit, then, otherwise), emit


def _first_lanes(b, count):
    """Write a mask that is true in the first `count` lanes."""
    return b.icmp_signed("<", INTS(list(range(LANES))), broadcast(b, b.trunc(count, I32)))


@intrinsic
def where_lane_below(typing, count, then, otherwise):
    """`then` in the first `count` lanes, and `otherwise` in the rest. `count` may be negative, or over 16."""

    def emit(context, b, signature, args):
        mask = _first_lanes(b, args[0])
        _, then, otherwise = _vectors(context, b, signature, args)
        return b.select(mask, then, otherwise)

    return vector(types.int64, then, otherwise), emit


@intrinsic
def load(typing, address, count):
    """Load `count` floats, or 16 if `count` is more. The other lanes are 0, and their memory is not touched."""

    def emit(context, b, signature, args):
        address, count = args
        pointer = b.inttoptr(address, FLOATS.as_pointer())
        with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (if_whole, if_tail):
            with if_whole:
                whole = b.load(pointer, align=4)
                whole_block = b.block
            with if_tail:
                mask = _first_lanes(b, count)
                tail = call_named(b, "llvm.masked.load.v16f32.p0", FLOATS, pointer, I32(4), mask, FLOATS(None))
                tail_block = b.block
        result = b.phi(FLOATS)
        result.add_incoming(whole, whole_block)
        result.add_incoming(tail, tail_block)
        return result

    return vector(types.int64, types.int64), emit


@intrinsic
def store(typing, address, count, value):
    """Store the first `count` lanes of `value`, or all 16 if `count` is more."""

    def emit(context, b, signature, args):
        address, count, value = args
        pointer = b.inttoptr(address, FLOATS.as_pointer())
        with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (if_whole, if_tail):
            with if_whole:
                b.store(value, pointer, align=4)
            with if_tail:
                mask = _first_lanes(b, count)
                call_named(b, "llvm.masked.store.v16f32.p0", ir.VoidType(), value, pointer, I32(4), mask)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, vector), emit


@intrinsic
def fetch_line(typing, address):
    """Start bringing the 64 bytes at `address` into the cache. A bad address does no harm."""

    def emit(context, b, signature, args):
        prefetch(b, args[0])
        return context.get_dummy_value()

    return types.void(types.int64), emit


@intrinsic
def load_fp8(typing, address):
    """Load 16 E4M3 codes as floats. Their bits move into a float16, whose exponent has a bias that is larger by 8."""

    def emit(context, b, signature, args):
        codes = b.load(b.inttoptr(args[0], ir.VectorType(ir.IntType(8), LANES).as_pointer()), align=1)
        shorts = ir.VectorType(ir.IntType(16), LANES)
        shifted = b.shl(b.sext(codes, shorts), shorts([7] * LANES))
        bits = b.and_(shifted, shorts([-0x4080] * LANES))  # This is 0xBF80: it keeps one sign bit and the other 7 bits.
        return b.fmul(b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS), FLOATS([256.0] * LANES))

    return vector(types.int64), emit


@inner
def fp8_code(x):
    """The nearest E4M3 code to one float32, by the steps of `encode` in `cuda/fp8.py`."""
    sign = (np.float32(x).view(np.int32) >> 24) & 0x80
    magnitude = np.float32(abs(x) if abs(x) < FP8_LARGEST else FP8_LARGEST)
    if magnitude < 2.0**-6:
        return sign | (np.float32(magnitude + np.float32(16384.0)).view(np.int32) & 15)
    bits = np.float32(magnitude).view(np.int32)
    return sign | (((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3))


def _pointer_to(element):
    """Make a function that turns an address into a pointer, which a kernel can index like an array."""

    @intrinsic
    def pointer(typing, address):
        kind = types.CPointer(element)

        def emit(context, b, signature, args):
            return b.inttoptr(args[0], context.get_value_type(kind))

        return kind(types.int64), emit

    return pointer


floats = _pointer_to(types.float32)
octets = _pointer_to(types.uint8)
int16s = _pointer_to(types.int16)
int32s = _pointer_to(types.int32)
int64s = _pointer_to(types.int64)


def _fold(combine):
    """Make a function that reduces a vector to one float. Its order is fixed: lanes 8 apart, then 4, 2 and 1 apart."""

    def emit(context, b, signature, args):
        value = args[0]
        for distance in (8, 4, 2, 1):
            partners = b.shuffle_vector(value, value, INTS([i ^ distance for i in range(LANES)]))
            value = combine(b, value, partners)
        return b.extract_element(value, I32(0))

    return intrinsic(lambda typing, value: (types.float32(vector), emit))


total = _fold(ir.IRBuilder.fadd)
greatest = _fold(_emit_larger)


@intrinsic
def _power_of_two(typing, biased):
    """`2 ** (n - 127)`, where n is the low bits of each lane. They are shifted into the float's exponent."""

    def emit(context, b, signature, args):
        return b.bitcast(b.shl(b.bitcast(args[0], INTS), INTS([23] * LANES)), FLOATS)

    return vector(vector), emit


@inner
def exp(x):
    """`e ** x`, within two units in the last place. It is exactly 1 at 0, 0 below -87.7, and infinite above 88.4.

    It computes `2 ** n * e ** r`, where n is the whole number that is nearest to `x / log(2)`.
    """
    x = larger(-88.0, x)
    x = if_below(89.0, x, 89.0, x)
    biased = fma(x, 1.4426950408889634, 12583039.0)  # Adding 1.5 * 2**23 + 127 leaves n + 127 in the low bits.
    n = biased - 12583039.0
    # r = x - n * log(2). The logarithm is in two parts, so that the first product is exact.
    r = fma(n, -0.693359375, x)
    r = fma(n, 2.12194440e-4, r)
    # The Taylor series of e ** r.
    series = fma(r, 1 / 5040, 1 / 720)
    series = fma(series, r, 1 / 120)
    series = fma(series, r, 1 / 24)
    series = fma(series, r, 1 / 6)
    series = fma(series, r, 0.5)
    series = fma(series, r, 1.0)
    series = fma(series, r, 1.0)
    return series * _power_of_two(biased)


@inner
def rough_exp(x):
    """`e ** x` for x up to 0, within 1.1e-4, which is 40 times finer than bfloat16. It too is 1 at 0, and 0 at -88."""
    x = larger(-88.0, x)
    biased = fma(x, 1.4426950408889634, 12583039.0)
    r = fma(x, 1.4426950408889634, 12583039.0 - biased)
    # The cubic that is nearest to 2 ** r, for r from -0.5 to 0.5.
    series = fma(r, 0.05500893, 0.24221097)
    series = fma(series, r, 0.69328293)
    series = fma(series, r, 1.0)
    return series * _power_of_two(biased)


@inner
def tanh(x):
    """Near 0 this uses the Taylor series, because the formula with `exp` loses its digits there."""
    square = x * x
    series = fma(square, 62 / 2835, -17 / 315)
    series = fma(series, square, 2 / 15)
    series = fma(series, square, -1 / 3)
    near_zero = fma(series * square, x, x)
    elsewhere = 1.0 - 2.0 / (exp(x + x) + 1.0)
    return if_below(square, 0.09, near_zero, elsewhere)
