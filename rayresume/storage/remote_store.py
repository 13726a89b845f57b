"""The store on any fsspec filesystem."""

from __future__ import annotations

import copy
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Self, TypeVar

import fsspec

from rayresume.errors import MissingObjectError, RayResumeError, StoreError, StoreRefusedError
from rayresume.storage.names import TEMPORARY, checked, folder, needs_single_writer, public_url, redact, temporary_name

T = TypeVar("T")

_SLOWEST_BYTES_PER_SECOND = 2**20
_ATOMIC_WRITES = {"gs", "gcs", "memory", "az", "abfs", "abfss"}
# gcsfs sends ifGenerationMatch=0 for mode="create". That has not been run against GCS itself.
_ATOMIC_CREATE = {"gs", "gcs", "memory"}
_MEMORY_LOCK = threading.Lock()  # fsspec's memory filesystem is not thread-safe.


class Connection:
    """A filesystem that stores share. It is made on first use, since making it may connect."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self.url = url
        self.options = options
        self._by_process: dict[int, tuple[Any, str]] = {}  # fsspec's connections don't survive a fork.
        self._lock = threading.Lock()

    def open(self) -> tuple[Any, str]:
        with self._lock:
            if (opened := self._by_process.get(os.getpid())) is None:
                fresh = {"use_listings_cache": False, "skip_instance_cache": True}
                fs, root = fsspec.url_to_fs(self.url, **self.options | fresh)
                if hasattr(fs, "retries"):
                    fs.retries = 1
                opened = self._by_process[os.getpid()] = fs, root.rstrip("/") + "/"
            return opened

    def forget(self) -> None:
        """Have the next use look for credentials again."""
        self._by_process = {}


class RemoteStore:
    def __init__(self, url: str, options: dict[str, Any], single_writer: bool, timeout: float) -> None:
        self._protocol, _, rest = public_url(url).partition("://")
        self.url = f"{self._protocol}://{rest.rstrip('/')}"
        self._connection = Connection(url, options)
        self._prefix = ""
        self._single_writer = single_writer
        self._timeout = timeout

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self._attempt("read", checked(key), lambda fs, path: self._get(fs, path, start or 0, stop))

    def put(self, key: str, data: bytes, *, durable: bool = True) -> None:
        self._attempt("write", checked(key), lambda fs, path: self._put(fs, path, bytes(data)))

    def create(self, key: str, data: bytes) -> bool:
        if self._attempt("write", checked(key), lambda fs, path: self._create(fs, path, bytes(data))):
            return True
        with suppress(MissingObjectError):
            return self.get(key) == data
        raise StoreError(f"Could not write {self.url}/{key}: it was being deleted.")

    def list(self, prefix: str = "") -> dict[str, int]:
        prefix = folder(prefix)
        found = self._attempt("list", prefix, lambda fs, path: sorted(self._list(fs, path)))
        # A name that ends in a slash is a folder marker, which consoles make.
        return {prefix + name: size for name, size in found if name[-1:] not in "/" and TEMPORARY not in name}

    def delete(self, keys: Iterable[str]) -> None:
        if names := [checked(key) for key in keys]:
            self._attempt("delete from", "", lambda fs, root: self._delete(fs, [root + name for name in names]))

    def probe(self) -> None:
        key = f"probe-{secrets.token_hex(8)}"
        self.put(key, b"")
        self.delete([key])

    def child(self, name: str) -> Self:
        child = copy.copy(self)
        child._prefix += folder(name)
        child.url = f"{self.url}/{folder(name)}".removesuffix("/")
        return child

    def _attempt(self, action: str, key: str, call: Callable[[Any, str], T]) -> T:
        """Turn whatever a backend raises into one of our errors, with no cause attached: causes hold credentials."""
        where = f"{self.url}/{key}".removesuffix("/")
        fs = None
        try:
            fs, root = self._bounded(self._connection.open)
            return call(fs, root + self._prefix + key)
        except RayResumeError:
            raise
        except Exception as error:
            kind = self._classify(error)
            if kind is MissingObjectError and (action != "read" or fs is None):
                kind = StoreRefusedError
            reason = "no answer in time" if isinstance(error, TimeoutError) else f"{type(error).__name__}: {error}"
        if kind is MissingObjectError:
            raise kind(f"{where} does not exist.")
        if kind is StoreRefusedError:
            self._connection.forget()
        reason = redact(reason, {"url": self._connection.url, "options": self._connection.options})
        raise kind(f"Could not {action} {where}: {reason.rstrip('.')}.")

    def _classify(self, error: Exception) -> type[RayResumeError]:
        if isinstance(error, FileNotFoundError):
            # Some backends raise this for any failure, with the true one as its cause.
            cause = error.__cause__
            return MissingObjectError if isinstance(cause, KeyError | FileNotFoundError | None) else StoreError
        refusals = (PermissionError, NotADirectoryError, NotImplementedError, TypeError, ImportError)
        return StoreRefusedError if isinstance(error, refusals) else StoreError

    def _seconds(self, size: int) -> float:
        return self._timeout + size / _SLOWEST_BYTES_PER_SECOND

    def _bounded(self, call: Callable[[], T], size: int = 0) -> T:
        """Few backends take a timeout, so wait for a thread that can be left behind."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                with _MEMORY_LOCK if self._protocol == "memory" else nullcontext():
                    future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="rayresume-store", daemon=True).start()
        return future.result(self._seconds(size))

    def _get(self, fs: Any, path: str, start: int, stop: int | None) -> bytes:
        info = self._bounded(lambda: fs.info(path))
        if info["type"] == "directory":
            raise FileNotFoundError(path)
        if start == 0 and stop is None:
            return self._bounded(lambda: fs.cat_file(path), info["size"])
        end = info["size"] if stop is None else min(stop, info["size"])
        return self._bounded(lambda: fs.cat_file(path, start=start, end=end), end - start) if start < end else b""

    def _put(self, fs: Any, path: str, data: bytes) -> None:
        def write() -> None:
            if self._protocol in _ATOMIC_WRITES:
                fs.pipe_file(path, data)
                return
            parent = path.rpartition("/")[0]
            fs.makedirs(parent, exist_ok=True)
            temporary = f"{parent}/{temporary_name()}"
            fs.pipe_file(temporary, data)
            fs.mv(temporary, path)

        self._bounded(write, len(data))

    def _create(self, fs: Any, path: str, data: bytes) -> bool:
        if self._protocol in _ATOMIC_CREATE:
            with suppress(FileExistsError):
                self._bounded(lambda: fs.pipe_file(path, data, mode="create"), len(data))
                return True
            return False
        if not self._single_writer:
            raise needs_single_writer(self.url)
        if self._if_present(lambda: fs.info(path)):
            return False
        self._put(fs, path, data)
        return True

    def _list(self, fs: Any, path: str) -> Iterator[tuple[str, int]]:
        # Not `find`, which takes an error for an empty folder.
        for info in self._if_present(lambda: fs.ls(path.rstrip("/"), detail=True)) or ():
            if info["name"].strip("/") == path.strip("/"):
                continue
            name = info["name"].rstrip("/").rpartition("/")[2]
            if info["type"] == "directory":
                yield from ((f"{name}/{key}", size) for key, size in self._list(fs, f"{path}{name}/"))
            else:
                yield name, info["size"]

    def _delete(self, fs: Any, paths: Iterable[str]) -> None:
        for path in paths:  # Not `rm`, which expands wildcards.
            self._if_present(partial(fs.rm_file, path))

    def _if_present(self, call: Callable[[], T]) -> T | None:
        try:
            return self._bounded(call)
        except FileNotFoundError as error:
            if self._classify(error) is not MissingObjectError:
                raise
            return None
