"""Reads a text that is still being written, once and from left to right.

A reader is a generator that yields whenever it needs more of the text. So it is written as if the text were whole,
and what it finds can't depend on how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from rayresume.inputs.literals import any_of

T = TypeVar("T")
Reading = Generator[None, None, T]  # a reader that returns a T. Call it with `yield from`.
Sink = Callable[[str], object]  # takes a text piece by piece

SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the reader expects, or ends too soon."""


class Cursor:
    """A place in a growing text. A *mark* is a fixed piece of text to look for, such as `</think>` or a comma."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0  # the place in `_text`
        self._is_closed = False  # no more text will come
        self._taken: list[str] = []

    def feed(self, text: str, is_last: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._is_closed = is_last

    def taken(self) -> str:
        """All that was read since the last call of this method. A reader that fails puts it back into the answer."""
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
            while True:
                ahead = self._text[self._at : self._at + len(mark)]
                if ahead == mark:
                    return mark
                if self._is_closed or not mark.startswith(ahead):
                    break
                yield  # the text ends with the start of this mark
        return None

    def take(self, *marks: str) -> Reading[str | None]:
        """Like `peek`, but this also moves past the mark."""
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
        """Move past any whitespace, and return it."""
        return (yield from self.word(SPACE))

    def word(self, letters: re.Pattern[str]) -> Reading[str]:
        """Move past what `letters` matches, and return it."""
        pieces: list[str] = []
        yield from self.copy_while(letters, pieces.append)
        return "".join(pieces)

    def copy_while(self, letters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Copy what `letters` matches. It must be a class of characters with a star, such as `[a-z]*`."""
        while True:
            match = letters.match(self._text, self._at)
            assert match is not None
            sink(self._advance(match.end()))
            if self._at < len(self._text) or self._is_closed:
                return
            yield

    def copy_until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Copy the text before the next of the marks, and return that mark. If none comes, copy all the rest."""
        whole_mark, begun_mark = _searches(marks)
        longest = max(map(len, marks), default=0)
        while True:
            match = whole_mark.search(self._text, self._at)
            if match:
                sink(self._advance(match.start()))
                return match[0]
            if self._is_closed:
                sink(self._advance(len(self._text)))
                return None
            # Hold back an ending that may turn out to be a mark.
            match = begun_mark.search(self._text, max(self._at, len(self._text) - longest))
            sink(self._advance(match.start() if match else len(self._text)))
            yield

    def copy_rest(self, sink: Sink) -> Reading[None]:
        yield from self.copy_until((), sink)


@lru_cache(maxsize=256)
def _searches(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Two patterns. The first finds a whole mark, and the second the start of a mark at the end of a text."""
    starts = [mark[:length] for mark in marks for length in range(1, len(mark))]
    return re.compile(any_of(marks)), re.compile(rf"(?:{any_of(starts)})\Z")
