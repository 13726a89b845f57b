"""The ASGI application, which knows nothing of Ray Serve."""

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from rayresume.entrypoints.server import http
from rayresume.entrypoints.server.batch_routes import BatchRoutes
from rayresume.entrypoints.server.manager import RequestManager
from rayresume.entrypoints.server.middleware import RequestMiddleware
from rayresume.entrypoints.server.openai_routes import OpenAIRoutes
from rayresume.entrypoints.server.triton_routes import TritonRoutes
from rayresume.entrypoints.server.vllm_routes import VllmRoutes


def application(manager: RequestManager) -> Starlette:
    return Starlette(
        routes=[
            route for kind in (OpenAIRoutes, BatchRoutes, VllmRoutes, TritonRoutes) for route in kind(manager).routes
        ],
        middleware=[Middleware(RequestMiddleware, manager)],
        exception_handlers=dict.fromkeys((*http.ERRORS, Exception), _handle_error),
    )


async def _handle_error(request: Request, error: Exception) -> Response:
    return http.error_response(request, error)
