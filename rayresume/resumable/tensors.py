"""A tensor's bytes, and their digest."""

import ctypes
import json
from collections.abc import Container
from typing import Any

import torch
import xxhash

# This makes a memoryview from an address. `Tensor.numpy()` is not used, as the tensor could never be resized after it.
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100

to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor's dtype, shape, strides and bytes describe it fully."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    try:
        return tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0  # Sharding frees a live tensor's memory.
    except RuntimeError:  # Inside `vmap` a tensor has no storage.
        return False


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """A view with each element once, in memory order. It is contiguous unless the tensor has gaps."""
    if tensor.is_contiguous():
        return tensor
    dims = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    shape = [size if stride else 1 for stride, size in dims]  # A dimension with a stride of 0 repeats one element.
    strides = [stride for stride, _ in dims]
    return tensor.as_strided(shape, strides)


def memory(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, for as long as the caller keeps the tensor."""
    return _memory_at(tensor.data_ptr(), tensor.nbytes, _READ_ONLY) if tensor.nbytes else memoryview(b"")


def digest(tensor: torch.Tensor) -> str:
    """A digest of a tensor's elements, in memory order."""
    dense = tensor if tensor.is_contiguous() and tensor.is_cpu else compact(tensor).contiguous().cpu()
    return xxhash.xxh3_128_hexdigest(memory(dense))


def digest_json(value: Any) -> str:
    return digest_text(to_json(value))


def digest_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def storage_of(tensor: torch.Tensor) -> tuple[torch.device, int]:
    """The device and the address of a tensor's allocation. They are equal for all views of that allocation."""
    return tensor.device, tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize


def version(tensor: torch.Tensor) -> int:
    """Counts in-place operations, but none under `inference_mode`, through `.data` or by a custom kernel."""
    return 0 if tensor.is_inference() else tensor._version


class DigestCache:
    """Digests of tensors that are not expected to change, such as a growing cache's, which every layer is handed.

    Reading them at each call would be quadratic in the depth. Instead they are read again before a record that
    relies on them is saved.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[torch.Tensor, int, str]] = {}  # By id: the tensor, its `version` and its digest.
        self._trusting = True

    def digest(self, tensor: torch.Tensor) -> str:
        if not self._trusting:
            return digest(tensor)
        edits = version(tensor)
        entry = self._known.get(id(tensor))
        if entry is not None:
            _, known_edits, known_digest = entry
            if known_edits == edits:
                return known_digest
        new_digest = digest(tensor)
        self._known[id(tensor)] = (tensor, edits, new_digest)
        return new_digest

    def changed(self) -> bool:
        """Whether a cached tensor has changed without a new `version`. If so, no digest is ever cached again."""
        for tensor, known_edits, known_digest in list(self._known.values()):
            if version(tensor) == known_edits and digest(tensor) != known_digest:
                self._trusting = False
                self._known = {}
                return True
        return False

    def forget(self, but: Container[int] = ()) -> None:
        """Drop the cached digests, except those of the tensors whose ids are in `but`."""
        self._known = {key: entry for key, entry in list(self._known.items()) if key in but}
