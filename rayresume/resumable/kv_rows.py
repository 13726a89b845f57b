"""Describes a KV cache by its rows, one for each position, so that a decoding step reads only those that it adds.

A tensor's digest takes its rows in order, and so can be extended. That assumes that the earlier rows have stayed as
they were, which is checked after the pass or, in a run of steps, before their records are saved.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import xxhash

from rayresume.resumable import tensors
from rayresume.resumable.values import torch_name

ATTRIBUTES = ("keys", "values")
_POSITIONS = -2  # the dimension of a cache's tensor that has its rows


class RowsLayout(NamedTuple):
    """All but the bytes of a tensor of keys or values."""

    dtype: str
    device: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> RowsLayout:
        return cls(torch_name(tensor.dtype), torch_name(tensor.device), tuple(tensor.shape), tensor.stride())

    @property
    def length(self) -> int:
        return self.shape[_POSITIONS]

    @property
    def row(self) -> tuple[Any, ...]:
        """The part of the layout that stays the same when rows are added."""
        return self.dtype, self.device, self.shape[:_POSITIONS], self.shape[-1]


class HashedTensor(NamedTuple):
    """A tensor at one moment, with a running hash of its rows that later rows can be added to."""

    reference: weakref.ref[torch.Tensor]
    layout: RowsLayout
    hashed: xxhash.xxh3_128

    @classmethod
    def of(cls, tensor: torch.Tensor) -> HashedTensor:
        layout = RowsLayout.of(tensor)
        return cls(weakref.ref(tensor), layout, _hash(tensor, layout.length))

    def is_start_of(self, tensor: Any) -> bool:
        """Whether `tensor` begins with the rows that were hashed. This reads all those rows again."""
        if not _has_rows(tensor):
            return False
        now = RowsLayout.of(tensor)
        if now.row != self.layout.row or now.length < self.layout.length:
            return False
        return _hash(tensor, self.layout.length).digest() == self.hashed.digest()

    def may_have_become(self, tensor: Any) -> bool:
        """Whether `tensor` is this same one, or a longer one such as `torch.cat` makes. This reads no rows."""
        if not _has_rows(tensor):
            return False
        now = RowsLayout.of(tensor)
        if tensor is self.reference():
            return now == self.layout
        is_longer = now.length > self.layout.length and now.row == self.layout.row
        return is_longer and tensor.is_contiguous() and tensor.storage_offset() == 0


class KVRows:
    """The keys and values of some of transformers' `DynamicLayer`s, as they were at one moment."""

    def __init__(self, layers: list[Any], hashed: list[HashedTensor] | None = None) -> None:
        self._layers = layers
        # The tensors are held for `intact`, because the script may reset the cache before that is called.
        self._held = _tensors_of(layers)
        self._hashed = hashed or [HashedTensor.of(tensor) for tensor in self._held]
        self._nbytes = sum(tensor.nbytes for tensor in self._held)

    @cached_property
    def digest(self) -> str:
        return tensors.digest_json([(tensor.layout, tensor.hashed.hexdigest()) for tensor in self._hashed])

    def is_of(self, layers: list[Any]) -> bool:
        """Whether these layers hold the very same tensors, laid out as they were."""
        if layers != self._layers or list(map(id, _tensors_of(layers))) != list(map(id, self._held)):
            return False
        return list(map(RowsLayout.of, self._held)) == [tensor.layout for tensor in self._hashed]

    def shares_memory(self, allocations: Iterable[tuple[torch.device, int]]) -> bool:
        """Whether the layers' present tensors share memory with each other, or with one of these allocations."""
        own = set(map(tensors.storage_of, _tensors_of(self._layers)))
        return len(own) < len(self._hashed) or not own.isdisjoint(allocations)

    def release(self) -> None:
        """Let a call free each tensor as it replaces it. Holding them all would double the cache's memory."""
        self._held = []

    def intact(self) -> bool:
        """Whether the rows are as they were. After `release`, they are looked for in whatever the layers hold now."""
        current = self._held or _tensors_of(self._layers)
        return all(map(HashedTensor.is_start_of, self._hashed, current))

    def seems_extended(self) -> bool:
        """Whether the layers look as if rows were only added. This reads no rows."""
        return all(map(HashedTensor.may_have_become, self._hashed, _tensors_of(self._layers)))

    def added_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in _tensors_of(self._layers)) - self._nbytes

    def extended(self) -> tuple[KVRows, bytes]:
        """The layers as they are now, and the rows that were added."""
        hashed = []
        added = []
        for was, tensor in zip(self._hashed, _tensors_of(self._layers), strict=True):
            layout = RowsLayout.of(tensor)
            rows = _rows(tensor, was.layout.length, layout.length).contiguous().cpu()
            added.append(rows)
            running_hash = was.hashed.copy()
            running_hash.update(tensors.memory(rows))
            hashed.append(HashedTensor(weakref.ref(tensor), layout, running_hash))
        return KVRows(self._layers, hashed), b"".join(map(tensors.memory, added))

    def shapes_and_strides(self) -> list[tuple[Any, ...]]:
        return [(tensor.layout.shape, tensor.layout.strides) for tensor in self._hashed]

    def prepare(self, shapes_and_strides: list[Any], added: torch.Tensor) -> Callable[[], None]:
        """For a replay, make the tensors that `extended` saw. The returned function puts them in the layers."""
        rebuilt = []  # keys and values in turn
        for old, (shape, strides) in zip(_tensors_of(self._layers), shapes_and_strides, strict=True):
            old_length = old.shape[_POSITIONS]
            new_length = shape[_POSITIONS]
            if new_length <= old_length:
                rebuilt.append(old)
                continue
            new = old.new_empty_strided(shape, strides)
            new.narrow(_POSITIONS, 0, old_length).copy_(old)
            rows = _rows(new, old_length, new_length)
            data, added = added.tensor_split([rows.nbytes])
            rows.copy_(data.clone().view(rows.dtype).view(rows.shape))  # A view of another dtype needs aligned bytes.
            rebuilt.append(new)

        def apply() -> None:
            for layer, keys, values in zip(self._layers, rebuilt[::2], rebuilt[1::2], strict=True):
                layer.keys = keys
                layer.values = values

        return apply


