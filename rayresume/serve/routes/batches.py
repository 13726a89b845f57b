"""OpenAI's Files and Batch endpoints."""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from rayresume.core.request import Json
from rayresume.core.validation import FieldError, invalid, validated
from rayresume.serve import http
from rayresume.serve.bodies import gathered, read_pieces
from rayresume.serve.collector import HttpError
from rayresume.serve.manager import RequestManager

FORM_BYTES = 1 << 12  # that an upload may have around its file
# Each piece waits for a thread to write it. With small ones, the rest of the upload piles up in Serve's queue.
UPLOAD_PIECE_BYTES = 2 << 20
MAX_PAGE = 10_000


class BatchBody(BaseModel, strict=True, extra="forbid"):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions"]
    completion_window: Literal["24h"] = "24h"
    metadata: Annotated[dict[str, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None = None


class PageQuery(BaseModel):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)]
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None

    def page(self, objects: list[Json]) -> Json:
        objects = [each for each in objects if self.purpose in (None, each.get("purpose")) or each["id"] == self.after]
        objects = objects[::-1] if self.order == "desc" else objects
        ids = [each["id"] for each in objects]
        if self.after and self.after not in ids:
            raise invalid("after", self.after, "there is no such object")
        rest = objects[ids.index(self.after) + 1 :] if self.after else objects
        data = rest[: self.limit]
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
        return {"object": "list", "data": data, "has_more": len(rest) > self.limit, **ends}


class BatchRoutes:
    def __init__(self, manager: RequestManager) -> None:
        self._manager, self._lock = manager, threading.Lock()
        self._deleted: dict[str, str | None] = {}  # the latest, each with the file before it
        handlers: dict[str, Callable[[Request, str], Json]] = {
            "GET /v1/files": self._list_files,
            "GET /v1/files/{id}": lambda _, id: manager.files.get(id),
            "DELETE /v1/files/{id}": self._delete_file,
            "GET /v1/batches": lambda request, _: _page(request, manager.batches.all(), 20),
            "POST /v1/batches": self._create_batch,
            "GET /v1/batches/{id}": lambda _, id: manager.batches.get(id),
            "POST /v1/batches/{id}/cancel": lambda _, id: manager.batches.cancel(id),
        }
        endpoints: dict[str, Callable[[Request], Awaitable[Response]]]
        endpoints = {name: partial(self._in_thread, handler) for name, handler in handlers.items()}
        endpoints |= {"POST /v1/files": self._upload, "GET /v1/files/{id}/content": self._content}
        self.routes = [Route(name.split()[1], each, methods=name.split()[:1]) for name, each in endpoints.items()]

    async def _in_thread(self, handler: Callable[[Request, str], Json], request: Request) -> Response:
        await self._manager.opened()
        return http.respond(await asyncio.to_thread(handler, request, request.path_params.get("id", "")))

    def _create_batch(self, request: Request, _: str) -> Json:
        return self._manager.batches.create(validated(BatchBody, http.parse_object(http.body_of(request))).model_dump())

    def _list_files(self, request: Request, _: str) -> Json:
        """A client that deletes as it lists asks for the page after a file that is gone."""
        after = request.query_params.get("after", "")
        with self._lock:
            files = self._manager.files.all()
            places = {None: 0} | {each["id"]: place for place, each in enumerate(files, 1)}
            before: str | None = after
            while before and before not in places and before in self._deleted:
                before = self._deleted[before]
            if before != after and before in places:
                files.insert(places[before], {"id": after})
        return _page(request, files, MAX_PAGE)

    def _delete_file(self, _: Request, id: str) -> Json:
        with self._lock:
            ids = [each["id"] for each in self._manager.files.all()]
            self._manager.batches.delete_file(id)
            self._deleted[id] = dict(zip(ids, [None, *ids], strict=False)).get(id)
            if len(self._deleted) > MAX_PAGE:
                del self._deleted[next(iter(self._deleted))]
        return {"id": id, "object": "file", "deleted": True}

    async def _content(self, request: Request) -> Response:
        await self._manager.opened()
        content = self._manager.files.content(request.path_params["id"])
        return StreamingResponse(content, media_type="application/octet-stream")

    async def _upload(self, request: Request) -> Response:
        """The parser writes the file to a temporary file that has no name. Closing or dropping it frees the space."""
        most = self._manager.config.max_file_bytes
        pieces = gathered(read_pieces(request, most, allowance=FORM_BYTES), UPLOAD_PIECE_BYTES)
        try:
            form = await MultiPartParser(request.headers, pieces, max_files=1, max_part_size=FORM_BYTES).parse()
        except (MultiPartException, KeyError, ValueError):
            raise FieldError("The body must be a multipart form, with one file and its purpose.", "file") from None
        async with contextlib.AsyncExitStack() as unless_kept:
            unless_kept.push_async_callback(form.close)
            file = form.get("file")
            if not isinstance(file, UploadFile):
                raise FieldError("The field file is required.", "file")
            if form.get("purpose") != "batch":
                raise invalid("purpose", form.get("purpose"), "expected batch")
            if (file.size or 0) > most:
                raise HttpError(413, f"The file is larger than this server's limit of {most} bytes.")
            await self._manager.opened()
            unless_kept.pop_all()
        return http.respond(await asyncio.to_thread(self._keep, file))

    def _keep(self, upload: UploadFile) -> Json:
        """The thread closes the file, because it goes on reading when the request is cancelled."""
        name = (upload.filename or "")[:512]
        with upload.file as content:
            return self._manager.files.add(f"file-{secrets.token_hex(12)}", name, "batch", content)


def _page(request: Request, objects: list[Json], limit: int) -> Json:
    return validated(PageQuery, {"limit": limit, **request.query_params}).page(objects)
