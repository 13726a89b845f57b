"""Which calls are watched, and which are worth saving. These choices change what is run again, never a result."""

import time
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rayresume.resumable.tensors import compact, is_ordinary

MIB = 2**20
# A record is worth saving up to this size, plus what could be written in the time that its call took.
ALWAYS_WORTH_BYTES = 16 * MIB
WRITE_BYTES_PER_SECOND = 50 * MIB

SMALL_BYTES = MIB  # the largest record that is saved for a quick call in a quick pass
SMALL_INPUT_ELEMENTS = 2**16  # A call is small if none of its inputs has more elements.
SMALL_CALLS = 2000  # This many small calls are watched however quick they are.
SMALL_MODEL_ELEMENTS = 2**22  # A model is small if it has no more parameters.
SHARE_OF_TIME = 0.002  # Any call is watched while watching has taken less than this share of the time.
QUICK_STEP_SECONDS = 0.5
SLOW_CALL_SECONDS = 2.0
SLOW_PASS_SECONDS = 10.0
LARGE_SHARE_OF_MODULES = 1 / 8  # A module is large if this share of the model's modules is inside it.


class RecordingPolicy:
    """A pass is an outermost call, and is always watched. So is every call in it, if `watch_all`.

    Otherwise few calls are watched in a quick pass: it has little work to lose, and watching would slow it down.
    """

    def __init__(self, model: nn.Module, paths: dict[int, str], watch_all: bool) -> None:
        self.spent = 0.0
        """Seconds spent on watching."""
        self._watch_all = watch_all
        sizes_so_far = accumulate(parameter.numel() for parameter in model.parameters() if not is_lazy(parameter))
        self._small_model = all(size <= SMALL_MODEL_ELEMENTS for size in sizes_so_far)
        self._small_calls = 0  # how much of `SMALL_CALLS` is used up
        self._began = False  # whether a pass has begun
        self._started = time.monotonic()
        self._pass_started = self._started
        self._slow: dict[type | int, bool] = {}  # whether the last call was slow, by class and by the module's id
        self._large = _large_modules(paths)  # A layer is whatever a large module calls.

    def follows_quick_pass(self) -> bool:
        """Whether the last pass began only just now, which makes short cuts worthwhile. Call it before `begin_pass`."""
        if self._watch_all or self._small_model:
            return False
        return time.monotonic() - self._pass_started < QUICK_STEP_SECONDS

    def begin_pass(self) -> None:
        self._pass_started = time.monotonic()
        if not self._small_model:
            # A large model's decoding steps have small inputs, but they are too many to look into. So its only small
            # calls that are watched are the layers of its first pass.
            self._small_calls = SMALL_CALLS if self._began else SMALL_CALLS // 2
        self._began = True

    def ran(self, module: nn.Module, seconds: float) -> None:
        """Note how long a call took."""
        is_slow = seconds >= SLOW_CALL_SECONDS
        self._slow[type(module)] = is_slow
        self._slow[id(module)] = is_slow

    def watches(self, module: nn.Module, caller: nn.Module, inputs: tuple[Any, ...]) -> bool:
        """Whether to watch a call inside a pass, which means reading its inputs before and after."""
        slow = self._was_slow(module)
        if self._watch_all or slow or self.spent < SHARE_OF_TIME * (time.monotonic() - self._started):
            return True
        is_layer = id(caller) in self._large
        if is_layer and (slow is None or self._in_slow_pass()):
            return True
        allowance = SMALL_CALLS if is_layer else SMALL_CALLS // 2  # Only layers get the second half.
        if self._small_calls >= allowance:
            return False
        for value in inputs:
            if isinstance(value, torch.Tensor) and value.numel() > SMALL_INPUT_ELEMENTS:
                return False
        self._small_calls += 1
        return True

    def is_quick_part(self, module: nn.Module) -> bool:
        """Whether the module is at most one layer, its class was quick last time, and this pass is quick so far."""
        return self._was_slow(module) is False and id(module) not in self._large and not self._in_slow_pass()

    def worth_saving(self, size: int, seconds: float, outermost: bool) -> bool:
        """A large record must be quicker to write than to compute, and its copies must fit in memory."""
        if not (self._watch_all or outermost or seconds >= SLOW_CALL_SECONDS or self._in_slow_pass()):
            return size <= SMALL_BYTES
        if size <= ALWAYS_WORTH_BYTES:
            return True
        quick_to_write = size <= ALWAYS_WORTH_BYTES + seconds * WRITE_BYTES_PER_SECOND
        return quick_to_write and 4 * size < psutil.virtual_memory().available

    def _was_slow(self, module: nn.Module) -> bool | None:
        """Whether the last call of this module, or of its class, was slow. None if nothing of its class has run yet.

        The module's own last call counts too, because an offloaded layer may be far slower than the one before it.
        """
        return self._slow.get(id(module)) or self._slow.get(type(module))

    def _in_slow_pass(self) -> bool:
        return time.monotonic() - self._pass_started >= SLOW_PASS_SECONDS


def _large_modules(paths: dict[int, str]) -> set[int]:
    """The ids of the model and of its large modules. `paths` has each module's path by its id."""
    num_inside: Counter[str] = Counter()
    for path in reversed(paths.values()):  # Parts come before their parents.
        parent = path.rpartition(".")[0]
        num_inside[parent] += num_inside[path] + 1
    least = LARGE_SHARE_OF_MODULES * len(paths)
    return {module_id for module_id, path in paths.items() if not path or num_inside[path] >= least}


def bytes_in(value: Any) -> int:
    """The size of a tensor, or of the tensors directly in a tuple or a dict."""
    items: Iterable[Any]
    if isinstance(value, dict):
        items = value.values()
    elif isinstance(value, tuple):
        items = value
    else:
        items = [value]
    return sum(compact(item).nbytes for item in items if isinstance(item, torch.Tensor) and is_ordinary(item))
