"""Runs a mixer's own code on a whole batch at once, with our kernels in place of the operators that it calls.

transformers writes all hybrids in terms of a few functions, which have the same names in every model's file. A mixer
gets a copy of its `forward` in which those names mean the methods of `Operators`. It is called with no cache, so it
treats the batch as one prompt, and only the operators know where a sequence ends and where its state is.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rayresume.kernels import rowwise
from rayresume.kernels.memory import lazy_zeros
from rayresume.kernels.recurrent import (
    NO_ACTIVATION,
    Convolution,
    DeltaInputs,
    RecurrentKernels,
    SelectiveInputs,
    SelectiveWeights,
)
from rayresume.model.fusion.fuser import UnfitError
from rayresume.model.fusion.trace import by_key
from rayresume.worker.forward_batch import current_batch

# From the name of a function of transformers' to that of the method which takes its place
SUPPLIED = {
    "causal_conv1d_forward": "convolve",
    "torch_chunk_gated_delta_rule": "delta_rule",
    "chunk_kimi_delta_attention": "delta_rule",
    "mamba_scan_forward": "mamba",
    "mamba2_scan_forward": "mamba2",
}
ACTIVATIONS = {None: NO_ACTIVATION, "silu": rowwise.SILU, "swish": rowwise.SILU, "gelu": rowwise.GELU}


class Operators:
    """One mixer's operators. Each call that it makes has a pool of states, in the order of the calls."""

    def __init__(self, mixer: nn.Module, cache_argument: int | str, kernels: RecurrentKernels) -> None:
        """Raises UnfitError if the mixer calls none of them."""
        function = inspect.unwrap(type(mixer).forward)
        if SUPPLIED.keys().isdisjoint(function.__code__.co_names):
            raise UnfitError
        names = function.__globals__ | {name: getattr(self, method) for name, method in SUPPLIED.items()}
        copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        self.__wrapped__ = MethodType(copy, mixer)
        self._cache_argument = cache_argument
        self._kernels = kernels
        self._num_calls = 0  # in this pass
        self.pools: list[Tensor] = []  # Until they are allocated, each has one slot.
        # What the kernels need of a module's weights is worked out once.
        self._convolution: Callable[[Any, str | None], Convolution] = cache(_convolution)
        self._mamba_weights: Callable[[Any], SelectiveWeights] = cache(_mamba_weights)
        self._mamba2_weights: Callable[[Any], SelectiveWeights] = cache(_mamba2_weights)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._num_calls = 0
        arguments = by_key(args, kwargs)
        arguments[self._cache_argument] = None
        positional = [arguments.pop(index) for index in range(len(args))]
        return self.__wrapped__(*positional, **arguments)

    def _state(self, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """The batch's spans, and the pool of the next call."""
        spans = current_batch().state_spans
        assert spans is not None
        if self._num_calls == len(self.pools):
            self.pools.append(lazy_zeros((1, *shape), torch.float32, spans.device))
        self._num_calls += 1
        return spans, self.pools[self._num_calls - 1]

    # Each of these has the arguments of the function that it replaces.

    def convolve(
        self, conv1d: nn.Conv1d, x: Tensor, cache: None, layer_idx: int, activation: str | None = None, **others: Any
    ) -> Tensor:
        """From `[1, channels, rows]` to the same."""
        if len(x) != 1 or others.get("dilation", 1) != 1:
            raise UnfitError
        convolution = self._convolution(conv1d, activation)
        return self._kernels.convolve(x[0].T, convolution, *self._state(convolution.state_shape)).T[None]

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
    ) -> tuple[Tensor, None]:
        """From `[1, rows, heads, size]` to the same."""
        if len(q) != 1 or not use_qk_l2norm_in_kernel:
            raise UnfitError
        inputs = DeltaInputs(q[0], k[0], v[0], log_decay=torch.atleast_3d(g[0]), beta=beta[0])
        return self._kernels.delta_rule(inputs, *self._state(inputs.state_shape))[None], None

    def mamba(
        self, mixer: Any, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, gate: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """`b` and `c` are `[1, rows, state size]`. The others, and the result, are `[1, channels, rows]`."""
        inputs = SelectiveInputs(x[0].T, dt[0].T, b[0, :, None], c[0, :, None])
        y = self._kernels.selective_scan(inputs, self._mamba_weights(mixer), *self._state(inputs.state_shape))
        return (y * self._kernels.activate(rowwise.SILU, gate[0].T)).T[None]

    def mamba2(self, mixer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, *_: Any, **__: Any) -> Tensor:
        """From `[1, rows, channels]` to the same. `dt` has a value for each head."""
        by_group = (-1, mixer.n_groups, mixer.ssm_state_size)
        inputs = SelectiveInputs(x[0], _by_channel(dt[0], mixer), b.reshape(by_group), c.reshape(by_group))
        return self._kernels.selective_scan(inputs, self._mamba2_weights(mixer), *self._state(inputs.state_shape))[None]


def _convolution(conv1d: Any, activation: str | None) -> Convolution:
    if activation not in ACTIVATIONS or conv1d.weight.shape[1] != 1:
        raise UnfitError
    weight = conv1d.weight[:, 0].T.float().contiguous()
    bias = torch.zeros_like(weight[0]) if conv1d.bias is None else conv1d.bias.float()
    return Convolution(weight, bias, ACTIVATIONS[activation])


def _mamba_weights(mixer: Any) -> SelectiveWeights:
    skip = mixer.D.float()
    dt_bias = torch.zeros_like(skip) if mixer.dt_proj.bias is None else mixer.dt_proj.bias.float()
    return SelectiveWeights(-mixer.A_log.float().exp().T.contiguous(), skip, dt_bias)


def _mamba2_weights(mixer: Any) -> SelectiveWeights:
    a_log, skip, dt_bias = (_by_channel(weight.float(), mixer) for weight in (mixer.A_log, mixer.D, mixer.dt_bias))
    least, most = mixer.time_step_limit
    return SelectiveWeights(-a_log.exp()[None], skip, dt_bias, (float(least), float(most)))


def _by_channel(by_head: Tensor, mixer: Any) -> Tensor:
    return by_head[..., None].expand(*by_head.shape, mixer.head_dim).flatten(-2).contiguous()
