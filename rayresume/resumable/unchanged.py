"""Quick proofs that something is as it was, so that the last pass's description of it still holds."""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch

from rayresume.resumable import values
from rayresume.resumable.tensors import version

_LAYOUT = attrgetter("__class__", "dtype", "shape")


class ModuleWatch:
    """Shows whether modules still have the same classes, and the very same objects in chosen attributes and dicts.

    It runs for every module at every pass, so its loops are left to `map` and `chain`.
    """

    def __init__(self, modules: list[Any], tables: tuple[str, ...], attributes: Callable[[Any], Iterable[str]]) -> None:
        """`tables` names two or more dicts that each module has, and `attributes` gives its other names to watch.

        Any new attribute counts as a change.
        """
        self._modules = modules
        self._getters = [itemgetter(*tables, *attributes(module)) for module in modules]
        self._tables = [vars(module)[name] for module in modules for name in tables]
        self._filled = list(filter(None, self._tables))  # For the empty tables, the length is enough.
        self._lengths = self._read_lengths()
        self._contents = list(self._read_contents())

    def intact(self) -> bool:
        try:
            return self._read_lengths() == self._lengths and all(map(is_, self._read_contents(), self._contents))
        except KeyError:  # An attribute was deleted.
            return False

    def _read_lengths(self) -> list[int]:
        return list(map(len, chain(map(vars, self._modules), self._tables)))

    def _read_contents(self) -> Iterable[Any]:
        attributes = [get(module.__dict__) for get, module in zip(self._getters, self._modules, strict=True)]
        classes = map(type, self._modules)
        table_keys = chain.from_iterable(self._filled)
        table_values = chain.from_iterable(map(dict.values, self._filled))
        return chain(classes, *attributes, table_keys, table_values)


class ContentsWatch:
    """Shows whether lists, dicts and other plain objects still have the same classes and the very same contents."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects
        self._contents = self._read()

    def intact(self) -> bool:
        contents = self._read()
        return len(contents) == len(self._contents) and all(map(is_, contents, self._contents))

    def _read(self) -> list[Any]:
        """All the objects' contents in one flat list. Each object itself marks where its items and attributes begin."""
        contents: list[Any] = []
        for value in self._objects:
            items, attributes, built_with = values.contents(value)
            contents += (value, type(value), built_with, *items)
            contents += (value, *attributes, *attributes.values())
        return contents


class MemoryWatch:
    """Shows whether ordinary CPU tensors lie where they did, with the same bytes in the given views of their memory."""

    def __init__(self, tensors: list[torch.Tensor], views: list[memoryview]) -> None:
        self._tensors = tensors
        self._views = views
        self._layouts = self._read_layouts()
        self._bytes = self._read_bytes()

    def intact(self) -> bool:
        try:  # The layouts come first: the views of a tensor that has moved point at freed memory.
            return self._read_layouts() == self._layouts and self._read_bytes() == self._bytes
        except RuntimeError:  # A tensor was swapped for a kind that has no memory of its own.
            return False

    def _read_layouts(self) -> list[list[Any]]:
        cls = torch.Tensor
        readers: Any = _LAYOUT, cls.data_ptr, cls.stride, cls.is_conj, cls.is_neg, version
        return [list(map(read, self._tensors)) for read in readers]

    def _read_bytes(self) -> bytes:
        return b"".join(self._views)
