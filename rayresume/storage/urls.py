"""Users' own files at fsspec URLs: models, inputs and outputs. Calls are bounded, retried and never show a secret."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from rayresume.errors import MissingObjectError, RayResumeError, StoreError, StoreRefusedError
from rayresume.storage.names import public_url, redact, temporary_name

T = TypeVar("T")

TIMEOUT = 10.0
SLOWEST_BYTES_PER_SECOND = 2**17
PAUSES = (0.2, 0.8, None)  # after each failed attempt
HTTP_OPTIONS = ("headers", "cookies", "params", "proxy", "ssl")
ATOMIC_UPLOADS = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "http", "https"}
VERSION_FIELDS = ("ETag", "etag", "generation", "Last-Modified", "mtime", "created")
REFUSALS = (PermissionError, IsADirectoryError, NotImplementedError, ImportError, TypeError, ValueError)


def local_path(location: str) -> Path | None:
    """The path that a location means, unless it is a URL."""
    path = re.sub("^(file|local)://", "", location)
    return None if "://" in path else Path(path).expanduser().absolute()


@dataclass(frozen=True, repr=False)
class Url:
    """Plain data, so it can travel. Calls raise `MissingObjectError`, `StoreRefusedError` or `StoreError`."""

    text: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __repr__(self) -> str:
        return public_url(self.text)

    def __truediv__(self, name: str) -> Self:
        path, *rest = re.split(r"(\?|::(?=\w+(?:://|::)))", self.text, maxsplit=1)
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
        paths = self._call("list", lambda fs, path: fs.ls(path, detail=False, **_within(fs)))
        return {path.rstrip("/").rpartition("/")[2] for path in paths}

    def status(self) -> tuple[int | None, str | None]:
        """The file's size, and a mark that changes when it is written. A server may tell neither."""
        info = self._call("read", lambda fs, path: fs.info(path, **_within(fs)))
        if info["type"] == "directory":
            raise StoreRefusedError(f"Could not read {self}: it is a folder.")
        return info["size"], next((str(info[name]) for name in VERSION_FIELDS if info.get(name)), None)

    def read(self, start: int, stop: int) -> bytes:
        """A web server that knows no ranges answers with the whole file."""
        return self._call(
            "read", lambda fs, path: fs.cat_file(path, start=start, end=stop, **_within(fs, stop - start))
        )

    def download(self, target: Path, size: int | None) -> None:
        self._call("read", lambda fs, path: fs.get_file(path, str(target), **_within(fs, size or 2**32)))
        if size is not None and target.stat().st_size != size:
            raise StoreError(f"Could not read {self}: it changed or broke off on the way.")

    def upload(self, source: Path) -> None:
        """The file appears whole or not at all."""

        def put(fs: Any, path: str) -> None:
            limit = _within(fs, source.stat().st_size)
            if self.protocol in ATOMIC_UPLOADS:
                fs.put_file(str(source), path, **limit, **{"method": "put"} if self.is_web else {})
                return
            folder = path.rpartition("/")[0]
            temporary = f"{folder}/{temporary_name()}"
            fs.makedirs(folder, exist_ok=True)
            try:
                fs.put_file(str(source), temporary, **limit)
                fs.mv(temporary, path)
            finally:
                if fs.exists(temporary):
                    fs.rm_file(temporary)

        self._call("write", put)

    def check_writable(self) -> None:
        """Write an empty file beside this one, and remove it. A web address may be signed for one name alone."""

        def probe(fs: Any, path: str) -> None:
            if not self.file_name or "/" not in path:
                raise ValueError("the URL must end in a file's name")
            folder = path.rpartition("/")[0]
            if self.protocol not in ATOMIC_UPLOADS:
                fs.makedirs(folder, exist_ok=True)
            fs.pipe_file(temporary := f"{folder}/{temporary_name()}", b"", **_within(fs))
            with suppress(PermissionError):
                fs.rm_file(temporary, **_within(fs))

        if not self.is_web:
            self._call("write", probe)

    def _call(self, action: str, call: Callable[[Any, str], T]) -> T:
        for pause in PAUSES:
            try:
                return call(*self._open())
            except Exception as error:  # each backend has exceptions of its own
                kind, reason = _classify(error)
            if kind is not StoreError or pause is None:
                break
            time.sleep(pause)
        # Raised out here, with no cause attached: causes hold credentials.
        if kind is MissingObjectError and action != "write":
            raise kind(f"{self} does not exist.")
        reason = redact(reason, {"url": self.text, "options": self.options}).rstrip(".")
        raise (StoreError if kind is StoreError else StoreRefusedError)(f"Could not {action} {self}: {reason}.")

    def _open(self) -> tuple[Any, str]:
        import fsspec

        options = {name: value for name, value in self.options.items() if name != "single_writer"}
        if self.is_web:
            from aiohttp import ClientTimeout

            # One set of options serves a whole job, and a bucket's keys are not for a web server.
            options = {name: options[name] for name in HTTP_OPTIONS if name in options}
            timeout = ClientTimeout(total=None, sock_connect=TIMEOUT, sock_read=3 * TIMEOUT)
            options["client_kwargs"] = {"timeout": timeout, "trust_env": True}
        elif self.protocol in ("s3", "s3a"):
            config = {"connect_timeout": TIMEOUT, "read_timeout": 3 * TIMEOUT, "retries": {"total_max_attempts": 1}}
            options["config_kwargs"] = config | {"max_pool_connections": 32} | (options.get("config_kwargs") or {})
        fs, path = fsspec.url_to_fs(self.text, **options | {"use_listings_cache": False})
        if hasattr(fs, "retries"):
            fs.retries = 1
        return fs, path


def _within(fs: Any, size: int = 0) -> dict[str, float]:
    return {"timeout": TIMEOUT + size / SLOWEST_BYTES_PER_SECOND} if fs.async_impl else {}


def _classify(error: BaseException) -> tuple[type[RayResumeError], str]:
    # The HTTP backend raises FileNotFoundError for any failure, with the true one as its cause.
    if isinstance(error, FileNotFoundError) and type(error.__cause__).__module__.startswith("aiohttp"):
        assert error.__cause__
        error = error.__cause__
    if isinstance(status := getattr(error, "status", None), int):
        passing = status >= 500 or status in (408, 429)
        return MissingObjectError if status == 404 else StoreError if passing else StoreRefusedError, f"HTTP {status}"
    if isinstance(error, TimeoutError) or isinstance(error.__cause__, TimeoutError):
        return StoreError, "no answer in time"
    if isinstance(error, FileNotFoundError):
        return MissingObjectError, str(error)
    refused = isinstance(error, REFUSALS) or type(error).__name__.endswith("CredentialsError")
    return StoreRefusedError if refused else StoreError, str(error) or type(error).__name__
