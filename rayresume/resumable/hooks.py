"""A skipped call fires no hooks, so a module with a hook that is not known here runs again."""

from types import FunctionType
from typing import Any

# These only write to the module or to a context variable, and snapshots cover both.
KNOWN_MODULES: tuple[str, ...] = (
    "torch.nn.utils.prune",
    "torch.nn.utils.weight_norm",
    "transformers.utils.output_capturing",
)


def is_known(hook: Any) -> bool:
    # A function's own `__module__` may be copied from one that it wraps.
    module = hook.__globals__.get("__name__") if isinstance(hook, FunctionType) else type(hook).__module__
    return module in KNOWN_MODULES
