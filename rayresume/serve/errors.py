"""The errors that a client sees, and the HTTP status of each.

A status comes from an error's type or code. The words of its message decide nothing.
"""

from rayresume.core.request import Result
from rayresume.errors import ErrorCode, RayResumeError


class HttpError(RayResumeError):
    """An error with the status that the client gets. `field` and `code` become OpenAI's `param` and `code`."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
        self.code = code


def unavailable() -> HttpError:
    return HttpError(503, "The server is stopping or restarting. Send the request again.", code="unavailable")


def error_of(result: Result) -> HttpError:
    """The error for a request that ran, and ended with no answer."""
    invalid = result._invalid_output
    if invalid:
        calls = invalid.tool_calls or []
        arguments = [call["function"]["arguments"] for call in calls]
        written = invalid.text or " ".join(arguments)
        return HttpError(500, f"{result.error} The model wrote: {written}", code="invalid_output")
    if result._error_code is ErrorCode.NO_TOKEN:
        return HttpError(400, str(result.error))
    cause = result.error or "cancelled"
    return HttpError(500, f"The request failed: {cause.splitlines()[0]}")
