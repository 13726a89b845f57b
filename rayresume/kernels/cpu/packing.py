# mypy: allow-untyped-defs
"""Copies a `[width, depth]` matrix into the `[panels, depth, 16]` that `product.py` reads, and rows of it back out.

A row of the matrix becomes a column of a panel. Values are moved as bits, and never converted.
"""

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from rayresume.kernels.cpu.native import I32, I64, inner, kernel
from rayresume.kernels.cpu.product import BFLOAT16, FLOAT16, FLOAT32
from rayresume.kernels.cpu.simd import LANES, floats, int16s, int64s, load, store
from rayresume.kernels.cpu.thread_pool import bind, parallel, share


@inner
def _lane(column, form):
    """A column's place in a step of its panel. In bfloat16, columns i and i + 8 share a word, for `product._widen`."""
    return column % 8 * 2 + column // 8 if form == BFLOAT16 else column


def _emit_transpose(b, form, source, row_bytes, target):
    count = 4 if form == FLOAT32 else 8  # the values in 16 bytes
    pointer = ir.VectorType(ir.IntType(128 // count), count).as_pointer()
    rows = []
    for row in sorted(range(LANES), key=lambda column: _lane.py_func(column, form)):
        address = b.add(source, b.mul(row_bytes, I64(row)))
        rows.append(b.load(b.inttoptr(address, pointer), align=1))

    # A round interleaves row i with row i + 8, which gives two new rows. Four rounds are a transposition.
    interleaved = [i // 2 + i % 2 * count for i in range(2 * count)]
    indices = ir.VectorType(I32, count)
    halves = [indices(interleaved[:count]), indices(interleaved[count:])]
    for _ in range(4):
        rows = [b.shuffle_vector(rows[i], rows[i + 8], half) for i in range(8) for half in halves]
    for i, row in enumerate(rows):
        b.store(row, b.inttoptr(b.add(target, I64(16 * i)), pointer), align=1)


@intrinsic
def _transpose(typing, form, source, row_bytes, target):
    """Pack 16 bytes of each of 16 rows, which makes 4 or 8 steps of a panel."""

    def emit(context, b, signature, args):
        given_form, source, row_bytes, target = args
        for form in (FLOAT32, BFLOAT16, FLOAT16):
            with b.if_then(b.icmp_signed("==", given_form, I64(form))):
                _emit_transpose(b, form, source, row_bytes, target)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit


@inner
def _pack_panels(part, parts, job):
    source, width, depth, width_stride, depth_stride, form, target = job
    low, high = share((width + LANES - 1) // LANES, part, parts)
    itemsize = 4 if form == FLOAT32 else 2
    for panel in range(low, high):
        columns = min(LANES, width - panel * LANES)
        steps_at_once = 16 // itemsize
        rows = source + itemsize * panel * LANES * width_stride
        packed = target + itemsize * panel * LANES * depth

        # The fast way needs a full panel of contiguous rows. What it leaves is copied one step at a time.
        fast_depth = depth - depth % steps_at_once if depth_stride == 1 and columns == LANES else 0
        for k in range(0, fast_depth, steps_at_once):
            _transpose(form, rows + itemsize * k, itemsize * width_stride, packed + itemsize * LANES * k)
        for k in range(fast_depth, depth):
            if form == FLOAT32 and width_stride == 1:  # The source is transposed already.
                store(packed + 4 * LANES * k, LANES, load(rows + 4 * k * depth_stride, columns))
                continue
            for column in range(columns):
                if form == FLOAT32:
                    floats(packed)[k * LANES + column] = floats(rows)[column * width_stride + k * depth_stride]
                else:
                    bits = int16s(rows)[column * width_stride + k * depth_stride]
                    int16s(packed)[k * LANES + _lane(column, form)] = bits


@kernel
def pack(source, width, depth, width_stride, depth_stride, form, target, threads):
    """The source's strides count elements. `target` must be zeroed, because the padding is not always written."""
    job = (source, width, depth, width_stride, depth_stride, form, target)
    parallel(bind(_pack_panels, job), threads, threads)


@kernel
def gather(w, form, width, depth, index, count, target):
    """Copy out the `count` rows that `index` names. Return False if one of them is outside the matrix."""
    for row in range(count):
        column = int64s(index)[row]
        if not 0 <= column < width:
            return False
        panel = column // LANES
        at = panel * depth * LANES + _lane(column % LANES, form)
        for k in range(depth):
            if form == FLOAT32:
                floats(target)[row * depth + k] = floats(w)[at + k * LANES]
            else:
                int16s(target)[row * depth + k] = int16s(w)[at + k * LANES]
    return True
