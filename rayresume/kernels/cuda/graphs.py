"""CUDA graphs: a function's kernel launches are captured once, and then replayed with one call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class GraphPool:
    """Graphs that share their scratch memory. So one graph's results must be read before the next is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None
        self._stream: Any = None
        # Every graph is kept, because dropping one would free a workspace that the others use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        """Return a function that replays `function`. Each replay fills and returns the same tensors.

        On a GPU, this also runs `function` once for real. A CPU has no graphs, so there a replay just calls it.
        """
        if self._device.type != "cuda":
            return function
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(self._device)
        current = torch.cuda.current_stream(self._device)
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                function()  # This compiles the kernels and makes this stream's workspaces. A capture can't do that.
                self._stream.synchronize()
                torch.cuda.empty_cache()  # The allocator can't free its cache during a capture.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    result = function()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self._stream)

        def replay() -> T:
            graph.replay()
            return result

        return replay
