# mypy: allow-untyped-defs
"""The matrix product inside linear layers: `y = start + x @ w`.

`x` is `[rows, depth]`, where depth is the dimension that is summed over. `w` is `[depth, columns]`, cut into panels of
16 columns. A step of a panel is its 16 values at one depth. They lie side by side, so they are one vector.

The product is computed in tiles of a few rows by a few panels, whose sums stay in registers:

    sums[row, panel] = start[row, panel]
    for k in range(depth):
        sums[row, panel] = fma(x[row, k], w[panel, k], sums[row, panel])

So every output is one chain of fused multiply-adds in order of depth, whatever tile it falls in. That is what makes a
row's bits independent of its batch.

In the form PAIRS, the arithmetic is that of `bfloat16.py`. A step is then two depths, and `x` holds rounded inputs.
"""

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rayresume.kernels.cpu.bfloat16 import INPUT_BYTES, emit_pair_products
from rayresume.kernels.cpu.native import I32, I64, WIDE, call_named, inner, offset, prefetch
from rayresume.kernels.cpu.simd import F32, FLOATS, INTS, LANES, broadcast

FLOAT32, PAIRS, BFLOAT16, FLOAT16 = range(4)  # the forms that `w` may be stored in
ROWS = 5 if WIDE else 6  # the most rows in a tile
# `PANELS[n]` is the number of panels in a tile of n rows: as many as fit, with a few registers to spare.
# A lone row waits on memory, which delivers two streams faster than 1 or 4.
PANELS = (0, 2, 4, 4, 4, 4) if WIDE else (0, 2, 2, 1, 1, 1, 1)
_SHAPES = [(rows, panels) for rows in range(1, ROWS + 1) for panels in {1, PANELS[rows]}]


