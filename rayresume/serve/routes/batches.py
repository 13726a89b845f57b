"""OpenAI's Files and Batch endpoints."""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import Callable
from itertools import pairwise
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
from rayresume.serve.errors import HttpError
from rayresume.serve.manager import RequestManager

FORM_BYTES = 1 << 12  # the bytes that an upload's form may have around its file
# Each piece waits for a thread to write it. With small ones, the rest of the upload piles up in Serve's queue.
UPLOAD_PIECE_BYTES = 2 << 20
MAX_PAGE = 10_000


class BatchBody(BaseModel, strict=True, extra="forbid"):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions"]
    completion_window: Literal["24h"] = "24h"
    metadata: Annotated[dict[str, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None = None


class PageQuery(BaseModel):
    """The query of a request that lists files or batches."""

    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)]
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None

    def page(self, objects: list[Json]) -> Json:
        """`objects` has the oldest first."""
        if self.purpose is not None:
            objects = [item for item in objects if item.get("purpose") == self.purpose or item["id"] == self.after]
        if self.order == "desc":
            objects = objects[::-1]
        if self.after:
            ids = [item["id"] for item in objects]
            if self.after not in ids:
                raise invalid("after", self.after, "there is no such object")
            objects = objects[ids.index(self.after) + 1 :]
        data = objects[: self.limit]
        page = {"object": "list", "data": data, "has_more": len(objects) > self.limit}
        if data:
            page["first_id"] = data[0]["id"]
            page["last_id"] = data[-1]["id"]
        return page


class BatchRoutes:
    def __init__(self, manager: RequestManager) -> None:
        self._manager = manager
        self._lock = threading.Lock()
        # The ids of the latest deleted files, each with the id of the file that came before it, or None
        self._deleted: dict[str, str | None] = {}
        self.routes = [
            self._blocking_route("GET", "/v1/files", self._list_files),
            self._blocking_route("GET", "/v1/files/{id}", self._get_file),
            self._blocking_route("DELETE", "/v1/files/{id}", self._delete_file),
            self._blocking_route("GET", "/v1/batches", self._list_batches),
            self._blocking_route("POST", "/v1/batches", self._create_batch),
            self._blocking_route("GET", "/v1/batches/{id}", self._get_batch),
            self._blocking_route("POST", "/v1/batches/{id}/cancel", self._cancel_batch),
            Route("/v1/files", self._upload, methods=["POST"]),
            Route("/v1/files/{id}/content", self._content, methods=["GET"]),
        ]

    def _blocking_route(self, method: str, path: str, handler: Callable[[Request], Json]) -> Route:
        """A route whose handler may wait for the store, and so runs in a thread."""

        async def endpoint(request: Request) -> Response:
            await self._manager.opened()
            return http.respond(await asyncio.to_thread(handler, request))

        return Route(path, endpoint, methods=[method])

    # Batches

    def _list_batches(self, request: Request) -> Json:
        return _page(request, self._manager.batches.all(), default_limit=20)

    def _create_batch(self, request: Request) -> Json:
        body = validated(BatchBody, http.parse_object(http.body_of(request)))
        return self._manager.batches.create(body.model_dump())

    def _get_batch(self, request: Request) -> Json:
        return self._manager.batches.get(request.path_params["id"])

    def _cancel_batch(self, request: Request) -> Json:
        return self._manager.batches.cancel(request.path_params["id"])

    # Files

    def _list_files(self, request: Request) -> Json:
        with self._lock:
            files = self._manager.files.all()
            self._insert_if_deleted(files, request.query_params.get("after", ""))
        return _page(request, files, default_limit=MAX_PAGE)

    def _insert_if_deleted(self, files: list[Json], id: str) -> None:
        """Put a stand-in for a deleted file where that file was.

        A client that deletes files as it lists them asks for the page after a file that is gone.
        """
        place_after: dict[str | None, int] = {None: 0}
        for place, file in enumerate(files, 1):
            place_after[file["id"]] = place
        previous: str | None = id
        while previous and previous not in place_after and previous in self._deleted:
            previous = self._deleted[previous]
        if previous != id and previous in place_after:
            files.insert(place_after[previous], {"id": id})

    def _get_file(self, request: Request) -> Json:
        return self._manager.files.get(request.path_params["id"])

    def _delete_file(self, request: Request) -> Json:
        id = request.path_params["id"]
        with self._lock:
            ids = [file["id"] for file in self._manager.files.all()]
            previous_of = {later: earlier for earlier, later in pairwise(ids)}
            self._manager.batches.delete_file(id)
            self._deleted[id] = previous_of.get(id)
            if len(self._deleted) > MAX_PAGE:
                oldest = next(iter(self._deleted))
                del self._deleted[oldest]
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
        """Store an upload. This thread closes the file, because it goes on reading even if the request is cancelled."""
        name = (upload.filename or "")[:512]
        with upload.file as content:
            return self._manager.files.add(f"file-{secrets.token_hex(12)}", name, "batch", content)


def _page(request: Request, objects: list[Json], default_limit: int) -> Json:
    query = validated(PageQuery, {"limit": default_limit, **request.query_params})
    return query.page(objects)
