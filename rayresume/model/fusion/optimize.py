"""Puts a model's own code on our kernels, which are faster and give a row the same bits in any batch."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch
from torch import nn

from rayresume.kernels.checks import cpu_obstacle, cpu_quantized_obstacle
from rayresume.kernels.environment import uses_triton
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.fusion.backend import Backend
from rayresume.model.fusion.exactness import make_exact
from rayresume.model.fusion.layers import fuse_layers
from rayresume.model.fusion.rows import replace_rows
from rayresume.model.fusion.trace import trace


class Optimized(NamedTuple):
    exact: bool  # outside attention, a row's bits depend on neither its neighbours nor the threads
    notes: tuple[str, ...] = ()  # warnings for the user


class Attached(NamedTuple):
    backend: Backend | None = None  # None: the module keeps torch's kernels
    exact: bool = False
    notes: tuple[str, ...] = ()


def optimize(
    module: nn.Module,
    device: torch.device | str,
    keep: Collection[str] = (),
    probe: Callable[[], object] | None = None,
    dtype: torch.dtype = torch.float32,
    exact: bool = True,
) -> Optimized:
    """Optimize `module` in place. This uses up the tensors that it was loaded with.

    `probe` runs it once on a few rows. Without one, no layer is fused and nothing is known to be exact. The
    submodules named in `keep` are still called, so that hooks can be put on them later.
    """
    return fuse(module, attach_kernels(module, device, dtype, exact), keep, probe)


def attach_kernels(module: nn.Module, device: torch.device | str, dtype: torch.dtype, exact: bool) -> Attached:
    """The first half of `optimize`. Until then a CPU's module can't run, as some of its weights may be in 16 bits."""
    device = torch.device(device)
    backend: Backend
    schemes = {weight.scheme for weight in module.parameters() if isinstance(weight, QuantizedTensor)}
    # Each backend imports its own compiler.
    if uses_triton(device.type):
        from rayresume.kernels.cuda.checks import layer_obstacle, quantized_obstacle

        if obstacle := layer_obstacle(dtype, device) or _first(
            quantized_obstacle(each, dtype, device) for each in schemes
        ):
            return _without_kernels("Triton", obstacle)
        from rayresume.model.fusion.cuda import CudaBackend

        backend = CudaBackend(device, dtype, exact)
    elif device.type == "cpu":
        if obstacle := cpu_obstacle() or _first(map(cpu_quantized_obstacle, schemes)):
            module.float()
            return _without_kernels("CPU", obstacle)
        from rayresume.model.fusion.cpu import CpuBackend

        backend, exact = CpuBackend(), True  # the exact kernels are also the fastest
    else:
        return Attached()

    backend.attach(module)
    with torch.inference_mode():
        replace_rows(module, backend)
    return Attached(backend, exact)


def fuse(module: nn.Module, attached: Attached, keep: Collection[str], probe: Callable[[], object] | None) -> Optimized:
    """The second half of `optimize`."""
    backend, exact, notes = attached
    if backend is None or probe is None:
        return Optimized(False, notes)
    with torch.inference_mode():
        calls = trace(module, probe)
        fuse_layers(calls, {part for name, part in module.named_modules() if name in keep}, backend)
        inexact = make_exact(calls, backend) if exact else []
    if inexact:
        return Optimized(False, (f"This run is not bit-exact, because the model calls torch's {', '.join(inexact)}.",))
    return Optimized(exact)


def _first(obstacles: Iterable[str | None]) -> str | None:
    return next(filter(None, obstacles), None)


def _without_kernels(which: str, obstacle: str) -> Attached:
    return Attached(notes=(f"The {which} kernels are off, so this run is slower and not bit-exact: {obstacle}.",))
