"""Where the tensors lie in a weights file, and a fingerprint that reads little of it. Needs no torch."""

import json
import math
from collections.abc import Collection
from concurrent.futures import Executor
from dataclasses import dataclass

import xxhash

from rayresume.model.loader.files import Files
from rayresume.storage.safetensors_header import LENGTH_BYTES, SafetensorsHeader, header_end

# For each of safetensors' types: torch's name for it, and the bytes in one element.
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
ZIP_DIRECTORY = 2**18  # bytes at the end of a .bin file, which list a checksum of each tensor
MOST_PICKLE_SAMPLES = 256


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """One tensor of a weights file."""

    dtype: str  # a key of `DTYPES`
    shape: tuple[int, ...]
    start: int  # the offset of its first byte in the file

    @property
    def nbytes(self) -> int:
        _, element_bytes = DTYPES[self.dtype]
        return math.prod(self.shape) * element_bytes


def read_header(files: Files, file: str) -> dict[str, TensorEntry]:
    """A safetensors file's tensors, checked against its size."""
    size = files.size(file)
    if size < LENGTH_BYTES:
        raise files.error(file, f"is truncated: it has {size} bytes")
    prefix = files.peek(file, 0, LENGTH_BYTES)
    if prefix == b"version ":
        raise files.error(file, "is a Git LFS pointer, not the weights. Run `git lfs pull`")
    data_start = header_end(prefix)
    if not LENGTH_BYTES < data_start <= MAX_HEADER:
        raise files.error(file, "is not a safetensors file")
    if data_start > size:
        raise files.error(file, f"is truncated: it has {size:,} bytes, and its header alone needs {data_start:,}")

    text = files.peek(file, LENGTH_BYTES, data_start)
    try:
        entries = _entries(SafetensorsHeader(text, data_start), data_start)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise files.error(file, "has a damaged header") from None
    for key, entry in entries.items():
        if entry.dtype not in DTYPES:
            raise files.error(file, f"stores {key} as {entry.dtype}, which is not supported")
    needed = max((entry.start + entry.nbytes for entry in entries.values()), default=data_start)
    if size < needed:
        raise files.error(file, f"is truncated: it has {size:,} bytes of {needed:,}")
    return entries


def _entries(header: SafetensorsHeader, data_start: int) -> dict[str, TensorEntry]:
    """The header's tensors, up to and including the first one of an unknown type, whose size can't be checked."""
    entries = {}
    for key in header.tensor_names():
        start, stop = header.byte_range(key)
        entry = TensorEntry(header.dtype(key), header.shape(key), start)
        entries[key] = entry
        if entry.dtype not in DTYPES:
            break
        numbers = (start - data_start, *entry.shape)
        if not all(isinstance(number, int) and number >= 0 for number in numbers) or stop - start != entry.nbytes:
            raise ValueError(key)
    return entries


def fingerprint(files: Files, file: str, reads: int, pool: Executor) -> str:
    """Hash a file's layout and both ends of each tensor, in at most about `reads` reads."""
    if file.endswith(".safetensors"):
        entries = read_header(files, file)
        layout = json.dumps(sorted((key, entry.dtype, entry.shape) for key, entry in entries.items()))
        ranges = _ranges_at_edges(entries.values(), reads)
    else:
        size = files.size(file)
        layout = str(size)
        ranges = _evenly_spaced_ranges(size, reads)
    ranges = [(start, stop) for start, stop in ranges if start < stop]
    digest = xxhash.xxh3_128(layout.encode())
    for sample in pool.map(lambda byte_range: files.peek(file, *byte_range), ranges):
        digest.update(sample)
    return digest.hexdigest()


def _ranges_at_edges(entries: Collection[TensorEntry], reads: int) -> list[tuple[int, int]]:
    """The byte ranges to sample in a safetensors file. One covers the end of a tensor and the start of the next."""
    starts = {entry.start for entry in entries}
    stops = {entry.start + entry.nbytes for entry in entries}
    edges = sorted(starts | stops)
    ranges = [(max(edge - SAMPLE, edges[0]), min(edge + SAMPLE, edges[-1])) for edge in edges]
    step = len(ranges) // reads + 1
    return ranges[::step]


def _evenly_spaced_ranges(size: int, reads: int) -> list[tuple[int, int]]:
    """The byte ranges to sample in a .bin file, where the places of the tensors are not known."""
    step = max(size // min(reads, MOST_PICKLE_SAMPLES), SAMPLE)
    ranges = [(start, min(start + SAMPLE, size)) for start in range(0, size, step)]
    ranges.append((max(size - ZIP_DIRECTORY, 0), size))
    return ranges
