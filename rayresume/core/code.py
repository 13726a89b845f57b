"""Users' code on its way to a stage. If it can't be loaded there, its request is set aside, and the others go on."""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from rayresume.core.options import Options

CODE = ("logits_processor", "stopping_criteria")


class PickledCallable:
    """A pickled callable, which unpickles as that callable."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _load(self._pickled)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._pickled,)


class _InTransit(PickledCallable):
    def __reduce__(self) -> tuple[Any, ...]:
        return PickledCallable, (self._pickled,)


def sealed(options: Options) -> Options:
    """Options whose code stays pickled for one more hop, through an engine that has no use for it."""
    code = {name: tuple(_InTransit(each._pickled) for each in getattr(options, name)) for name in CODE}
    return options.model_copy(update=code) if any(code.values()) else options


def _load(pickled: bytes) -> Callable[..., Any]:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        reason = f"it can't be loaded on the stage's node: {error!r}"

    def fail(*_: Any, **__: Any) -> NoReturn:
        raise ImportError(reason)

    return fail
