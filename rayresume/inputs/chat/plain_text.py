"""Keeps users' text as text: a special token that a user spells out must not end the turn, or begin another.

A tokenizer can't be told that one occurrence of a token is special and another is not. So this takes three steps:

1. In a user's text, each special token is replaced by a *stand-in*, a secret number. The chat template then runs.
2. The special tokens that are left are the template's. Each is replaced by its *alias*, a secret name. The stand-ins
   become the user's text again.
3. A second tokenizer encodes the result. It knows the special tokens only by their aliases.
"""

import json
import re
import secrets
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rayresume.core.request import FilledTemplate
from rayresume.errors import UsageError
from rayresume.inputs.literals import any_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


class ControlTokens:
    """The special tokens, and the other added markers that the chat template writes, such as DeepSeek's roles."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        # The longest text comes first and so matches first, as in the tokenizer.
        self._texts = sorted(_control_texts(tokenizer), key=len, reverse=True)
        self._numbers = {text: number for number, text in enumerate(self._texts)}
        self._pattern = re.compile(any_of(self._texts))
        # Digits survive a template's filters and a tokenizer's normalizer. They never show in the token ids.
        self._secret = str(secrets.randbits(96))
        self._stand_ins = re.compile(rf"{self._secret}(\d{{6}})")

    def hide(self, text: str) -> str:
        """A user's text, with a stand-in for each control token. It can then go through a chat template.

        In a `FilledTemplate`, only the tokens that lie wholly or partly in a cell count as the user's.
        """
        spans = text.cells if isinstance(text, FilledTemplate) else [range(len(text))]

        def hidden(match: re.Match[str]) -> str:
            if any(_overlaps(span, match) for span in spans):
                return f"{self._secret}{self._numbers[match[0]]:06}"
            return match[0]

        return self._pattern.sub(hidden, text)

    def has_hidden(self, text: str) -> bool:
        return self._secret in text

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The ids of a text that `has_hidden` tokens. Those are spelled out in ordinary tokens."""
        text = self._pattern.sub(lambda match: self._alias(match[0]), text)
        text = self._stand_ins.sub(lambda match: self._texts[int(match[1])], text)
        encoding = self._aliased.encode(text, add_special_tokens=add_special_tokens)
        ids = []
        for id, sequence in zip(encoding.ids, encoding.sequence_ids, strict=True):
            is_from_text = sequence is not None  # any other token, such as an added BOS, has its own id already
            ids.append(self._own_ids.get(id, id) if is_from_text else id)
        return ids

    def _alias(self, text: str) -> str:
        return f"<{self._numbers[text]}:{self._secret}>"

    @cached_property
    def _own_ids(self) -> dict[int, int]:
        """Each added token's real id, by its id in the second tokenizer.

        The two may differ, because added tokens are numbered anew when a tokenizer is loaded.
        """
        ids = {}
        for id, token in self._tokenizer.added_tokens_decoder.items():
            name = self._alias(token.content) if token.content in self._numbers else token.content
            ids[self._aliased.token_to_id(name)] = id
        return ids

    @cached_property
    def _aliased(self) -> Any:
        """The second tokenizer: a copy of the Rust backend in which each control token has its alias."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise UsageError("The text spells out a special token, which this tokenizer can't keep as text.")
        fields = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        for token in fields["added_tokens"]:
            if token["content"] in self._numbers:
                token["content"] = self._alias(token["content"])
        vocabulary = fields["model"]["vocab"]
        if fields["model"]["type"] == "Unigram":  # this model would also find the token among its pieces
            for piece in vocabulary:
                if piece[0] in self._numbers:
                    piece[0] = self._alias(piece[0])
        return type(backend).from_str(json.dumps(fields))


def _control_texts(tokenizer: "PreTrainedTokenizerBase") -> set[str]:
    template = str(tokenizer.chat_template or "")
    texts = set()
    for token in tokenizer.added_tokens_decoder.values():
        text = token.content
        is_templates_marker = MARKER.fullmatch(text) and text in template
        if text.strip() and (token.special or is_templates_marker):
            texts.add(text)
    return texts


def _overlaps(span: range, match: re.Match[str]) -> bool:
    return len(span) > 0 and span.start < match.end() and match.start() < span.stop
