"""What a stage asks of a device's kernels. `selection.py` chooses the backend, and nothing else asks which it is."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rayresume.kernels import reference
from rayresume.kernels.paged import AttentionKernel, AttentionLayer, KVShape, StepMetadata
from rayresume.kernels.quantized import Scheme
from rayresume.kernels.recurrent import RecurrentKernels

Angles = tuple[Tensor, Tensor] | None  # the cosines and sines of a rotary embedding, if the layer has one


class FusedLayer(Protocol):
    """A whole transformer layer in kernels, apart from its attention."""

    def before_attention(self, x: Tensor, angles: Angles) -> list[Tensor]:
        """From the layer's input, `[1, rows, width]`, to q, k and v as `[1, heads, rows, size]`."""

    def after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        """The layer's output, from the same input and the result of attention."""


class FusedStack(Protocol):
    """Consecutive layers, with their attention, as one kernel call."""

    def takes(self, metadata: StepMetadata) -> bool:
        """Whether it runs this step. If not, the layers run one by one, with the same result."""

    def __call__(self, x: Tensor, angles: Sequence[Angles], metadata: StepMetadata) -> Tensor: ...


class GroupedKernels(NamedTuple):
    """A linear layer in which each row has one of several matrices. See `cuda/linear.py`."""

    group: Callable[[Tensor, int], Any]  # from each row's choice and the number of matrices to the groups
    linear: Callable[[Tensor, Tensor, Tensor | None, Any], Tensor]  # of inputs, matrices, biases and groups


class KernelCheck(NamedTuple):
    name: str
    obstacle: str | None  # why these kernels can't be used on this machine


class KernelBackend:
    """Plain torch, for any device. A subclass replaces the parts that it has kernels for."""

    compiler = "torch"
    packs_weights = False  # matrices are copied into the kernels' own layout, and all other tensors are float32
    has_graphs = False  # a step can be captured and replayed, and the host can run ahead of the device
    sums_follow_batch = False  # torch's sum over one row may have an order that depends on the other rows

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def warm_up(self) -> None:
        """Load or compile whatever needs neither a model nor the device."""

    def checks(self, dtype: torch.dtype) -> list[KernelCheck]:
        """The state of each group of kernels, for `rayresume doctor`."""
        return []

    def layer_obstacle(self, dtype: torch.dtype, schemes: Collection[Scheme] = ()) -> str | None:
        """Why linear layers, experts, norms and activations can't use the kernels, with weights in these schemes."""
        return f"there are none for {self.device.type}"

    def attention(self, shape: KVShape, dtype: torch.dtype, cache_dtype: torch.dtype) -> AttentionKernel:
        """The attention kernel for heads of these sizes, which also lays out their KV cache."""
        return AttentionKernel(reference.allocate, reference.attend)

    def fuse_stack(self, layers: Sequence[FusedLayer], attention: Sequence[AttentionLayer]) -> FusedStack | None:
        return None

    def linear_per_head(self, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor] | None:
        """A kernel that multiplies `[rows, heads, inputs]` by a matrix for each head, `[heads, outputs, inputs]`."""
        return None

    def grouped(self, dtype: torch.dtype) -> GroupedKernels | None:
        return None

    def recurrent(self, dtype: torch.dtype) -> RecurrentKernels | None:
        return None

    def sampling_obstacle(self) -> str | None:
        """Why this backend's sampling kernel can't be used, if it has one."""
        return None

    def sampler(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        """A kernel that takes logits and each row's settings, and gives tokens. See `cuda/sampling.py`."""
        return None
