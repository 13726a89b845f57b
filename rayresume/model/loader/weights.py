"""A checkpoint's tensors, each read only when it is indexed."""

import math
import mmap
import pickle
import threading
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rayresume.model.loader.files import Files
from rayresume.model.loader.weights_layout import DTYPES, TensorEntry, read_header

CODES = {getattr(torch, name): code for code, (name, _) in DTYPES.items()}
OWN_PAGES = 2**16  # from this size on, a tensor's memory bypasses the allocator
MAPPED_LIMIT = 2**24  # how much of a .bin file may stay resident

OnRead = Callable[[str, int, memoryview], None]  # is shown a file's name, an offset in it, and the bytes from there on


class LazyTensor:
    """What transformers takes for a safetensors slice. The result of indexing shares memory with nothing."""

    def __init__(self, shard: "Shard", key: str) -> None:
        self._shard, self._key = shard, key

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._shard.read(self._key, index if isinstance(index, tuple) else (index,))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shard.entry(self._key).shape)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, DTYPES[self.get_dtype()][0])

    @property
    def nbytes(self) -> int:
        return self._shard.entry(self._key).nbytes

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return self._shard.entry(self._key).dtype

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


class Shard:
    """One safetensors file, opened on first use."""

    def __init__(self, files: Files, file: str, verify: Callable[[str], None], on_read: OnRead | None) -> None:
        self.files, self.file, self._verify = files, file, verify
        self._on_read = on_read
        self._lock = threading.RLock()
        self._entries: dict[str, TensorEntry] | None = None

    def entries(self) -> dict[str, TensorEntry]:
        with self._lock:
            if self._entries is None:
                self._verify(self.file)
                self._entries = self._list()
            return self._entries

    def entry(self, key: str) -> TensorEntry:
        if key not in self.entries():
            raise self.files.error(self.file, f"lacks {key}, which the index says that it has")
        return self.entries()[key]

    def read(self, key: str, index: tuple[Any, ...]) -> torch.Tensor:
        entry = self.entry(key)
        shape, start = list(entry.shape), entry.start
        # Rows are contiguous, so a tensor-parallel rank fetches only its own.
        if entry.nbytes and shape and index and isinstance(index[0], slice) and index[0].step in (None, 1):
            rows = range(shape[0])[index[0]]
            start += rows.start * (entry.nbytes // shape[0])
            shape[0], index = len(rows), (slice(None), *index[1:])
        tensor = _allocate(shape, getattr(torch, DTYPES[entry.dtype][0]))
        if tensor.numel():
            data = tensor.view(-1).view(torch.uint8).numpy().data
            self.files.read_into(self.file, start, data)
            if self._on_read:
                self._on_read(self.file, start, data)
        part = tensor[index]
        return part if part.numel() == tensor.numel() else _copy(part)

    def _list(self) -> dict[str, TensorEntry]:
        return read_header(self.files, self.file)


class PickledShard(Shard):
    """One .bin file. It is fetched whole, and unpickled with `weights_only`, so it can't run code."""

    _loaded: dict[str, torch.Tensor] | None = None
    _mapped = False
    _touched = 0

    def read(self, key: str, index: tuple[Any, ...]) -> torch.Tensor:
        self.entry(key)
        with self._lock:
            tensor = _copy(self._tensors()[key][index])
            self._touched += tensor.nbytes
            if self._mapped and self._touched > MAPPED_LIMIT:
                self._loaded, self._touched = None, 0  # pages that were read stay resident until unmapped
        return tensor

    def _list(self) -> dict[str, TensorEntry]:
        if self._on_read:
            with self.files.path(self.file).open("rb") as stream:
                while part := stream.read(MAPPED_LIMIT):
                    self._on_read(self.file, stream.tell() - len(part), memoryview(part))
        return {key: TensorEntry(CODES[value.dtype], tuple(value.shape), 0) for key, value in self._tensors().items()}

    def _tensors(self) -> dict[str, torch.Tensor]:
        if self._loaded is None:
            path = self.files.path(self.file)
            self._mapped = zipfile.is_zipfile(path)  # the format before torch 1.6 can't be mapped
            try:
                loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=self._mapped)
            except pickle.UnpicklingError:
                raise self.files.error(self.file, "holds more than tensors, and loading it could run code") from None
            except Exception as error:  # damage surfaces as nearly any exception
                raise self.files.error(self.file, "is truncated or damaged") from error
            if not isinstance(loaded, Mapping):
                raise self.files.error(self.file, "is not a state dict")
            self._loaded = {key: value.detach() for key, value in loaded.items() if torch.is_tensor(value)}
        return self._loaded


def lazy_tensors(
    files: Files,
    shard_files: list[str],
    index: Mapping[str, str] | None,
    verify: Callable[[str], None],
    on_read: OnRead | None,
) -> dict[str, LazyTensor]:
    """With an `index` from keys to files, a shard that nobody asks about is never opened."""
    shards = {
        file: (Shard if file.endswith(".safetensors") else PickledShard)(files, file, verify, on_read)
        for file in shard_files
    }
    if index is None:
        index = {key: file for file, shard in shards.items() for key in shard.entries()}
    return {key: LazyTensor(shards[file], key) for key, file in index.items()}


def _allocate(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Memory that returns to the system when freed. Repacking frees every weight, and malloc would keep the holes."""
    size = math.prod(shape) * dtype.itemsize
    if size < OWN_PAGES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return _allocate(list(tensor.shape), tensor.dtype).copy_(tensor)
