"""The store on S3. Reads are plain requests: s3fs's own add a HEAD, and take a missing bucket for a missing key."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from botocore import exceptions as boto
from fsspec.asyn import sync
from fsspec.config import conf

from rayresume.errors import MissingObjectError, RayResumeError, StoreError, StoreRefusedError, UsageError
from rayresume.storage.names import public_url, redact
from rayresume.storage.remote_store import Connection, RemoteStore


class S3Store(RemoteStore):
    _REFUSED_STATUS = frozenset({301, 400, 401, 403, 404, 405, 501})
    _PASSING_CODES = frozenset(
        {"BadDigest", "IncompleteBody", "NoSuchUpload", "RequestTimeout", "RequestTimeTooSkewed"}
        | {"XAmzContentSHA256Mismatch", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded"}
    )

    def __init__(self, url: str, options: dict[str, Any], single_writer: bool, timeout: float) -> None:
        bucket, _, path = url.partition("://")[2].partition("/")
        if not bucket or "@" in bucket or public_url(url) != url:
            raise UsageError(
                f"Can't store at {redact(url)}: the form is s3://bucket/folder, "
                "with credentials in the environment or in storage_options."
            )
        config = {"connect_timeout": timeout, "read_timeout": None, "retries": {"total_max_attempts": 1}}
        options = options | {"config_kwargs": config | (options.get("config_kwargs") or {})}
        super().__init__(url, options, single_writer, timeout)
        self._connection, self._prefix = _shared(bucket, options), path.rstrip("/") + "/" if path.strip("/") else ""

    def _classify(self, error: Exception) -> type[RayResumeError]:
        code, status = _answer(error)
        if code == "NoSuchKey":
            return MissingObjectError
        refused = (boto.NoCredentialsError, boto.PartialCredentialsError, boto.ProfileNotFound)
        misused = (boto.ParamValidationError, PermissionError, TypeError, ValueError)
        if status in self._REFUSED_STATUS if status else isinstance(error, refused + misused):
            return StoreError if code in self._PASSING_CODES else StoreRefusedError
        return StoreError

    def _get(self, fs: Any, path: str, start: int, stop: int | None) -> bytes:
        bucket, key, _ = fs.split_path(path)
        # HTTP has no empty range, but a missing object must still be reported.
        span = {"Range": f"bytes={start}-{'' if stop is None else max(start, stop - 1)}"}
        whole = start == 0 and stop is None
        try:
            reply = fs.call_s3("get_object", Bucket=bucket, Key=key, timeout=self._timeout, **{} if whole else span)
        except OSError as error:
            if _answer(error)[1] == 416:
                return b""
            raise

        async def read() -> bytes:
            try:
                return await reply["Body"].read()
            finally:
                reply["Body"].close()

        data = sync(fs.loop, read, timeout=self._seconds(reply["ContentLength"]))
        return data if stop is None else data[: max(0, stop - start)]

    def _put(self, fs: Any, path: str, data: bytes) -> None:
        fs.pipe_file(path, data, timeout=self._seconds(len(data)))

    def _create(self, fs: Any, path: str, data: bytes) -> bool:
        try:
            fs.pipe_file(path, data, mode="create", timeout=self._seconds(len(data)))
        except OSError as error:
            code, status = _answer(error)
            if code == "PreconditionFailed":
                return False
            if status == 501:  # A server from before conditional writes.
                return super()._create(fs, path, data)
            raise
        return True

    def _list(self, fs: Any, path: str) -> Iterator[tuple[str, int]]:
        bucket, prefix, _ = fs.split_path(path)
        cursor: dict[str, str] = {}
        while True:
            page = fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, timeout=self._timeout, **cursor)
            yield from ((item["Key"].removeprefix(prefix), item["Size"]) for item in page.get("Contents", ()))
            if not page["IsTruncated"]:
                return
            cursor = {"ContinuationToken": page["NextContinuationToken"]}

    def _delete(self, fs: Any, paths: Iterable[str]) -> None:
        parts = [fs.split_path(path) for path in paths]
        for first in range(0, len(parts), 1000):
            objects = [{"Key": key} for _, key, _ in parts[first : first + 1000]]
            batch, seconds = {"Objects": objects, "Quiet": True}, self._timeout * (1 + len(objects) / 250)
            reply = fs.call_s3("delete_objects", Bucket=parts[0][0], Delete=batch, timeout=seconds)
            for failure in reply.get("Errors", ()):
                if failure["Code"] != "NoSuchKey":
                    kind = PermissionError if failure["Code"] == "AccessDenied" else OSError
                    raise kind(f"{failure['Key']}: {failure['Code']}")


def _shared(bucket: str, options: dict[str, Any]) -> Connection:
    """One connection for all the runs in a bucket: making a client takes botocore a third of a second."""
    environment = [item for item in sorted(os.environ.items()) if item[0].startswith("AWS_")]
    return _by_bucket(repr([options, environment, conf])).setdefault(bucket, Connection(f"s3://{bucket}", options))


@lru_cache(maxsize=8)
def _by_bucket(_settings: str) -> dict[str, Connection]:
    """The connections that were made with these settings."""
    return {}


def _answer(error: BaseException | None) -> tuple[str | None, int | None]:
    """The code and HTTP status that S3 sent, from wherever s3fs put them."""
    while error is not None:
        if isinstance(response := getattr(error, "response", None), dict):
            return response.get("Error", {}).get("Code"), response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        error = error.__cause__
    return None, None
