"""Encodes a message that many chats repeat, such as a job's instruction, only once.

A Rust tokenizer first cuts a text at its special tokens, and then encodes the pieces apart. So a chat can be encoded
one piece at a time, with the same result. Each piece keeps the special tokens on both sides, because those may take its
outer spaces, and because the start of a text may be spelled differently.
"""

import re
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

KEPT_LENGTHS = range(1000, 100_000)  # of a piece, in characters. A shorter one costs too little to keep.
KEPT_PIECES = 32


class RepeatEncoder:
    def __init__(self, transformers: "PreTrainedTokenizerBase") -> None:
        self._transformers = transformers
        self._cuts = _cutting_tokens(transformers)
        self._pattern = re.compile("|".join(map(re.escape, self._cuts)))
        self._kept_ids = lru_cache(KEPT_PIECES)(lambda piece, salt: self._ids(piece))

    def encode(self, text: str, salt: str | None) -> list[int]:
        """A rendered chat's tokens. Texts with different salts share nothing, so no time tells what another sent."""
        if not self._cuts or len(text) < KEPT_LENGTHS.start:
            return self._ids(text)
        ids: list[int] = []
        done = 0  # `ids` has the text up to here, where a special token begins
        for before, after in pairwise(self._pattern.finditer(text)):
            if after.start() - before.end() not in KEPT_LENGTHS:
                continue
            lead = self._ids(text[done : before.end()])
            piece = self._kept_ids(text[before.start() : after.end()], salt)
            are_cuts = lead[-1:] == piece[:1] == [self._cuts[before[0]]] and piece[-1] == self._cuts[after[0]]
            if not are_cuts:  # Another added token overlaps one of the two.
                return self._ids(text)
            ids += lead[:-1]
            ids += piece[:-1]
            done = after.start()
        return ids + self._ids(text[done:])

    def _ids(self, text: str) -> list[int]:
        return self._transformers.encode(text, add_special_tokens=False, verbose=False)


def _cutting_tokens(transformers: "PreTrainedTokenizerBase") -> dict[str, int]:
    """The special tokens of the chat template that cut a text wherever they stand, with their ids."""
    from transformers import TokenizersBackend

    # A subclass may rearrange the whole text before Rust sees it, as Code Llama's does.
    methods = ("encode", "_encode_plus")
    if any(getattr(type(transformers), name, None) is not getattr(TokenizersBackend, name) for name in methods):
        return {}
    added = transformers.added_tokens_decoder
    all_contents = "\n".join(token.content for token in added.values())
    template = f"{transformers.chat_template} {transformers.eos_token}"
    cuts = {}
    for id, token in added.items():
        always_matches = token.special and not token.normalized and not token.single_word
        if always_matches and token.content in template and all_contents.count(token.content) == 1:
            cuts[token.content] = id
    return cuts
