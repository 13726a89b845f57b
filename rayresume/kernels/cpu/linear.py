# mypy: allow-untyped-defs
"""Linear layers, `y = x @ weight.T + bias`, with float32 inputs and outputs.

`Panels` keep their weights' 16 or 32 bits, and multiply in float32. `PairedPanels` multiply in bfloat16.

A `[width, depth]` weight is packed once, as `[panels, depth, 16]`. Width is the number of outputs and depth the number
of inputs. A panel holds the weights of 16 outputs, and the last panel is padded with zeros.

`product.py` does the arithmetic. This file divides it among the threads, and into pieces that fit the CPU's caches.
Neither changes the order of a sum: it starts at the bias and goes through the depth from first to last.
"""

import ctypes
import mmap
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numba.core import types

from rayresume.kernels.cpu import packing as cpu_packing
from rayresume.kernels.cpu.bfloat16 import INPUT_BYTES, store_inputs
from rayresume.kernels.cpu.native import entry_of, inner, kernel
from rayresume.kernels.cpu.product import BFLOAT16, FLOAT16, FLOAT32, PAIRS, PANELS, ROWS, product
from rayresume.kernels.cpu.simd import LANES, int64s, load
from rayresume.kernels.cpu.thread_pool import bind, parallel, share
from rayresume.kernels.memory import huge_pages

FORMS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
DEPTH_BLOCK = 2048  # With many rows, the depth is taken in blocks of at most this size.
X_BLOCK = 48 * 1024  # This many floats of input stay in the L2 cache while the panels go by.
SMALL = 1 << 15  # Fewer multiply-adds than this are not worth a second thread.
FEW_INPUTS = 1 << 14  # Rounding this many inputs is not worth a second thread either.
AHEAD = 4096  # Weights are prefetched this many bytes ahead, to hide the wait for memory.
HUGE_PAGE = 2 << 20
SLAB = 8 << 20  # This many bytes of a weight are held twice while it is packed.
SIGNATURE = (types.int64,) * 6  # Every linear kernel takes the arguments of `_linear`.


