"""The descriptions of OpenAI's files and batches, in memory and as `FOLDER/ID.json` in the server's store."""

import json
import time

from rayresume.core.request import Json
from rayresume.serve.collector import HttpError
from rayresume.storage.retry import Retrier
from rayresume.storage.store import Store

retry = Retrier(10, quiet=True).blocking


class ObjectTable:
    """Its methods block. It keeps the objects in the order of their creation, which `created_at` is too coarse for."""

    def __init__(self, store: Store, folder: str, noun: str) -> None:
        self._store, self._folder, self._noun = store, folder, noun
        keys = [key for key in retry(store.list, folder) if key.endswith(".json") and key.count("/") == 1]
        found = [json.loads(retry(store.get, key)) for key in keys]
        self._entries = {each["object"]["id"]: each for each in sorted(found, key=lambda each: each["time"])}

    def all(self) -> list[Json]:
        return [each["object"] for each in list(self._entries.values())]

    def get(self, id: str) -> Json:
        if (found := self._entries.get(id)) is None:
            raise HttpError(404, f"There is no {self._noun} {id!r:.80}.", f"{self._noun}_id", "not_found")
        return found["object"]

    def put(self, value: Json) -> None:
        old = self._entries.get(id := value["id"])
        entry = {"time": old["time"] if old else time.time(), "object": value}
        retry(self._store.put, f"{self._folder}/{id}.json", json.dumps(entry).encode())
        self._entries[id] = entry

    def delete(self, id: str) -> None:
        self.get(id)
        retry(self._store.delete, [f"{self._folder}/{id}.json"])
        self._entries.pop(id, None)
