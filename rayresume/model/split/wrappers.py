"""A text model's modules have other paths inside a multimodal model that wraps it."""

from collections.abc import Iterator
from itertools import dropwhile

from torch import nn

from rayresume.model.split.architecture import TOWERS

WRAPPERS = ("model", "language_model", "text_model")  # the attributes that lead to the text model's own modules


def paths_in_wrappers(path: str) -> list[str]:
    """The paths that transformers' multimodal classes may have for the text model's module at `path`."""
    if not path.startswith("model."):  # The head is outside the inner model.
        return [path, f"language_model.{path}"]
    inner = path.removeprefix("model.")
    return [f"model.language_model.{inner}", f"language_model.model.{inner}", f"model.text_model.{inner}"]


def own_path(model: nn.Module, path: str) -> str:
    """Translate `path`, which comes from a model that is wrapped in another way, to a path in `model`.

    If there is no such path, or more than one, `path` is returned as it is.
    """
    inner = _unwrapped(path)
    first_name = inner.partition(".")[0]
    candidates = []
    for prefix, holder in _holders(model, ""):
        if first_name in dict(holder.named_children()):
            candidates.append(prefix + inner)
    return candidates[0] if len(candidates) == 1 else path


def is_in_tower(path: str) -> bool:
    """Whether `path` leads into a part of a multimodal model that text doesn't pass through."""
    first_name = _unwrapped(path).partition(".")[0]
    return bool(TOWERS.search(first_name)) or first_name == "multi_modal_projector"


def _unwrapped(path: str) -> str:
    """`path` without the wrappers at its start."""
    return ".".join(dropwhile(lambda name: name in WRAPPERS, path.split(".")))


def _holders(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """`module` and the wrappers inside it, each with the prefix of its children's paths."""
    yield prefix, module
    for name, child in module.named_children():
        if name in WRAPPERS:
            yield from _holders(child, f"{prefix}{name}.")
