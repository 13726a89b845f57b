"""What a CUDA graph would hold: a function's torch operations and Triton launches, on the memory that they used."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

# These give the host a value, or have a result whose shape depends on one.
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__index__", "__float__", "equal", "allclose"}
DATA_DEPENDENT = {"nonzero", "masked_select", "unique", "bincount", "one_hot", "histc"}


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Recording:
    def __init__(self):
        self.launches, self.waits = [], []  # (name, repeat), and names
        self.in_kernel = False

    def replay(self):
        for _, repeat in self.launches:
            repeat()


class _Operations(TorchDispatchMode):
    def __init__(self, recording):
        super().__init__()
        self.recording = recording

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__.partition(".")[0]
        given = {each.untyped_storage().data_ptr() for each in _tensors(args, kwargs)}
        made = [each for each in _tensors(result) if each.untyped_storage().data_ptr() not in given]
        if function._schema.is_mutable or (made and "empty" not in name):

            def repeat():
                again = function(*args, **(kwargs or {}))
                for old, new in zip(made, _tensors(again), strict=False):
                    old.copy_(new)

            self.recording.launches.append((name, repeat))
        return result


class _Waits(TorchFunctionMode):
    def __init__(self, recording):
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        by_mask = "item__" in name and any(each.dtype is torch.bool for each in _tensors(args[1]))
        is_nonzero = name == "where" and len(args) == 1
        if not self.recording.in_kernel and (name in READS | DATA_DEPENDENT or by_mask or is_nonzero):
            self.recording.waits.append(name)
        return function(*args, **(kwargs or {}))


@contextmanager
def recorded():
    recording = Recording()

    def launch(run):
        def noting(kernel, *args, **kwargs):
            recording.launches.append((kernel.fn.__name__, lambda: run(kernel, *args, **kwargs)))
            with _disable_current_modes(), mock.patch.object(recording, "in_kernel", True):
                return run(kernel, *args, **kwargs)

        return noting

    with ExitStack() as stack:
        for kind in (InterpretedFunction, JITFunction):
            stack.enter_context(mock.patch.object(kind, "run", launch(kind.run)))
        stack.enter_context(_Waits(recording))
        stack.enter_context(_Operations(recording))
        yield recording


def capture(_, function):
    """Stands in for `GraphPool.capture`. Like a real graph, its replay runs none of the function's Python."""
    with recorded() as recording, mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
        result = function()
    if recording.waits:
        raise RuntimeError(f"{recording.waits[0]} waits for the device during a capture")
    return lambda: (recording.replay(), result)[1]
