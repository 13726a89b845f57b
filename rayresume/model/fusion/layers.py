"""Finds the layers that a backend can run whole, in place of some seventy torch operations each.

A layer qualifies by the order in which its modules ran, and only if its own code did nothing but move, add and
multiply. It must then give the same result both ways.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rayresume.kernels.checks import noise
from rayresume.model.fusion.backend import Backend, FusedLayer, LayerParts, UnfitError
from rayresume.model.fusion.exactness import MOVES
from rayresume.model.fusion.rows import Activation, Norm
from rayresume.model.fusion.trace import Attention, ModuleCall, Operation, attention_through

# Norm, Linear, Attention, activation Function.
_SHAPE = re.compile(r"(N)(L|LLL|LNLNL|LLLNN)(A)(L)(N?)(N)(LF|LFL|LLF)(L)(N?)")
_PLAIN = MOVES | {"add", "mul", "neg"}


class FusedForward:
    """The `forward` of a fused layer. Called in any other way than in the trace, it runs the layer's own."""

    defer: Callable[[tuple[Any, ...], dict[str, Any]], Tensor | None] | None = None  # may take a call over

    def __init__(
        self,
        call: ModuleCall,
        layer: FusedLayer,
        parts: LayerParts,
        attention: Attention,
        rotary: bool,
        backend: Backend,
    ) -> None:
        self.__wrapped__, self.layer, self.width = call.module.forward, layer, parts.first_norm.width
        self.dtype, self.angle_dtypes = backend.dtype, backend.angle_dtypes
        self.attend, (self.attention, *_, mask) = attention.function, attention.args
        self.rotary = min(size for _, size in parts.heads[:2]) if rotary else 0  # the widest angles that fit

        given = _arguments(call.args, call.kwargs)
        self.mask = None if mask is None else next((key for key, value in given.items() if value is mask), "")
        self.passed = [name for name, value in attention.kwargs.items() if call.kwargs.get(name, self) is value]
        self.fixed = {name: value for name, value in attention.kwargs.items() if name not in self.passed}
        if self.mask == "" or not all(isinstance(x, int | float | nn.Parameter | None) for x in self.fixed.values()):
            raise UnfitError
        self.types = self.types_of(given)
        # The config names the attention function. Its attributes are slow to read, and its dict is quick to compare.
        self.config = vars(self.attention.config)
        self.traced_config = dict(self.config)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        y = self.defer(args, kwargs) if self.defer else None
        return self.now(args, kwargs) if y is None else y

    def now(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = _arguments(args, kwargs)
        usual = self.types_of(given) == self.types and self.config == self.traced_config
        y = self.run(given, self.attend) if usual else None
        return self.__wrapped__(*args, **kwargs) if y is None else y

    def types_of(self, given: dict[Any, Any]) -> dict[Any, type]:
        """But for the mask's, which is only handed on."""
        return {key: type(value) for key, value in given.items() if key != self.mask}

    def checked_angles(self, x: Tensor, angles: Any) -> Any:
        """Contiguous, or empty if it has none. None for tensors that don't fit: the kernels check nothing."""
        if len(shape := x.shape) != 3 or shape != (1, rows := shape[1], self.width) or x.dtype is not self.dtype:
            return None
        if not self.rotary:
            return ()
        cos, sin = angles
        width = (shape := cos.shape)[-1]
        if not (shape == sin.shape == (1, rows, width) and width <= self.rotary):
            return None
        if cos.dtype is not sin.dtype or cos.dtype not in self.angle_dtypes:
            return None
        return cos.contiguous(), sin.contiguous()

    def run(self, given: dict[Any, Any], attend: Callable[..., Any]) -> Tensor | None:
        if (angles := self.checked_angles(x := given[0], given.get("position_embeddings"))) is None:
            return None
        q, k, v = self.layer.before_attention(x := x.contiguous(), angles or None)
        passed = {name: given[name] for name in self.passed}
        mixed = attend(self.attention, q, k, v, given.get(self.mask), **self.fixed, **passed)[0]
        return self.layer.after_attention(x, mixed)


def fuse_layers(root: ModuleCall, keep: Collection[nn.Module], backend: Backend) -> None:
    """Fuse each layer that qualifies, unless one of its modules has hooks or is to be kept."""
    for call in root.calls():
        steps = list(_flatten(call, backend))
        operations = [step for step in steps if isinstance(step, Operation)]
        steps, names = [step for step in steps if not isinstance(step, Operation)], {each.name for each in operations}
        match = _SHAPE.fullmatch("".join(_letter(step, backend) for step in steps))
        if not match or not names <= _PLAIN or not call.args or type(call.args[0]) is not Tensor:
            continue
        inside = list(call.module.modules())[1:]
        if "forward" in vars(call.module) or any(m in keep or m._forward_hooks or m._forward_pre_hooks for m in inside):
            continue
        attention, rotary = steps[match.start(3)], "neg" in names
        angles = call.kwargs.get("position_embeddings")
        if len(attention.args) != 5 or not hasattr(attention.args[0], "config"):
            continue
        if rotary and not (isinstance(angles, tuple) and list(map(type, angles)) == [Tensor] * 2):
            continue
        try:
            parts = _parts([steps[slice(*match.span(i + 1))] for i in range(_SHAPE.groups)])
            fused = FusedForward(call, backend.fuse(parts, operations), parts, attention, rotary, backend)
        except UnfitError:
            continue
        if _agrees(fused, call, backend):
            call.module.forward = fused


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    return dict(enumerate(args), **kwargs)


def _letter(step: Any, backend: Backend) -> str:
    if isinstance(step, Attention):
        return "A"
    return "L" if backend.is_linear(step) else {Norm: "N", Activation: "F"}.get(type(step.forward), "")


def _flatten(call: ModuleCall, backend: Backend) -> Iterator[Any]:
    """The lettered steps of a call, and the operations between them."""
    for step in call.steps:
        if not isinstance(step, ModuleCall):
            yield step
        elif _letter(step.module, backend):
            yield step.module
        else:
            yield from _flatten(step, backend)


def _parts(groups: list[list[Any]]) -> LayerParts:
    """From the groups of `_SHAPE`."""
    (first,), projections, (attention,), (output,), after_attention, (second,), ups, (down,), after_mlp = groups
    if len({norm.forward.weights.width for norm in (first, second, *after_attention, *after_mlp)}) > 1:
        raise UnfitError
    return LayerParts(
        first_norm=first.forward.weights,
        qkv=[module for module in projections if not isinstance(module.forward, Norm)],
        heads=[(x.shape[1], x.shape[3]) for x in attention.args[1:4]],
        head_norms=[module.forward.weights for module in projections if isinstance(module.forward, Norm)],
        output=output,
        attention_norm=after_attention[0].forward.weights if after_attention else None,
        second_norm=second.forward.weights,
        up=[module for module in ups if not isinstance(module.forward, Activation)],
        activation=next(module.forward.kind for module in ups if isinstance(module.forward, Activation)),
        down=down,
        mlp_norm=after_mlp[0].forward.weights if after_mlp else None,
    )


def _agrees(fused: FusedForward, call: ModuleCall, backend: Backend) -> bool:
    """On noise, the same must reach the attention function and leave the layer."""
    x, kwargs = noise(*call.args[0].shape).to(call.args[0]), dict(call.kwargs)
    if fused.rotary:
        cos = kwargs["position_embeddings"][0]
        kwargs["position_embeddings"] = tuple(noise(*cos.shape, seed=i).to(cos) for i in (1, 2))
    seen: list[Tensor] = []

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        seen.extend(each.clone() for each in (q, k, v))
        return noise(1, q.shape[2], q.shape[1], v.shape[3], seed=3).to(v), None

    if (got := fused.run(_arguments((x, *call.args[1:]), kwargs), attend)) is None:
        return False
    with attention_through(lambda call: attend(*call.args)):
        expected = call.module.forward(x, *call.args[1:], **kwargs)
    if not isinstance(expected, torch.Tensor) or len(seen) != 6:
        return False
    return all(map(backend.agrees, (got, *seen[:3]), (expected, *seen[3:])))
