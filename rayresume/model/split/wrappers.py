"""A text model's modules have other paths inside a multimodal model that wraps it."""

from collections.abc import Iterator
from itertools import dropwhile

from torch import nn

from rayresume.model.split.architecture import TOWERS

WRAPPERS = ("model", "language_model", "text_model")  # the attributes that lead to the text model's own modules


def paths_in_wrappers(path: str) -> list[str]:
    """Where transformers' multimodal classes have the text model's module at `path`."""
    if not path.startswith("model."):  # the head
        return [path, f"language_model.{path}"]
    inner = path.removeprefix("model.")
    return [f"model.language_model.{inner}", f"language_model.model.{inner}", f"model.text_model.{inner}"]


def own_path(model: nn.Module, path: str) -> str:
    """The path in `model` of what is at `path` in a model that is wrapped in another way. Failing that, `path`."""
    inner = _unwrapped(path)
    first = inner.partition(".")[0]
    found = [prefix + inner for prefix, holder in _holders(model, "") if first in dict(holder.named_children())]
    return found[0] if len(found) == 1 else path


def is_in_tower(path: str) -> bool:
    """Whether it leads into a part of a multimodal model that text doesn't pass through."""
    first = _unwrapped(path).partition(".")[0]
    return bool(TOWERS.search(first)) or first == "multi_modal_projector"


def _unwrapped(path: str) -> str:
    return ".".join(dropwhile(WRAPPERS.__contains__, path.split(".")))


def _holders(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in module.named_children():
        if name in WRAPPERS:
            yield from _holders(child, f"{prefix}{name}.")
