"""Takes out of a model whatever a stage doesn't own, and leaves its forward runnable."""

from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
SMALL = 1 << 12  # a placeholder of fewer values has real memory, as some buffers are written to


class MissingModule(nn.Module):
    """Stands in for a module whose weights stay unloaded. Nothing that walks the model sees what is inside."""

    def __init__(self, original: nn.Module, call: Callable[..., Any] | None = None) -> None:
        super().__init__()
        vars(self).update(original=original.eval(), call=call or original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["original"], name)  # a model's loop reads such things as `attention_type`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def named_tensors(module: nn.Module, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, tied ones under each of their names."""
    return chain(module.named_parameters(prefix, recurse, False), module.named_buffers(prefix, recurse, False))


def prune(model: nn.Module, needed: Collection[str], runnable: Collection[str]) -> None:
    """Put outside each module that has tensors, but none that is `needed`, and leads to no `runnable` path."""
    paths = {name.rsplit(".", up)[0] for name in chain(needed, runnable) for up in range(name.count(".") + 1)}

    def visit(module: nn.Module, prefix: str) -> None:
        for name, child in children(module):
            if prefix + name in paths or isinstance(child, CONTAINERS):
                visit(child, f"{prefix}{name}.")
            elif next(named_tensors(child), None):
                setattr(module, name, MissingModule(child))

    visit(model, "")


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_children` would skip a module's second name."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def fill_with_dummies(
    module: nn.Module, value: float, dtype: torch.dtype, device: torch.device | str, but: Any = ()
) -> None:
    """Give all of a module's tensors one value and next to no memory, except inside the modules in `but`."""
    module = module.original if isinstance(module, MissingModule) else module
    vars(module).pop("forward", None)  # a tensor-parallel one would expect a shard
    for name, tensor in list(named_tensors(module, recurse=False)):
        if tensor.is_floating_point():
            filled = torch.full((), value, dtype=dtype, device=device)
        else:  # an index must be in range, and anything else may be a divisor
            filled = torch.full((), int(not name.endswith("ids")), dtype=tensor.dtype, device=device)
        filled = filled.expand(tensor.shape).clone() if tensor.numel() < SMALL else filled.expand(tensor.shape)
        setattr(module, name, nn.Parameter(filled, False) if isinstance(tensor, nn.Parameter) else filled)
    for child in module.children():
        if child not in but:
            fill_with_dummies(child, value, dtype, device, but)
