"""Runs all of a stage's layers in one kernel call. That does for a CPU what a CUDA graph does for a GPU."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from rayresume.kernels.backend import Angles, FusedLayer
from rayresume.kernels.cpu.attention import kernel_options
from rayresume.kernels.cpu.layer import CpuLayer, CpuLayers, CpuMlp
from rayresume.kernels.paged import AttentionLayer, StepMetadata

# With more rows, Python's share of the time is next to nothing. And one long call would show no progress, so the
# stage could pass for stuck.
MOST_ROWS = 64


class CpuStack:
    def __init__(self, layers: Sequence[FusedLayer], attention: Sequence[AttentionLayer]) -> None:
        self._attention = attention  # keeps alive the tensors whose addresses the kernel has
        self._pool_sizes = {(layer.is_windowed, layer.pool.num_blocks) for layer in attention}
        self._run = CpuLayers(
            cast(Sequence[CpuLayer], layers),
            [_cache_record(layer) for layer in attention],
            [layer.is_windowed for layer in attention],
        )

    def takes(self, metadata: StepMetadata) -> bool:
        if metadata.full.size > MOST_ROWS:
            return False
        # The kernel checks nothing. A step with a block outside its pool goes layer by layer, which raises the error.
        return all(metadata.of_layer(windowed).blocks_needed <= blocks for windowed, blocks in self._pool_sizes)

    def __call__(self, x: Tensor, angles: Sequence[Angles], metadata: StepMetadata) -> Tensor:
        return self._run(x, angles, (metadata.full.addresses, metadata.of_layer(is_windowed=True).addresses))


def are_dense(layers: Sequence[FusedLayer]) -> bool:
    """A mixture's router is the model's own code, so such a layer can't be part of one call."""
    return all(isinstance(cast(CpuLayer, layer).mlp, CpuMlp) for layer in layers)


def _cache_record(layer: AttentionLayer) -> tuple[float, ...]:
    """The fields of `CACHE` in `layer.py` that follow its entry point."""
    pool = layer.pool
    return pool.keys.data_ptr(), pool.values.data_ptr(), pool.keys.itemsize, *kernel_options(layer.options)
