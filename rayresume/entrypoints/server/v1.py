"""OpenAI's endpoints."""

import time
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rayresume.core.request import Json, Result
from rayresume.entrypoints.openai import protocol as openai
from rayresume.entrypoints.server import http
from rayresume.entrypoints.server.desk import Ask, Desk


class OpenAI:
    def __init__(self, desk: Desk) -> None:
        self._desk, self._config, self._created = desk, desk.config, int(time.time())
        self.routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            *(Route(url, partial(self._complete, url), methods=["POST"]) for url in (openai.CHAT, openai.COMPLETIONS)),
        ]

    async def _models(self, _: Request) -> Response:
        return http.respond({"object": "list", "data": list(map(self._describe, self._config.names))})

    async def _model(self, request: Request) -> Response:
        http.options_of(self._config, name := request.path_params["name"])
        return http.respond(self._describe(name))

    def _describe(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "rayresume"}

    async def _complete(self, url: str, request: Request) -> Response:
        body = http.parse_object(http.body_of(request))
        call = openai.parse(url, body, self._config.options)
        name = self._config.name if call.model is None else call.model
        options = call.options | http.options_of(self._config, name)
        ask = Ask(call.prompts, options, "messages" if call.chat else "prompt", body)
        ticket = await http.take(self._desk, request, ask)
        reply = openai.Reply(call, ticket.receipt.key, name, self._desk.driver.tokenizer, ticket.receipt.created)
        if not call.stream:
            return http.respond(reply.body(await ticket.results()))

        def last(results: list[Result]) -> bytes:
            prompts = sum(len(result.prompt_token_ids) for result in results)
            outputs = sum(len(output.token_ids) for result in results for output in result.outputs)
            usage = http.event(reply.usage_chunk(prompts, outputs)) if call.include_usage else b""
            return usage + b"data: [DONE]\n\n"

        return http.stream(self._desk, request, ticket, reply.chunks, last)
