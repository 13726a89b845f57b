"""Records of calls: the stored format, and which ones are kept.

A record is `calls/ADDRESS.safetensors`. An outermost call's address is a digest and a count; the calls inside append
their ordinal, so `3f…-0.2.5` is the sixth call in the third call of `3f…-0`.
"""

import json
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
import xxhash

from rayresume.resumable.arena import on_its_own
from rayresume.resumable.tensors import digest, digest_json, is_ordinary, memory, to_json
from rayresume.storage.local_store import LocalStore
from rayresume.storage.retry import Retrier
from rayresume.storage.safetensors_header import SafetensorsHeader
from rayresume.storage.store import Store

log = logging.getLogger("rayresume")

FORMAT = "rayresume-call"
VERSION = 2
_READABLE = ("1", "2")  # Version 2 only adds to version 1.
MOST_BODY_BYTES = 32 * 2**20  # A body is escaped again to go in the header, which safetensors limits to 100 MB.
_SUFFIX = ".safetensors"
RETRY_SECONDS = 2.0
WRITERS = 16
MOST_BYTES_TOGETHER = 4 * 2**20  # Writes share the link, and each has a time limit for its own size only.

Copier = Callable[[memoryview], memoryview]


@dataclass
class CallRecord:
    """What one call did, before it is saved."""

    body: str
    """JSON text. Python objects would take several times the memory."""
    copies: dict[str, memoryview] = field(default_factory=dict)
    """The bytes to store, by name."""
    views: dict[str, tuple[torch.Tensor, str]] = field(default_factory=dict)
    """The bytes to store that are not copied yet, each with its digest. The model may still change these tensors."""
    weights: dict[str, str] | None = None
    """What `WeightsFingerprint.in_full` gave. It is filled in before the record is saved."""

    @cached_property
    def nbytes(self) -> int:
        copied = sum(data.nbytes for data in self.copies.values())
        return copied + sum(view.nbytes for view, _ in self.views.values()) + len(self.body)

    def copy_tensors(self, budget: float, copy: Copier) -> None:
        """Turn views into copies, the smallest first, up to `budget` bytes.

        A view is also copied if it would keep an accelerator's memory, or a much larger tensor, from being freed.
        """
        self.copies = {name: copy(data) for name, data in self.copies.items()}
        views = {name: view for name, (view, _) in self.views.items()}
        for name in sorted(views, key=lambda name: views[name].nbytes):
            view = views[name]
            budget -= view.nbytes
            if budget >= 0 or not view.is_cpu or view.untyped_storage().nbytes() > 2 * view.nbytes:
                self.copies[name] = _copy(view, copy)
                del self.views[name]

    def serialize(self) -> bytes | None:
        """The bytes of the record's file. None if a tensor has been changed since the call returned."""
        if not all(is_ordinary(view) for view, _ in self.views.values()):
            return None
        buffers = self.copies | {name: _copy(view, on_its_own) for name, (view, _) in self.views.items()}
        checksums = {name: xxhash.xxh3_128_hexdigest(data) for name, data in buffers.items()}
        if any(checksums[name] != expected for name, (_, expected) in self.views.items()):
            return None
        # The two JSON objects are joined as text, so that the body needn't be parsed again.
        more_fields = to_json({"weights": self.weights, "checksums": checksums})
        body = f"{self.body.removesuffix('}')},{more_fields.removeprefix('{')}"
        metadata = {"format": FORMAT, "version": str(VERSION), "record": body, "checksum": digest_json(body)}
        return safetensors.numpy.save({name: np.asarray(data) for name, data in buffers.items()}, metadata)


