"""Puts a model's own code on the CPU kernels, which are faster and give a row the same bits in any batch."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import nn

from rayresume.kernels.checks import cpu_obstacle


class Optimized(NamedTuple):
    exact: bool  # outside attention, a row's bits depend on neither its neighbours nor the threads
    notes: tuple[str, ...] = ()  # warnings for the user


def optimize(
    module: nn.Module, device: torch.device | str, keep: Collection[str] = (), probe: Callable[[], object] | None = None
) -> Optimized:
    """Optimize `module` in place, for float32 arithmetic on the CPU. This uses up the tensors that it was loaded with.

    `probe` runs it once on a few rows. Without one, no layer is fused and nothing is known to be exact. The
    submodules named in `keep` are still called, so that hooks can be put on them later.
    """
    if torch.device(device).type != "cpu":
        return Optimized(exact=False)
    if obstacle := cpu_obstacle():
        _widen(module)
        return Optimized(False, (f"The CPU kernels are off, so this run is slower and not bit-exact: {obstacle}.",))

    # These import Numba.
    from rayresume.model.fusion.exactness import make_exact
    from rayresume.model.fusion.layers import fuse_blocks
    from rayresume.model.fusion.rows import replace_rows
    from rayresume.model.fusion.trace import trace
    from rayresume.model.fusion.weights import pack_weights

    if any(hasattr(part, "is_transposed") for part in module.modules()):
        module.set_experts_implementation("eager")  # type: ignore[operator]  # which takes one expert at a time
    pack_weights(module)
    _widen(module)
    with torch.inference_mode():
        replace_rows(module)
        if probe is None:
            return Optimized(exact=False)
        calls = trace(module, probe)
        fuse_blocks(calls, {part for name, part in module.named_modules() if name in keep})
        inexact = make_exact(calls)
    if inexact:
        return Optimized(False, (f"This run is not bit-exact, because the model calls torch's {', '.join(inexact)}.",))
    return Optimized(exact=True)


def _widen(model: nn.Module) -> None:
    model.float()
    # transformers reads a model's dtype off its first floating-point parameter, and packing may have left none.
    for part in model.modules():
        if hasattr(type(part), "dtype") and not any(p.is_floating_point() for p in part.parameters()):
            part.register_parameter("dtype_witness", nn.Parameter(torch.empty(0), requires_grad=False))
