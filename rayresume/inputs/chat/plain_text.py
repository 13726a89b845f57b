"""Users' text stays text: a special token that it spells out must not end its turn, or begin another.

A tokenizer can't be told that one occurrence of a token is special and another is not. So a second tokenizer has each
special token under a secret name, and only the occurrences that a template wrote are changed to that name.
"""

import json
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rayresume.core.request import FilledTemplate
from rayresume.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


class ControlTokens:
    """The special tokens, and the other added markers that the chat template writes, such as DeepSeek's roles."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        template = str(tokenizer.chat_template or "")
        texts = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.content.strip() and (token.special or _is_marker_of(template, token.content))
        }
        self._texts = sorted(texts, key=len, reverse=True)  # the longest matches first, as in the tokenizer
        self._numbers = {text: number for number, text in enumerate(self._texts)}
        self._pattern = _any_of(self._texts)
        # Digits survive a template's filters and a tokenizer's normalizer. They never show in the token ids.
        self._secret = str(secrets.randbits(96))
        self._stand_ins = re.compile(rf"{self._secret}(\d{{6}})")

    def hide(self, text: str) -> str:
        """A user's text, with a stand-in for each control token. It can then go through a chat template.

        Of a filled template, only the tokens that lie in a cell, wholly or in part, are the user's.
        """
        spans = text.cells if isinstance(text, FilledTemplate) else [range(len(text))]

        def hidden(match: re.Match[str]) -> str:
            is_users = any(span.start < match.end() and match.start() < span.stop for span in spans if span)
            return f"{self._secret}{self._numbers[match[0]]:06}" if is_users else match[0]

        return self._pattern.sub(hidden, text)

    def has_hidden(self, text: str) -> bool:
        return self._secret in text

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The hidden tokens are spelled out as ordinary text."""
        text = self._pattern.sub(lambda match: self._alias(match[0]), text)
        text = self._stand_ins.sub(lambda match: self._texts[int(match[1])], text)
        encoding = self._aliased.encode(text, add_special_tokens=add_special_tokens)
        # A token of no sequence, such as a BOS, was added under its own id already.
        tokens = zip(encoding.ids, encoding.sequence_ids, strict=True)
        return [id if sequence is None else self._own_ids.get(id, id) for id, sequence in tokens]

    def _alias(self, text: str) -> str:
        return f"<{self._numbers[text]}:{self._secret}>"

    @cached_property
    def _own_ids(self) -> dict[int, int]:
        """Added tokens are numbered anew when a tokenizer is loaded, and may not come out as they were."""
        ids = {}
        for id, token in self._tokenizer.added_tokens_decoder.items():
            name = self._alias(token.content) if token.content in self._numbers else token.content
            ids[self._aliased.token_to_id(name)] = id
        return ids

    @cached_property
    def _aliased(self) -> Any:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise UsageError("The text spells out a special token, which this tokenizer can't keep as text.")
        fields = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        for token in fields["added_tokens"]:
            if token["content"] in self._numbers:
                token["content"] = self._alias(token["content"])
        vocabulary = fields["model"]["vocab"]
        if fields["model"]["type"] == "Unigram":  # it would find the token by itself, among its pieces
            for piece in vocabulary:
                if piece[0] in self._numbers:
                    piece[0] = self._alias(piece[0])
        return type(backend).from_str(json.dumps(fields))


def _is_marker_of(template: str, text: str) -> bool:
    return bool(MARKER.fullmatch(text)) and text in template


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")