def padded(width: int) -> int:
    """`width`, rounded up to whole panels."""
    return -(-width // LANES) * LANES


@inner
def _multiply(part, parts, job):
    """Compute all rows of the outputs that belong to one share of the panels."""
    x, rows, steps, w, form, panels, bias, y = job  # A step is one input, or a pair of them.
    x_address, x_row_bytes = x
    x_step_bytes = 2 * INPUT_BYTES if form == PAIRS else 4
    step_bytes = LANES * (4 if form in (FLOAT32, PAIRS) else 2)
    y_row_bytes = 4 * LANES * panels

    # With many rows, a share is whole tiles. A panel that is left over runs at half the speed.
    unit = PANELS[ROWS] if rows > ROWS else 1
    first_unit, stop_unit = share((panels + unit - 1) // unit, part, parts)
    first_panel = first_unit * unit
    stop_panel = min(stop_unit * unit, panels)

    # The input is cut into slabs of rows and blocks of depth, so that one piece of it fits the cache.
    blocks = 1 if rows <= ROWS else (steps + DEPTH_BLOCK - 1) // DEPTH_BLOCK
    slabs = (rows * (steps // blocks) + X_BLOCK - 1) // X_BLOCK
    even_rows = (rows + slabs - 1) // slabs
    slab_rows = (even_rows + ROWS - 1) // ROWS * ROWS

    for row in range(0, rows, slab_rows):
        count = min(slab_rows, rows - row)
        out = y + row * y_row_bytes + 4 * LANES * first_panel
        for block in range(blocks):
            begin, end = share(steps, block, blocks)
            inputs = (x_address + row * x_row_bytes + begin * x_step_bytes, x_row_bytes)
            weights = (w + (first_panel * steps + begin) * step_bytes, step_bytes, steps * step_bytes)
            # A later block continues the sums that the one before it stored, so each is still one chain.
            start = (out, y_row_bytes) if block else (bias + 4 * LANES * first_panel, 0)
            ahead = steps * step_bytes if count > ROWS else AHEAD  # Many rows prefetch the next panel.
            outputs = (out, y_row_bytes)
            product(form, count, stop_panel - first_panel, end - begin, inputs, weights, start, outputs, ahead)


@inner
def _round(part, parts, job):
    """Round one share of the rows of `x` to bfloat16. What lies past a row's end becomes 0."""
    x, rows, depth, rounded = job
    rounded_address, rounded_row_bytes = rounded
    low, high = share(rows, part, parts)
    for row in range(low, high):
        for k in range(0, depth, LANES):
            value = load(x + 4 * (row * depth + k), depth - k)
            store_inputs(rounded_address + row * rounded_row_bytes + INPUT_BYTES * k, value)


@kernel
def _linear(matrix, x, rows, bias, y, threads):
    """`matrix` is a `Panels.matrix`. `x` is `[rows, depth]`, `bias` is `[padded]` and `y` is `[rows, padded]`."""
    fields = int64s(matrix)
    depth = fields[0]
    w = fields[1]
    form = fields[2]
    panels = fields[3]
    if not rows:
        return
    threads = 1 if rows * depth * panels * LANES < SMALL else threads

    inputs = (x, 4 * depth)
    steps = depth
    rounded_row_bytes = INPUT_BYTES * LANES * ((depth + LANES - 1) // LANES)
    rounded = np.empty(rows * rounded_row_bytes if form == PAIRS else 1, np.uint8)
    if form == PAIRS:
        inputs = (np.int64(rounded.ctypes.data), rounded_row_bytes)
        steps = (depth + 1) // 2
        parallel(bind(_round, (x, rows, depth, inputs)), threads if rows * depth > FEW_INPUTS else 1, threads)

    # A few rows wait on memory, which is fastest in long runs. With many rows, more parts even out the threads.
    parts_per_thread = 4 if rows > ROWS and threads > 1 else 1
    parts = min(panels, threads * parts_per_thread)
    parallel(bind(_multiply, (inputs, rows, steps, w, form, panels, bias, y)), parts, threads)
    rounded[0] = 0  # This keeps the array alive until here: Numba frees an array after its last mention.


def _discard(tensor: torch.Tensor) -> None:
    """Give the system back the whole pages under a matrix's rows, and under whatever lies between those rows."""
    extent = ((len(tensor) - 1) * tensor.stride(0) + tensor.shape[1]) * tensor.itemsize
    to_next_page = -tensor.data_ptr() % mmap.PAGESIZE
    pages = max(0, extent - to_next_page) // mmap.PAGESIZE
    start = ctypes.c_void_p(tensor.data_ptr() + to_next_page)
    ctypes.CDLL(None).madvise(start, ctypes.c_size_t(pages * mmap.PAGESIZE), mmap.MADV_DONTNEED)


class Arena:
    """Zeroed memory that weights are packed into one after the other, in the order that a step reads them."""

    def __init__(self, size: int) -> None:
        whole = torch.frombuffer(huge_pages(size + HUGE_PAGE), dtype=torch.uint8)
        to_next_page = -whole.data_ptr() % HUGE_PAGE
        self._left = whole[to_next_page:]

    def take(self, size: int) -> torch.Tensor:
        """The next `size` bytes."""
        taken, self._left = self._left.split([size, len(self._left) - size])
        return taken


class Panels:
    """A `[width, depth]` matrix, packed for the linear kernel. `data` holds its bytes."""

    def __init__(self, data: torch.Tensor, dtype: torch.dtype, width: int, depth: int) -> None:
        self.data = data
        self.dtype = dtype
        self.width = width
        self.depth = depth
        self.padded = padded(width)
        self._zeros = torch.zeros(self.padded, dtype=torch.float32)  # the bias of a layer that has none
        self._form = FORMS[dtype]
        self._kernel = _linear
        self._fields = np.array([depth, data.data_ptr(), self._form, self.padded // LANES])

    @property
    def entry(self) -> int:
        """The address of this matrix's kernel, by which the fused layer calls it."""
        return entry_of(self._kernel, SIGNATURE)

    @cached_property
    def matrix(self) -> int:
        """The kernel's first argument: the address of the integers that describe this matrix."""
        return self._fields.ctypes.data

    @staticmethod
    def size_of(weight: torch.Tensor) -> int:
        """The bytes that `weight` takes once it is packed."""
        return padded(weight.shape[0]) * weight.shape[1] * weight.itemsize

    @classmethod
    def pack(cls, weight: torch.Tensor, arena: Arena | None = None, consume: bool = False) -> "Panels":
        """With `consume`, a large `weight` is given back to the system as it is read, and its values are lost."""
        width, depth = weight.shape
        size = cls.size_of(weight)
        data = arena.take(size) if arena else torch.zeros(size, dtype=torch.uint8)
        form = FORMS[weight.dtype]
        threads = torch.get_num_threads()
        row_bytes = depth * weight.itemsize
        consume = consume and size > 2 * SLAB and weight.stride(1) == 1
        slab_rows = padded(-(-SLAB // row_bytes) if consume else width)
        for begin in range(0, width, slab_rows):
            slab = weight[begin : begin + slab_rows]
            target = data.data_ptr() + begin * row_bytes
            cpu_packing.pack(slab.data_ptr(), len(slab), depth, slab.stride(0), slab.stride(1), form, target, threads)
            if consume:
                _discard(slab)
        return cls(data, weight.dtype, width=width, depth=depth)

    def followed_by(self, others: Sequence["Panels"]) -> "Panels | None":
        """This matrix and `others` as one, with no copy. Each keeps its padding. None unless they lie end to end."""
        end = self.data.data_ptr() + len(self.data)
        for other in others:
            is_alike = type(other) is Panels and other.dtype == self.dtype and other.depth == self.depth
            if not is_alike or other.data.data_ptr() != end:
                return None
            end += len(other.data)
        data = self.data.as_strided((end - self.data.data_ptr(),), (1,))
        width = sum(part.padded for part in (self, *others))
        return Panels(data, self.dtype, width=width, depth=self.depth)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """As `torch.nn.functional.linear`, from `[..., depth]` to `[..., width]` in float32."""
        *leading, depth = x.shape
        if depth != self.depth or not x.is_cpu or (bias is not None and bias.shape != (self.width,)):
            raise ValueError(f"{tuple(x.shape)} on {x.device} does not fit a [{self.width}, {self.depth}] weight")
        x = x.float().contiguous()
        y = torch.empty(*leading, self.padded, dtype=torch.float32)
        bias = self._zeros if bias is None else self.pad(bias)
        rows = x.numel() // depth
        self.multiply(x.data_ptr(), rows, bias.data_ptr(), y.data_ptr(), torch.get_num_threads())
        return y if self.padded == self.width else y[..., : self.width].contiguous()

    def multiply(self, x: int, rows: int, bias: int, y: int, threads: int) -> None:
        """Call the kernel with addresses and no checks. `bias` and the rows of `y` have `padded` floats."""
        self._kernel(self.matrix, x, rows, bias, y, threads)

    def pad(self, bias: torch.Tensor) -> torch.Tensor:
        """`bias` as the kernel reads it."""
        bias = bias.float().contiguous()
        return bias if self.padded == self.width else torch.nn.functional.pad(bias, (0, self.padded - self.width))

    def rows(self, index: torch.Tensor) -> torch.Tensor:
        """`weight[index]` as float32, so that a tied embedding needs no copy of its own."""
        index = index.long().contiguous()
        rows = torch.empty(*index.shape, self.depth, dtype=self.dtype)
        matrix = (self.data.data_ptr(), self._form, self.width, self.depth)
        if not index.is_cpu or not cpu_packing.gather(*matrix, index.data_ptr(), index.numel(), rows.data_ptr()):
            raise IndexError(f"an index is out of range for {self.width} rows")
        return rows.float()


class PairedPanels(Panels):
    """A matrix for bfloat16 arithmetic. `words` is its matrix of pairs, packed as if they were floats."""

    def __init__(self, words: Panels, depth: int) -> None:
        super().__init__(words.data, torch.bfloat16, words.width, depth)
        self.words = words
        self._fields = np.array([depth, words.data.data_ptr(), PAIRS, self.padded // LANES])

    @staticmethod
    def size_of(weight: torch.Tensor) -> int:
        width, depth = weight.shape
        return 4 * padded(width) * ((depth + 1) // 2)

    @classmethod
    def pack(cls, weight: torch.Tensor, arena: Arena | None = None, consume: bool = False) -> "PairedPanels":
        width, depth = weight.shape
        halves = weight.to(torch.bfloat16).contiguous()
        if depth % 2 or halves.storage_offset() % 2:  # Pairs must be whole words. Padding makes a copy.
            halves = torch.nn.functional.pad(halves, (0, depth % 2))
        return cls(Panels.pack(halves.flatten().view(torch.float32).view(width, -1), arena, consume), depth)

    def followed_by(self, others: Sequence[Panels]) -> "PairedPanels | None":
        words = [other.words for other in others if isinstance(other, PairedPanels) and other.depth == self.depth]
        joined = self.words.followed_by(words) if len(words) == len(others) else None
        return PairedPanels(joined, self.depth) if joined else None

    def rows(self, index: torch.Tensor) -> torch.Tensor:
        return self.words.rows(index).view(torch.bfloat16)[..., : self.depth].float()