def _widen(b, address, form):
    """Load one step of a panel as float32. The conversion is exact."""
    if form == FLOAT32:
        return b.load(b.inttoptr(address, FLOATS.as_pointer()), align=4)
    if form == FLOAT16:
        halves = ir.VectorType(ir.HalfType(), LANES)
        return b.fpext(b.load(b.inttoptr(address, halves.as_pointer()), align=2), FLOATS)

    # A bfloat16 is the upper half of a float32. `packing.py` puts column i in the lower half of word i, and
    # column i + 8 in its upper half. So a shift widens the first 8 columns, and a mask widens the other 8.
    words = ir.VectorType(I32, LANES // 2)
    upper_half = -1 << 16
    pairs = b.load(b.inttoptr(address, words.as_pointer()), align=4)
    if WIDE:  # Written this way, it compiles to one byte shuffle.
        twice = b.shuffle_vector(pairs, pairs, INTS([*range(8)] * 2))
        shifted = b.shl(twice, INTS([16] * 8 + [0] * 8))
        return b.bitcast(b.and_(shifted, INTS([upper_half] * LANES)), FLOATS)
    low = b.shl(pairs, words([16] * 8))
    high = b.and_(pairs, words([upper_half] * 8))
    return b.bitcast(b.shuffle_vector(low, high, INTS(list(range(LANES)))), FLOATS)


def x_step_bytes(form):
    return 2 * INPUT_BYTES if form == PAIRS else 4


def emit_step(b, form, sums, inputs, steps):
    """Write one turn of a tile's loop. `inputs` has an address for each row, and `steps` one for each panel."""
    if form == PAIRS:
        emit_pair_products(b, sums, inputs, steps)
        return
    weights = [_widen(b, step, form) for step in steps]
    for row, address in enumerate(inputs):
        value = broadcast(b, b.load(b.inttoptr(address, F32.as_pointer())))
        for panel, weight in enumerate(weights):
            partial = sums[row, panel]
            b.store(call_named(b, "llvm.fma.v16f32", FLOATS, value, weight, b.load(partial)), partial)


def emit_cases(b, given, cases, emit_case):
    """Write `emit_case(*case)` for each of `cases`, and a jump to the one that equals the LLVM values `given`.

    A case is a tuple of numbers below 8.
    """
    done = b.append_basic_block()
    switch = b.switch(offset(b, I64(0), *((8**place, value) for place, value in enumerate(given))), done)
    for case in cases:
        block = b.append_basic_block()
        switch.add_case(I64(sum(8**place * value for place, value in enumerate(case))), block)
        b.position_at_end(block)
        emit_case(*case)
        b.branch(done)
    b.position_at_end(done)


def _emit_tile(b, form, rows, panels, depth, apart, x, w, start, y, fetch):
    """Write the loop in this module's docstring, unrolled for `rows` and `panels`. `_tile` explains the arguments."""
    x_address, x_row_bytes = x
    w_address, w_step_bytes, w_panel_bytes = w
    fetch_address, fetch_step_bytes = fetch

    def cell(matrix, row, panel):
        address, row_bytes = matrix
        return b.inttoptr(offset(b, address, (row_bytes, row), (apart, panel)), FLOATS.as_pointer())

    cells = [(row, panel) for row in range(rows) for panel in range(panels)]
    sums = {}
    for row, panel in cells:
        sums[row, panel] = cgutils.alloca_once_value(b, b.load(cell(start, row, panel), align=4))

    with cgutils.for_range(b, depth) as loop:
        k = loop.index
        for panel in range(panels):
            prefetch(b, offset(b, fetch_address, (fetch_step_bytes, k), (w_panel_bytes, panel)))
        steps = [offset(b, w_address, (w_step_bytes, k), (w_panel_bytes, panel)) for panel in range(panels)]
        inputs = [offset(b, x_address, (x_row_bytes, row), (x_step_bytes(form), k)) for row in range(rows)]
        emit_step(b, form, sums, inputs, steps)

    for row, panel in cells:
        b.store(b.load(sums[row, panel]), cell(y, row, panel), align=4)


@intrinsic
def _tile(typing, form, rows, panels, depth, apart, x, w, start, y, fetch):
    """Compute one tile, by a jump to the loop that was unrolled for this form and shape.

    `x`, `w`, `start` and `y` are as in `product`. In `start` and `y`, the tile's panels are `apart` bytes from each
    other. `fetch` is (address, bytes for each step) of what to prefetch.
    """

    def emit(context, b, signature, args):
        form, rows, panels, depth, apart, *tuples = args
        operands = [cgutils.unpack_tuple(b, packed) for packed in tuples]
        cases = [(form, *shape) for form in (FLOAT32, PAIRS, BFLOAT16, FLOAT16) for shape in _SHAPES]
        emit_cases(b, (form, rows, panels), cases, lambda *case: _emit_tile(b, *case, depth, apart, *operands))
        return context.get_dummy_value()

    pair = types.UniTuple(types.int64, 2)
    triple = types.UniTuple(types.int64, 3)
    return types.void(*[types.int64] * 5, pair, triple, pair, pair, pair), emit


@inner
def product(form, rows, panels, depth, x, w, start, y, ahead):
    """`y = start + x @ w`, while prefetching what lies `ahead` bytes past each part of `w` that is read.

    `x`, `start` and `y` are (address, bytes between rows). `w` is (address, bytes between steps, bytes between
    panels). `start` may be `y` itself, or a bias with 0 bytes between its rows.
    """
    x_address, x_row_bytes = x
    w_address, w_step_bytes, w_panel_bytes = w
    start_address, start_row_bytes = start
    y_address, y_row_bytes = y

    # The rows are divided evenly. 7 rows go as 4 and 3, because a tile of 1 row would wait on its own sums.
    row_tiles = (rows + ROWS - 1) // ROWS
    least_rows, longer_tiles = divmod(rows, row_tiles)
    # All row tiles read the same weights, so each prefetches only its share of the next ones.
    pace = (w_step_bytes + row_tiles - 1) // row_tiles

    first_panel = 0
    tile_panels = PANELS[min(rows, ROWS)]
    while first_panel < panels:
        # A tile takes the panels p, p + spacing, p + 2 * spacing and so on, and the next tile starts at p + 1.
        # So the weights are read as a few long streams.
        spacing = (panels - first_panel) // tile_panels
        for panel in range(first_panel, first_panel + spacing):
            weights = w_address + panel * w_panel_bytes
            column_bytes = 4 * LANES * panel
            row = 0
            for tile in range(row_tiles):
                is_longer = tile < longer_tiles
                tile_rows = least_rows + is_longer  # This adds 1 or 0, with no branch.
                _tile(
                    form,
                    tile_rows,
                    tile_panels,
                    depth,
                    4 * LANES * spacing,
                    (x_address + row * x_row_bytes, x_row_bytes),
                    (weights, w_step_bytes, w_panel_bytes * spacing),
                    (start_address + row * start_row_bytes + column_bytes, start_row_bytes),
                    (y_address + row * y_row_bytes + column_bytes, y_row_bytes),
                    (weights + ahead + tile * pace * depth, pace),
                )
                row += tile_rows
        # The panels that are left over go one to a tile.
        first_panel += spacing * tile_panels
        tile_panels = 1
