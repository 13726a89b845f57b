"""The store on S3.

It sends its own requests. s3fs would add a HEAD to each read, and report a missing bucket as a missing key.
"""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from fsspec.asyn import sync

from rayresume.errors import UsageError
from rayresume.storage.failures import response_of
from rayresume.storage.filesystem import Connection
from rayresume.storage.names import public_url, redact
from rayresume.storage.remote_store import RemoteStore

_DELETE_BATCH = 1000  # S3's limit
_DELETE_COST = 40_000  # Deleting an object gets as much time as sending this many bytes.


class S3Store(RemoteStore):
    # By default s3fs holds ten parts of 50 MiB at once.
    _upload_options: ClassVar[dict[str, Any]] = {"chunksize": 8 << 20, "max_concurrency": 1}

    def __init__(self, url: str, options: dict[str, Any], single_writer: bool, timeout: float) -> None:
        bucket = url.partition("://")[2].partition("/")[0]
        if not bucket or "@" in bucket or public_url(url) != url:
            raise UsageError(
                f"Can't store at {redact(url)}: the form is s3://bucket/folder, "
                "with credentials in the environment or in storage_options."
            )
        super().__init__(url, options, single_writer, timeout)

    def _get(self, connection: Connection, path: str, start: int, stop: int | None) -> bytes:
        bucket, key, _ = connection.fs.split_path(path)
        request: dict[str, Any] = {"Bucket": bucket, "Key": key}
        if stop is not None:
            # HTTP has no empty range. One byte is asked for in its place, so that a missing object is still reported.
            last_byte = max(start, stop - 1)
            request["Range"] = f"bytes={start}-{last_byte}"
        elif start != 0:
            request["Range"] = f"bytes={start}-"
        try:
            reply = connection.call("call_s3", "get_object", **request)
        except OSError as error:
            status, _ = response_of(error)
            if status == 416:  # The range starts past the end.
                return b""
            raise

        async def read() -> bytes:
            try:
                return await reply["Body"].read()
            finally:
                reply["Body"].close()

        data = sync(connection.fs.loop, read, timeout=connection.seconds(reply["ContentLength"]))
        return data if stop is None else data[: max(0, stop - start)]

    def _list(self, connection: Connection, path: str) -> Iterator[tuple[str, int]]:
        bucket, prefix, _ = connection.fs.split_path(path)
        cursor: dict[str, Any] = {}
        while True:
            page = connection.call("call_s3", "list_objects_v2", Bucket=bucket, Prefix=prefix, **cursor)
            for item in page.get("Contents", ()):
                yield item["Key"].removeprefix(prefix), item["Size"]
            if not page["IsTruncated"]:
                return
            cursor = {"ContinuationToken": page["NextContinuationToken"]}

    def _delete(self, connection: Connection, root: str, keys: Iterable[str]) -> None:
        bucket, prefix, _ = connection.fs.split_path(root)
        objects = [{"Key": prefix + key} for key in keys]
        for first in range(0, len(objects), _DELETE_BATCH):
            batch = objects[first : first + _DELETE_BATCH]
            request = {"Objects": batch, "Quiet": True}
            size = len(batch) * _DELETE_COST
            reply = connection.call("call_s3", "delete_objects", Bucket=bucket, Delete=request, size=size)
            for failure in reply.get("Errors", ()):
                if failure["Code"] != "NoSuchKey":
                    kind = PermissionError if failure["Code"] == "AccessDenied" else OSError
                    raise kind(f"{failure['Key']}: {failure['Code']}")
