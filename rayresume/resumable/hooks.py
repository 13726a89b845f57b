"""A skipped call fires no hooks, so a module with a hook that is not known here runs again."""

from types import FunctionType
from typing import Any

from rayresume.resumable.code import module_of

# The hooks in these Python modules only write to their torch module or to a context variable. Snapshots cover both.
KNOWN_MODULES: tuple[str, ...] = (
    "torch.nn.utils.prune",
    "torch.nn.utils.weight_norm",
    "transformers.utils.output_capturing",
)


def is_known(hook: Any) -> bool:
    definition = hook if isinstance(hook, FunctionType) else type(hook)
    return module_of(definition) in KNOWN_MODULES
