"""The files of OpenAI's Files API, kept in the server's run directory. A key is made of our own id, never of a name."""

import json
import time
from collections.abc import Iterator

from rayresume.core.request import Json
from rayresume.entrypoints.server.collector import HttpError
from rayresume.storage.retry import Retrier
from rayresume.storage.store import Store

FOLDER, PART_BYTES = "files", 8 << 20

_retry = Retrier(10, quiet=True).blocking


def load_objects(store: Store, folder: str) -> dict[str, Json]:
    """By id, the oldest first."""
    keys = [key for key in _retry(store.list, folder) if key.endswith(".json") and key.count("/") == 1]
    found = [json.loads(_retry(store.get, key)) for key in keys]
    return {each["object"]["id"]: each for each in sorted(found, key=lambda each: each["time"])}


def save_object(store: Store, folder: str, value: Json, since: float) -> Json:
    """`since` orders the objects more finely than their `created_at`."""
    _retry(store.put, f"{folder}/{value['id']}.json", json.dumps(stored := {"time": since, "object": value}).encode())
    return stored


class FileStore:
    """Its methods block. A file exists from when its description is written, which follows its content."""

    def __init__(self, store: Store) -> None:
        self._store, self._files = store, load_objects(store, FOLDER)

    def all(self) -> list[Json]:
        return [each["object"] for each in list(self._files.values())]

    def get(self, id: str) -> Json:
        if (found := self._files.get(id)) is None:
            raise HttpError(404, f"There is no file {id!r:.80}.", "file_id", "not_found")
        return found["object"]

    def add(self, id: str, filename: str, purpose: str, data: bytes) -> Json:
        about = {"id": id, "object": "file", "bytes": len(data), "created_at": int(time.time())}
        about |= {"filename": filename, "purpose": purpose, "status": "processed"}
        _retry(self._store.put, f"{FOLDER}/{id}.jsonl", data)
        self._files[id] = save_object(self._store, FOLDER, about, time.time())
        return about

    def content(self, id: str) -> Iterator[bytes]:
        starts = range(0, self.get(id)["bytes"], PART_BYTES)
        return (_retry(self._store.get, f"{FOLDER}/{id}.jsonl", start, start + PART_BYTES) for start in starts)

    def delete(self, id: str) -> None:
        self.get(id)
        for suffix in ("json", "jsonl"):
            _retry(self._store.delete, [f"{FOLDER}/{id}.{suffix}"])
            self._files.pop(id, None)
