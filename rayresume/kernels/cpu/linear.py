# mypy: allow-untyped-defs
"""Float32 linear layers over weights that stay in the 16 or 32 bits they came in."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numba.core import types

from rayresume.kernels.cpu import packing as cpu_packing
from rayresume.kernels.cpu.native import entry_of, inner, kernel
from rayresume.kernels.cpu.product import BFLOAT16, FLOAT16, FLOAT32, PANELS, ROWS, product
from rayresume.kernels.cpu.simd import LANES, int64s
from rayresume.kernels.cpu.thread_pool import bind, parallel, share

FORMS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
DEPTH_BLOCK = 2048
X_BLOCK = 48 * 1024  # floats of input that stay in the L2 cache while the panels go by
SMALL = 1 << 15  # multiply-adds that are not worth a second thread
AHEAD = 4096  # bytes to prefetch ahead by, to hide the wait for memory
HUGE_PAGE = 2 << 20
SLAB = 8 << 20  # bytes of a weight that are held twice while it is packed
SIGNATURE = (types.int64,) * 6  # of every linear kernel: its `matrix`, x, rows, bias, y, threads


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


@inner
def _multiply(part, parts, job):
    x, rows, depth, w, form, panels, bias, y = job
    step, stride = LANES * (4 if form == FLOAT32 else 2), 4 * LANES * panels
    unit = PANELS[ROWS] if rows > ROWS else 1  # a panel that is left over from whole tiles runs at half the speed
    low, high = share((panels + unit - 1) // unit, part, parts)
    low, high = low * unit, min(high * unit, panels)
    blocks = 1 if rows <= ROWS else (depth + DEPTH_BLOCK - 1) // DEPTH_BLOCK
    slabs = (rows * (depth // blocks) + X_BLOCK - 1) // X_BLOCK
    slab = ((rows + slabs - 1) // slabs + ROWS - 1) // ROWS * ROWS
    for row in range(0, rows, slab):
        count = min(slab, rows - row)
        out = y + row * stride + 4 * LANES * low
        for block in range(blocks):
            begin, end = share(depth, block, blocks)
            weights = w + (low * depth + begin) * step
            product(
                form,
                count,
                high - low,
                end - begin,
                (x + 4 * (row * depth + begin), 4 * depth),
                (weights, step, depth * step),
                (out, stride) if block else (bias + 4 * LANES * low, 0),
                (out, stride),
                depth * step if count > ROWS else AHEAD,  # for many rows, the next panel
            )


@kernel
def _linear(matrix, x, rows, bias, y, threads):
    depth, w, form, panels = int64s(matrix)[0], int64s(matrix)[1], int64s(matrix)[2], int64s(matrix)[3]
    if rows:
        threads = 1 if rows * depth * panels * LANES < SMALL else threads
        # Few rows wait on memory, which long runs of it suit. For many, more parts even out the threads.
        parts = min(panels, threads * (4 if rows > ROWS and threads > 1 else 1))
        parallel(bind(_multiply, (x, rows, depth, w, form, panels, bias, y)), parts, threads)


def _discard(tensor: torch.Tensor) -> None:
    """Its rows, and whatever lies between them."""
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    size = (
        max(0, ((len(tensor) - 1) * tensor.stride(0) + tensor.shape[1]) * tensor.itemsize - skipped)
        // mmap.PAGESIZE
        * mmap.PAGESIZE
    )
    ctypes.CDLL(None).madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class Arena:
    """Zeroed memory that weights are packed into one after the other, in the order that a step reads them."""

    def __init__(self, size: int) -> None:
        memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # huge pages are a gain, where there are any
            memory.madvise(mmap.MADV_HUGEPAGE)
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        self._left = whole[-whole.data_ptr() % HUGE_PAGE :]

    def take(self, size: int) -> torch.Tensor:
        taken, self._left = self._left.split([size, len(self._left) - size])
        return taken


class Panels:
    """A `[width, depth]` matrix, packed for the linear kernel."""

    def __init__(self, data: torch.Tensor, dtype: torch.dtype, width: int, depth: int) -> None:
        self.data, self.dtype, self.width, self.depth = data, dtype, width, depth
        self.padded = padded(width)
        self._zeros = torch.zeros(self.padded, dtype=torch.float32)
        self._form = FORMS[dtype]
        self._kernel, self._fields = _linear, np.array([depth, data.data_ptr(), self._form, self.padded // LANES])

    @property
    def entry(self) -> int:
        return entry_of(self._kernel, SIGNATURE)

    @cached_property
    def matrix(self) -> int:
        """The address of what its kernel needs to know."""
        return self._fields.ctypes.data

    @staticmethod
    def size_of(weight: torch.Tensor) -> int:
        return padded(weight.shape[0]) * weight.shape[1] * weight.itemsize

    @classmethod
    def pack(cls, weight: torch.Tensor, arena: Arena | None = None, consume: bool = False) -> "Panels":
        """With `consume`, a large `weight` is given back to the system as it is read, and its values are lost."""
        size = cls.size_of(weight)
        data = arena.take(size) if arena else torch.zeros(size, dtype=torch.uint8)
        form, threads = FORMS[weight.dtype], torch.get_num_threads()
        row = weight.shape[1] * weight.itemsize
        consume = consume and size > 2 * SLAB and weight.stride(1) == 1
        step = padded(-(-SLAB // row) if consume else len(weight))
        for begin in range(0, len(weight), step):
            slab = weight[begin : begin + step]
            cpu_packing.pack(slab.data_ptr(), *slab.shape, *slab.stride(), form, data.data_ptr() + begin * row, threads)
            if consume:
                _discard(slab)
        return cls(data, weight.dtype, *weight.shape)

    def followed_by(self, others: Sequence["Panels"]) -> "Panels | None":
        """All, each with its padding, as one matrix and with no copy. None unless they lie end to end."""
        end = self.data.data_ptr() + len(self.data)
        for other in others:
            if (type(other), other.dtype, other.depth, other.data.data_ptr()) != (Panels, self.dtype, self.depth, end):
                return None
            end += len(other.data)
        data = self.data.as_strided((end - self.data.data_ptr(),), (1,))
        return Panels(data, self.dtype, sum(part.padded for part in (self, *others)), self.depth)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        *lead, depth = x.shape
        if depth != self.depth or not x.is_cpu or (bias is not None and bias.shape != (self.width,)):
            raise ValueError(f"{tuple(x.shape)} on {x.device} does not fit a [{self.width}, {self.depth}] weight")
        x, y = x.float().contiguous(), torch.empty(*lead, self.padded, dtype=torch.float32)
        bias, rows = self._zeros if bias is None else self.pad(bias), x.numel() // depth
        self.multiply(x.data_ptr(), rows, bias.data_ptr(), y.data_ptr(), torch.get_num_threads())
        return y if self.padded == self.width else y[..., : self.width].contiguous()

    def multiply(self, x: int, rows: int, bias: int, y: int, threads: int) -> None:
        """By address, with no checks. `bias` and the rows of `y` are padded."""
        self._kernel(self.matrix, x, rows, bias, y, threads)

    def pad(self, bias: torch.Tensor) -> torch.Tensor:
        bias = bias.float().contiguous()
        return bias if self.padded == self.width else torch.nn.functional.pad(bias, (0, self.padded - self.width))

    def rows(self, index: torch.Tensor) -> torch.Tensor:
        """`weight[index]` as float32, so that a tied embedding needs no copy of its own."""
        index, rows = index.long().contiguous(), torch.empty(*index.shape, self.depth, dtype=self.dtype)
        matrix = self.data.data_ptr(), self._form, self.width, self.depth
        if not index.is_cpu or not cpu_packing.gather(*matrix, index.data_ptr(), index.numel(), rows.data_ptr()):
            raise IndexError(f"an index is out of range for {self.width} rows")
        return rows.float()
