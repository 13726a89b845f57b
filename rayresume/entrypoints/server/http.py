"""What the two dialects share: the door that every request comes through, and the forms of a response."""

import asyncio
import contextlib
import hmac
import json
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, NoReturn

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayresume.aio import race
from rayresume.core.fields import FieldError
from rayresume.core.request import Chunk, Json
from rayresume.entrypoints.openai.protocol import error_body
from rayresume.entrypoints.server.config import Config
from rayresume.entrypoints.server.desk import Ask, Desk
from rayresume.entrypoints.server.ticket import Refusal, Ticket
from rayresume.errors import StoreError

PROBES = ("/v2/health/live", "/v2/health/ready")  # these need no key
# Each write costs a message through Serve's proxy. So the more streams there are, the more tokens go into one.
PAUSE_PER_SEQUENCE, MAX_PAUSE = 0.008, 0.5


class Door:
    """Checks the key, reads the body within its limit, and ends the work when the client leaves."""

    def __init__(self, app: ASGIApp, config: Config) -> None:
        self._app, self._config = app, config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        with contextlib.ExitStack() as held, contextlib.suppress(ClientDisconnect):
            try:
                self._check_key(request)
                scope = {**scope, "rayresume.body": await self._read(request), "rayresume.held": held}
            except Refusal as refusal:
                return await refuse(request, refusal)(scope, receive, send)
            return await race(self._app(scope, _never, send), _departure(receive))

    def _check_key(self, request: Request) -> None:
        if (key := self._config.api_key) is None or _path(request) in PROBES:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(given.strip().encode("latin-1"), key.get_secret_value().encode())
        if not (right and scheme.lower() == "bearer"):
            raise Refusal(401, "Send the server's API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")

    async def _read(self, request: Request) -> bytes:
        most, body = self._config.max_body_bytes, bytearray()
        too_large = Refusal(413, f"The body is larger than this server's limit of {most} bytes.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        async for part in request.stream():
            body += part
            if len(body) > most:
                raise too_large
        if (encoding := request.headers.get("content-encoding", "identity").lower()) == "identity":
            return bytes(body)
        if encoding not in ("gzip", "deflate"):
            raise Refusal(415, "Content-Encoding must be gzip or deflate.")
        try:
            plain = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, most + 1)  # 32: either header
        except zlib.error:
            raise Refusal(400, f"The body is not valid {encoding}.") from None
        if len(plain) > most:
            raise too_large
        return plain


async def _never() -> Message:
    return await asyncio.Future()


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _path(request: Request) -> str:
    return request.scope["path"].removeprefix(request.scope.get("root_path", ""))


def body_of(request: Request) -> bytes:
    return request.scope["rayresume.body"]


def parse_object(data: bytes) -> Json:
    def no_constant(name: str) -> NoReturn:
        raise ValueError(f"{name} is not a JSON number")

    try:
        value = json.loads(data, parse_constant=no_constant)
    except (ValueError, RecursionError) as error:
        raise FieldError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise FieldError("The body must be a JSON object.")
    return value


def options_of(config: Config, name: str) -> Json:
    """What a client's name for the model means. It is only ever compared with those that the operator gave."""
    if name in (config.name, config.model):
        return {}
    if name in config.names:
        return {"adapter": name}
    message = f"The model {name!r:.80} is not served here. This server has {', '.join(config.names)}."
    raise Refusal(404, message, "model", "model_not_found")


async def take(desk: Desk, request: Request, ask: Ask) -> Ticket:
    """A ticket that lasts as long as the request."""
    if (key := request.headers.get("idempotency-key")) == "":
        raise FieldError("Idempotency-Key is empty.")
    return await desk.take(ask._replace(key=key), request.scope["rayresume.held"])


def encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()  # ASCII, as an error may quote a lone surrogate


def respond(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


ERRORS = (Refusal, FieldError, StoreError, HTTPException)


def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, FieldError):
        error = Refusal(400, str(error), error.field)
    elif isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {_path(request):.200}")
    elif isinstance(error, StoreError):
        error = Refusal(503, "The journal can't be read just now. Send the request again.", code="unavailable")
    elif not isinstance(error, Refusal):
        error = Refusal(500, "The server failed. Its log has the cause.")
    retry, challenge = {"Retry-After": "1"}, {"WWW-Authenticate": "Bearer"}
    return respond(_error(request, error), error.status, {401: challenge, 429: retry, 503: retry}.get(error.status))


def _error(request: Request, refusal: Refusal) -> Json:
    if _path(request).startswith("/v2"):
        return {"error": str(refusal)}
    return error_body(str(refusal), refusal.field, status=refusal.status, code=refusal.code)


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def stream(
    desk: Desk,
    request: Request,
    ticket: Ticket,
    events: Callable[[Chunk], Iterable[Json]],
    last: Callable[[Any], bytes],
) -> Response:
    """Server-sent events: those of each chunk, and then `last(results)`."""

    async def writes() -> AsyncIterator[bytes]:
        try:
            async for chunks in ticket.follow(lambda: min(PAUSE_PER_SEQUENCE * desk.busy, MAX_PAUSE)):
                # The comment keeps proxies and clients from timing out during a recovery.
                yield b"".join(event(value) for chunk in chunks for value in events(chunk)) or b": waiting\n\n"
            yield last(await ticket.results())
        except Refusal as refusal:
            yield event(_error(request, refusal))

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(writes(), headers=headers, media_type="text/event-stream")
