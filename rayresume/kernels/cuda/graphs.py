"""Capturing a function's launches, to replay them with one call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class GraphPool:
    """Graphs that share their scratch memory. So one's results must be read before the next is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None
        self._stream: Any = None
        self._graphs: list[torch.cuda.CUDAGraph] = []  # dropping one would free a workspace that the others use

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        """Also runs `function` for real. A CPU has no graphs, so there a replay just runs it again."""
        if self._device.type != "cuda":
            return function
        if self._pool is None:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        current, graph = torch.cuda.current_stream(self._device), torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                function()  # compiles the kernels and makes this stream's workspaces, which a capture can't
                self._stream.synchronize()
                torch.cuda.empty_cache()  # which the allocator can't do during a capture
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
