"""Which calls are watched, and which are worth saving. These choices change what is run again, never a result."""

import time
from collections import Counter
from itertools import accumulate
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rayresume.resumable.tensors import compact, is_ordinary

MIB = 2**20
ALWAYS_WORTH_BYTES = 16 * MIB
WRITE_BYTES_PER_SECOND = 50 * MIB

SMALL_BYTES = MIB
SMALL_INPUT_ELEMENTS = 2**16
SMALL_CALLS = 2000
SMALL_MODEL_ELEMENTS = 2**22
SHARE_OF_TIME = 0.002
QUICK_STEP_SECONDS = 0.5
SLOW_CALL_SECONDS = 2.0
SLOW_PASS_SECONDS = 10.0
LARGE_SHARE_OF_MODULES = 1 / 8


class RecordingPolicy:
    """A pass is an outermost call, and is always watched. So is every call in it, if `watch_all`.

    Otherwise few calls are watched in a quick pass: it has little work to lose, and watching would slow it down.
    """

    def __init__(self, model: nn.Module, paths: dict[int, str], watch_all: bool) -> None:
        self.spent = 0.0
        """Seconds spent on watching."""
        self._watch_all = watch_all
        sizes_so_far = accumulate(each.numel() for each in model.parameters() if not is_lazy(each))
        self._small_model = all(size <= SMALL_MODEL_ELEMENTS for size in sizes_so_far)
        self._small_calls = 0
        self._began = False
        self._started = self._pass_started = time.monotonic()
        self._slow: dict[type | int, bool] = {}  # The last call of each class, and of each module by its id.
        # A layer is whatever a large module calls.
        sizes: Counter[str] = Counter()
        for path in reversed(paths.values()):  # Parts before their parents.
            sizes[path.rpartition(".")[0]] += sizes[path] + 1
        least = LARGE_SHARE_OF_MODULES * len(paths)
        self._large = {key for key, path in paths.items() if not path or sizes[path] >= least}

    def follows_quick_pass(self) -> bool:
        """Call it before `begin_pass`. Only where passes follow each other quickly are short cuts worth taking."""
        return not (self._watch_all or self._small_model) and time.monotonic() - self._pass_started < QUICK_STEP_SECONDS

    def begin_pass(self) -> None:
        self._pass_started = time.monotonic()
        if not self._small_model:  # Its decoding steps have small inputs, but are too many to look into.
            self._small_calls = SMALL_CALLS if self._began else SMALL_CALLS // 2
        self._began = True

    def ran(self, module: nn.Module, seconds: float) -> None:
        self._slow[type(module)] = self._slow[id(module)] = seconds >= SLOW_CALL_SECONDS

    def watches(self, module: nn.Module, caller: nn.Module, inputs: tuple[Any, ...]) -> bool:
        """Watching a call means reading its inputs before and after."""
        slow = self._was_slow(module)
        if self._watch_all or slow or self.spent < SHARE_OF_TIME * (time.monotonic() - self._started):
            return True
        is_layer = id(caller) in self._large
        if is_layer and (slow is None or self._in_slow_pass()):
            return True
        if self._small_calls >= (SMALL_CALLS if is_layer else SMALL_CALLS // 2):  # Layers get the second half.
            return False
        for each in inputs:
            if isinstance(each, torch.Tensor) and each.numel() > SMALL_INPUT_ELEMENTS:
                return False
        self._small_calls += 1
        return True

    def is_quick_part(self, module: nn.Module) -> bool:
        """Whether it is at most one layer, its class was quick last time, and this pass is quick so far."""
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
        """None if nothing of its class has run yet. An offloaded layer may be far slower than the one before it."""
        return self._slow.get(id(module)) or self._slow.get(type(module))

    def _in_slow_pass(self) -> bool:
        return time.monotonic() - self._pass_started >= SLOW_PASS_SECONDS


def bytes_in(value: Any) -> int:
    """Of a tensor, or of those directly in a tuple or a dict."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
    return sum(compact(item).nbytes for item in items if isinstance(item, torch.Tensor) and is_ordinary(item))
