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
_POSITIONS = -2


class RowsLayout(NamedTuple):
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
        """What adding rows leaves as it is."""
        return self.dtype, self.device, self.shape[:_POSITIONS], self.shape[-1]


class HashedTensor(NamedTuple):
    reference: weakref.ref[torch.Tensor]
    layout: RowsLayout
    hashed: xxhash.xxh3_128

    @classmethod
    def of(cls, tensor: torch.Tensor) -> HashedTensor:
        layout = RowsLayout.of(tensor)
        return cls(weakref.ref(tensor), layout, _hash(tensor, layout.length))

    def is_start_of(self, tensor: Any) -> bool:
        """This reads all the rows again."""
        if not _has_rows(tensor) or (now := RowsLayout.of(tensor)).row != self.layout.row:
            return False
        return now.length >= self.layout.length and _hash(tensor, self.layout.length).digest() == self.hashed.digest()

    def may_have_become(self, tensor: Any) -> bool:
        """Whether it is this tensor still, or a longer one as `torch.cat` makes it. This reads no rows."""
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
        self._held = _tensors_of(layers)  # For the check: the script may reset the cache first.
        self._hashed = hashed or [HashedTensor.of(each) for each in self._held]
        self._nbytes = sum(each.nbytes for each in self._held)

    @cached_property
    def digest(self) -> str:
        return tensors.digest_json([(each.layout, each.hashed.hexdigest()) for each in self._hashed])

    def is_of(self, layers: list[Any]) -> bool:
        """Whether these layers hold the very same tensors, laid out as they were."""
        is_held = layers == self._layers and list(map(id, _tensors_of(layers))) == list(map(id, self._held))
        return is_held and list(map(RowsLayout.of, self._held)) == [each.layout for each in self._hashed]

    def shares_memory(self, allocations: Iterable[tuple[torch.device, int]]) -> bool:
        """Whether the layers' present tensors do, with each other or with these."""
        own = set(map(tensors.storage_of, _tensors_of(self._layers)))
        return len(own) < len(self._hashed) or not own.isdisjoint(allocations)

    def release(self) -> None:
        """Let a call free each tensor as it replaces it. Holding them all would double the cache's memory."""
        self._held = []

    def intact(self) -> bool:
        """During a call, the rows are looked for in whatever the layers hold by then."""
        return all(map(HashedTensor.is_start_of, self._hashed, self._held or _tensors_of(self._layers)))

    def seems_extended(self) -> bool:
        return all(map(HashedTensor.may_have_become, self._hashed, _tensors_of(self._layers)))

    def added_bytes(self) -> int:
        return sum(each.nbytes for each in _tensors_of(self._layers)) - self._nbytes

    def extended(self) -> tuple[KVRows, bytes]:
        """The layers as they are now, and the rows that were added."""
        hashed, added = [], []
        for was, tensor in zip(self._hashed, _tensors_of(self._layers), strict=True):
            layout, state = RowsLayout.of(tensor), was.hashed.copy()
            added.append(rows := _rows(tensor, was.layout.length, layout.length).contiguous().cpu())
            state.update(tensors.memory(rows))
            hashed.append(HashedTensor(weakref.ref(tensor), layout, state))
        return KVRows(self._layers, hashed), b"".join(map(tensors.memory, added))

    def shapes_and_strides(self) -> list[tuple[Any, ...]]:
        return [each.layout[2:] for each in self._hashed]

    def prepare(self, shapes_and_strides: list[Any], added: torch.Tensor) -> Callable[[], None]:
        """Make the tensors that `extended` saw. The returned function puts them in the layers."""
        made = []
        for old, (shape, strides) in zip(_tensors_of(self._layers), shapes_and_strides, strict=True):
            new, start = old, old.shape[_POSITIONS]
            if shape[_POSITIONS] > start:
                new = old.new_empty_strided(shape, strides)
                new.narrow(_POSITIONS, 0, start).copy_(old)
                rows = _rows(new, start, shape[_POSITIONS])
                data, added = added.tensor_split([rows.nbytes])
                rows.copy_(data.clone().view(rows.dtype).view(rows.shape))  # The clone is aligned.
            made.append(new)

        def apply() -> None:
            for layer, keys, values in zip(self._layers, made[::2], made[1::2], strict=True):
                layer.keys, layer.values = keys, values

        return apply


class KVTracker:
    """Carries a cache's rows from one pass to the next, and owes the check that the earlier ones have not changed."""

    def __init__(self) -> None:
        self.is_usable = True
        """False once a cache has been changed in any other way than by adding rows."""
        self._latest: KVRows | None = None
        self._unchecked: KVRows | None = None
        self._has_failed = self._may_put_off = False

    def describe(self, layers: list[Any]) -> KVRows:
        latest = self._latest
        return latest if latest and latest.is_of(layers) else KVRows(layers)

    def follow(self, rows: KVRows | None, is_step: bool) -> None:
        """A pass begins with these. A cache's first pass is checked at once, as a model may rewrite it in each."""
        self._may_put_off = is_step and rows is self._latest
        if rows is not self._latest:
            self._check()
            self._latest = rows
        if rows:
            rows.release()

    def extend(self, rows: KVRows) -> tuple[list[Any], bytes] | None:
        """What `KVRows.prepare` needs to repeat the pass that has just ended. None if that changed an earlier row."""
        if not (self._may_put_off or rows.intact()):
            self.is_usable = False
            return None
        later, added = rows.extended()
        self._latest, self._unchecked = later, later if self._may_put_off else None
        return later.shapes_and_strides(), added

    def changed(self) -> bool:
        """Whether a row has changed since the last time. What `describe` gives next is up to date."""
        if self._unchecked is None:
            self._latest = None
        self._check()
        has_failed, self._has_failed = self._has_failed, False
        return has_failed

    def forget(self) -> None:
        self._latest = self._unchecked = None

    def _check(self) -> None:
        if (rows := self._unchecked) and not rows.intact():
            self._has_failed, self.is_usable, self._latest = True, False, None
        if self._unchecked is rows:  # A save may run on another thread than the passes.
            self._unchecked = None


def can_describe(layer: Any) -> bool:
    return all(map(_has_rows, _tensors_of([layer])))


def _tensors_of(layers: list[Any]) -> list[Any]:
    return [vars(layer).get(name) for layer in layers for name in ATTRIBUTES]


def _has_rows(value: Any) -> bool:
    if type(value) is not torch.Tensor or not tensors.is_ordinary(value):
        return False
    return value.ndim >= 2 and value.numel() > 0 and not (value.requires_grad or vars(value))


def _rows(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A view with the positions first."""
    return tensor.narrow(_POSITIONS, start, stop - start).movedim(_POSITIONS, 0)


def _hash(tensor: torch.Tensor, length: int) -> xxhash.xxh3_128:
    rows = _rows(tensor, 0, length).contiguous().cpu()
    return xxhash.xxh3_128(tensors.memory(rows))
