"""The ASGI application, which knows nothing of Ray Serve."""

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from rayresume.serve import http
from rayresume.serve.manager import RequestManager
from rayresume.serve.middleware import RequestMiddleware
from rayresume.serve.routes.batches import BatchRoutes
from rayresume.serve.routes.openai import OpenAIRoutes
from rayresume.serve.routes.triton import TritonRoutes
from rayresume.serve.routes.vllm import VllmRoutes


def application(manager: RequestManager) -> Starlette:
    routes = [
        *OpenAIRoutes(manager).routes,
        *BatchRoutes(manager).routes,
        *VllmRoutes(manager).routes,
        *TritonRoutes(manager).routes,
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(RequestMiddleware, manager)],
        exception_handlers=dict.fromkeys((*http.ERRORS, Exception), _handle_error),
    )


async def _handle_error(request: Request, error: Exception) -> Response:
    return http.error_response(request, error)
