"""A pre-norm transformer layer as a dozen kernel calls, with no torch operation between them.

Between two linear layers the caches hold little but weights, so Python runs several times slower than usual. Hence a
layer's calls are laid out once for each number of rows, and only repeated after that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from rayresume.kernels.cpu import rows as cpu_rows
from rayresume.kernels.cpu.linear import Panels

NormArguments = tuple[int, int, int, float, bool]  # of `cpu_rows.normalize`: width, weight, bias, eps, centered
Operand = tuple[int, int]  # address, bytes a row


class Linear(NamedTuple):
    panels: Panels
    bias: torch.Tensor  # padded


class Heads(NamedTuple):
    """The queries, keys or values among the columns of their joint projection."""

    number: int
    size: int
    column: int
    norm: NormArguments | None


class Scratch:
    """Memory for the layers of one model, which run one at a time."""

    def __init__(self) -> None:
        self._floats = torch.empty(0, dtype=torch.float32)

    def take(self, count: int) -> torch.Tensor:
        if len(self._floats) < count:
            self._floats = torch.empty(count, dtype=torch.float32)
        return self._floats


class _Plan(NamedTuple):
    key: tuple[int, int]  # rows, threads
    views: list[torch.Tensor]  # q, k and v; these also keep the scratch alive
    read: Operand  # by the linear layers that widen
    written: Operand  # by those that narrow
    hidden: Operand  # the residual stream after attention
    project: list[Callable[[], None]]
    rotations: list[Callable[..., None]]
    mlp: list[Callable[[], None]]


@dataclass(slots=True)
class CpuLayer:
    first_norm: NormArguments
    qkv: Linear
    heads: list[Heads]
    output: Linear
    attention_norm: NormArguments | None  # of what attention adds
    second_norm: NormArguments
    up: Linear
    halves: list[int]  # the columns of `up` at which the gate, and what it multiplies if anything, begin
    activation: int
    down: Linear
    mlp_norm: NormArguments | None  # of what the MLP adds
    scratch: Scratch
    plan: _Plan | None = None

    def before_attention(self, x: torch.Tensor, angles: tuple[torch.Tensor, torch.Tensor] | None) -> list[torch.Tensor]:
        """From contiguous `[1, rows, width]` to q, k and v as `[1, heads, rows, size]`."""
        plan, rows, threads = self.plan, x.shape[1], torch.get_num_threads()
        if plan is None or plan.key != (rows, threads):
            plan = self.plan = self._lay_out(rows, threads)
        cpu_rows.normalize((x.data_ptr(), plan.read[1]), plan.read, rows, 1, *self.first_norm, threads)
        for call in plan.project:
            call()
        if angles:
            arguments = angles[0].data_ptr(), angles[1].data_ptr(), angles[0].shape[-1]
            for rotate in plan.rotations:
                rotate(*arguments)
        return plan.views

    def after_attention(self, x: torch.Tensor, mixed: torch.Tensor) -> torch.Tensor:
        """The layer's output, from the same `x` and what attention made of it."""
        assert self.plan
        (rows, threads), _, (_, stride), written, hidden, _, _, mlp = self.plan
        y, width, depth = torch.empty_like(x), stride // 4, self.output.panels.depth
        if mixed.dtype is not torch.float32 or not mixed.is_contiguous() or mixed.numel() != rows * depth:
            mixed = mixed.reshape(rows, depth).float().contiguous()
        self.output.panels.bind(mixed.data_ptr(), rows, self.output.bias.data_ptr(), written[0], threads)()
        if self.attention_norm:
            cpu_rows.normalize(written, written, rows, 1, *self.attention_norm, threads)
        cpu_rows.add((x.data_ptr(), stride), written, hidden, rows, width)
        for call in mlp:
            call()
        cpu_rows.add(hidden, written, (y.data_ptr(), stride), rows, width)
        return y

    def _lay_out(self, rows: int, threads: int) -> _Plan:
        width, inner = self.qkv.panels.depth, self.down.panels.depth
        qkv, up, narrow = self.qkv.panels.padded, self.up.panels.padded, self.down.panels.padded
        sizes = [max(qkv, up), narrow, width, max(width, inner)]
        scratch = self.scratch.take(rows * sum(sizes))
        wide, written_at, hidden_at, read_at = (scratch.data_ptr() + 4 * rows * sum(sizes[:i]) for i in range(4))
        written, hidden, read = (written_at, 4 * narrow), (hidden_at, 4 * width), (read_at, 4 * width)

        def linear(layer: Linear, target: int) -> Callable[[], None]:
            return layer.panels.bind(read_at, rows, layer.bias.data_ptr(), target, threads)

        def norm(rule: NormArguments, source: Operand, target: Operand, runs: int = 1) -> Callable[[], None]:
            return partial(cpu_rows.normalize, source, target, rows, runs, *rule, threads)

        project, rotations, views = [linear(self.qkv, wide)], [], []
        for number, size, column, rule in self.heads:
            part = (wide + 4 * column, 4 * qkv)
            project += [norm(rule, part, part, number * size // rule[0])] if rule else []
            rotations.append(partial(cpu_rows.rotate, part, rows, number, size))
            views.append(scratch.as_strided((1, number, rows, size), (0, size, qkv, 1), column))
        gate, times, *_ = [*((wide + 4 * column, 4 * up) for column in self.halves), (0, 0)]
        mlp: list[Callable[[], None]] = [
            norm(self.second_norm, hidden, read),
            linear(self.up, wide),
            partial(cpu_rows.activate, self.activation, gate, times, (read_at, 4 * inner), rows, inner, threads),
            linear(self.down, written_at),
            *([norm(self.mlp_norm, written, written)] if self.mlp_norm else []),
        ]
        return _Plan((rows, threads), views, read, written, hidden, project, [*rotations[:2]], mlp)
