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
from rayresume.serve.manager import GenerationRequest, RequestManager


class OpenAIRoutes:
    def __init__(self, manager: RequestManager) -> None:
        self._manager, self._config, self._created = manager, manager.config, int(time.time())
        self.routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            *(Route(url, partial(self._complete, url), methods=["POST"]) for url in (openai.CHAT, openai.COMPLETIONS)),
        ]

    async def _models(self, _: Request) -> Response:
        return http.respond({"object": "list", "data": list(map(self._describe, self._config.names))})

    async def _model(self, request: Request) -> Response:
        options_of(self._config, name := request.path_params["name"])
        return http.respond(self._describe(name))

    def _describe(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "rayresume"}

    async def _complete(self, url: str, request: Request) -> Response:
        def parse(data: bytes) -> tuple[Json, openai.ParsedBody]:
            body = http.parse_object(data)
            return body, openai.parse(url, body, self._config.options)

        body, parsed = await http.parse_body(self._manager, request, parse)
        name = self._config.name if parsed.body.model is None else parsed.body.model
        options = parsed.options | options_of(self._config, name)
        generation = GenerationRequest(
            parsed.prompts, options, "messages" if parsed.chat else "prompt", body, parsed.copies
        )
        collector = await http.submit(self._manager, request, generation)
        builder = ResponseBuilder(
            parsed, collector.record.key, name, self._manager.driver.tokenizer, collector.record.created
        )
        if not parsed.body.stream:
            return http.respond_in_pieces(_body_pieces(builder, await collector.results()))

        def last(results: list[Result]) -> bytes:
            usage = http.event(builder.usage_chunk(results)) if builder.include_usage else b""
            return usage + b"data: [DONE]\n\n"

        return http.stream(self._manager, request, collector, builder.chunks, last)


def _body_pieces(builder: ResponseBuilder, results: list[Result]) -> Iterator[bytes]:
    head, _, tail = http.encode(builder.body_without_choices(results)).partition(b'"choices":[')
    yield head + b'"choices":['
    for choice in builder.choices(results):
        yield (b"," if choice["index"] else b"") + http.encode(choice)
    yield tail
