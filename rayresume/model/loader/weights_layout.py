"""Where the tensors lie in a weights file, and a fingerprint that reads little of it. Needs no torch."""

import json
import math
from concurrent.futures import Executor
from dataclasses import dataclass

import xxhash

from rayresume.model.loader.files import Files

# safetensors' name: torch's name, and bytes an element
DTYPES = {
    "BOOL": ("bool", 1),
    "BF16": ("bfloat16", 2),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
MAX_HEADER = 100_000_000  # the format's own limit
SAMPLE = 1024  # bytes from each end of a tensor
ZIP_DIRECTORY = 2**18


@dataclass(frozen=True, slots=True)
class TensorEntry:
    dtype: str
    shape: tuple[int, ...]
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


def read_header(files: Files, file: str) -> dict[str, TensorEntry]:
    """A safetensors file's tensors, checked against its size."""
    size = files.size(file)
    if size < 8:
        raise files.error(file, f"is truncated: it has {size} bytes")
    prefix = files.peek(file, 0, 8)
    data = 8 + int.from_bytes(prefix, "little")
    if prefix == b"version ":
        raise files.error(file, "is a Git LFS pointer, not the weights. Run `git lfs pull`")
    if not 8 < data <= MAX_HEADER:
        raise files.error(file, "is not a safetensors file")
    if data > size:
        raise files.error(file, f"is truncated: it has {size:,} bytes, and its header alone needs {data:,}")
    header = files.peek(file, 8, data)
    entries = {}
    try:
        for key, field in json.loads(header).items():
            if key != "__metadata__":
                start, stop = field["data_offsets"]
                entry = entries[key] = TensorEntry(field["dtype"], tuple(field["shape"]), data + start)
                numbers = (start, *entry.shape)
                if entry.dtype not in DTYPES:
                    break
                if not all(isinstance(n, int) and n >= 0 for n in numbers) or stop - start != entry.nbytes:
                    raise ValueError(key)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise files.error(file, "has a damaged header") from None
    for key, entry in entries.items():
        if entry.dtype not in DTYPES:
            raise files.error(file, f"stores {key} as {entry.dtype}, which is not supported")
    needed = max((entry.start + entry.nbytes for entry in entries.values()), default=data)
    if size < needed:
        raise files.error(file, f"is truncated: it has {size:,} bytes of {needed:,}")
    return entries


def fingerprint(files: Files, file: str, reads: int, pool: Executor) -> str:
    """Hash a file's layout and both ends of each tensor, in at most about `reads` reads."""
    if file.endswith(".safetensors"):
        entries = read_header(files, file)
        layout = json.dumps(sorted((key, entry.dtype, entry.shape) for key, entry in entries.items()))
        # One read covers the end of a tensor and the start of the next.
        edges = sorted({edge for entry in entries.values() for edge in (entry.start, entry.start + entry.nbytes)})
        spans = [(max(edge - SAMPLE, edges[0]), min(edge + SAMPLE, edges[-1])) for edge in edges]
        spans = spans[:: len(spans) // reads + 1]
    else:
        size = files.size(file)
        layout = str(size)
        spans = [(start, min(start + SAMPLE, size)) for start in range(0, size, max(size // min(reads, 256), SAMPLE))]
        spans.append((max(size - ZIP_DIRECTORY, 0), size))  # it lists a checksum of each tensor
    digest = xxhash.xxh3_128(layout.encode())
    for sample in pool.map(lambda span: files.peek(file, *span), [span for span in spans if span[0] < span[1]]):
        digest.update(sample)
    return digest.hexdigest()
