"""What this machine can do at most, and what a workload asks of it."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.workloads import Workload
from rayresume.core.planning.shape import ModelShape
from rayresume.kernels.cpu import checks


class Limits(NamedTuple):
    bandwidth: float  # bytes a second
    flops: float

    def shares(self, shape: ModelShape, weight_bytes: float, workload: Workload, seconds: float) -> tuple[float, float]:
        """Of bandwidth and of FLOPs, counting only the matrices, read once for each step of the longest request."""
        body, new = sum(layer.active_parameters for layer in shape.layers), [new for _, new in workload]
        positions = sum(len(prompt) - 1 for prompt, _ in workload) + sum(new)
        read = max(new) * (body + shape.head_parameters) * weight_bytes
        operations = 2 * (body * positions + shape.head_parameters * sum(new))
        return read / seconds / self.bandwidth, operations / seconds / self.flops


def _best(work: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(once() for _ in range(repeats))


def measure() -> Limits:
    """The best of torch's kernels and ours, so that neither's weakness flatters a share."""
    large, square = torch.ones(1 << 17, 1024), torch.ones(1024, 1024)
    reads, products = [large.sum, lambda: large @ square[0]], [lambda: square @ square]
    if checks.obstacle() is None:
        from rayresume.kernels.cpu.linear import Arena, Panels

        packed, packed_square = Panels.pack(large, Arena(large.nbytes)), Panels.pack(square)
        reads.append(lambda: packed.linear(square[0]))
        products.append(lambda: packed_square.linear(square))
    return Limits(
        large.nbytes / min(_best(read, 8) for read in reads), 2 * 1024**3 / min(_best(each, 16) for each in products)
    )
