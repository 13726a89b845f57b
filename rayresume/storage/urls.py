"""Users' own files at fsspec URLs: models, inputs and outputs. Calls are bounded, retried and never show a secret."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rayresume.errors import MissingObjectError, StoreError, StoreRefusedError
from rayresume.storage.names import public_url, temporary_name
from rayresume.storage.retry import Retrier

if TYPE_CHECKING:
    from rayresume.storage.filesystem import Connection

T = TypeVar("T")

TIMEOUT = 10.0
SLOWEST_BYTES_PER_SECOND = 2**17
# The fields of a file's `info` that change when it is written, in order of preference.
VERSION_FIELDS = ("ETag", "etag", "generation", "Last-Modified", "mtime", "created", "blob_id")
LISTING_BYTES = 1 << 25  # A listing gets as much time as reading this many bytes.
UNKNOWN_SIZE = 2**32  # A download of unknown size gets as much time as this many bytes.
# Where a URL's path ends: at its query, or at the next part of a chained URL.
_END_OF_PATH = re.compile(r"(\?|::(?=\w+(?:://|::)))")


def local_path(location: str) -> Path | None:
    """The path that a location means, unless it is a URL."""
    path = re.sub("^(file|local)://", "", location)
    return None if "://" in path else Path(path).expanduser().absolute()


@dataclass(frozen=True, repr=False)
class Url:
    """A file or a folder at a URL. It is plain data, so it can be sent to another process.

    Its calls raise `MissingObjectError`, `StoreRefusedError` or `StoreError`.
    """

    text: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    retry_seconds: float = 1.0  # A call that fails is made at least three times.

    def __repr__(self) -> str:
        return public_url(self.text)

    def __truediv__(self, name: str) -> Self:
        path, *rest = _END_OF_PATH.split(self.text, maxsplit=1)
        return replace(self, text="".join([path.removesuffix("/"), "/", name, *rest]))

    @property
    def protocol(self) -> str:
        return self.text.partition("://")[0]

    @property
    def file_name(self) -> str:
        return str(self).partition("::")[0].rpartition("/")[2]

    @property
    def is_web(self) -> bool:
        return self.protocol in ("http", "https")

    def names(self) -> set[str]:
        """The names of the files and folders directly in this folder."""
        paths = self._call("list", lambda connection, path: connection.call("ls", path, detail=False))
        return {path.rstrip("/").rpartition("/")[2] for path in paths}

    def is_folder(self) -> bool:
        return self._info()["type"] == "directory"

    def glob(self, pattern: str) -> dict[str, int]:
        """The size of each file that matches, by its path from this folder."""

        def find(connection: "Connection", path: str) -> dict[str, int]:
            folder = path.rstrip("/") + "/"
            matches = connection.call("glob", folder + pattern, detail=True, size=LISTING_BYTES)
            sizes = {}
            for name, info in matches.items():
                if info["type"] == "file":
                    relative = name.lstrip("/").removeprefix(folder.lstrip("/"))
                    sizes[relative] = info["size"]
            return sizes

        try:
            return self._call("list", find)
        except MissingObjectError:
            return {}

    def status(self) -> tuple[int | None, str | None]:
        """The file's size, and a mark that changes when it is written. A server may tell neither."""
        info = self._info()
        if info["type"] == "directory":
            raise StoreRefusedError(f"Could not read {self}: it is a folder.")
        versions = (str(info[name]) for name in VERSION_FIELDS if info.get(name))
        return info["size"], next(versions, None)

    def read(self, start: int, stop: int) -> bytes:
        """A range of the file. A web server that doesn't support ranges answers with the whole file."""

        def read_range(connection: "Connection", path: str) -> bytes:
            return connection.call("cat_file", path, start=start, end=stop, size=stop - start)

        return self._call("read", read_range)

    def download(self, target: Path, size: int | None) -> None:
        """Copy the file to a local path. `size` is the size that it must have, if that is known."""

        def get(connection: "Connection", path: str) -> None:
            connection.call("get_file", path, str(target), size=size or UNKNOWN_SIZE)

        self._call("read", get)
        if size is not None and target.stat().st_size != size:
            raise StoreError(f"Could not read {self}: it changed or broke off on the way.")

    def upload(self, source: Path) -> None:
        """Copy a local file to this URL, where it appears whole or not at all."""

        def put(connection: "Connection", path: str) -> None:
            options: dict[str, Any] = {"size": source.stat().st_size}
            if self.is_web:
                options["method"] = "put"
            connection.write(path, lambda target: connection.call("put_file", str(source), target, **options))

        self._call("write", put)

    def check_writable(self) -> None:
        """Write an empty file beside this one, and remove it.

        A web address is not checked, because it may be signed for this one name alone.
        """

        def probe(connection: "Connection", path: str) -> None:
            if not self.file_name or "/" not in path:
                raise ValueError("the URL must end in a file's name")
            temporary = f"{path.rpartition('/')[0]}/{temporary_name()}"
            connection.write(temporary, lambda target: connection.call("pipe_file", target, b""))
            with suppress(PermissionError):
                connection.call("rm_file", temporary)

        if not self.is_web:
            self._call("write", probe)

    def _info(self) -> dict[str, Any]:
        return self._call("read", lambda connection, path: connection.call("info", path))

    def _call(self, action: str, operation: Callable[["Connection", str], T]) -> T:
        from rayresume.storage.filesystem import Filesystem  # Local paths don't pay for importing fsspec.

        filesystem = Filesystem(self.text, self.options, timeout=TIMEOUT, slowest_rate=SLOWEST_BYTES_PER_SECOND)
        retry = Retrier(self.retry_seconds, quiet=True, min_attempts=3)
        may_be_missing = action != "write"
        return retry.blocking(filesystem.run, action, str(self), operation, may_be_missing)
