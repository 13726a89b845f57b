"""The descriptions of OpenAI's files and batches, in memory and as `FOLDER/ID.json` in the server's store."""

import json
import time

from rayresume.core.request import Json
from rayresume.serve.errors import HttpError
from rayresume.storage.retry import Retrier
from rayresume.storage.store import Store

retry = Retrier(10, quiet=True).blocking


class ObjectTable:
    """The objects of one kind, in the order of their creation. Its methods block.

    An object's `created_at` is too coarse for that order, so each is stored in an entry with an exact `time`.
    """

    def __init__(self, store: Store, folder: str, noun: str) -> None:
        self._store = store
        self._folder = folder
        self._noun = noun  # what an error calls one of the objects
        keys = [key for key in retry(store.list, folder) if key.endswith(".json") and key.count("/") == 1]
        entries = [json.loads(retry(store.get, key)) for key in keys]
        entries.sort(key=lambda entry: entry["time"])
        self._entries = {entry["object"]["id"]: entry for entry in entries}

    def all(self) -> list[Json]:
        entries = list(self._entries.values())  # It is copied, because another thread may add one.
        return [entry["object"] for entry in entries]

    def get(self, id: str) -> Json:
        entry = self._entries.get(id)
        if entry is None:
            raise HttpError(404, f"There is no {self._noun} {id!r:.80}.", field=f"{self._noun}_id", code="not_found")
        return entry["object"]

    def put(self, value: Json) -> None:
        id = value["id"]
        old = self._entries.get(id)
        entry = {"time": old["time"] if old else time.time(), "object": value}
        retry(self._store.put, self._key(id), json.dumps(entry).encode())
        self._entries[id] = entry

    def delete(self, id: str) -> None:
        self.get(id)  # It raises 404 for an unknown id.
        retry(self._store.delete, [self._key(id)])
        self._entries.pop(id, None)

    def _key(self, id: str) -> str:
        return f"{self._folder}/{id}.json"
