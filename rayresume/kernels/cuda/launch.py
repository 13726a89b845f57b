# mypy: allow-untyped-defs
"""What all kernels' launches have in common.

From the H100 on, a kernel may start while the one before it still runs. NVIDIA calls this programmatic dependent
launch. It hides the pause between two kernels, of which a step of a few rows has hundreds. So every kernel here calls
`wait_for_inputs` before it reads or writes anything that another kernel might.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info
from triton.language.extra import cuda

from rayresume.kernels.compiling import first_goes_alone

HEAD_VALUES = 1024  # about as many values as a program takes of a row's heads
OVERLAPS_FROM = tl.constexpr(90)  # the capability


def _compile_in_turn(source: Any, target: Any = None, options: Any = None, **more: Any) -> Any:
    """A node's stages start together, and Triton would have each of them compile every kernel."""
    name = source if isinstance(source, str) else source.hash()
    with first_goes_alone(triton.knobs.cache.dir, f"{name} {target} {options}"):
        return triton.compile(source, target, options, **more)


triton.compiler.compile = _compile_in_turn  # A kernel looks this name up at its first launch.


@triton.constexpr_function
def compiles_for(capability):
    """Whether the kernel is being compiled for a card of this capability or later, as in sm_90."""
    return not triton.knobs.runtime.interpret and target_info.cuda_capability_geq(*divmod(capability, 10))


@triton.jit
def wait_for_inputs():
    """Let the next kernel start, and wait until all earlier ones have ended."""
    if compiles_for(OVERLAPS_FROM):
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


def options(warps: int) -> dict[str, Any]:
    """Fusion is off, because with it each compiled variant of a kernel could round at different places."""
    overlaps = torch.cuda.is_initialized() and compiles_for(OVERLAPS_FROM.value)
    return {"num_warps": warps, "enable_fp_fusion": False, "launch_pdl": bool(overlaps)}


def row_options(columns: int) -> dict[str, Any]:
    """For a kernel whose program works on this many values."""
    return options(warps=min(16, max(1, columns // 512)))


def heads_in_a_program(heads: int, size: int) -> int:
    """With a program for each head, a prefill would spend its time on starting programs."""
    return min(triton.next_power_of_2(heads), max(1, HEAD_VALUES // triton.next_power_of_2(size)))


def with_contiguous_rows(x: Tensor) -> Tensor:
    """`x` with a stride of 1 in its last dimension. The kernels take its other strides as arguments."""
    return x if x.stride(-1) == 1 else x.contiguous()