class KVTracker:
    """Carries a cache's description from one pass to the next, and checks later that its old rows did not change."""

    def __init__(self) -> None:
        self.is_usable = True
        """False once a cache has been changed in any other way than by adding rows."""
        self._latest: KVRows | None = None  # the newest description, which the next pass may reuse
        self._unchecked: KVRows | None = None  # a description whose check was put off
        self._has_failed = False  # A check has failed since the last call of `changed`.
        self._may_put_off = False  # The current pass's check can wait.

    def describe(self, layers: list[Any]) -> KVRows:
        """A description of these layers. The latest one is reused if they still hold its tensors."""
        latest = self._latest
        if latest and latest.is_of(layers):
            return latest
        return KVRows(layers)

    def follow(self, rows: KVRows | None, is_step: bool) -> None:
        """Note that a pass begins with these rows.

        The check is never put off for a cache's first pass, because some models rewrite their cache in every pass.
        """
        self._may_put_off = is_step and rows is self._latest
        if rows is not self._latest:
            self._check()
            self._latest = rows
        if rows:
            rows.release()

    def extend(self, rows: KVRows) -> tuple[list[Any], bytes] | None:
        """What `KVRows.prepare` needs to repeat the pass that has just ended. None if that changed an earlier row."""
        if not self._may_put_off and not rows.intact():
            self.is_usable = False
            return None
        later, added = rows.extended()
        self._latest = later
        self._unchecked = later if self._may_put_off else None
        return later.shapes_and_strides(), added

    def changed(self) -> bool:
        """Whether a row has changed since this was last called. The next result of `describe` is then up to date."""
        if self._unchecked is None:
            self._latest = None
        self._check()
        has_failed = self._has_failed
        self._has_failed = False
        return has_failed

    def forget(self) -> None:
        self._latest = None
        self._unchecked = None

    def _check(self) -> None:
        """Make the check that was put off, if there is one."""
        rows = self._unchecked
        if rows and not rows.intact():
            self._has_failed = True
            self.is_usable = False
            self._latest = None
        if self._unchecked is rows:  # A save may run on another thread than the passes.
            self._unchecked = None


def can_describe(layer: Any) -> bool:
    return all(map(_has_rows, _tensors_of([layer])))


def _tensors_of(layers: list[Any]) -> list[Any]:
    return [vars(layer).get(name) for layer in layers for name in ATTRIBUTES]


def _has_rows(value: Any) -> bool:
    """Whether a value is a plain tensor that its layout and its rows describe fully."""
    if type(value) is not torch.Tensor or not tensors.is_ordinary(value):
        return False
    return value.ndim >= 2 and value.numel() > 0 and not value.requires_grad and not vars(value)


def _rows(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A view with the positions first."""
    return tensor.narrow(_POSITIONS, start, stop - start).movedim(_POSITIONS, 0)


def _hash(tensor: torch.Tensor, length: int) -> xxhash.xxh3_128:
    rows = _rows(tensor, 0, length).contiguous().cpu()
    return xxhash.xxh3_128(tensors.memory(rows))
