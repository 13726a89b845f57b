"""Text and chat messages to token ids and back."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rayresume.errors import ModelError, UsageError
from rayresume.model.source import VOCABULARIES, Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Tokenizer:
    def __init__(self, transformers: "PreTrainedTokenizerBase") -> None:
        self.transformers = transformers
        self._lock = threading.Lock()

    def encode(self, prompt: str | Sequence[Mapping[str, Any]]) -> list[int]:
        chat = not isinstance(prompt, str)
        text = (
            self.transformers.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
            if chat
            else prompt
        )
        with self._lock:
            return self.transformers.encode(text, add_special_tokens=not chat, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        with self._lock:
            return self.transformers.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def piece(self, id: int) -> str:
        return self.transformers.decode([id])


def load_tokenizer(source: Source) -> Tokenizer | None:
    from transformers import AutoTokenizer

    if not any(map(source.has, VOCABULARIES)):
        return None
    return Tokenizer(AutoTokenizer.from_pretrained(source.folder(), trust_remote_code=source.trust_remote_code))
