"""A speculator's head as bare kernel calls. Its matrices are so small that torch's dispatch would cost more."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from rayresume.kernels.cpu.layer import Linear
from rayresume.kernels.cpu.rowwise import activate, add
from rayresume.kernels.rowwise import SILU


class CpuHead:
    """Adds `embedding(embedded)` to the hidden state, then `silu(block(hidden))` for each block, then runs `output`."""

    def __init__(self, embedding: Linear, blocks: Sequence[Linear], output: Linear) -> None:
        self._embedding = embedding
        self._blocks = blocks
        self._output = output

    def __call__(self, hidden: torch.Tensor, embedded: torch.Tensor) -> NDArray[np.intp]:
        """Update `hidden` in place, and return each row's best output. Both inputs are contiguous float32."""
        rows, width = hidden.shape
        threads = torch.get_num_threads()
        output = self._output.panels
        padded_width = self._embedding.panels.padded
        scratch = np.empty(rows * max(output.padded, padded_width), np.float32)
        hidden_at = hidden.data_ptr()
        scratch_at = scratch.ctypes.data
        state = (hidden_at, 4 * width)
        update = (scratch_at, 4 * padded_width)

        def linear_into_scratch(layer: Linear, x: int) -> None:
            layer.panels.multiply(x, rows, layer.bias.data_ptr(), scratch_at, threads)

        linear_into_scratch(self._embedding, embedded.data_ptr())
        add(state, update, state, rows, width, 1)
        for block in self._blocks:
            linear_into_scratch(block, hidden_at)
            activate(SILU, update, (0, 0), update, rows, width, 1)
            add(state, update, state, rows, width, 1)
        linear_into_scratch(self._output, hidden_at)
        logits = scratch[: rows * output.padded].reshape(rows, -1)
        return logits[:, : output.width].argmax(1)
