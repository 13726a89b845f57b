"""LLM inference on machines that fail: kill anything, at any time, and the answer does not change."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from rayresume.errors import RayResumeError

if _TYPE_CHECKING:
    from rayresume.api.pipeline import Pipeline, generate
    from rayresume.core.request import Chunk, Request, Result
    from rayresume.journal.view import open_run
    from rayresume.resuming import resumable

__all__ = ["Chunk", "Pipeline", "RayResumeError", "Request", "Result", "generate", "open_run", "resumable"]

# Each name loads its room when first used, so that importing the package loads neither torch nor Ray.
_HOMES = {
    "Chunk": "core.request",
    "Pipeline": "api.pipeline",
    "Request": "core.request",
    "Result": "core.request",
    "generate": "api.pipeline",
    "open_run": "journal.view",
    "resumable": "resuming",
}


def __getattr__(name: str) -> object:
    if name == "chaos":
        return _import_module("rayresume.chaos")
    if name in _HOMES:
        return getattr(_import_module(f"rayresume.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'rayresume' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "chaos"]
