"""The KServe v2 endpoints, with Triton's extensions for binary tensors and for generation."""

from functools import partial
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rayresume.core.request import Chunk, Json
from rayresume.core.validation import invalid, validated
from rayresume.serve import http
from rayresume.serve.collector import HttpError
from rayresume.serve.config import options_of
from rayresume.serve.manager import GenerationRequest, RequestManager
from rayresume.serve.routes.triton_protocol import INPUT, OUTPUT, GenerateBody, InferBody, TritonBody

VERSION = "1"
HEADER_LENGTH = "Inference-Header-Content-Length"


class TritonRoutes:
    def __init__(self, manager: RequestManager) -> None:
        self._manager = manager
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
        ready = self._manager.ready
        return http.respond({**about, "ready": ready}, 200 if ready else 503)

    async def _model_ready(self, request: Request) -> Response:
        self._model_options(request)
        return await self._ready(request, name=request.path_params["name"])

    async def _metadata(self, request: Request) -> Response:
        self._model_options(request)
        model = {"name": request.path_params["name"], "versions": [VERSION], "platform": "rayresume"}
        texts = {"datatype": "BYTES", "shape": [-1]}
        return http.respond(model | {"inputs": [{"name": INPUT, **texts}], "outputs": [{"name": OUTPUT, **texts}]})

    async def _infer(self, request: Request) -> Response:
        parse = partial(_parse_infer, self._model_options(request), request.headers.get(HEADER_LENGTH))
        body, generation = await http.parse_body(self._manager, request, parse)
        collector = await http.submit(self._manager, request, generation)

        tensor, binary = body.output([result.text for result in await collector.results()])
        head = http.encode(_envelope(request, body) | {"outputs": [tensor]})
        if not binary:
            return Response(head, media_type="application/json")
        return Response(head + binary, headers={HEADER_LENGTH: str(len(head))}, media_type="application/octet-stream")

    async def _generate(self, streams: bool, request: Request) -> Response:
        parse = partial(_parse_generate, self._model_options(request))
        body, generation = await http.parse_body(self._manager, request, parse)
        collector, envelope = await http.submit(self._manager, request, generation), _envelope(request, body)
        if not streams:
            (result,) = await collector.results()
            return http.respond(envelope | {OUTPUT: result.text, "finish_reason": result.finish_reason})

        def events(chunk: Chunk) -> list[Json]:
            return [envelope | {OUTPUT: chunk.text, "finish_reason": chunk.finish_reason}]

        return http.stream(self._manager, request, collector, events, lambda _: b"")

    def _model_options(self, request: Request) -> Json:
        """The options that the URL's model name selects."""
        if request.path_params.get("version", VERSION) != VERSION:
            raise HttpError(404, f"The model's only version is {VERSION}.")
        return options_of(self._manager.config, request.path_params["name"])


def _parse_infer(model_options: Json, length: str | None, data: bytes) -> tuple[InferBody, GenerationRequest]:
    length = str(len(data)) if length is None else length
    if not (length.isascii() and length.isdigit() and len(length) < 20 and int(length) <= len(data)):
        raise invalid(HEADER_LENGTH, length, f"the body has {len(data)} bytes")
    header = http.parse_object(data[: int(length)])
    body = validated(InferBody, header)
    texts = body.inputs[0].texts(data[int(length) :])
    return body, GenerationRequest(texts, body.options() | model_options, INPUT, [header, texts, model_options])


def _parse_generate(model_options: Json, data: bytes) -> tuple[GenerateBody, GenerationRequest]:
    fields = http.parse_object(data)
    body = validated(GenerateBody, fields)
    return body, GenerationRequest([body.text_input], body.options() | model_options, INPUT, [fields, model_options])


def _envelope(request: Request, body: TritonBody) -> Json:
    return {"model_name": request.path_params["name"], "model_version": VERSION} | ({"id": body.id} if body.id else {})
