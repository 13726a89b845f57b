"""Finds the tokens in which a model has seen a piece of text, where that text continues another."""

from collections.abc import Callable, Collection

Spell = Callable[[str], list[int] | None]  # a `Speller`, or a function that does the same

LEAD_INS = ("", "\n")  # SentencePiece puts a space before a text, but not after a line break
MAX_LEAD_TOKENS = 2  # the most tokens that a lead-in may add


class Speller:
    """`encode` must add no special tokens, and `decode` must leave none out. A speller pickles if they do."""

    def __init__(
        self, encode: Callable[[str], list[int]], decode: Callable[[list[int]], str], special: Collection[int]
    ) -> None:
        self._encode = encode
        self._decode = decode
        self._special = frozenset(special)
        # A token's text depends on whether anything comes before it, so tokens are decoded after this anchor.
        self._anchor = encode("a")
        self._anchor_text = decode(self._anchor)

    def __call__(self, text: str) -> list[int] | None:
        """Ordinary tokens that add exactly `text` to an output, or None if the tokenizer gives none."""
        for lead_in in LEAD_INS:
            ids = self._encode(lead_in + text)
            for skipped in range(MAX_LEAD_TOKENS + 1):
                candidate = ids[skipped:]
                is_exact = self._decode(self._anchor + candidate) == self._anchor_text + text
                if is_exact and self._special.isdisjoint(candidate):
                    return candidate
        return None
