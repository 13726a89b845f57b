"""An output's tokens as text that still has its marks: the special tokens that set its parts apart."""

from collections.abc import Collection
from functools import lru_cache, partial
from typing import NamedTuple

from rayresume.core.detokenizer import Decode, Detokenizer
from rayresume.inputs.tokenizer import Tokenizer

# The tokens with these roles mark nothing within an answer.
ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")


class Marks(NamedTuple):
    decode: Decode  # it keeps the marks
    hidden: dict[int, str]  # the other special tokens
    unknown: frozenset[int]  # the marks that the model's format doesn't explain


@lru_cache(maxsize=16)
def marks_of(tokenizer: Tokenizer, known: frozenset[int], eos: tuple[int, ...], keeps_unknown: bool) -> Marks:
    unknown = frozenset[int]()
    if keeps_unknown:
        with_roles = [getattr(tokenizer.transformers, f"{role}_token_id") for role in ROLES]
        unknown = frozenset(tokenizer.special_tokens).difference(known, eos, with_roles)
    kept = known.difference(eos) | unknown
    hidden = {id: text for id, text in tokenizer.special_tokens.items() if id not in kept}
    return Marks(partial(tokenizer.decode, keep=kept), hidden, unknown)


class MarkedText:
    """The tokens in `trimmed` are kept between two texts, and left out before the first and after the last."""

    def __init__(self, detokenizer: Detokenizer, hidden: Collection[int], trimmed: Collection[int]) -> None:
        self._detokenizer = detokenizer
        self._hidden = hidden
        self._trimmed = trimmed
        self._held: list[int] = []
        self._has_begun = False
        self._length = 0

    def push(self, tokens: list[int]) -> str:
        """The new text that no later token can take back."""
        self._detokenizer = self._detokenizer.after(self._release(tokens))
        return self._new(self._detokenizer.safe)

    def finish(self, tokens: list[int]) -> str:
        """All the rest."""
        tokens = self._release(tokens)
        if self._held:  # a stop string may end in one of them
            with_held = self._detokenizer.after(tokens + self._held)
            if with_held.stopped:
                return self._new(with_held.final)
        return self._new(self._detokenizer.final_after(tokens))

    def _release(self, tokens: list[int]) -> list[int]:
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
