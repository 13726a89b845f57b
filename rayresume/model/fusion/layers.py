"""Finds the layers that `kernels.cpu_layer` can run whole, in place of some seventy torch operations each.

A layer qualifies by the order in which its modules ran, and only if its own code did nothing but move, add and
multiply. It must then give the very same bits both ways, so fusing can never show in an answer.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rayresume.kernels.checks import noise
from rayresume.kernels.cpu.layer import FusedLayer, Heads, Linear, Scratch
from rayresume.kernels.cpu.linear import Panels
from rayresume.model.fusion.exactness import MOVES
from rayresume.model.fusion.rows import Activation, Norm
from rayresume.model.fusion.trace import Attention, ModuleCall, Operation, attention_through
from rayresume.model.fusion.weights import PackedWeight

# Norm, Linear, Attention, activation Function.
_SHAPE = re.compile(r"(N)(L|LLL|LNLNL|LLLNN)(A)(L)(N?)(N)(LF|LFL|LLF)(L)(N?)")
_PLAIN = MOVES | {"add", "mul", "neg"}


class _Unfit(Exception):
    """A layer that has the right modules, but not in a form that can be fused."""


def _joined(modules: Sequence[Any], widths: list[int]) -> tuple[Linear, list[int]]:
    """Linear layers that take the same input as one, and the columns at which its outputs of these widths begin."""
    parts = sorted(modules, key=lambda module: module.weight.panels[0].data.data_ptr())
    panels = [module.weight.panels[0] for module in parts]
    found, joined = [module.weight.panels[0].width for module in modules], Panels.join(panels)
    if not joined or found not in (widths, [sum(widths)]):
        raise _Unfit
    biases = [p.pad(torch.zeros(p.width) if m.bias is None else m.bias) for m, p in zip(parts, panels, strict=True)]
    if found == widths:
        columns = [sum(p.padded for p in panels[: parts.index(module)]) for module in modules]
    else:
        columns = [sum(widths[:i]) for i in range(len(widths))]
    return Linear(joined, torch.cat(biases)), columns


def _layer(parts: list[list[Any]], scratch: Scratch) -> FusedLayer:
    """From the groups of `_SHAPE`."""
    (first,), projections, (attention,), output, after_attention, (second,), ups, (down,), after_mlp = parts
    width, inner = first.forward.width, down.weight.panels[0].depth
    shapes = [(x.shape[1], x.shape[3]) for x in attention.args[1:4]]
    qkv, columns = _joined(_only("L", projections), [number * size for number, size in shapes])
    gated = sum(module.weight.panels[0].width for module in _only("L", ups)) != inner
    up, halves = _joined(_only("L", ups), [inner] * (1 + gated))
    others = [norm.forward.width for norm in (second, *after_attention, *after_mlp)]
    if {qkv.panels.depth, up.panels.depth, *others} != {width}:
        raise _Unfit
    norms = [*(norm.forward.rule for norm in _only("N", projections)), None, None, None]
    return FusedLayer(
        first_norm=first.forward.rule,
        qkv=qkv,
        heads=[Heads(*shapes[i], columns[i], norms[i]) for i in range(3)],
        output=_joined(output, [width])[0],
        attention_norm=after_attention[0].forward.rule if after_attention else None,
        second_norm=second.forward.rule,
        up=up,
        halves=halves,
        activation=_only("F", ups)[0].forward.kind,
        down=_joined([down], [width])[0],
        mlp_norm=after_mlp[0].forward.rule if after_mlp else None,
        scratch=scratch,
    )


class FusedForward:
    """The `forward` of a fused layer. Called in any other way than in the trace, it runs the layer's own."""

    def __init__(self, call: ModuleCall, layer: FusedLayer, attention: Attention, rotary: bool) -> None:
        self.__wrapped__, self.layer, self.width = call.module.forward, layer, layer.qkv.panels.depth
        self.attend, (self.attention, *_, mask) = attention.function, attention.args
        self.rotary = min(heads.size for heads in layer.heads[:2]) if rotary else 0  # the widest angles that fit

        given = _arguments(call.args, call.kwargs)
        self.mask = None if mask is None else next((key for key, value in given.items() if value is mask), "")
        self.passed = [name for name, value in attention.kwargs.items() if call.kwargs.get(name, self) is value]
        self.fixed = {name: value for name, value in attention.kwargs.items() if name not in self.passed}
        if self.mask == "" or not all(isinstance(x, int | float | nn.Parameter | None) for x in self.fixed.values()):
            raise _Unfit
        self.types = self.types_of(given)
        # The config names the attention function. Its attributes are slow to read, and its dict is quick to compare.
        self.config = vars(self.attention.config)
        self.traced_config = dict(self.config)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = _arguments(args, kwargs)
        usual = self.types_of(given) == self.types and self.config == self.traced_config
        y = self.run(given, self.attend) if usual else None
        return self.__wrapped__(*args, **kwargs) if y is None else y

    def types_of(self, given: dict[Any, Any]) -> dict[Any, type]:
        """But for the mask's, which is only handed on."""
        return {key: type(value) for key, value in given.items() if key != self.mask}

    def run(self, given: dict[Any, Any], attend: Callable[..., Any]) -> torch.Tensor | None:
        """None for tensors that don't fit: the kernels go by address and check nothing."""
        x, angles = given[0], None
        if len(shape := x.shape) != 3 or shape != (1, rows := shape[1], self.width) or not _dense(x):
            return None
        if self.rotary:
            cos, sin = given["position_embeddings"]
            width = (shape := cos.shape)[-1]
            if not (shape == sin.shape == (1, rows, width) and width <= self.rotary and _dense(cos) and _dense(sin)):
                return None
            angles = cos.data_ptr(), sin.data_ptr(), width
        q, k, v = self.layer.before_attention(x, rows, angles)
        passed = {name: given[name] for name in self.passed}
        mixed = attend(self.attention, q, k, v, given.get(self.mask), **self.fixed, **passed)[0]
        if not _dense(mixed) or mixed.numel() != rows * self.layer.output.panels.depth:
            mixed = mixed.reshape(rows, self.layer.output.panels.depth).float().contiguous()
        return self.layer.after_attention(x, mixed)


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


