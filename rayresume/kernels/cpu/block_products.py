# mypy: allow-untyped-defs
"""Attention's two products, which read the KV cache's blocks where they lie.

They are tiles as in `product.py`, and every output is again one chain in order of depth. But a sequence's blocks are
scattered, so `blocks` is the address of an array with each block's address.
"""

from numba.core import cgutils, types
from numba.extending import intrinsic

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.kernels.cpu.native import I64, WIDE, inner, offset
from rayresume.kernels.cpu.product import FLOAT32, PAIRS, emit_cases, emit_step, x_step_bytes
from rayresume.kernels.cpu.simd import FLOATS, LANES
from rayresume.kernels.sharing import CPU_PARTITION

ROWS = 6  # the most rows in a tile
# `PANELS[n]` is the number of panels in a tile of n rows. Each divides the number of blocks in a partition.
PANELS = (0, 4, 4, 4, 4, 4, 4) if WIDE else (0, 4, 2, 1, 1, 1, 1)
LINE = 4 * LANES  # the bytes in a vector
SCORE_BYTES = 4 * CPU_PARTITION  # between two rows' scores
_FORMS = (FLOAT32, PAIRS)


def _vector_at(b, address):
    return b.inttoptr(address, FLOATS.as_pointer())


def _block_address(b, blocks, index):
    return b.load(b.inttoptr(offset(b, blocks, (8, index)), I64.as_pointer()))


@intrinsic
def _score_tile(typing, form, rows, steps, queries, query_bytes, blocks, scores):
    """Each of the tile's panels is one block of keys."""

    def emit(context, b, signature, args):
        given_form, given_rows, steps, queries, query_bytes, blocks, scores = args

        def emit_tile(form, rows):
            cells = [(row, panel) for row in range(rows) for panel in range(PANELS[rows])]
            sums = {cell: cgutils.alloca_once_value(b, FLOATS(None)) for cell in cells}
            keys = [_block_address(b, blocks, panel) for panel in range(PANELS[rows])]
            with cgutils.for_range(b, steps) as step:
                first_input = offset(b, queries, (x_step_bytes(form), step.index))
                inputs = [offset(b, first_input, (query_bytes, row)) for row in range(rows)]
                emit_step(b, form, sums, inputs, [offset(b, block, (LINE, step.index)) for block in keys])
            for row, panel in cells:
                target = offset(b, scores, (SCORE_BYTES, row), (LINE, panel))
                b.store(b.load(sums[row, panel]), _vector_at(b, target), align=4)

        cases = [(form, rows) for form in _FORMS for rows in range(1, ROWS + 1)]
        emit_cases(b, (given_form, given_rows), cases, emit_tile)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 7), emit


@intrinsic
def _mix_tile(typing, form, rows, panels, steps, weights, blocks, column_bytes, step_bytes, states, state_bytes):
    """The tile's panels are neighbouring dimensions of the values, from `column_bytes` into each step on."""

    def emit(context, b, signature, args):
        *shape, steps, weights, blocks, column_bytes, step_bytes, states, state_bytes = args

        def emit_tile(form, rows, panels):
            cells = {}
            for row in range(rows):
                for panel in range(panels):
                    cells[row, panel] = _vector_at(b, offset(b, states, (state_bytes, row), (LINE, panel)))
            sums = {cell: cgutils.alloca_once_value(b, b.load(at, align=4)) for cell, at in cells.items()}
            block_steps = I64(BLOCK_SIZE // 2 if form == PAIRS else BLOCK_SIZE)
            with cgutils.for_range(b, steps) as step:
                block = _block_address(b, blocks, b.udiv(step.index, block_steps))
                values = offset(b, block, (column_bytes, 1), (step_bytes, b.urem(step.index, block_steps)))
                first_input = offset(b, weights, (x_step_bytes(form), step.index))
                inputs = [offset(b, first_input, (SCORE_BYTES, row)) for row in range(rows)]
                emit_step(b, form, sums, inputs, [offset(b, values, (LINE, panel)) for panel in range(panels)])
            for cell, at in cells.items():
                b.store(b.load(sums[cell]), at, align=4)

        cases = [(form, rows, panels) for form in _FORMS for rows in range(1, ROWS + 1) for panels in {1, PANELS[rows]}]
        emit_cases(b, shape, cases, emit_tile)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 10), emit


@inner
def score(form, rows, steps, queries, query_bytes, blocks, count, scores):
    """`scores = queries @ keys` for `count` blocks. A tile may read on to the end of the partition's array."""
    for block in range(0, count, PANELS[rows]):
        _score_tile(form, rows, steps, queries, query_bytes, blocks + 8 * block, scores + LINE * block)


@inner
def mix(form, rows, steps, weights, blocks, value_size, states, state_bytes):
    """`states += weights @ values`, on whole vectors."""
    panel = 0
    panel_count = (value_size + LANES - 1) // LANES
    while panel < panel_count:
        panels = PANELS[rows] if panel + PANELS[rows] <= panel_count else 1
        at = LINE * panel
        _mix_tile(form, rows, panels, steps, weights, blocks, at, 4 * value_size, states + at, state_bytes)
        panel += panels
