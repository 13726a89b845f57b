"""Runs a whole pre-norm layer as a dozen kernel calls, where the model's code takes some seventy torch operations.

A layer qualifies by the order in which its modules ran, and only if its own code did nothing but move, add and
multiply. It must then give the very same bits both ways, so fusing can never show in an answer.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rayresume.kernels import cpu_rows
from rayresume.kernels.checks import noise
from rayresume.kernels.cpu_linear import Panels
from rayresume.model.transformers_private import attention_of
from rayresume.model.tuning_exact import MOVES
from rayresume.model.tuning_rows import Activation, Norm
from rayresume.model.tuning_trace import Attention, Call, Operation, attention_through
from rayresume.model.tuning_weights import PackedWeight

# Norm, Linear, Attention, activation Function.
_SHAPE = re.compile(r"(N)(L|LLL|LNLNL|LLLNN)(A)(L)(N?)(N)(LF|LFL|LLF)(L)(N?)")
_PLAIN = MOVES | {"add", "mul", "neg"}


class _Unfit(Exception):
    """A layer that has the right modules, but not in a form that can be fused."""


class _Linears:
    """Linear layers that take the same input, as one."""

    def __init__(self, modules: Sequence[Any]) -> None:
        parts = sorted(modules, key=lambda module: module.weight.panels[0].data.data_ptr())
        panels = [module.weight.panels[0] for module in parts]
        if not (joined := Panels.join(panels)):
            raise _Unfit
        self.run, self.depth, self.padded = joined.run, joined.depth, joined.padded
        self.widths = [module.weight.panels[0].width for module in modules]
        self.offsets = [sum(p.padded for p in panels[: parts.index(module)]) for module in modules]
        biases = [torch.zeros(p.width) if m.bias is None else m.bias for m, p in zip(parts, panels, strict=True)]
        self._bias = torch.cat([p.pad(bias) for p, bias in zip(panels, biases, strict=True)])
        self.bias = self._bias.data_ptr()

    def split(self, widths: list[int]) -> list[int]:
        """The columns at which outputs of these widths begin."""
        if self.widths == widths:
            return self.offsets
        if self.widths != [sum(widths)]:
            raise _Unfit
        return [sum(widths[:i]) for i in range(len(widths))]


class Block:
    """The `forward` of a fused layer. Called in any other way than in the trace, it runs the layer's own."""

    def __init__(self, call: Call, parts: list[list[Any]], rotary: bool) -> None:
        (first,), projections, (attention,), output, after_attention, (second,), up, down, after_mlp = parts
        self.__wrapped__ = call.module.forward
        self.first, self.second, self.width = first.forward, second.forward, first.forward.width
        self.after_attention, self.after_mlp = (n[0].forward if n else None for n in (after_attention, after_mlp))
        self.qkv, self.output = _Linears(_only("L", projections)), _Linears(output)
        self.up, self.down = _Linears(_only("L", up)), _Linears(down)
        self.activation = _only("F", up)[0].forward.kind
        self.gated = self.up.widths != [self.down.depth]
        self.halves = self.up.split([self.down.depth] * (1 + self.gated))
        self.rotary = rotary

        self.attend: Callable[..., Any] = attention.function
        if len(attention.args) != 5 or not hasattr(attention.args[0], "config"):
            raise _Unfit
        self.attention, mask = attention.args[0], attention.args[4]
        given = _arguments(call.args, call.kwargs)
        self.mask = None if mask is None else next((key for key, value in given.items() if value is mask), "")
        if self.mask == "":
            raise _Unfit
        self.signature = self.signature_of(given)
        shapes = [(x.shape[1], x.shape[3]) for x in attention.args[1:4]]
        offsets = self.qkv.split([heads * size for heads, size in shapes])
        self.heads = [(*shape, offset) for shape, offset in zip(shapes, offsets, strict=True)]  # count, size, column
        self.head_norms = [
            (norm.forward, offset, heads * size // norm.forward.width)
            for norm, (heads, size, offset) in zip(_only("N", projections), self.heads, strict=False)
        ]
        self.passed = [name for name, value in attention.kwargs.items() if call.kwargs.get(name, self) is value]
        self.fixed = {name: value for name, value in attention.kwargs.items() if name not in self.passed}

        norms = [norm.width for norm in (self.second, self.after_attention, self.after_mlp) if norm]
        widths = {self.qkv.depth, self.up.depth, *self.output.widths, *self.down.widths, *norms}
        constant = all(isinstance(value, int | float | nn.Parameter | None) for value in self.fixed.values())
        if widths != {self.width} or not constant:
            raise _Unfit

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = _arguments(args, kwargs)
        if self.signature_of(given) != self.signature or not self.fits(args[0], kwargs):
            return self.__wrapped__(*args, **kwargs)
        return self.run(args[0], given, self.attend)

    def signature_of(self, given: dict[Any, Any]) -> tuple[Any, ...]:
        """Which attention function is in use, and the arguments' types but for the mask's: it is only handed on."""
        return attention_of(self.attention.config), {key: type(given[key]) for key in given if key != self.mask}

    def fits(self, x: torch.Tensor, kwargs: dict[str, Any]) -> bool:
        """The kernels go by address and check nothing."""
        if not _dense(x) or (shape := x.shape)[0] != 1 or shape[2:] != (self.width,):
            return False
        if not self.rotary:
            return True
        match kwargs.get("position_embeddings"):
            case (torch.Tensor() as cos, torch.Tensor() as sin) if _dense(cos) and _dense(sin):
                *lead, width = angles = cos.shape
                return lead == [1, shape[1]] and sin.shape == angles and width <= self.heads[0][1] == self.heads[1][1]
        return False

    def run(self, x: torch.Tensor, given: dict[Any, Any], attend: Callable[..., Any]) -> torch.Tensor:
        rows, width, threads = x.shape[1], self.width, torch.get_num_threads()
        qkv, output, up, down = self.qkv, self.output, self.up, self.down
        # Three buffers: what a linear layer reads, what a widening one writes, and what a narrowing one writes.
        wide, narrow = max(qkv.padded, up.padded), output.padded
        scratch = torch.empty(rows * (wide + narrow + max(width, down.depth)), dtype=torch.float32)
        y = torch.empty_like(x)
        widened = scratch.data_ptr()
        narrowed = (widened + 4 * rows * wide, 4 * narrow)
        read = narrowed[0] + 4 * rows * narrow
        source, target, stride = (x.data_ptr(), 4 * width), (y.data_ptr(), 4 * width), qkv.padded

        self.first.run(source, (read, 4 * width), rows, 1, threads)
        qkv.run(read, rows, qkv.bias, widened, threads)
        for norm, column, count in self.head_norms:
            part = (widened + 4 * column, 4 * stride)
            norm.run(part, part, rows, count, threads)
        if self.rotary:
            cos, sin = given["position_embeddings"]
            angles = cos.data_ptr(), sin.data_ptr(), cos.shape[2]
            for count, size, column in self.heads[:2]:
                cpu_rows.rotate((widened + 4 * column, 4 * stride), rows, count, size, *angles)
        views = [scratch.as_strided((1, n, rows, size), (0, size, stride, 1), at) for n, size, at in self.heads]
        passed = {name: given[name] for name in self.passed}
        mixed = attend(self.attention, *views, given.get(self.mask), **self.fixed, **passed)[0]
        if not _dense(mixed) or mixed.numel() != rows * output.depth:
            mixed = mixed.reshape(rows, output.depth).float().contiguous()
        output.run(mixed.data_ptr(), rows, output.bias, narrowed[0], threads)
        if self.after_attention:
            self.after_attention.run(narrowed, narrowed, rows, 1, threads)
        cpu_rows.add(source, narrowed, target, rows, width)

        self.second.run(target, (read, 4 * width), rows, 1, threads)
        up.run(read, rows, up.bias, widened, threads)
        gate = (widened + 4 * self.halves[0], 4 * up.padded)
        times = (widened + 4 * self.halves[1], 4 * up.padded) if self.gated else (0, 0)
        cpu_rows.activate(self.activation, gate, times, (read, 4 * down.depth), rows, down.depth, threads)
        down.run(read, rows, down.bias, narrowed[0], threads)
        if self.after_mlp:
            self.after_mlp.run(narrowed, narrowed, rows, 1, threads)
        cpu_rows.add(target, narrowed, target, rows, width)
        return y


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    return dict(enumerate(args), **kwargs)


def _dense(x: torch.Tensor) -> bool:
    return x.dtype is torch.float32 and x.is_contiguous()


def _letter(step: Any) -> str:
    if isinstance(step, Attention):
        return "A"
    if type(step) in (nn.Linear, Conv1D) and isinstance(step.weight, PackedWeight) and "forward" not in vars(step):
        return "L"
    return {Norm: "N", Activation: "F"}.get(type(step.forward), "")


def _only(letter: str, steps: list[Any]) -> list[Any]:
    return [step for step in steps if _letter(step) == letter]


def _flatten(call: Call) -> Iterator[Any]:
    """The lettered steps of a call, and the operations between them."""
    for step in call.steps:
        if not isinstance(step, Call):
            yield step
        elif _letter(step.module):
            yield step.module
        else:
            yield from _flatten(step)


def fuse_blocks(root: Call, keep: Collection[nn.Module]) -> None:
    """Fuse each layer that qualifies, unless one of its modules has hooks or is to be kept."""
    for call in root.calls():
        steps = list(_flatten(call))
        operations = {step.name for step in steps if isinstance(step, Operation)}
        steps = [step for step in steps if not isinstance(step, Operation)]
        match = _SHAPE.fullmatch("".join(map(_letter, steps)))
        if not match or not operations <= _PLAIN or not call.args or type(call.args[0]) is not torch.Tensor:
            continue
        inside = list(call.module.modules())[1:]
        if "forward" in vars(call.module) or any(m in keep or m._forward_hooks or m._forward_pre_hooks for m in inside):
            continue
        try:
            block = Block(call, [steps[slice(*match.span(i + 1))] for i in range(_SHAPE.groups)], "neg" in operations)
        except _Unfit:
            continue
        if block.fits(call.args[0], call.kwargs) and _agrees(block, call):
            call.module.forward = block


def _agrees(block: Block, call: Call) -> bool:
    """On noise, the same bits must reach the attention function and leave the layer."""
    x, kwargs = noise(*call.args[0].shape), dict(call.kwargs)
    if block.rotary:
        kwargs["position_embeddings"] = tuple(noise(*kwargs["position_embeddings"][0].shape, seed=i) for i in (1, 2))
    seen: list[torch.Tensor] = []

    def attend(module: nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> Any:
        seen.append(torch.cat([q.flatten(), k.flatten(), v.flatten()]))
        return noise(1, q.shape[2], q.shape[1], v.shape[3], seed=3), None

    with attention_through(lambda call: attend(*call.args)):
        expected = call.module.forward(x.clone(), *call.args[1:], **kwargs)
    got = block.run(x, _arguments(call.args, kwargs), attend)
    return isinstance(expected, torch.Tensor) and len(seen) == 2 and torch.equal(*seen) and torch.equal(got, expected)
