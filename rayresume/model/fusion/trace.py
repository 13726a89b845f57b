"""Watches one forward pass: which modules run, with what, and which torch operations the model's own code calls."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Arguments = dict[Any, Any]  # a call's arguments: the positional ones by number, and the others by name


def by_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return dict(enumerate(args), **kwargs)


class Operation(NamedTuple):
    """A call of a torch function or a tensor's method."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        """The same for `x * y`, `x.mul_(y)` and `torch.mul(x, y)`."""
        name = self.function.__name__
        if name.startswith(("__r", "__i")) and name[3:-2] in ("add", "sub", "mul", "div", "truediv", "matmul"):
            return name[3:-2]
        return name.strip("_")

    @property
    def is_over_last_dimension(self) -> bool:
        """Whether a sum, a mean or a softmax runs along the last dimension."""
        dimension = self.args[1] if len(self.args) > 1 else self.kwargs.get("dim")
        return dimension in (-1, self.args[0].ndim - 1)


class Attention(NamedTuple):
    """A call of a registered attention function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class ModuleCall:
    """A call of a module, with all that happened inside it."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    steps: list["ModuleCall | Attention | Operation"] = field(default_factory=list)
    result: Any = None  # stays None if the call raised

    def calls(self) -> Iterator["ModuleCall"]:
        """This call, and all within it."""
        yield self
        for step in self.steps:
            if isinstance(step, ModuleCall):
                yield from step.calls()


@contextmanager
def attention_through(handler: Callable[[Attention], Any]) -> Iterator[None]:
    """Hand every call of a registered attention function to `handler` instead."""

    def divert(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: handler(Attention(function, args, kwargs))

    functions = dict(ALL_ATTENTION_FUNCTIONS)
    ALL_ATTENTION_FUNCTIONS.update({name: divert(function) for name, function in functions.items()})
    try:
        yield
    finally:
        for name, function in functions.items():
            del ALL_ATTENTION_FUNCTIONS[name]  # removes the override, so that the registered function shows again
            if ALL_ATTENTION_FUNCTIONS.get(name) is not function:
                ALL_ATTENTION_FUNCTIONS[name] = function


class _Recorder(TorchFunctionMode):
    def __init__(self, stack: list[ModuleCall]) -> None:
        super().__init__()
        self.stack = stack

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__ != "__get__" and not _ours(sys._getframe(1)):
            self.stack[-1].steps.append(Operation(function, args, kwargs or {}, result))
        return result


def _ours(frame: FrameType | None) -> bool:
    """Whether this package or its Triton kernels made the call, rather than a module or a model's code."""
    while frame:
        caller = frame.f_globals.get("__name__", "")
        if caller.startswith("torch.nn.modules."):
            return False
        if not caller.startswith("torch."):
            return caller.startswith(("rayresume.", "triton."))
        frame = frame.f_back
    return False


def trace(model: nn.Module, probe: Callable[[], object]) -> ModuleCall:
    """Run `probe`, and return a made-up call that has everything that `model` did as its steps."""
    root = ModuleCall(nn.Module(), (), {})
    stack = [root]

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        call = ModuleCall(module, args, dict(kwargs))
        stack[-1].steps.append(call)
        stack.append(call)

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        if stack[-1].module is module:  # an earlier hook may have raised before `enter`
            stack.pop().result = result

    def attend(call: Attention) -> Any:
        stack[-1].steps.append(call)
        stack.append(ModuleCall(root.module, (), {}))  # what happens inside is not the model's doing
        try:
            return call.function(*call.args, **call.kwargs)
        finally:
            stack.pop()

    with ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(leave, always_call=True))
        with attention_through(attend), _Recorder(stack):
            probe()
    return root
