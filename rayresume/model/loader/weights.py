"""A checkpoint's tensors, each read only when it is indexed."""

import math
import pickle
import threading
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rayresume.kernels.memory import huge_pages
from rayresume.model.loader.files import Files
from rayresume.model.loader.weights_layout import DTYPES, TensorEntry, read_header

TORCH_DTYPES = {code: getattr(torch, name) for code, (name, _) in DTYPES.items()}  # by safetensors' name
CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}
OWN_PAGES = 2**16  # from this size on, a tensor's memory bypasses the allocator
MAPPED_LIMIT = 2**24  # how much of a .bin file may stay resident

# Called after each read, with the file's name, the offset of the read, and its bytes.
OnRead = Callable[[str, int, memoryview], None]


class LazyTensor:
    """A tensor that is read when indexed, into memory of its own. To transformers it looks like a safetensors slice."""

    def __init__(self, shard: "Shard", key: str) -> None:
        self._shard = shard
        self._key = key

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._shard.read(self._key, index if isinstance(index, tuple) else (index,))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shard.entry(self._key).shape)

    @property
    def dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.get_dtype()]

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
        self.files = files
        self.file = file
        self._verify = verify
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
        """Read `tensor[index]` from the file."""
        entry = self.entry(key)
        shape = list(entry.shape)
        start = entry.start
        # Rows are contiguous, so a tensor-parallel rank fetches only its own.
        if entry.nbytes and shape and _selects_consecutive_rows(index):
            rows = range(shape[0])[index[0]]
            row_bytes = entry.nbytes // shape[0]
            start += rows.start * row_bytes
            shape[0] = len(rows)
            index = (slice(None), *index[1:])
        tensor = _allocate(shape, TORCH_DTYPES[entry.dtype])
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
    _touched = 0  # the bytes read since the file was mapped

    def read(self, key: str, index: tuple[Any, ...]) -> torch.Tensor:
        self.entry(key)  # This raises if the file has changed, or lacks the key.
        with self._lock:
            tensor = _copy(self._tensors()[key][index])
            self._touched += tensor.nbytes
            if self._mapped and self._touched > MAPPED_LIMIT:
                self._loaded = None  # This unmaps the file. Until then, the pages that were read stay resident.
                self._touched = 0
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
    """All of a checkpoint's tensors. With an `index` from keys to files, a shard is opened only once it is needed."""
    shards = {}
    for file in shard_files:
        shard_class = Shard if file.endswith(".safetensors") else PickledShard
        shards[file] = shard_class(files, file, verify, on_read)
    if index is None:
        index = {key: file for file, shard in shards.items() for key in shard.entries()}
    return {key: LazyTensor(shards[file], key) for key, file in index.items()}


def _selects_consecutive_rows(index: tuple[Any, ...]) -> bool:
    return len(index) > 0 and isinstance(index[0], slice) and index[0].step in (None, 1)


def _allocate(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Memory that returns to the system when freed. Repacking frees every weight, and malloc would keep the holes."""
    size = math.prod(shape) * dtype.itemsize
    if size < OWN_PAGES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(huge_pages(size), dtype=dtype).view(shape)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return _allocate(list(tensor.shape), tensor.dtype).copy_(tensor)
