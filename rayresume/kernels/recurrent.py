"""The three operators that recurrent layers share, in plain torch. These define what each device's kernels compute.

Each takes a batch's rows with no padding, and a pool of float32 states with one for each slot. It goes through a span
token by token, so a row has the same bits however its sequence is cut into spans. Only the size of a state is fixed
here: a kernel may arrange its values as it likes.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rayresume.kernels import rowwise

NO_ACTIVATION = -1
L2_EPS = 1e-6
STATE_COLUMNS = 16  # The last dimension of a scan's state is padded to a multiple of this.


class StateSpans(NamedTuple):
    """The fields of one span, or a tensor of each for all spans. Kernels take them as `[fields, spans]`."""

    row: Any  # its first row in the batch
    length: Any
    slot: Any
    position: Any  # of its first row. At 0, the state starts from zeros.


class Convolution(NamedTuple):
    """Each channel is a weighted sum of its own latest values."""

    weight: Tensor  # `[taps, channels]` in float32, with the oldest tap first
    bias: Tensor  # `[channels]` in float32
    activation: int  # one of `rowwise.ACTIVATIONS`, or `NO_ACTIVATION`

    @property
    def state_shape(self) -> tuple[int, ...]:
        taps, channels = self.weight.shape
        return taps - 1, channels


class DeltaInputs(NamedTuple):
    """For the gated delta rule. With a decay for each dimension of a key, it is Kimi's delta attention."""

    q: Tensor  # `[rows, key heads, key size]`
    k: Tensor
    v: Tensor  # `[rows, heads, value size]`
    log_decay: Tensor  # `[rows, heads, 1 or key size]`
    beta: Tensor  # `[rows, heads]`

    @property
    def state_shape(self) -> tuple[int, ...]:
        _, heads, value_size = self.v.shape
        return heads, self.k.shape[2], _padded(value_size)


class SelectiveInputs(NamedTuple):
    """For Mamba's selective scan. The channels are in groups, each of which has its own `b` and `c`."""

    x: Tensor  # `[rows, channels]`
    dt: Tensor  # `[rows, channels]`, before its bias and its softplus
    b: Tensor  # `[rows, groups, state size]`
    c: Tensor

    @property
    def state_shape(self) -> tuple[int, ...]:
        _, groups, size = self.b.shape
        return groups, size, _padded(self.x.shape[1] // groups)


class SelectiveWeights(NamedTuple):
    """The tensors are contiguous float32."""

    a: Tensor  # `[state size, channels]`. Mamba 2 has one row, which all of a channel's state shares.
    skip: Tensor  # `[channels]`, which Mamba calls D
    dt_bias: Tensor  # `[channels]`
    dt_limits: tuple[float, float] = (0.0, math.inf)


class RecurrentKernels(NamedTuple):
    """The first three have the signatures of the functions of their names below."""

    convolve: Callable[[Tensor, Convolution, Tensor, Tensor], Tensor]
    delta_rule: Callable[[DeltaInputs, Tensor, Tensor], Tensor]
    selective_scan: Callable[[SelectiveInputs, SelectiveWeights, Tensor, Tensor], Tensor]
    activate: Callable[[int, Tensor], Tensor]  # as in `rowwise.py`


def _padded(columns: int) -> int:
    return math.ceil(columns / STATE_COLUMNS) * STATE_COLUMNS


def _steps(spans: Tensor, states: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each row in order, with its sequence's state, which the caller changes in place."""
    for span in map(StateSpans._make, spans.T.tolist()):
        if span.position == 0:
            states[span.slot] = 0
        for row in range(span.row, span.row + span.length):
            yield row, states[span.slot]


def convolve(x: Tensor, convolution: Convolution, spans: Tensor, states: Tensor) -> Tensor:
    """From `[rows, channels]` to the same."""
    y = torch.empty_like(x, dtype=torch.float32)
    for row, state in _steps(spans, states):
        window = torch.cat([state, x[row, None].float()])
        y[row] = (window * convolution.weight).sum(0) + convolution.bias
        state[:] = window[1:]
    return (y if convolution.activation == NO_ACTIVATION else rowwise.activate(convolution.activation, y)).to(x.dtype)


def delta_rule(inputs: DeltaInputs, spans: Tensor, states: Tensor) -> Tensor:
    """The result has the shape of `v`. Queries and keys are first scaled to a length of 1."""
    q, k, v, log_decay, beta = (tensor.float() for tensor in inputs)
    q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q / q.shape[2] ** 0.5, k))
    y = torch.empty_like(v)
    for row, padded_state in _steps(spans, states):
        state = padded_state[..., : v.shape[2]]  # `[heads, key size, value size]`
        state *= log_decay[row, :, :, None].exp()
        delta = (v[row] - (state * k[row]).sum(1)) * beta[row, :, None]
        state += k[row] * delta[:, None]
        y[row] = (state * q[row]).sum(1)
    return y.to(inputs.v.dtype)


def selective_scan(inputs: SelectiveInputs, weights: SelectiveWeights, spans: Tensor, states: Tensor) -> Tensor:
    """The result has the shape of `x`."""
    x, dt, b, c = (tensor.float() for tensor in inputs)
    groups = b.shape[1]
    dt = functional.softplus(dt + weights.dt_bias).clamp(*weights.dt_limits)
    a = weights.a.unflatten(1, (groups, -1)).transpose(0, 1)
    y = x * weights.skip
    for row, padded_state in _steps(spans, states):
        state = padded_state[..., : a.shape[2]]  # `[groups, state size, channels of a group]`
        state *= (a * dt[row].view(groups, 1, -1)).exp()
        state += b[row, :, :, None] * (dt[row] * x[row]).view(groups, 1, -1)
        y[row] += (state * c[row, :, :, None]).sum(1).flatten()
    return y.to(inputs.x.dtype)


REFERENCE = RecurrentKernels(convolve, delta_rule, selective_scan, rowwise.activate)


def with_dense_rows(x: Tensor) -> Tensor:
    """`x` with each row's values end to end. Kernels take the stride from one row to the next as an argument."""
    return x if x[0].is_contiguous() else x.contiguous()
