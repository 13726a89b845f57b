"""The ASGI application, which knows nothing of Ray Serve."""

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from rayresume.entrypoints.server import http
from rayresume.entrypoints.server.desk import Desk
from rayresume.entrypoints.server.v1 import OpenAI
from rayresume.entrypoints.server.v2 import KServe


def application(desk: Desk) -> Starlette:
    return Starlette(
        routes=[*OpenAI(desk).routes, *KServe(desk).routes],
        middleware=[Middleware(http.Door, desk.config)],
        exception_handlers=dict.fromkeys((*http.ERRORS, Exception), _refuse),
    )


async def _refuse(request: Request, error: Exception) -> Response:
    return http.refuse(request, error)
