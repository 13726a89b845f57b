"""Reading requests and writing responses, for both the OpenAI and the Triton routes."""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from starlette.concurrency import iterate_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from rayresume.core.request import Chunk, Json
from rayresume.core.validation import FieldError
from rayresume.entrypoints.openai.responses import error_body
from rayresume.errors import StoreError
from rayresume.serve.collector import OutputCollector
from rayresume.serve.errors import HttpError
from rayresume.serve.generation import GenerationRequest
from rayresume.serve.manager import RequestManager

# Each write costs a message through Serve's proxy. So the more streams there are, the more tokens go into one.
PAUSE_PER_SEQUENCE = 0.008  # seconds
MAX_PAUSE = 0.5  # seconds
WRITE_BYTES = 1 << 20

# The keys that the middleware adds to a request's ASGI scope
BODY = "rayresume.body"  # the whole body, decompressed
CLEANUP = "rayresume.cleanup"  # an ExitStack, which closes when the response has ended or the client has left

T = TypeVar("T")


def path_of(request: Request) -> str:
    return request.scope["path"].removeprefix(request.scope.get("root_path", ""))


def body_of(request: Request) -> bytes:
    return request.scope[BODY]


async def parse_body(manager: RequestManager, request: Request, parse: Callable[[bytes], T]) -> T:
    """Run `parse` on the body, off the event loop."""
    data = body_of(request)
    return await manager.in_thread(len(data), lambda: parse(data))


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


async def submit(manager: RequestManager, request: Request, generation: GenerationRequest) -> OutputCollector:
    """Start a generation, which is cancelled if the client disconnects."""
    key = request.headers.get("idempotency-key")
    if key == "":
        raise FieldError("Idempotency-Key is empty.")
    generation = generation._replace(key=key, body_bytes=len(body_of(request)))
    return await manager.submit(generation, request.scope[CLEANUP])


def encode(value: Any) -> bytes:
    """Compact JSON. It is all ASCII, because an error may quote a lone surrogate, which UTF-8 can't hold."""
    return json.dumps(value, separators=(",", ":")).encode()


def respond(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def respond_in_pieces(pieces: Iterable[bytes]) -> Response:
    """Send JSON that may be too large to hold at once. It is made off the event loop, while the client stays."""
    return StreamingResponse(_writes(pieces), media_type="application/json")


def _writes(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Join pieces into writes of about `WRITE_BYTES`. The pieces are taken in another thread."""

    def joined() -> Iterator[bytes]:
        buffer = bytearray()
        for piece in pieces:
            buffer += piece
            if len(buffer) >= WRITE_BYTES:
                yield bytes(buffer)
                buffer.clear()
        if buffer:
            yield bytes(buffer)

    return iterate_in_threadpool(joined())


ERRORS = (HttpError, FieldError, StoreError, HTTPException)
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def error_response(request: Request, error: Exception) -> Response:
    error = _as_http_error(request, error)
    return respond(_error_body(request, error), error.status, ERROR_HEADERS.get(error.status))


def _as_http_error(request: Request, error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, FieldError):
        return HttpError(400, str(error), error.field)
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, f"{error.detail}: {request.method} {path_of(request):.200}")
    if isinstance(error, StoreError):
        return HttpError(503, "The journal can't be read just now. Send the request again.", code="unavailable")
    return HttpError(500, "The server failed. Its log has the cause.")


def _error_body(request: Request, error: HttpError) -> Json:
    """An error in Triton's form under /v2, and in OpenAI's elsewhere."""
    if path_of(request).startswith("/v2"):
        return {"error": str(error)}
    return error_body(str(error), error.field, status=error.status, code=error.code)


def event(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def stream(
    manager: RequestManager,
    request: Request,
    collector: OutputCollector,
    events: Callable[[Chunk], Iterable[Json]],
    last: Callable[[Any], bytes],
) -> Response:
    """Send server-sent events: `events(chunk)` for each chunk, and then `last(results)`."""

    def pause() -> float:
        return min(PAUSE_PER_SEQUENCE * manager.num_sequences, MAX_PAUSE)

    async def writes() -> AsyncIterator[bytes]:
        try:
            async for chunks in collector.follow(pause):
                if not chunks:
                    yield b": waiting\n\n"  # This keeps proxies and clients from timing out during a recovery.
                async for data in _writes(event(value) for chunk in chunks for value in events(chunk)):
                    yield data
            yield last(await collector.results())
        except HttpError as error:
            yield event(_error_body(request, error))

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(writes(), headers=headers, media_type="text/event-stream")
