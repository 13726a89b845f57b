"""The files of OpenAI's Files API, kept in the server's store. A key is made of our own id, never of a name."""

import os
import time
from collections.abc import Iterator
from typing import IO

from rayresume.core.request import Json
from rayresume.serve.batches.objects import ObjectTable, retry
from rayresume.storage.store import Store

FOLDER = "files"
PART_BYTES = 1 << 20  # read from the store at once


class FileStore(ObjectTable):
    """A file exists from when its description is written, which follows its content."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, FOLDER, "file")

    def add(self, id: str, filename: str, purpose: str, content: IO[bytes]) -> Json:
        size = content.seek(0, os.SEEK_END)
        about = {"id": id, "object": "file", "bytes": size, "created_at": int(time.time())}
        about |= {"filename": filename, "purpose": purpose, "status": "processed"}
        retry(self._store.put_file, f"{FOLDER}/{id}.jsonl", content)
        self.put(about)
        return about

    def content(self, id: str) -> Iterator[bytes]:
        starts = range(0, self.get(id)["bytes"], PART_BYTES)
        return (retry(self._store.get, f"{FOLDER}/{id}.jsonl", start, start + PART_BYTES) for start in starts)

    def delete(self, id: str) -> None:
        super().delete(id)
        retry(self._store.delete, [f"{FOLDER}/{id}.jsonl"])
