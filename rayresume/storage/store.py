"""Objects under a URL: the one way that rayresume reaches storage.

Every call is a single attempt, and callers decide about retries. A failure is a `StoreError`, which says nothing about
whether the object exists or the write landed. It is a `StoreRefusedError` where another attempt can't help.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, Protocol

from rayresume.errors import UsageError
from rayresume.storage.local_store import LocalStore
from rayresume.storage.names import redact

__all__ = ["Store", "open_store", "redact"]


class Store(Protocol):
    """Synchronous and thread-safe. Keys are relative paths with forward slashes."""

    url: str
    """Absolute and free of credentials: safe to print, and to open in another process."""

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        """Read an object, or a range of it. A range past the end gives fewer bytes.

        Raises `MissingObjectError` only when the store has said that there is no such object.
        """

    def put(self, key: str, data: bytes, *, durable: bool = True) -> None:
        """Write or replace an object, whole or not at all. Unless `durable`, a power cut may lose or damage it."""

    def put_file(self, key: str, file: IO[bytes]) -> None:
        """Like `put`, with the whole content of an open file on disk. It is not read into memory at once."""

    def create(self, key: str, data: bytes) -> bool:
        """Write an object durably if it is absent. True if it now holds `data`, so a repeated call is harmless."""

    def list(self, prefix: str = "") -> dict[str, int]:
        """The size of every object under a folder, at any depth, by its key from the store's root, in key order."""

    def delete(self, keys: Iterable[str]) -> None:
        """Remove objects, in no particular order. Absent ones are fine."""

    def probe(self) -> None:
        """Check that the store can be written, and fail as a write would if it can't. It leaves nothing behind."""

    def child(self, name: str) -> Store:
        """The store whose root is a folder of this one."""


def open_store(
    url: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    *,
    single_writer: bool = False,
    timeout: float = 10.0,
) -> Store:
    """Open a folder or an fsspec URL, with no I/O.

    `single_writer`, which may also be a storage option, is the user's promise that nobody else writes there. Backends
    with no atomic create-if-absent need it. A remote call gets `timeout` seconds, and more for large objects.
    """
    location = os.fspath(url) if isinstance(url, str | os.PathLike) else None
    if not isinstance(location, str) or not location or "\0" in location:
        raise UsageError(f"A storage location must be a path or a URL, not {redact(repr(url))}.")
    if not isinstance(storage_options, Mapping | None):
        raise UsageError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    options = dict(storage_options or {})
    single_writer = bool(options.pop("single_writer", False)) or single_writer

    protocol, separator, rest = location.partition("://")
    if not separator or protocol in ("file", "local"):
        path = Path(rest if separator else location)
        return LocalStore(path.expanduser().absolute(), single_writer)

    if "::" in protocol:
        raise UsageError(f"Can't store at {redact(location)}: a chained URL could answer from a stale cache.")

    import fsspec  # Local paths don't pay for these imports.

    try:
        fsspec.get_filesystem_class(protocol)
    except (ValueError, ImportError) as error:
        raise UsageError(f"Can't store at {redact(location)}: {str(error).rstrip('.')}.") from None
    if protocol in ("s3", "s3a"):
        from rayresume.storage.s3_store import S3Store

        return S3Store(location, options, single_writer=single_writer, timeout=timeout)
    from rayresume.storage.remote_store import RemoteStore

    return RemoteStore(location, options, single_writer=single_writer, timeout=timeout)