def _flatten(call: ModuleCall) -> Iterator[Any]:
    """The lettered steps of a call, and the operations between them."""
    for step in call.steps:
        if not isinstance(step, ModuleCall):
            yield step
        elif _letter(step.module):
            yield step.module
        else:
            yield from _flatten(step)


def fuse_blocks(root: ModuleCall, keep: Collection[nn.Module]) -> None:
    """Fuse each layer that qualifies, unless one of its modules has hooks or is to be kept."""
    scratch = Scratch()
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
        attention, rotary = steps[match.start(3)], "neg" in operations
        angles = call.kwargs.get("position_embeddings")
        if len(attention.args) != 5 or not hasattr(attention.args[0], "config"):
            continue
        if rotary and not (isinstance(angles, tuple) and list(map(type, angles)) == [torch.Tensor] * 2):
            continue
        try:
            layer = _layer([steps[slice(*match.span(i + 1))] for i in range(_SHAPE.groups)], scratch)
            block = FusedForward(call, layer, attention, rotary)
        except _Unfit:
            continue
        if _agrees(block, call):
            call.module.forward = block


def _agrees(block: FusedForward, call: ModuleCall) -> bool:
    """On noise, the same bits must reach the attention function and leave the layer."""
    x, kwargs = noise(*call.args[0].shape), dict(call.kwargs)
    if block.rotary:
        kwargs["position_embeddings"] = tuple(noise(*kwargs["position_embeddings"][0].shape, seed=i) for i in (1, 2))
    seen: list[torch.Tensor] = []

    def attend(module: nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> Any:
        seen.append(torch.cat([q.flatten(), k.flatten(), v.flatten()]))
        return noise(1, q.shape[2], q.shape[1], v.shape[3], seed=3), None

    if (got := block.run(_arguments((x, *call.args[1:]), kwargs), attend)) is None:
        return False
    with attention_through(lambda call: attend(*call.args)):
        expected = call.module.forward(x, *call.args[1:], **kwargs)
    return isinstance(expected, torch.Tensor) and len(seen) == 2 and torch.equal(*seen) and torch.equal(got, expected)
