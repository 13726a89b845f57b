# mypy: allow-untyped-defs
"""A mixture of experts around the grouped matrix product. The host never learns which expert got which row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rayresume.kernels.cuda.linear import Groups
from rayresume.kernels.cuda.rows import row_options

COLUMNS = 1024


def group_by_expert(choices: Tensor, experts: int) -> Groups:
    """From `[rows, k]` expert ids. Output `row * k + i` is for a row's choice `i`."""
    ids, order = choices.flatten().sort()
    return Groups(order, torch.searchsorted(ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)))


@triton.jit
def combine_kernel(outputs, shares, out, choices, width, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in range(choices):
        pair = row * choices + choice
        output = tl.load(outputs + pair * width + column, column < width).to(tl.float32)
        total += output * tl.load(shares + pair).to(tl.float32)
    tl.store(out + row * width + column, total, column < width)


def combine(outputs: Tensor, shares: Tensor) -> Tensor:
    """Each row's weighted sum, from `[rows * k, width]` and `[rows, k]`."""
    (rows, choices), width = shares.shape, outputs.shape[1]
    out, block = outputs.new_empty(rows, width), min(COLUMNS, triton.next_power_of_2(width))
    combine_kernel[rows, triton.cdiv(width, COLUMNS)](
        outputs.contiguous(), shares.contiguous(), out, choices, width, block, **row_options(block)
    )
    return out
