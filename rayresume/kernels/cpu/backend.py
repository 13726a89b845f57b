"""The CPU's backend. It imports Numba on demand, so that a machine where Numba fails can still run on torch."""

from collections.abc import Collection, Sequence

import torch

from rayresume.kernels.backend import FusedLayer, FusedStack, KernelBackend, KernelCheck
from rayresume.kernels.cpu import checks
from rayresume.kernels.paged import AttentionKernel, AttentionLayer, KVShape
from rayresume.kernels.quantized import Scheme
from rayresume.kernels.recurrent import RecurrentKernels


class NumbaBackend(KernelBackend):
    compiler = "Numba"
    packs_weights = True

    def warm_up(self) -> None:
        if not checks.obstacle():
            from rayresume.kernels.cpu import layer

            layer.warm_up()

    def checks(self, dtype: torch.dtype) -> list[KernelCheck]:
        return [KernelCheck("kernels", checks.obstacle())]

    def layer_obstacle(self, dtype: torch.dtype, schemes: Collection[Scheme] = ()) -> str | None:
        obstacle = checks.obstacle()
        for scheme in schemes:
            obstacle = obstacle or checks.quantized_obstacle(scheme)
        return obstacle

    def attention(self, shape: KVShape, dtype: torch.dtype, cache_dtype: torch.dtype) -> AttentionKernel:
        if dtype != torch.float32 or checks.obstacle() or not checks.takes_cache(cache_dtype):
            return super().attention(shape, dtype, cache_dtype)
        return checks.attention_kernel()

    def recurrent(self, dtype: torch.dtype) -> RecurrentKernels | None:
        if dtype != torch.float32 or checks.obstacle() or checks.recurrent_obstacle():
            return None
        from rayresume.kernels.cpu.recurrent import KERNELS

        return KERNELS

    def fuse_stack(self, layers: Sequence[FusedLayer], attention: Sequence[AttentionLayer]) -> FusedStack | None:
        from rayresume.kernels.cpu.stack import CpuStack, are_dense

        return CpuStack(layers, attention) if are_dense(layers) else None
