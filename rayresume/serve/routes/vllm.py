"""The endpoints that vLLM has beside OpenAI's."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rayresume.core.request import Json
from rayresume.core.validation import FieldError, validated
from rayresume.entrypoints.openai.protocol import check_generation_prompt
from rayresume.errors import UsageError
from rayresume.inputs.fields import checked_prompt
from rayresume.inputs.tokenizer import Tokenizer
from rayresume.serve import http, limits
from rayresume.serve.config import options_of
from rayresume.serve.manager import RequestManager


class TokenizeBody(BaseModel, strict=True, extra="forbid"):
    model: str | None = None
    prompt: str | None = None
    messages: Any = None
    add_special_tokens: bool | None = None  # By default, a prompt gets them and messages don't.
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    return_token_strs: bool | None = None
    tools: Any = None
    chat_template_kwargs: Any = None


class DetokenizeBody(BaseModel, strict=True, extra="forbid"):
    model: str | None = None
    tokens: Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]


class VllmRoutes:
    def __init__(self, manager: RequestManager) -> None:
        self._manager = manager
        self.routes = [
            Route("/health", self._health),
            Route("/tokenize", partial(self._with_tokenizer, self._tokenize), methods=["POST"]),
            Route("/detokenize", partial(self._with_tokenizer, self._detokenize), methods=["POST"]),
        ]

    async def _health(self, _: Request) -> Response:
        return Response(status_code=200 if self._manager.ready else 503)

    async def _with_tokenizer(self, handler: Callable[[Tokenizer, Json], Json], request: Request) -> Response:
        def answer(data: bytes) -> Response:
            tokenizer = self._manager.driver.tokenizer
            if tokenizer is None:
                raise FieldError("This model has no tokenizer.")
            return http.respond(handler(tokenizer, http.parse_object(data)))

        await self._manager.opened()
        return await http.parse_body(self._manager, request, answer)

    def _tokenize(self, tokenizer: Tokenizer, data: Json) -> Json:
        body = validated(TokenizeBody, data)
        config = self._manager.config
        processor = self._manager.driver.processor
        options_of(config, body.model)  # It raises 404 for an unknown model.
        has_one_input = (body.prompt is None) != (body.messages is None)
        if not has_one_input or (body.messages and body.add_special_tokens):
            raise FieldError("Give a prompt, or messages without add_special_tokens.", "prompt")
        check_generation_prompt(body.add_generation_prompt, body.continue_final_message)
        name = "messages" if body.prompt is None else "prompt"
        prompt = checked_prompt(name, data[name])
        limits.check_prompt(name, prompt, processor.max_model_len)
        try:
            given = body.model_dump(include={"tools", "chat_template_kwargs", "continue_final_message"})
            options = processor.options(config.options, given)
            tokens = tokenizer.encode(prompt, None, options, add_special_tokens=body.add_special_tokens is not False)
        except FieldError:
            raise
        except UsageError as error:
            raise FieldError(str(error), name) from None
        names = tokenizer.transformers.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": processor.max_model_len, "tokens": tokens, "token_strs": names}

    def _detokenize(self, tokenizer: Tokenizer, data: Json) -> Json:
        body = validated(DetokenizeBody, data)
        options_of(self._manager.config, body.model)  # It raises 404 for an unknown model.
        size = self._manager.driver.processor.shape.vocab_size
        highest = max(body.tokens, default=0)
        if highest >= size:
            raise FieldError(f"tokens has the token {highest}, but the vocabulary has {size}.", "tokens")
        return {"prompt": tokenizer.decode(body.tokens, keep=tokenizer.special_tokens)}
