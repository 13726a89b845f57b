"""The tokens in which a model has seen a piece of text, where that text continues another."""

from collections.abc import Callable, Collection

LEAD_INS = ("", "\n")  # SentencePiece puts a space before a text, but not after a line break
MAX_LEAD_TOKENS = 2


class Speller:
    """It pickles if its functions do. `encode` adds no special tokens, and `decode` leaves none out."""

    def __init__(
        self, encode: Callable[[str], list[int]], decode: Callable[[list[int]], str], special: Collection[int]
    ) -> None:
        self._encode = encode
        self._decode = decode
        self._special = frozenset(special)
        self._anchor = encode("a")  # a token's text depends on whether anything comes before it
        self._anchor_text = decode(self._anchor)

    def __call__(self, text: str) -> list[int] | None:
        """Ordinary tokens that add exactly `text` to an output, or None if the tokenizer gives none."""
        for lead_in in LEAD_INS:
            ids = self._encode(lead_in + text)
            for skipped in range(MAX_LEAD_TOKENS + 1):
                own = ids[skipped:]
                if self._decode(self._anchor + own) == self._anchor_text + text and self._special.isdisjoint(own):
                    return own
        return None
