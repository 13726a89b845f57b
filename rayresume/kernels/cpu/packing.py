# mypy: allow-untyped-defs
"""Copies a matrix into the panels that `cpu_product` reads, and rows of it back out."""

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from rayresume.kernels.cpu.native import I32, I64, inner, kernel
from rayresume.kernels.cpu.product import BFLOAT16, FLOAT32
from rayresume.kernels.cpu.simd import LANES, floats, int16s, int64s, load, store
from rayresume.kernels.cpu.thread_pool import bind, parallel, share


@inner
def _lane(column, form):
    """Where in its panel's step a column lies."""
    return column % 8 * 2 + column // 8 if form == BFLOAT16 else column


@intrinsic
def _transpose(typing, form, source, stride, target):
    """Pack 16 bytes of each of 16 rows. Four rounds of zipping them together are a transposition."""

    def emit_form(b, form, source, stride, target):
        count = 4 if form == FLOAT32 else 8
        pointer = ir.VectorType(ir.IntType(128 // count), count).as_pointer()
        order = sorted(range(LANES), key=lambda column: _lane.py_func(column, form))
        rows = [b.load(b.inttoptr(b.add(source, b.mul(stride, I64(row))), pointer), align=1) for row in order]
        zipped = [i // 2 + i % 2 * count for i in range(2 * count)]
        halves = [ir.VectorType(I32, count)(half) for half in (zipped[:count], zipped[count:])]
        for _ in range(4):
            rows = [b.shuffle_vector(rows[i], rows[i + 8], half) for i in range(8) for half in halves]
        for i, row in enumerate(rows):
            b.store(row, b.inttoptr(b.add(target, I64(16 * i)), pointer), align=1)

    def emit(context, b, signature, args):
        for form in range(3):
            with b.if_then(b.icmp_signed("==", args[0], I64(form))):
                emit_form(b, form, *args[1:])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit


@inner
def _pack_panels(part, parts, job):
    source, width, depth, across, down, form, target = job
    low, high = share((width + LANES - 1) // LANES, part, parts)
    size = 4 if form == FLOAT32 else 2
    for panel in range(low, high):
        columns, step = min(LANES, width - panel * LANES), 16 // size
        rows, packed = source + size * panel * LANES * across, target + size * panel * LANES * depth
        whole = depth - depth % step if down == 1 and columns == LANES else 0
        for k in range(0, whole, step):
            _transpose(form, rows + size * k, size * across, packed + size * LANES * k)
        for k in range(whole, depth):
            if form == FLOAT32 and across == 1:
                store(packed + 4 * LANES * k, LANES, load(rows + 4 * k * down, columns))
                continue
            for column in range(columns):
                if form == FLOAT32:
                    floats(packed)[k * LANES + column] = floats(rows)[column * across + k * down]
                else:
                    int16s(packed)[k * LANES + _lane(column, form)] = int16s(rows)[column * across + k * down]


@kernel
def pack(source, width, depth, across, down, form, target, threads):
    """`across` and `down` are the source's strides along its width and its depth. `target` must be zeroed."""
    parallel(bind(_pack_panels, (source, width, depth, across, down, form, target)), threads, threads)


@kernel
def gather(w, form, width, depth, index, count, target):
    """Copy out the rows that `index` names. False if one of them is outside the matrix."""
    for row in range(count):
        column = int64s(index)[row]
        if not 0 <= column < width:
            return False
        at = column // LANES * depth * LANES + _lane(column % LANES, form)
        for k in range(depth):
            if form == FLOAT32:
                floats(target)[row * depth + k] = floats(w)[at + k * LANES]
            else:
                int16s(target)[row * depth + k] = int16s(w)[at + k * LANES]
    return True
