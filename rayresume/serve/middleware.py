"""What happens to every HTTP request before it reaches its route."""

import asyncio
import contextlib

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayresume.aio import race
from rayresume.serve.access import check_request
from rayresume.serve.bodies import read_pieces
from rayresume.serve.errors import HttpError
from rayresume.serve.http import BODY, CLEANUP, error_response, path_of
from rayresume.serve.manager import RequestManager

HEALTH_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")  # these need no key


class RequestMiddleware:
    """Checks who is asking, reads the body within its limit, and ends the work when the client leaves."""

    def __init__(self, app: ASGIApp, manager: RequestManager) -> None:
        self._app = app
        self._manager = manager
        self._config = manager.config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        with self._manager.answering(), contextlib.ExitStack() as cleanup, contextlib.suppress(ClientDisconnect):
            is_upload = request.method == "POST" and path_of(request) == "/v1/files"
            try:
                if path_of(request) not in HEALTH_PATHS:
                    check_request(self._config, request.headers)
                body = b"" if is_upload else await self._read(request)
            except HttpError as error:
                return await error_response(request, error)(scope, receive, send)
            if is_upload:  # Its route reads the body piece by piece, and so sees for itself when the client leaves.
                return await self._app(scope, receive, send)
            scope = {**scope, BODY: body, CLEANUP: cleanup}
            return await race(self._app(scope, _wait_forever, send), _disconnect(receive))

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        async for piece in read_pieces(request, self._config.max_body_bytes):
            body += piece
        return bytes(body)


async def _wait_forever() -> Message:
    """The route's `receive`. The body has been read, and only the middleware listens for a disconnect."""
    return await asyncio.Future()


async def _disconnect(receive: Receive) -> None:
    """Wait until the client leaves."""
    while (await receive())["type"] != "http.disconnect":
        pass