def parse(stored: bytes) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A record's body and its tensors' bytes. A damaged record can raise any exception."""
    metadata = SafetensorsHeader.read(lambda start, stop: stored[start:stop]).metadata
    if metadata["format"] != FORMAT or metadata["version"] not in _READABLE:
        raise ValueError(f"this release can't read version {metadata['version']} of {metadata['format']}")
    body = json.loads(metadata["record"])
    data = safetensors.torch.load(stored)
    checksums = {name: digest(tensor) for name, tensor in data.items()}
    if digest_json(metadata["record"]) != metadata["checksum"] or checksums != body["checksums"]:
        raise ValueError("its checksum does not match")
    return body, data


class RecordStore:
    """The records of finished calls, in memory and in the store.

    A call's record replaces those of the calls inside it. This class takes no locks: the `Saver` does that.
    """

    def __init__(self, store: Store) -> None:
        self.url = store.url
        self.unsaved: dict[str, CallRecord] = {}
        self.unsaved_bytes = 0
        self._store = store.child("calls")
        self._retry = Retrier(RETRY_SECONDS, quiet=True, min_attempts=3).blocking
        # A write to an object store is as slow as a token, and each token has a record. A folder needs no threads, and
        # a signal handler can't always start one.
        self._writers = 1 if isinstance(store, LocalStore) else WRITERS
        self._saved: defaultdict[str, set[str]] = defaultdict(set)  # The saved records' addresses, by outermost call.
        self._obsolete: set[str] = set()  # The addresses of the saved records that are yet to be deleted.
        for key in self._retry(self._store.list):
            if key.endswith(_SUFFIX):
                self._saved[_outermost(key)].add(key.removesuffix(_SUFFIX))
        self._retry(self._store.probe)  # Learn of a read-only store now, not at the first save.

    def __contains__(self, address: str) -> bool:
        return address in self._saved.get(_outermost(address), ())

    def holds_any_of(self, address: str) -> bool:
        """Whether any call of the same pass has a saved record."""
        return bool(self._saved.get(_outermost(address)))

    def outermost(self) -> set[str]:
        """The outermost calls that have a saved record, or one inside them."""
        return {address for address, saved in self._saved.items() if saved}

    def read(self, address: str) -> bytes:
        return self._retry(self._store.get, address + _SUFFIX)

    def add(self, address: str, record: CallRecord) -> None:
        """Keep a record until the next save. It replaces the unsaved ones inside it, which are the newest."""
        while self.unsaved:
            newest = next(reversed(self.unsaved))
            if not newest.startswith(address + "."):
                break
            self.drop([newest])
        self.drop([address])
        self.unsaved[address] = record
        self.unsaved_bytes += record.nbytes

    def drop(self, addresses: Iterable[str]) -> None:
        """Forget these unsaved records."""
        for address in addresses:
            record = self.unsaved.pop(address, None)
            if record:
                self.unsaved_bytes -= record.nbytes

    def supersede(self, address: str) -> None:
        """Note that this call's record is saved, so that the ones inside it can be deleted."""
        saved = self._saved[_outermost(address)]
        inside = {other for other in saved if other.startswith(address + ".")}
        self._obsolete |= inside
        saved -= inside
        saved.add(address)

    def save(self) -> None:
        """Write the new records before deleting those that they replace, so that a crash loses no work."""
        while self.unsaved:
            self._write(self._next_batch())
        self._delete_obsolete()

    def _next_batch(self) -> list[str]:
        """The oldest unsaved records: as many as may be written together, and at least one."""
        batch: list[str] = []
        size = 0
        for address in list(islice(self.unsaved, self._writers)):
            size += self.unsaved[address].nbytes
            if batch and size > MOST_BYTES_TOGETHER:
                break
            batch.append(address)
        return batch

    def remove(self, outermost: Iterable[str]) -> None:
        """Delete the saved records of these outermost calls, and of the calls inside them."""
        for address in outermost:
            self._obsolete |= self._saved.pop(address, set())
        self._delete_obsolete()

    def _write(self, addresses: list[str]) -> None:
        puts = {}
        for address in addresses:
            data = self.unsaved[address].serialize()
            if data is None:
                log.info("Not saving call %s: its output has since been changed in place.", address)
                self.drop([address])
            else:
                puts[address] = partial(self._retry, self._store.put, address + _SUFFIX, data)
        failures = _run_together(puts)
        for address in puts:
            if address not in failures:
                self.supersede(address)
                self.drop([address])
        if failures:
            raise next(iter(failures.values()))

    def _delete_obsolete(self) -> None:
        self._retry(self._store.delete, [address + _SUFFIX for address in self._obsolete])
        self._obsolete.clear()


def is_outermost(address: str) -> bool:
    return _outermost(address) == address


def _outermost(address: str) -> str:
    return address.partition(".")[0]


def _run_together(calls: Mapping[str, Callable[[], None]]) -> dict[str, Exception]:
    """Make the calls at the same time, the first on this thread. Returns the exceptions of those that failed.

    This uses no executor, because a signal handler may find an executor's lock taken by its own thread.
    """
    failures = {}

    def run(name: str) -> None:
        try:
            calls[name]()
        except Exception as error:
            failures[name] = error

    names = list(calls)
    threads = [threading.Thread(target=run, args=[name], daemon=True) for name in names[1:]]
    for thread in threads:
        thread.start()
    if names:
        run(names[0])
    for thread in threads:
        thread.join()
    return failures


def _copy(tensor: torch.Tensor, copy: Copier) -> memoryview:
    dense = tensor.contiguous().cpu()
    return copy(memory(dense))
