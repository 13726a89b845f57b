"""What happens to every HTTP request before it reaches its route."""

import asyncio
import contextlib
import hmac
import zlib

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayresume.aio import race
from rayresume.entrypoints.server.collector import HttpError
from rayresume.entrypoints.server.http import error_response, path_of
from rayresume.entrypoints.server.manager import RequestManager

FORM_BYTES = 1 << 12  # that an upload may have around its file
HEALTH_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")  # these need no key


class RequestMiddleware:
    """Checks the key, reads the body within its limit, and ends the work when the client leaves."""

    def __init__(self, app: ASGIApp, manager: RequestManager) -> None:
        self._app, self._manager, self._config = app, manager, manager.config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        with self._manager.answering(), contextlib.ExitStack() as cleanup, contextlib.suppress(ClientDisconnect):
            try:
                self._check_key(request)
                scope = {**scope, "rayresume.body": await self._read(request), "rayresume.cleanup": cleanup}
            except HttpError as error:
                return await error_response(request, error)(scope, receive, send)
            return await race(self._app(scope, _wait_forever, send), _disconnect(receive))

    def _check_key(self, request: Request) -> None:
        if (key := self._config.api_key) is None or path_of(request) in HEALTH_PATHS:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), key.get_secret_value().encode())
        if not (right and scheme.lower() == "bearer"):
            raise HttpError(401, "Send the server's API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")

    async def _read(self, request: Request) -> bytes:
        is_upload, body = path_of(request) == "/v1/files", bytearray()
        most = self._config.max_file_bytes if is_upload else self._config.max_body_bytes
        too_large = HttpError(413, f"The body is larger than this server's limit of {most} bytes.")
        most += FORM_BYTES * is_upload
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        async for part in request.stream():
            body += part
            if len(body) > most:
                raise too_large
        if (encoding := request.headers.get("content-encoding", "identity").lower()) == "identity":
            return bytes(body)
        if encoding not in ("gzip", "deflate"):
            raise HttpError(415, "Content-Encoding must be gzip or deflate.")
        try:
            plain = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, most + 1)  # 32: either header
        except zlib.error:
            raise HttpError(400, f"The body is not valid {encoding}.") from None
        if len(plain) > most:
            raise too_large
        return plain


async def _wait_forever() -> Message:
    return await asyncio.Future()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
