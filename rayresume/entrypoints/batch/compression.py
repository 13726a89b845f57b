"""Compressed streams: recognised by their first bytes, and written without a name or a time."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any

from rayresume.errors import UsageError

SUFFIXES = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip", ".zst": "zstd", ".lz4": "lz4"}
MAGIC = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)},
    b"\xfd7zXZ\0": "xz",
    b"PK\3\4": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\4\x22\x4d\x18": "lz4",
}


def split_name(name: str) -> tuple[str, str | None]:
    """A file name's format suffix, such as ".csv", and the compression that it names."""
    path = PurePosixPath(name.lower())
    compression = SUFFIXES.get(path.suffix)
    return PurePosixPath(path.stem).suffix if compression else path.suffix, compression


def decompressed(stream: "io.BufferedReader[Any]") -> Any:
    head = stream.peek(8)
    match next((kind for magic, kind in MAGIC.items() if head.startswith(magic)), None):
        case None:
            return stream
        case "gzip":
            return gzip.GzipFile(fileobj=stream)
        case "bz2":
            return bz2.BZ2File(stream)
        case "xz":
            return lzma.LZMAFile(stream)
        case "zip":
            return _only_member(zipfile.ZipFile(stream))
        case kind:
            import pyarrow

            return io.BufferedReader(pyarrow.CompressedInputStream(stream, kind))


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if {"[Content_Types].xml", "mimetype"} & set(names):
        raise UsageError("it is a spreadsheet or a document. Save it as CSV")
    if len(names) != 1:
        raise UsageError(f"it is a zip archive of {len(names)} files, and must hold one")
    try:
        return archive.open(names[0])
    except RuntimeError:
        raise UsageError("it is a zip archive that is encrypted, or compressed in an unusual way") from None


@contextmanager
def compressing(stream: IO[bytes], compression: str | None, member: str) -> Iterator[Any]:
    if compression == "zip":
        info = zipfile.ZipInfo(member)
        info.compress_type = zipfile.ZIP_DEFLATED
        with zipfile.ZipFile(stream, "w") as archive, archive.open(info, "w", force_zip64=True) as inner:
            yield inner
    else:
        with _compressor(stream, compression) as outer:
            yield outer


def _compressor(stream: IO[bytes], compression: str | None) -> Any:
    match compression:
        case None:
            return stream
        case "gzip":
            return gzip.GzipFile("", "wb", 6, stream, mtime=0)
        case "bz2":
            return bz2.BZ2File(stream, "wb")
        case "xz":
            return lzma.LZMAFile(stream, "wb")
        case _:
            import pyarrow

            return pyarrow.CompressedOutputStream(stream, compression)
