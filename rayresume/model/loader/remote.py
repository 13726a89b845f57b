"""A model's files at an fsspec URL, read by byte range through a cache on this node's disk."""

import logging
import os
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from rayresume.errors import MissingObjectError, ModelError, StoreError, StoreRefusedError
from rayresume.model.loader.files import Files
from rayresume.storage import weight_cache
from rayresume.storage.atomic import atomic_write
from rayresume.storage.urls import Url

log = logging.getLogger("rayresume")

CONNECTIONS = 16
PART_BYTES = 2**23  # A tensor is fetched and cached in parts of this size.
CHECKSUM_BYTES = 8
LOCK_SECONDS = 3600


@dataclass
class RemoteFiles(Files):
    """The files in a folder at a URL. A file's stamp is "SIZE:VERSION", with no size if the server gives none."""

    url: Url
    _stamps: dict[str, str] = field(default_factory=dict)  # each file's stamp, as it was last seen
    _bundle: dict[str, str] = field(default_factory=dict)  # the files that share a folder, with their first stamps
    _ranges: bool = True  # whether the server can send a range of bytes
    # The version of a file whose server gives none. It is random, so a later run never trusts the cached bytes.
    _nonce: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def name(self) -> str:
        return str(self.url).removesuffix("/")

    def listing(self, candidates: Iterable[str], subfolder: str) -> set[str]:
        """The names of the files in the folder, and of those in one `subfolder` of it.

        A web server lists no files, so it is asked for each of `candidates`.
        """
        try:
            names = self._probe(list(candidates)) if self.url.is_web else self.url.names()
            if subfolder in names:
                names |= {f"{subfolder}/{name}" for name in (self.url / subfolder).names()}
        except MissingObjectError:
            names = set()
        except StoreRefusedError as error:
            raise ModelError(str(error)) from None
        if not names:
            raise ModelError(f"There is no model at {self.name}: the URL must be that of a folder with a config.json.")
        return names

    def bundle(self, files: Iterable[str]) -> None:
        files = list(files)
        stamps = _pool(os.getpid()).map(self.stamp, files)
        self._bundle = dict(zip(files, stamps, strict=True))
        if self.url.is_web and len(self.peek(files[0], 0, 1)) > 1:
            log.warning("%s serves no byte ranges, so every node downloads whole files.", self.name)
            self._ranges = False

    def stamp(self, file: str) -> str:
        with self._explained(file):
            size, version = (self.url / file).status()
        size_text = "" if size is None else str(size)
        self._stamps[file] = f"{size_text}:{version or self._nonce}"
        return self._stamps[file]

    def size(self, file: str) -> int:
        return self._stated_size(file) or super().size(file)

    def path(self, file: str) -> Path:
        folder = self._folder(file)
        path = folder / file
        with self._explained(file):
            if not path.exists():
                weight_cache.make_folder(folder)
                path.parent.mkdir(parents=True, exist_ok=True)  # The file's name may hold folders.
                with FileLock(f"{path}.lock", timeout=LOCK_SECONDS):  # The stages on one node download it once.
                    if not path.exists():
                        # The file is needed, so it is downloaded even if there is no room for it.
                        weight_cache.make_room(self._stated_size(file) or 0, self._in_use)
                        self._download(file, path)
        weight_cache.touch(path)
        return path

    def peek(self, file: str, start: int, stop: int) -> bytes:
        if not self._ranges:
            return super().peek(file, start, stop)
        with self._explained(file):
            return (self.url / file).read(start, stop)

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        if not self._ranges:
            super().read_into(file, start, buffer)
            return

        def read_part(offset: int) -> None:
            self._read_part(file, start + offset, buffer[offset : offset + PART_BYTES])

        list(_pool(os.getpid()).map(read_part, range(0, len(buffer), PART_BYTES)))

    def _read_part(self, file: str, start: int, buffer: memoryview) -> None:
        """Fill `buffer` from the cache, or else from the server."""
        stop = start + len(buffer)
        path = self._folder(file) / f"{start}-{stop}"
        with suppress(OSError), path.open("rb") as stream:
            if stream.readinto(buffer) == len(buffer) and stream.read() == xxhash.xxh3_64_digest(buffer):
                weight_cache.touch(path)
                return
        data = self.peek(file, start, stop)
        if len(data) != len(buffer):
            raise self.error(file, "is truncated")
        np.copyto(np.asarray(buffer), np.frombuffer(data, np.uint8))  # Unlike a slice assignment, it frees the GIL.
        del data
        self._cache_part(path, buffer)

    def _cache_part(self, path: Path, data: memoryview) -> None:
        """A cached part ends with its checksum, so it needs no fsync: a damaged one is a cache miss."""
        try:
            if not weight_cache.make_room(len(data) + CHECKSUM_BYTES, self._in_use):
                _warn_once(f"Some weights are not being cached, as they exceed ${weight_cache.LIMIT}.")
                return
            weight_cache.make_folder(path.parent)
            with atomic_write(path, durable=False, mode=0o600) as stream:
                stream.writelines([data, xxhash.xxh3_64_digest(data)])
        except OSError as error:
            _warn_once(f"Weights are not being cached in {weight_cache.root()}: {error.strerror}.")

    def _download(self, file: str, path: Path) -> None:
        expected = self._bundle.get(file) or self._stamps[file]
        with atomic_write(path, mode=0o600) as temporary:
            (self.url / file).download(Path(temporary.name), self._stated_size(file))
            if self.stamp(file) != expected:
                raise self.error(file, "has changed since the model was opened")

    @property
    def _in_use(self) -> set[Path]:
        """This model's folders in the cache. If its later bytes evicted its earlier ones, none would ever be reused."""
        return set(map(self._folder, list(self._stamps)))

    def _last_stamp(self, file: str) -> str:
        """The file's stamp. The server is asked only if it never has been."""
        return self._stamps.get(file) or self.stamp(file)

    def _stated_size(self, file: str) -> int | None:
        size, _, _ = self._last_stamp(file).partition(":")
        return int(size) if size else None

    def _folder(self, file: str) -> Path:
        """The file's folder in the cache.

        It is named after the files' versions, so that a replaced checkpoint never gets the old one's cached bytes.
        """
        versions = self._bundle if file in self._bundle else {file: self._last_stamp(file)}
        name = xxhash.xxh3_128_hexdigest(repr((self.name, versions)).encode())
        return weight_cache.private_folder(name)

    def _probe(self, files: list[str]) -> set[str]:
        """Which of these files a web server has. If it has none and refused some, the first refusal is raised."""
        refusals: dict[int, StoreRefusedError] = {}  # by the file's place in `files`

        def exists(file: str) -> bool:
            try:
                (self.url / file).status()
            except MissingObjectError:
                return False
            except StoreRefusedError as error:  # A bucket that can't be listed says "missing" this way.
                refusals[files.index(file)] = error
                return False
            return True

        with ThreadPoolExecutor(len(files)) as pool:
            answers = list(pool.map(exists, files))
        present = {file for file, is_present in zip(files, answers, strict=True) if is_present}
        if refusals and not present:
            raise refusals[min(refusals)]
        return present

    @contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        """Turn a failure of the server or of the cache into an error that names the file."""
        try:
            yield
        except MissingObjectError:
            raise self.error(file, "is missing") from None
        except StoreRefusedError as error:
            raise ModelError(str(error)) from None
        except Timeout:
            raise StoreError(f"Gave up waiting for another process to download {file} of {self.name}.") from None
        except OSError as error:
            problem = f"can't be kept in {weight_cache.root()}: {error.strerror}. Set RAYRESUME_CACHE to another folder"
            raise self.error(file, problem) from None


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One pool for each process, so that the bytes in flight stay bounded however many threads load."""
    return ThreadPoolExecutor(CONNECTIONS, "rayresume-weights")


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
