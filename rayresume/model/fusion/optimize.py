"""Puts a model's own code on our kernels, which are faster and give a row the same bits in any batch."""

from collections.abc import Callable, Collection

import torch
from torch import nn

from rayresume.kernels.backend import KernelBackend
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.fusion.exactness import make_exact
from rayresume.model.fusion.fuser import Fuser
from rayresume.model.fusion.layers import fuse_layers
from rayresume.model.fusion.norms import replace_norms_and_activations
from rayresume.model.fusion.trace import trace


def _cpu_fuser(device: torch.device, dtype: torch.dtype, exact: bool) -> Fuser:
    from rayresume.model.fusion.cpu import CpuFuser

    return CpuFuser(dtype)


def _cuda_fuser(device: torch.device, dtype: torch.dtype, exact: bool) -> Fuser:
    from rayresume.model.fusion.cuda import CudaFuser

    return CudaFuser(device, dtype, exact)


# By a backend's compiler. Each fuser imports its compiler, so it is imported only when it is needed.
_FUSERS = {"Numba": _cpu_fuser, "Triton": _cuda_fuser}


class ModelOptimizer:
    """Optimizes a module in place, in two steps. This uses up the tensors that the module was loaded with."""

    def __init__(
        self,
        module: nn.Module,
        kernels: KernelBackend,
        arithmetic: torch.dtype = torch.float32,
        wants_exact: bool = True,
        keep: Collection[str] = (),
    ) -> None:
        """The submodules that `keep` names are still called afterwards, so their layers are not fused."""
        self._module = module
        self._kernels = kernels
        self._arithmetic = arithmetic
        self._wants_exact = wants_exact
        self._keep = keep
        self._is_attached = False
        self._fuser: Fuser | None = None
        self.exact = False  # outside attention, a row's bits depend on neither its batch nor the threads
        self.notes: tuple[str, ...] = ()  # warnings for the user

    def attach_kernels(self) -> None:
        """Send linear layers, norms and activations to the kernels. Only the first call acts.

        Before this a module on a CPU can't run, as some of its weights may still be in 16 bits.
        """
        make_fuser = _FUSERS.get(self._kernels.compiler)
        if self._is_attached or make_fuser is None:
            return
        self._is_attached = True
        schemes = {weight.scheme for weight in self._module.parameters() if isinstance(weight, QuantizedTensor)}
        obstacle = self._kernels.layer_obstacle(self._arithmetic, schemes)
        if obstacle:
            compiler = self._kernels.compiler
            self.notes = (f"The {compiler} kernels are off, so this run is slower and not bit-exact: {obstacle}.",)
            if self._kernels.packs_weights:
                self._module.float()
            return
        self._fuser = make_fuser(self._kernels.device, self._arithmetic, self._wants_exact)
        self._fuser.attach(self._module)
        with torch.inference_mode():
            replace_norms_and_activations(self._module, self._fuser)

    def fuse(self, probe: Callable[[], object]) -> None:
        """Fuse whole layers, and find out whether the module is exact. `probe` runs it once on a few rows."""
        self.attach_kernels()
        if self._fuser is None:
            return
        kept_modules = {module for name, module in self._module.named_modules() if name in self._keep}
        with torch.inference_mode():
            calls = trace(self._module, probe)
            fuse_layers(calls, kept_modules, self._fuser)
            if not self._fuser.exact:
                return
            inexact = make_exact(calls, self._fuser)
        self.exact = not inexact
        if inexact:
            self.notes = (f"This run is not bit-exact, because the model calls torch's {', '.join(inexact)}.",)
