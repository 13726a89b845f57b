# mypy: allow-untyped-defs
"""The inner loop of linear layers and of attention: a few rows times a few panels, summed in registers.

A panel is 16 columns of a matrix, lying side by side for each step of depth. Every output is one chain of fused
multiply-adds in order of depth, whatever tile it falls in. That is what makes a row independent of its batch.
"""

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rayresume.kernels.cpu.native import BYTES, I32, I64, WIDE, call_named, inner
from rayresume.kernels.cpu.simd import F32, FLOATS, INTS, LANES, broadcast

FLOAT32, BFLOAT16, FLOAT16 = range(3)
ROWS = 5 if WIDE else 6
# How many panels a tile of 0, 1, .. ROWS rows takes: as many as leave a few registers free of sums.
PANELS = (0, 4, 4, 4, 4, 4) if WIDE else (0, 4, 2, 1, 1, 1, 1)
STREAMS = 2  # panels for a lone row whose weights come from memory, which delivers two streams faster than one or four


def _widen(b, address, form):
    """One step of a panel, exactly, as float32."""
    if form == FLOAT32:
        return b.load(b.inttoptr(address, FLOATS.as_pointer()), align=4)
    if form == FLOAT16:
        return b.fpext(b.load(b.inttoptr(address, ir.VectorType(ir.HalfType(), LANES).as_pointer()), align=2), FLOATS)
    # A word holds columns i and i + 8, so a shift and a mask widen all 16.
    words = ir.VectorType(I32, LANES // 2)
    pairs = b.load(b.inttoptr(address, words.as_pointer()), align=4)
    if WIDE:  # this way it compiles to one byte shuffle
        twice = b.shuffle_vector(pairs, pairs, INTS([*range(8)] * 2))
        return b.bitcast(b.and_(b.shl(twice, INTS([16] * 8 + [0] * 8)), INTS([-1 << 16] * LANES)), FLOATS)
    low, high = b.shl(pairs, words([16] * 8)), b.and_(pairs, words([-1 << 16] * 8))
    return b.bitcast(b.shuffle_vector(low, high, INTS(list(range(LANES)))), FLOATS)


def _emit_tile(b, form, rows, panels, depth, apart, x, w, start, y, fetch):
    def at(base, *terms):
        for stride, index in terms:
            base = b.add(base, b.mul(stride, I64(index) if isinstance(index, int) else index))
        return base

    def cell(matrix, row, panel):
        return b.inttoptr(at(matrix[0], (matrix[1], row), (apart, panel)), FLOATS.as_pointer())

    cells = [(row, panel) for row in range(rows) for panel in range(panels)]
    sums = {c: cgutils.alloca_once_value(b, b.load(cell(start, *c), align=4)) for c in cells}
    with cgutils.for_range(b, depth) as loop:
        for panel in range(panels):
            ahead = b.inttoptr(at(fetch[0], (fetch[1], loop.index), (w[2], panel)), BYTES)
            call_named(b, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(2), I32(1))
        weights = [_widen(b, at(w[0], (w[1], loop.index), (w[2], panel)), form) for panel in range(panels)]
        for row in range(rows):
            value = broadcast(b, b.load(b.inttoptr(at(x[0], (x[1], row), (I64(4), loop.index)), F32.as_pointer())))
            for panel, weight in enumerate(weights):
                partial = sums[row, panel]
                b.store(call_named(b, "llvm.fma.v16f32", FLOATS, value, weight, b.load(partial)), partial)
    for c in cells:
        b.store(b.load(sums[c]), cell(y, *c), align=4)


@intrinsic
def _tile(typing, forms, form, rows, panels, depth, apart, x, w, start, y, fetch):
    """Jump to the loop that was unrolled for this form and shape. `forms` is a constant: how many to compile."""
    if not isinstance(forms, types.IntegerLiteral):
        return None

    def emit(context, b, signature, args):
        key = b.add(b.mul(b.add(b.mul(args[1], I64(8)), args[2]), I64(16)), args[3])
        operands = [cgutils.unpack_tuple(b, arg) for arg in args[6:]]
        done = b.append_basic_block()
        switch = b.switch(key, done)
        for form in range(forms.literal_value):
            for rows in range(1, ROWS + 1):
                for panels in {1, STREAMS if rows == 1 else 1, PANELS[rows]}:
                    block = b.append_basic_block()
                    switch.add_case(I64((form * 8 + rows) * 16 + panels), block)
                    b.position_at_end(block)
                    _emit_tile(b, form, rows, panels, args[4], args[5], *operands)
                    b.branch(done)
        b.position_at_end(done)
        return context.get_dummy_value()

    pair, triple = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)
    return types.void(forms, *[types.int64] * 5, pair, triple, pair, pair, pair), emit


def _product_for(forms, lone):
    def product(form, rows, panels, depth, x, w, start, y, ahead):
        """`y = start + x @ w`, while prefetching what lies `ahead` bytes past each part of `w` that is read.

        `x`, `start` and `y` are (address, bytes a row); `w` is (address, bytes a step, bytes a panel).
        """
        tiles = (rows + ROWS - 1) // ROWS
        least, extra = divmod(rows, tiles)  # 7 rows go as 4 and 3: a tile of 1 would wait on its own sums
        pace = (w[1] + tiles - 1) // tiles  # each tile prefetches its share
        # A tile's panels lie far apart, so that each is part of a long stream.
        first, wide = 0, PANELS[min(rows, ROWS)] if rows > 1 else lone
        while first < panels:
            run = (panels - first) // wide
            for panel in range(first, first + run):
                weights, columns, row = w[0] + panel * w[2], 4 * LANES * panel, 0
                for tile in range(tiles):
                    count = least + (tile < extra)
                    _tile(
                        forms,
                        form,
                        count,
                        wide,
                        depth,
                        4 * LANES * run,
                        (x[0] + row * x[1], x[1]),
                        (weights, w[1], w[2] * run),
                        (start[0] + row * start[1] + columns, start[1]),
                        (y[0] + row * y[1] + columns, y[1]),
                        (weights + ahead + tile * pace * depth, pace),
                    )
                    row += count
            first, wide = first + run * wide, 1  # narrow tiles take what is left

    product.__qualname__ += str(forms)  # the symbols of cached kernels must differ
    return inner(product)


product, float_product = _product_for(3, STREAMS), _product_for(1, PANELS[1])
