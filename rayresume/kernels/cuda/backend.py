"""The GPU's backend. It imports Triton on demand, so that a machine without Triton can still run on torch."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from rayresume.kernels import quantized_tensor
from rayresume.kernels.backend import GroupedKernels, KernelBackend, KernelCheck
from rayresume.kernels.cuda import checks
from rayresume.kernels.paged import AttentionKernel, KVShape
from rayresume.kernels.quantized import Scheme
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.kernels.recurrent import RecurrentKernels

USUAL_HEAD_SIZE = 128


class TritonBackend(KernelBackend):
    compiler = "Triton"
    has_graphs = True
    sums_follow_batch = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        quantized_tensor.LINEAR_KERNELS[device.type] = _quantized_linear

    def checks(self, dtype: torch.dtype) -> list[KernelCheck]:
        attention_obstacle = checks.attention_obstacle(USUAL_HEAD_SIZE, USUAL_HEAD_SIZE, dtype, dtype, self.device)
        return [
            KernelCheck("layer kernels", self.layer_obstacle(dtype)),
            KernelCheck("attention kernel", attention_obstacle),
            KernelCheck("recurrent kernels", checks.recurrent_obstacle(dtype, self.device)),
            KernelCheck("sampling kernel", self.sampling_obstacle()),
        ]

    def layer_obstacle(self, dtype: torch.dtype, schemes: Collection[Scheme] = ()) -> str | None:
        obstacle = checks.layer_obstacle(dtype, self.device)
        for scheme in schemes:
            obstacle = obstacle or checks.quantized_obstacle(scheme, dtype, self.device)
        return obstacle

    def attention(self, shape: KVShape, dtype: torch.dtype, cache_dtype: torch.dtype) -> AttentionKernel:
        obstacle = checks.attention_obstacle(shape.key_size, shape.value_size, dtype, cache_dtype, self.device)
        if not obstacle:
            return checks.attention_kernel()
        note = f"Attention runs in plain torch, which is slower and not bit-exact: {obstacle}."
        return super().attention(shape, dtype, cache_dtype)._replace(notes=(note,))

    def linear_per_head(self, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor] | None:
        if self.layer_obstacle(dtype):
            return None
        from rayresume.kernels.cuda.linear import linear_per_head

        return linear_per_head

    def grouped(self, dtype: torch.dtype) -> GroupedKernels | None:
        if self.layer_obstacle(dtype):
            return None
        from rayresume.kernels.cuda.experts import group_by_expert
        from rayresume.kernels.cuda.linear import grouped_linear

        return GroupedKernels(group_by_expert, grouped_linear)

    def recurrent(self, dtype: torch.dtype) -> RecurrentKernels | None:
        if checks.recurrent_obstacle(dtype, self.device):
            return None
        from rayresume.kernels.cuda.recurrent import KERNELS

        return KERNELS

    def sampling_obstacle(self) -> str | None:
        return checks.sampling_obstacle(self.device)

    def sampler(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        if self.sampling_obstacle():
            return None
        from rayresume.kernels.cuda.sampling import sample

        return sample


def _quantized_linear(x: Tensor, weight: QuantizedTensor, bias: Tensor | None) -> Tensor | None:
    if checks.quantized_obstacle(weight.scheme, x.dtype, x.device):
        return None
    from rayresume.kernels.cuda.linear import linear

    return linear(x, weight, bias)
