"""Users' code on its way to a stage.

The code travels as pickled bytes inside a message, and is loaded only on the stage. If it can't be loaded there, the
rest of the message is still read. Its own request is set aside, and the other requests go on.
"""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn

from rayresume.core.options import Options

CODE = ("logits_processor", "stopping_criteria")  # the options that hold code


class PickledCallable:
    """Holds a pickled callable. When this object is sent to another process, it arrives as the callable itself."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _load(self._pickled)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._pickled,)


class _InTransit(PickledCallable):
    """When this object is sent to another process, it arrives as a `PickledCallable`, with its code not loaded."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledCallable, (self._pickled,)


def sealed(options: Options) -> Options:
    """Options whose code stays pickled for one more hop, through an engine that has no use for it."""
    code = {}
    for name in CODE:
        functions = getattr(options, name)
        code[name] = tuple(_InTransit(function._pickled) for function in functions)
    if not any(code.values()):
        return options
    return options.model_copy(update=code)


def _load(pickled: bytes) -> Callable[..., Any]:
    """Unpickle a callable. If that fails, return one that raises ImportError when it is called."""
    try:
        return pickle.loads(pickled)
    except Exception as error:
        reason = f"it can't be loaded on the stage's node: {error!r}"

    def fail(*_: Any, **__: Any) -> NoReturn:
        raise ImportError(reason)

    return fail
