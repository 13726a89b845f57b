"""The store on any fsspec filesystem."""

from __future__ import annotations

import copy
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, ClassVar, Self, TypeVar

from rayresume.errors import MissingObjectError, StoreError
from rayresume.storage.failures import classify, response_of
from rayresume.storage.filesystem import Connection, Filesystem
from rayresume.storage.names import TEMPORARY, checked, folder, needs_single_writer, public_url, temporary_name
from rayresume.storage.scratch import path_from_start

T = TypeVar("T")

_SLOWEST_BYTES_PER_SECOND = 2**20
# The backends that send a condition for mode="create". The others look first and write afterwards, or ignore it.
_CONDITIONAL_WRITES = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory"}


class RemoteStore:
    """A `Store` at a URL. Each public method checks its keys, and runs a private one that a subclass may replace."""

    _upload_options: ClassVar[dict[str, Any]] = {}  # for the backend's `put_file`

    def __init__(self, url: str, options: dict[str, Any], single_writer: bool, timeout: float) -> None:
        protocol, _, rest = public_url(url).partition("://")
        self.url = f"{protocol}://{rest.rstrip('/')}"
        self._filesystem = Filesystem(url, options, timeout, _SLOWEST_BYTES_PER_SECOND)
        self._prefix = ""
        self._single_writer = single_writer
        self._probed: dict[str, bool] = {}  # What probes have shown of the server. Child stores share it.

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def get(self, key: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self._run("read", checked(key), self._get, start or 0, stop)

    def put(self, key: str, data: bytes, *, durable: bool = True) -> None:
        self._run("write", checked(key), self._put, bytes(data))

    def put_file(self, key: str, file: IO[bytes]) -> None:
        self._run("write", checked(key), self._put_file, file)

    def create(self, key: str, data: bytes) -> bool:
        if self._run("write", checked(key), self._create, bytes(data)):
            return True
        with suppress(MissingObjectError):
            return self.get(key) == data
        raise StoreError(f"Could not write {self.url}/{key}: it was being deleted.")

    def list(self, prefix: str = "") -> dict[str, int]:
        prefix = folder(prefix)
        entries = self._run("list", prefix, lambda connection, path: sorted(self._list(connection, path)))
        sizes = {}
        for name, size in entries:
            is_folder_marker = not name or name.endswith("/")  # The clouds' web consoles make these.
            if not is_folder_marker and TEMPORARY not in name:
                sizes[prefix + name] = size
        return sizes

    def delete(self, keys: Iterable[str]) -> None:
        names = [checked(key) for key in keys]
        if names:
            self._run("delete from", "", self._delete, names)

    def probe(self) -> None:
        key = f"probe-{secrets.token_hex(8)}"
        self.put(key, b"")
        self.delete([key])

    def child(self, name: str) -> Self:
        child = copy.copy(self)
        child._prefix += folder(name)
        child.url = f"{self.url}/{folder(name)}".removesuffix("/")
        return child

    def _run(self, action: str, key: str, method: Callable[..., T], *args: Any) -> T:
        """Make one attempt at `method(connection, the key's path, *args)`."""

        def operation(connection: Connection, root: str) -> T:
            return method(connection, f"{root.rstrip('/')}/{self._prefix}{key}", *args)

        name = f"{self.url}/{key}".removesuffix("/")
        return self._filesystem.run(action, name, operation, may_be_missing=action == "read")

    def _get(self, connection: Connection, path: str, start: int, stop: int | None) -> bytes:
        info = connection.call("info", path)
        if info["type"] == "directory":
            raise FileNotFoundError(path)
        if start == 0 and stop is None:
            return connection.call("cat_file", path, size=info["size"])
        end = info["size"] if stop is None else min(stop, info["size"])
        if start >= end:
            return b""
        return connection.call("cat_file", path, start=start, end=end, size=end - start)

    def _put(self, connection: Connection, path: str, data: bytes) -> None:
        connection.write(path, lambda target: connection.call("pipe_file", target, data, size=len(data)))

    def _put_file(self, connection: Connection, path: str, file: IO[bytes]) -> None:
        source = str(path_from_start(file))
        options = {"size": os.fstat(file.fileno()).st_size, **self._upload_options}
        connection.write(path, lambda target: connection.call("put_file", source, target, **options))

    def _create(self, connection: Connection, path: str, data: bytes) -> bool:
        if self._create_is_atomic(connection, path):
            return _create_if_absent(connection, path, data)
        if not self._single_writer:
            raise needs_single_writer(self.url)
        if _if_present(connection, "info", path):
            return False
        self._put(connection, path, data)
        return True

    def _create_is_atomic(self, connection: Connection, path: str) -> bool:
        """Whether the server refuses to create an object that exists. That is tested once, beside `path`.

        Some S3-compatible servers ignore the condition, and overwrite the object.
        """
        if connection.protocol in _CONDITIONAL_WRITES and "atomic" not in self._probed:
            probe = f"{path.rpartition('/')[0]}/{temporary_name()}"
            try:
                _create_if_absent(connection, probe, b"1")
                was_overwritten = _create_if_absent(connection, probe, b"2")
                self._probed["atomic"] = not was_overwritten
            except OSError as error:
                status, _ = response_of(error)
                if status != 501:  # A server from before conditional writes answers with 501.
                    raise
                self._probed["atomic"] = False
            with suppress(Exception):  # If it stays, listings hide it.
                connection.call("rm_file", probe)
        return self._probed.get("atomic", False)

    def _list(self, connection: Connection, path: str) -> Iterator[tuple[str, int]]:
        # fsspec's `find` is not used, because it reports a folder as empty when listing it fails.
        entries = _if_present(connection, "ls", path.rstrip("/"), detail=True) or ()
        for info in entries:
            if info["name"].strip("/") == path.strip("/"):
                continue
            name = info["name"].rstrip("/").rpartition("/")[2]
            if info["type"] == "directory":
                for key, size in self._list(connection, f"{path}{name}/"):
                    yield f"{name}/{key}", size
            else:
                yield name, info["size"]

    def _delete(self, connection: Connection, root: str, keys: Iterable[str]) -> None:
        for key in keys:  # fsspec's `rm` is not used, because it expands wildcards.
            _if_present(connection, "rm_file", root + key)


def _create_if_absent(connection: Connection, path: str, data: bytes) -> bool:
    try:
        connection.call("pipe_file", path, data, mode="create", size=len(data))
    except OSError as error:
        status, _ = response_of(error)
        if isinstance(error, FileExistsError) or status == 412:  # 412 is "precondition failed".
            return False
        raise
    return True


def _if_present(connection: Connection, method: str, path: str, **kwargs: Any) -> Any:
    """The call's result, or None if the store says that there is no such path."""
    try:
        return connection.call(method, path, **kwargs)
    except FileNotFoundError as error:
        kind, _ = classify(error)
        if kind is not MissingObjectError:
            raise
        return None
