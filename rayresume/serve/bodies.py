"""Reads a request's body as it arrives: decompressed, in small pieces, and within a limit."""

import asyncio
import zlib
from collections.abc import AsyncGenerator

from starlette.requests import Request

from rayresume.serve.errors import HttpError

PIECE_BYTES = 1 << 18  # the most that is decompressed between two turns of the event loop

Pieces = AsyncGenerator[bytes, None]


def read_pieces(request: Request, limit: int, allowance: int = 0) -> Pieces:
    """The body in pieces. It may exceed `limit` by `allowance` bytes.

    A body that is larger, before or after decompression, raises 413.
    """
    too_large = HttpError(413, f"The body is larger than this server's limit of {limit} bytes.")
    most = limit + allowance
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    pieces = _limited(request.stream(), most, too_large)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return pieces
    if encoding not in ("gzip", "deflate"):
        raise HttpError(415, "Content-Encoding must be gzip or deflate.")
    return _limited(_decompressed(pieces, encoding), most, too_large)


async def gathered(pieces: Pieces, size: int) -> Pieces:
    """Join pieces until each has at least `size` bytes, except the last. Other requests get a turn after each."""
    buffer = bytearray()
    async for piece in pieces:
        buffer += piece
        if len(buffer) >= size:
            yield bytes(buffer)
            buffer.clear()
            await asyncio.sleep(0)
    yield bytes(buffer)


async def _limited(pieces: Pieces, most: int, too_large: HttpError) -> Pieces:
    size = 0
    async for piece in pieces:
        size += len(piece)
        if size > most:
            raise too_large
        yield piece


async def _decompressed(pieces: Pieces, encoding: str) -> Pieces:
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With 32, it accepts a gzip or a zlib header.
    async for piece in pieces:
        rest = piece
        while not decompressor.eof:
            try:
                plain = decompressor.decompress(rest, PIECE_BYTES)
            except zlib.error:
                raise HttpError(400, f"The body is not valid {encoding}.") from None
            if not plain:
                break
            yield plain
            await asyncio.sleep(0)
            rest = decompressor.unconsumed_tail
