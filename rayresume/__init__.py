"""LLM inference on machines that fail: kill anything, at any time, and the answer does not change."""

import sys as _sys
from importlib import import_module as _import_module
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING

from rayresume.errors import RayResumeError

if _TYPE_CHECKING:
    from rayresume.core.request import Chunk, Request, Result
    from rayresume.entrypoints.pipeline import Pipeline, generate
    from rayresume.journal.view import open_run
    from rayresume.resumable.block import resumable

__all__ = ["Chunk", "Pipeline", "RayResumeError", "Request", "Result", "generate", "open_run", "resumable"]

# Each name imports its module when first used, so that importing the package loads neither torch nor Ray.
_HOMES = {
    "Chunk": "core.request",
    "Pipeline": "entrypoints.pipeline",
    "Request": "core.request",
    "Result": "core.request",
    "generate": "entrypoints.pipeline",
    "open_run": "journal.view",
    "resumable": "resumable.block",
}


def __getattr__(name: str) -> object:
    if name == "chaos":
        return _import_module("rayresume.chaos")
    if name in _HOMES:
        return getattr(_import_module(f"rayresume.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'rayresume' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "chaos"]


class _Package(_ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the folder `resumable` would put that module in the place of the function.
        if not (name in _HOMES and isinstance(value, _ModuleType)):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[object, ...]:
        """By name, as Ray pickles a plain module that a task's function uses."""
        return _import_module, (self.__name__,)


_sys.modules[__name__].__class__ = _Package
