"""Describes transformers' fast tokenizers, whose state Python can't walk. `generate` hands its own to the model."""

from functools import lru_cache
from typing import Any

from rayresume.resumable.code import in_library
from rayresume.resumable.tensors import digest_json, digest_text
from rayresume.resumable.values import PLAIN

_PATHS = ("name_or_path", "vocab_file")  # They differ between machines.


@lru_cache(maxsize=1024)
def is_fast_tokenizer(cls: type) -> bool:
    return in_library(cls) and hasattr(cls, "backend_tokenizer")


class TokenizerDigests:
    """Digests of tokenizers.

    A tokenizer's backend takes as long to read as a small model's step, so it is read again only when tokens are added.
    """

    def __init__(self) -> None:
        # The cache is small, because it keeps its keys alive, and a script may load a tokenizer for each prompt.
        self._backend_digest = lru_cache(maxsize=8)(_backend_digest)

    def of(self, tokenizer: Any) -> str:
        attributes = vars(tokenizer).items()
        settings = {name: value for name, value in attributes if type(value) in PLAIN and name not in _PATHS}
        backend = self._backend_digest(tokenizer.backend_tokenizer, len(tokenizer))
        return digest_json([backend, settings, tokenizer.special_tokens_map])


def _backend_digest(backend: Any, _num_tokens: int) -> str:
    """The number of tokens is only part of the cache's key."""
    return digest_text(backend.to_str())
