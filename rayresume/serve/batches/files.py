"""The files of OpenAI's Files API, kept in the server's store. A key is made of our own id, never of a name."""

import os
import time
from collections.abc import Iterator
from typing import IO

from rayresume.core.request import Json
from rayresume.serve.batches.objects import ObjectTable, retry
from rayresume.storage.store import Store

FOLDER = "files"
PART_BYTES = 1 << 20  # how much is read from the store at once


class FileStore(ObjectTable):
    """A file's content is written first and its description last. The file exists once it has a description."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, FOLDER, "file")

    def add(self, id: str, filename: str, purpose: str, content: IO[bytes]) -> Json:
        size = content.seek(0, os.SEEK_END)
        description = {
            "id": id,
            "object": "file",
            "bytes": size,
            "created_at": int(time.time()),
            "filename": filename,
            "purpose": purpose,
            "status": "processed",
        }
        retry(self._store.put_file, _content_key(id), content)
        self.put(description)
        return description

    def content(self, id: str) -> Iterator[bytes]:
        """The file in parts. An unknown id raises at once, before the first part is asked for."""
        starts = range(0, self.get(id)["bytes"], PART_BYTES)
        return (retry(self._store.get, _content_key(id), start, start + PART_BYTES) for start in starts)

    def delete(self, id: str) -> None:
        super().delete(id)
        retry(self._store.delete, [_content_key(id)])


def _content_key(id: str) -> str:
    return f"{FOLDER}/{id}.jsonl"
