"""The KServe v2 endpoints, with Triton's extensions for binary tensors and for generation."""

from functools import partial
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rayresume.core.fields import FieldError, checked_option, invalid
from rayresume.core.request import Chunk, Json
from rayresume.entrypoints.server import http, tensors
from rayresume.entrypoints.server.desk import Ask, Desk
from rayresume.entrypoints.server.tensors import INPUT, OUTPUT
from rayresume.entrypoints.server.ticket import Refusal

VERSION = "1"
HEADER_LENGTH = "Inference-Header-Content-Length"
IGNORED = ("binary_data_output", "priority", "timeout", "stream")  # the protocol's own, which change no answer
ONE_TEXT = {"num_return_sequences": 1}
NO_PLACE_FOR = (*ONE_TEXT, "logprobs", "prompt_logprobs")


class KServe:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self.routes = [Route("/v2", self._server), Route("/v2/health/live", self._live)]
        self.routes.append(Route("/v2/health/ready", self._ready))
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            self.routes += [
                Route(model, self._metadata),
                Route(f"{model}/ready", self._model_ready),
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(f"{model}/generate", partial(self._generate, False), methods=["POST"]),
                Route(f"{model}/generate_stream", partial(self._generate, True), methods=["POST"]),
            ]

    async def _server(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "generate", "parameters"]
        return http.respond({"name": "rayresume", "version": version("rayresume"), "extensions": extensions})

    async def _live(self, _: Request) -> Response:
        return http.respond({"live": True})

    async def _ready(self, _: Request, **about: str) -> Response:
        ready = self._desk.ready
        return http.respond({**about, "ready": ready}, 200 if ready else 503)

    async def _model_ready(self, request: Request) -> Response:
        self._chosen(request)
        return await self._ready(request, name=request.path_params["name"])

    async def _metadata(self, request: Request) -> Response:
        self._chosen(request)
        model = {"name": request.path_params["name"], "versions": [VERSION], "platform": "rayresume"}
        texts = {"datatype": "BYTES", "shape": [-1]}
        return http.respond(model | {"inputs": [{"name": INPUT, **texts}], "outputs": [{"name": OUTPUT, **texts}]})

    async def _infer(self, request: Request) -> Response:
        chosen, body = self._chosen(request), http.body_of(request)
        length = request.headers.get(HEADER_LENGTH, str(len(body)))
        if not (length.isascii() and length.isdigit() and len(length) < 20 and int(length) <= len(body)):
            raise invalid(HEADER_LENGTH, length, f"the body has {len(body)} bytes")
        header = http.parse_object(body[: int(length)])
        if unknown := header.keys() - {"id", "inputs", "outputs", "parameters"}:
            raise FieldError(f"Unsupported field {min(unknown)!r:.80}. Options go in parameters.")
        (texts, shape), binary = tensors.read_input(header, body[int(length) :]), tensors.wants_binary(header)
        options, envelope = _options(tensors.parameters_of(header)) | chosen, _envelope(request, header)

        ticket = await http.take(self._desk, request, Ask(texts, options, INPUT, [header, texts, chosen]))
        tensor, data = tensors.write_output([result.text for result in await ticket.results()], shape, binary)
        if not binary:
            return http.respond(envelope | {"outputs": [tensor]})
        head = http.encode(envelope | {"outputs": [tensor]})
        return Response(head + data, headers={HEADER_LENGTH: str(len(head))}, media_type="application/octet-stream")

    async def _generate(self, streams: bool, request: Request) -> Response:
        chosen, body = self._chosen(request), http.parse_object(http.body_of(request))
        if not isinstance(text := body.get(INPUT), str):
            raise invalid(INPUT, text, "expected a string")
        # Triton takes parameters beside the input, too.
        beside = {name: value for name, value in body.items() if name not in ("id", INPUT, "parameters")}
        options, envelope = _options(beside | tensors.parameters_of(body)) | chosen, _envelope(request, body)

        ticket = await http.take(self._desk, request, Ask([text], options, INPUT, [body, chosen]))
        if not streams:
            (result,) = await ticket.results()
            return http.respond(envelope | {OUTPUT: result.text, "finish_reason": result.finish_reason})

        def events(chunk: Chunk) -> list[Json]:
            return [envelope | {OUTPUT: chunk.text, "finish_reason": chunk.finish_reason}]

        return http.stream(self._desk, request, ticket, events, lambda _: b"")

    def _chosen(self, request: Request) -> Json:
        """The options that the URL stands for."""
        if request.path_params.get("version", VERSION) != VERSION:
            raise Refusal(404, f"The model's only version is {VERSION}.")
        return http.options_of(self._desk.config, request.path_params["name"])


def _options(parameters: Json) -> Json:
    options = dict(ONE_TEXT)
    for name, value in parameters.items():
        if value is None or name in IGNORED or (name, value) in ONE_TEXT.items():
            continue
        if name in NO_PLACE_FOR:
            raise FieldError(f"{name} is not supported here: the answer is one text. Use /v1/completions.", name)
        option = "max_new_tokens" if name == "max_tokens" else name
        try:
            options[option] = checked_option(option, value)
        except FieldError as error:
            raise FieldError(str(error).replace(option, name, 1), name) from None
    return options


def _envelope(request: Request, body: Json) -> Json:
    if not isinstance(id := body.get("id"), str | None):
        raise invalid("id", id, "expected a string")
    return {"model_name": request.path_params["name"], "model_version": VERSION} | ({"id": id} if id else {})
