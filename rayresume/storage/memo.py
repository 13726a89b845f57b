"""Small answers about a model that take seconds of imports to work out, kept in the node's cache."""

import contextlib
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from pydantic import TypeAdapter, ValidationError

from rayresume.storage import weight_cache
from rayresume.storage.atomic import atomic_write

T = TypeVar("T")

LIBRARIES = ("torch", "transformers", "tokenizers")


def remembered(kind: Any, key: tuple[object, ...], compute: Callable[[], T]) -> T:
    """What `compute` returned for this key, with the code that is installed now. The key is told apart by its `repr`.

    `kind` is the answer's type. An error is not remembered, and a cache that can't be used is no error.
    """
    adapter: TypeAdapter[T] = TypeAdapter(kind)
    path = weight_cache.private_folder(_code_digest()) / f"{xxhash.xxh3_128_hexdigest(repr(key).encode())}.json"
    with contextlib.suppress(OSError, ValidationError):
        return adapter.validate_json(path.read_bytes())
    value = compute()
    with contextlib.suppress(OSError):
        weight_cache.make_folder(path.parent)
        with atomic_write(path, durable=False) as file:
            file.write(adapter.dump_json(value))
    return value


@cache
def _code_digest() -> str:
    """It changes with any edit of this package, and with the versions of the libraries that describe a model."""
    digest = xxhash.xxh3_128(repr([version(library) for library in LIBRARIES]).encode())
    package = Path(__file__).parents[1]
    for file in sorted([*package.rglob("*.py"), *package.rglob("*.tsv")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()
