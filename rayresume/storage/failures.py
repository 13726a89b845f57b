"""What a backend's exception means: the object is missing, the call was refused, or another attempt may work."""

from rayresume.errors import MissingObjectError, RayResumeError, StoreError, StoreRefusedError

_REFUSALS = (PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError, ImportError, TypeError)
# By name, so that no backend has to be imported.
_REFUSAL_NAMES = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError"}
_TEMPORARY_CODES = {
    *("BadDigest", "IncompleteBody", "NoSuchUpload", "RequestTimeout", "RequestTimeTooSkewed"),
    *("XAmzContentSHA256Mismatch", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"),
}


def response_of(error: BaseException | None) -> tuple[int | None, str | None]:
    """The HTTP status behind an error, and S3's error code."""
    while error is not None:
        if isinstance(response := getattr(error, "response", None), dict):  # botocore
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")
        if isinstance(status := getattr(error, "status", None), int):  # aiohttp
            return status, None
        error = error.__cause__
    return None, None


def classify(error: BaseException) -> tuple[type[RayResumeError], str]:
    """Our error for a backend's, and the reason. The reason may hold credentials."""
    if isinstance(error, FileNotFoundError) and not isinstance(error.__cause__, KeyError | None):
        return classify(error.__cause__)  # Some backends raise this for any failure, with the true one as its cause.
    if isinstance(error, TimeoutError) or isinstance(error.__cause__, TimeoutError):
        return StoreError, "no answer in time"
    status, code = response_of(error)
    reason = f"HTTP {status}" if status and not code else str(error) or type(error).__name__
    if isinstance(error, FileNotFoundError) or (status == 404 and code in (None, "NoSuchKey")):
        return MissingObjectError, reason
    if status:
        refused = status in (301, 501) or (400 <= status < 500 and status not in (408, 409, 429, 499))
    else:
        refused = isinstance(error, (*_REFUSALS, ValueError)) or type(error).__name__ in _REFUSAL_NAMES
    return StoreRefusedError if refused and code not in _TEMPORARY_CODES else StoreError, reason
