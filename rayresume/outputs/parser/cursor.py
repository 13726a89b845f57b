"""Reads a text that is still being written, once and from left to right.

A reader is a generator that yields whenever it needs more of the text. So it is written as if the text were whole,
and what it finds can't depend on how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the reader expects, or ends too soon."""


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._is_closed = False
        self._taken: list[str] = []

    def feed(self, text: str, is_last: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._is_closed = is_last

    def taken(self) -> str:
        """All that was read since this was last called."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def _advance(self, end: int) -> str:
        text = self._text[self._at : end]
        self._at = end
        self._taken.append(text)
        return text

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self._is_closed:
            yield
        return self._at == len(self._text)

    def peek(self, *marks: str) -> Reading[str | None]:
        """The first of the marks that comes next, if any does."""
        for mark in marks:
            while mark.startswith(ahead := self._text[self._at : self._at + len(mark)]):
                if ahead == mark:
                    return mark
                if self._is_closed:
                    break
                yield
        return None

    def take(self, *marks: str) -> Reading[str | None]:
        """The same, and move past it."""
        mark = yield from self.peek(*marks)
        return None if mark is None else self._advance(self._at + len(mark))

    def expect(self, *marks: str) -> Reading[str]:
        """Move past any whitespace, and then one of the marks."""
        yield from self.space()
        mark = yield from self.take(*marks)
        if mark is None:
            raise MalformedError
        return mark

    def space(self) -> Reading[str]:
        return (yield from self.word(SPACE))

    def word(self, letters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_while(letters, pieces.append)
        return "".join(pieces)

    def copy_while(self, letters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """`letters` is a class of characters with a star, such as `[a-z]*`."""
        while True:
            match = letters.match(self._text, self._at)
            assert match is not None
            sink(self._advance(match.end()))
            if self._at < len(self._text) or self._is_closed:
                return
            yield

    def copy_until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Stop before the next of the marks and return it. If none comes, copy all the rest."""
        whole, begun = _searches(marks)
        longest = max(map(len, marks), default=0)
        while True:
            match = whole.search(self._text, self._at)
            if match:
                sink(self._advance(match.start()))
                return match[0]
            if self._is_closed:
                sink(self._advance(len(self._text)))
                return None
            match = begun.search(self._text, max(self._at, len(self._text) - longest))
            sink(self._advance(match.start() if match else len(self._text)))
            yield

    def copy_rest(self, sink: Sink) -> Reading[None]:
        yield from self.copy_until((), sink)


@lru_cache(maxsize=256)
def _searches(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One pattern finds a mark, and the other the start of one at the end of a text."""
    starts = [mark[:length] for mark in marks for length in range(1, len(mark))]
    whole = "|".join(map(re.escape, marks)) or "(?!)"
    begun = "|".join(map(re.escape, starts)) or "(?!)"
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
