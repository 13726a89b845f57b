# mypy: allow-untyped-defs
"""A vector of 16 floats for Numba, which LLVM maps to the machine's registers: one, two or four of them.

Every operation rounds as IEEE 754 says and nothing is reordered, so a lane's bits depend on that lane's inputs
alone. A row's tail goes through the same instructions as the rest of it.
"""

import operator

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from rayresume.kernels.cpu.native import I32, I64, call_named, inner

LANES = 16
F32 = ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _Vector(types.Type):
    def __init__(self):
        super().__init__("Vector")


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager, kind):
        super().__init__(manager, kind, FLOATS)


vector = _Vector()


def broadcast(b, value, lanes=LANES):
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    return b.shuffle_vector(b.insert_element(empty, value, I32(0)), empty, ir.VectorType(I32, lanes)([0] * lanes))


def _vectors(context, b, signature, args):
    """The arguments, with each number spread over all lanes."""
    return [
        arg if kind == vector else broadcast(b, context.cast(b, arg, kind, types.float32))
        for kind, arg in zip(signature.args, args, strict=True)
    ]


def _lanewise(function, build):
    """Define `function` for a mix of vectors and numbers."""

    @type_callable(function)
    def typer(context):
        return lambda a, b: vector if vector in (a, b) else None

    for kinds in ((vector, vector), (vector, types.Number), (types.Number, vector)):
        lower_builtin(function, *kinds)(lambda context, b, sig, args: build(b, *_vectors(context, b, sig, args)))


def larger(a, b):
    """`a` where it is greater, else `b`: so a NaN in `b` is kept."""
    raise NotImplementedError


_lanewise(operator.add, ir.IRBuilder.fadd)
_lanewise(operator.sub, ir.IRBuilder.fsub)
_lanewise(operator.mul, ir.IRBuilder.fmul)
_lanewise(operator.truediv, ir.IRBuilder.fdiv)
_lanewise(larger, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def splat(typing, value):
    return vector(value), lambda *call: _vectors(*call)[0]


@intrinsic
def fma(typing, x, y, z):
    def emit(context, b, signature, args):
        return call_named(b, "llvm.fma.v16f32", FLOATS, *_vectors(context, b, signature, args))

    return vector(x, y, z), emit


@intrinsic
def if_below(typing, x, limit, then, otherwise):
    def emit(context, b, signature, args):
        x, limit, then, otherwise = _vectors(context, b, signature, args)
        return b.select(b.fcmp_ordered("<", x, limit), then, otherwise)

    return vector(x, limit, then, otherwise), emit


def _first_lanes(b, count):
    return b.icmp_signed("<", INTS(list(range(LANES))), broadcast(b, b.trunc(count, I32)))


@intrinsic
def first(typing, count, then, otherwise):
    """`then` in the first `count` lanes, and `otherwise` in the rest."""

    def emit(context, b, signature, args):
        return b.select(_first_lanes(b, args[0]), *_vectors(context, b, signature, args)[1:])

    return vector(types.int64, then, otherwise), emit


@intrinsic
def load(typing, address, count):
    """Up to `count` floats, then zeros. Memory past them is not touched."""

    def emit(context, b, signature, args):
        at = b.inttoptr(args[0], FLOATS.as_pointer())
        with b.if_else(b.icmp_signed(">=", args[1], I64(LANES)), likely=True) as (whole, part):
            with whole:
                full = b.load(at, align=4), b.block
            with part:
                masked = (at, I32(4), _first_lanes(b, args[1]), FLOATS(None))
                tail = call_named(b, "llvm.masked.load.v16f32.p0", FLOATS, *masked), b.block
        result = b.phi(FLOATS)
        result.add_incoming(*full)
        result.add_incoming(*tail)
        return result

    return vector(types.int64, types.int64), emit


@intrinsic
def store(typing, address, count, value):
    def emit(context, b, signature, args):
        at = b.inttoptr(args[0], FLOATS.as_pointer())
        with b.if_else(b.icmp_signed(">=", args[1], I64(LANES)), likely=True) as (whole, part):
            with whole:
                b.store(args[2], at, align=4)
            with part:
                masked = (args[2], at, I32(4), _first_lanes(b, args[1]))
                call_named(b, "llvm.masked.store.v16f32.p0", ir.VoidType(), *masked)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, vector), emit


def _pointer_to(element):
    @intrinsic
    def pointer(typing, address):
        kind = types.CPointer(element)
        return kind(types.int64), lambda context, b, signature, args: b.inttoptr(args[0], context.get_value_type(kind))

    return pointer


floats, int16s, int32s, int64s = map(_pointer_to, (types.float32, types.int16, types.int32, types.int64))


def _fold(combine):
    """Reduce the lanes to one float, by halves."""

    def emit(context, b, signature, args):
        value = args[0]
        for half in (8, 4, 2, 1):
            value = combine(b, value, b.shuffle_vector(value, value, INTS([i ^ half for i in range(LANES)])))
        return b.extract_element(value, I32(0))

    return intrinsic(lambda typing, value: (types.float32(vector), emit))


total = _fold(ir.IRBuilder.fadd)
greatest = _fold(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def _power_of_two(typing, biased):
    """2 ** (n - 127), where n is the low bits of each lane."""

    def emit(context, b, signature, args):
        return b.bitcast(b.shl(b.bitcast(args[0], INTS), INTS([23] * LANES)), FLOATS)

    return vector(vector), emit


@inner
def exp(x):
    """Within two units in the last place. Exactly 1 at 0, 0 below -87.7, and infinite above 88.4."""
    x = larger(-88.0, x)
    x = if_below(89.0, x, 89.0, x)
    biased = fma(x, 1.4426950408889634, 12583039.0)  # adding 1.5 * 2**23 + 127 rounds to an integer
    n = biased - 12583039.0
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # x - n * log(2), with log(2) in two parts
    p = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    return fma(fma(fma(p, r, 0.5), r, 1.0), r, 1.0) * _power_of_two(biased)


@inner
def tanh(x):
    s = x * x
    series = fma(fma(fma(fma(s, 62 / 2835, -17 / 315), s, 2 / 15), s, -1 / 3) * s, x, x)
    return if_below(s, 0.09, series, 1.0 - 2.0 / (exp(x + x) + 1.0))  # the second cancels near 0
