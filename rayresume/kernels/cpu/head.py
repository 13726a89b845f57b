"""A speculator's head as bare kernel calls. Its matrices are small, and torch's dispatch would take longer."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from rayresume.kernels.cpu.layer import Linear
from rayresume.kernels.cpu.rows import activate, add
from rayresume.kernels.rows import SILU


class CpuHead:
    def __init__(self, embedding: Linear, blocks: Sequence[Linear], output: Linear) -> None:
        self._embedding, self._blocks, self._output = embedding, blocks, output

    def __call__(self, hidden: torch.Tensor, embedded: torch.Tensor) -> NDArray[np.intp]:
        """Take `hidden` through the head in place, and return each row's best output. Both are contiguous float32."""
        (rows, width), threads, output = hidden.shape, torch.get_num_threads(), self._output.panels
        scratch = np.empty(rows * max(output.padded, self._embedding.panels.padded), np.float32)
        state, update = (hidden.data_ptr(), 4 * width), (scratch.ctypes.data, 4 * self._embedding.panels.padded)

        def linear(layer: Linear, x: int) -> None:
            layer.panels.multiply(x, rows, layer.bias.data_ptr(), update[0], threads)

        linear(self._embedding, embedded.data_ptr())
        add(state, update, state, rows, width)
        for block in self._blocks:
            linear(block, state[0])
            activate(SILU, update, (0, 0), update, rows, width, 1)
            add(state, update, state, rows, width)
        linear(self._output, state[0])
        return scratch[: rows * output.padded].reshape(rows, -1)[:, : output.width].argmax(1)
