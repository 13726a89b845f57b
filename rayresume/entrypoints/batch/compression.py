"""Compressed streams. They are written without a name or a time, so the same content gives the same bytes."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

import filetype

from rayresume.errors import UsageError


def _arrow(stream: IO[bytes], mode: str, codec: str) -> Any:
    import pyarrow

    if mode == "rb":
        return pyarrow.CompressedInputStream(stream, codec)
    return pyarrow.CompressedOutputStream(stream, codec)


OPENERS: dict[str, Any] = {
    "gz": lambda stream, mode: gzip.GzipFile(filename="", mode=mode, compresslevel=6, fileobj=stream, mtime=0),
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": lambda stream, mode: _arrow(stream, mode, "zstd"),
    "lz4": lambda stream, mode: _arrow(stream, mode, "lz4"),
}
SUFFIXES = {f".{name}": name for name in (*OPENERS, "zip")} | {".gzip": "gz"}
DOCUMENTS = ("xlsx", "xls", "ods", "docx", "doc", "odt")


def split_name(name: str) -> tuple[str, str | None]:
    """A file name's format suffix, such as ".csv", and the compression that it names."""
    path = PurePosixPath(name.lower())
    compression = SUFFIXES.get(path.suffix)
    if compression:
        path = PurePosixPath(path.stem)
    return path.suffix, compression


def decompressed(stream: IO[bytes]) -> Any:
    """The content decides the compression, whatever the file's name."""
    kind = filetype.guess_extension(stream)
    if kind == "zip" or kind in DOCUMENTS:
        return _only_member(stream, kind)
    return OPENERS[kind](stream, "rb") if kind in OPENERS else stream


def _only_member(stream: IO[bytes], kind: str) -> IO[bytes]:
    """The one file in a zip archive. Spreadsheets and documents are often zip archives too, and are refused."""
    is_a_document = UsageError("it is a spreadsheet or a document. Save it as CSV")
    if kind in DOCUMENTS:
        raise is_a_document
    archive = zipfile.ZipFile(stream)
    if "[Content_Types].xml" in archive.namelist():
        raise is_a_document
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise UsageError(f"it is a zip archive of {len(names)} files, and must hold one")
    try:
        return archive.open(names[0])
    except RuntimeError:
        raise UsageError("it is a zip archive that is encrypted, or compressed in an unusual way") from None


@contextmanager
def compressing(file: IO[bytes], compression: str | None, member: str) -> Iterator[Any]:
    """A stream that compresses into `file`. `member` is the name within a zip archive.

    It leaves `file` open, although Arrow's streams close what they write to.
    """
    with open(file.fileno(), "wb", closefd=False) as stream:
        if compression == "zip":
            info = zipfile.ZipInfo(member)
            info.compress_type = zipfile.ZIP_DEFLATED
            with zipfile.ZipFile(stream, "w") as archive, archive.open(info, "w", force_zip64=True) as inner:
                yield inner
        elif compression:
            with OPENERS[compression](stream, "wb") as compressed:
                yield compressed
        else:
            yield stream
