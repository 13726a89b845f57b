"""OpenAI's endpoints."""

import time
from collections.abc import Iterator
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rayresume.core.request import Json, Result
from rayresume.entrypoints.openai import protocol as openai
from rayresume.entrypoints.openai.responses import ResponseBuilder
from rayresume.serve import http
from rayresume.serve.config import options_of
from rayresume.serve.generation import GenerationRequest
from rayresume.serve.manager import RequestManager


class OpenAIRoutes:
    def __init__(self, manager: RequestManager) -> None:
        self._manager = manager
        self._config = manager.config
        self._created = int(time.time())
        self.routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route(openai.CHAT, partial(self._complete, openai.CHAT), methods=["POST"]),
            Route(openai.COMPLETIONS, partial(self._complete, openai.COMPLETIONS), methods=["POST"]),
        ]

    async def _models(self, _: Request) -> Response:
        return http.respond({"object": "list", "data": list(map(self._describe, self._config.names))})

    async def _model(self, request: Request) -> Response:
        name = request.path_params["name"]
        options_of(self._config, name)  # It raises 404 for an unknown name.
        return http.respond(self._describe(name))

    def _describe(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "rayresume"}

    async def _complete(self, url: str, request: Request) -> Response:
        def parse(data: bytes) -> tuple[Json, openai.ParsedBody]:
            body = http.parse_object(data)
            return body, openai.parse(url, body, self._config.options)

        body, parsed = await http.parse_body(self._manager, request, parse)
        name = self._config.name if parsed.body.model is None else parsed.body.model
        generation = GenerationRequest(
            prompts=parsed.prompts,
            options=parsed.options | options_of(self._config, name),
            field="messages" if parsed.chat else "prompt",
            body=body,
            copies=parsed.copies,
        )
        collector = await http.submit(self._manager, request, generation)
        builder = ResponseBuilder(
            request=parsed,
            id=collector.record.key,
            model=name,
            vocabulary=self._manager.driver.tokenizer,
            created=collector.record.created,
        )
        if not parsed.body.stream:
            return http.respond_in_pieces(_body_pieces(builder, await collector.results()))

        def last(results: list[Result]) -> bytes:
            usage = http.event(builder.usage_chunk(results)) if builder.include_usage else b""
            return usage + b"data: [DONE]\n\n"

        return http.stream(self._manager, request, collector, builder.chunks, last)


def _body_pieces(builder: ResponseBuilder, results: list[Result]) -> Iterator[bytes]:
    """The response's JSON, with each choice as a piece of its own."""
    head, opening, tail = http.encode(builder.body_without_choices(results)).partition(b'"choices":[')
    yield head + opening
    for choice in builder.choices(results):
        separator = b"," if choice["index"] > 0 else b""
        yield separator + http.encode(choice)
    yield tail
