"""The KServe v2 endpoints, with Triton's extensions for binary tensors and for generation."""

from functools import partial
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rayresume.core.request import Chunk, Json
from rayresume.core.validation import invalid, validated
from rayresume.serve import http
from rayresume.serve.config import options_of
from rayresume.serve.errors import HttpError
from rayresume.serve.generation import GenerationRequest
from rayresume.serve.manager import RequestManager
from rayresume.serve.routes.triton_protocol import INPUT, OUTPUT, GenerateBody, InferBody, TritonBody

VERSION = "1"
HEADER_LENGTH = "Inference-Header-Content-Length"


class TritonRoutes:
    def __init__(self, manager: RequestManager) -> None:
        self._manager = manager
        self.routes = [
            Route("/v2", self._server),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            self.routes += [
                Route(model, self._metadata),
                Route(f"{model}/ready", self._model_ready),
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(f"{model}/generate", partial(self._generate, streams=False), methods=["POST"]),
                Route(f"{model}/generate_stream", partial(self._generate, streams=True), methods=["POST"]),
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
        self._model_options(request)  # It raises 404 for an unknown model.
        return await self._ready(request, name=request.path_params["name"])

    async def _metadata(self, request: Request) -> Response:
        self._model_options(request)  # It raises 404 for an unknown model.
        metadata = {
            "name": request.path_params["name"],
            "versions": [VERSION],
            "platform": "rayresume",
            "inputs": [{"name": INPUT, "datatype": "BYTES", "shape": [-1]}],
            "outputs": [{"name": OUTPUT, "datatype": "BYTES", "shape": [-1]}],
        }
        return http.respond(metadata)

    async def _infer(self, request: Request) -> Response:
        parse = partial(_parse_infer, self._model_options(request), request.headers.get(HEADER_LENGTH))
        body, generation = await http.parse_body(self._manager, request, parse)
        collector = await http.submit(self._manager, request, generation)
        results = await collector.results()

        tensor, binary = body.output([result.text for result in results])
        head = http.encode(_envelope(request, body) | {"outputs": [tensor]})
        if not binary:
            return Response(head, media_type="application/json")
        return Response(head + binary, headers={HEADER_LENGTH: str(len(head))}, media_type="application/octet-stream")

    async def _generate(self, request: Request, streams: bool) -> Response:
        parse = partial(_parse_generate, self._model_options(request))
        body, generation = await http.parse_body(self._manager, request, parse)
        collector = await http.submit(self._manager, request, generation)
        envelope = _envelope(request, body)
        if not streams:
            (result,) = await collector.results()
            return http.respond(envelope | {OUTPUT: result.text, "finish_reason": result.finish_reason})

        def events(chunk: Chunk) -> list[Json]:
            return [envelope | {OUTPUT: chunk.text, "finish_reason": chunk.finish_reason}]

        return http.stream(self._manager, request, collector, events, last=lambda _: b"")

    def _model_options(self, request: Request) -> Json:
        """The options that the URL's model name selects."""
        if request.path_params.get("version", VERSION) != VERSION:
            raise HttpError(404, f"The model's only version is {VERSION}.")
        return options_of(self._manager.config, request.path_params["name"])


def _parse_infer(model_options: Json, length: str | None, data: bytes) -> tuple[InferBody, GenerationRequest]:
    """The body is a JSON header of `length` bytes, followed by binary data."""
    header_bytes = _header_bytes(length, len(data))
    header = http.parse_object(data[:header_bytes])
    body = validated(InferBody, header)
    texts = body.inputs[0].texts(data[header_bytes:])
    options = body.options() | model_options
    return body, GenerationRequest(prompts=texts, options=options, field=INPUT, body=[header, texts, model_options])


def _header_bytes(length: str | None, body_bytes: int) -> int:
    if length is None:
        return body_bytes
    is_number = length.isascii() and length.isdigit() and len(length) < 20
    if not is_number or int(length) > body_bytes:
        raise invalid(HEADER_LENGTH, length, f"the body has {body_bytes} bytes")
    return int(length)


def _parse_generate(model_options: Json, data: bytes) -> tuple[GenerateBody, GenerationRequest]:
    fields = http.parse_object(data)
    body = validated(GenerateBody, fields)
    generation = GenerationRequest(
        prompts=[body.text_input], options=body.options() | model_options, field=INPUT, body=[fields, model_options]
    )
    return body, generation


def _envelope(request: Request, body: TritonBody) -> Json:
    """The fields that every response starts with."""
    envelope = {"model_name": request.path_params["name"], "model_version": VERSION}
    if body.id:
        envelope["id"] = body.id
    return envelope
