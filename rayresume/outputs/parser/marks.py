"""Turns an output's tokens into text that still has its marks: the special tokens that set its parts apart."""

from collections.abc import Collection
from functools import lru_cache, partial
from typing import NamedTuple

from rayresume.core.detokenizer import Decode, Detokenizer
from rayresume.inputs.tokenizer import Tokenizer

# The tokens with these roles mark nothing within an answer.
ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")


class Marks(NamedTuple):
    """Which of a tokenizer's special tokens stay in the text that is parsed."""

    decode: Decode  # keeps the marks
    hidden: dict[int, str]  # the special tokens that are not marks, with their text
    unknown: frozenset[int]  # the marks that the model's format doesn't explain


@lru_cache(maxsize=16)
def marks_of(tokenizer: Tokenizer, known: frozenset[int], eos: tuple[int, ...], keeps_unknown: bool) -> Marks:
    """`known` has the marks of the model's format. With `keeps_unknown`, other special tokens count as marks too."""
    unknown = frozenset[int]()
    if keeps_unknown:
        with_roles = [getattr(tokenizer.transformers, f"{role}_token_id") for role in ROLES]
        unknown = frozenset(tokenizer.special_tokens).difference(known, eos, with_roles)
    kept = known.difference(eos) | unknown
    hidden = {id: text for id, text in tokenizer.special_tokens.items() if id not in kept}
    return Marks(decode=partial(tokenizer.decode, keep=kept), hidden=hidden, unknown=unknown)


class MarkedText:
    """One output's text with its marks, piece by piece.

    The tokens in `trimmed` are kept in the middle of the text, and left out at its start and its end.
    """

    def __init__(self, detokenizer: Detokenizer, hidden: Collection[int], trimmed: Collection[int]) -> None:
        self._detokenizer = detokenizer
        self._hidden = hidden
        self._trimmed = trimmed
        self._held: list[int] = []  # trimmed tokens that stay only if more text follows
        self._has_begun = False
        self._length = 0  # of the text that has been returned

    def push(self, tokens: list[int]) -> str:
        """The new text that no later token can take back."""
        self._detokenizer = self._detokenizer.after(self._release(tokens))
        return self._new(self._detokenizer.safe)

    def finish(self, tokens: list[int]) -> str:
        """The rest of the text, given the output's last tokens."""
        tokens = self._release(tokens)
        if self._held:  # a stop string may end in one of the held tokens
            with_held = self._detokenizer.after(tokens + self._held)
            if with_held.stopped:
                return self._new(with_held.final)
        return self._new(self._detokenizer.final_after(tokens))

    def _release(self, tokens: list[int]) -> list[int]:
        """The tokens that can go to the detokenizer now."""
        released = []
        for token in tokens:
            if token in self._trimmed:
                if self._has_begun:
                    self._held.append(token)
            elif token in self._hidden:
                released.append(token)
            else:
                released += [*self._held, token]
                self._held.clear()
                self._has_begun = True
        return released

    def _new(self, text: str) -> str:
        new = text[self._length :]
        self._length = len(text)
        return new
