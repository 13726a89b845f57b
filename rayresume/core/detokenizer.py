"""Tokens to text, a piece at a time, so that what is streamed is always a prefix of the final text."""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Protocol, Self

from rayresume.core.request import Output

Decode = Callable[[list[int]], str]  # leaves out special tokens
Match = tuple[int, str]  # a position in the output's text, and the characters seen from there on

BROKEN = "\ufffd"  # what half a character decodes to
CHARACTER_TOKENS = 4  # the most tokens that one character takes
CONTEXT_SEARCH = 64  # how many of a prompt's last tokens are searched for a whole character


class CallPiece(NamedTuple):
    """More of the arguments of an output's tool call."""

    number: int
    id: str
    name: str
    arguments: str


class OutputGrowth(NamedTuple):
    """What some tokens add to an output. No later token takes any of its text or reasoning back."""

    text: str
    reasoning: str
    calls: list[CallPiece]


class Splitter(Protocol):
    """Splits one output as its tokens come."""

    def push(self, tokens: list[int]) -> OutputGrowth: ...


class OutputParser(Protocol):
    """Reads the structure of one request's outputs: reasoning, tool calls and JSON."""

    def stream(self) -> Splitter | None:
        """None if an output's text is all answer."""

    def finish(self, output: Output, shown: list[int]) -> Output:
        """`shown` is the tokens that make its text."""


class StopStrings:
    """Sorted for binary search, so that many stop strings cost a token little more than one does."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted: list[str] = []
        for stop in sorted(stops):
            if not (self._sorted and stop.startswith(self._sorted[-1])):  # the shorter one always matches first
                self._sorted.append(stop)
        self.longest = max(map(len, self._sorted), default=0)

    def is_at_start_of(self, text: str) -> bool:
        at = bisect_right(self._sorted, text)
        return at > 0 and text.startswith(self._sorted[at - 1])

    def can_start_with(self, text: str) -> bool:
        at = bisect_left(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)


class Detokenizer:
    """The text that tokens add to a prompt, up to the first stop string. It depends on nothing but the tokens.

    `special` has the text of each special token. The output leaves that text out, but stop strings can match it.
    """

    def __init__(
        self,
        decode: Decode,
        stops: Sequence[str] = (),
        prompt: Sequence[int] = (),
        special: Mapping[int, str] | None = None,
    ) -> None:
        self._decode, self._stops, self._special = decode, StopStrings(stops), special or {}
        # `push` replaces the values below and never changes one in place, so a shallow copy is independent.
        self._settled = ""  # no later token can change it
        self._pending = ""  # ends in what may be half a character
        self._pending_tokens: list[int] = []
        # A token's text depends on those before it: SentencePiece drops the space that starts a text.
        self._context = _last_character(decode, (token for token in reversed(prompt) if token not in self._special))
        self._context_text = decode(self._context)
        self._partial: set[Match] = set()  # stop strings that may have begun
        self.stopped = False

    def after(self, tokens: Iterable[int]) -> Self:
        """A copy that has also taken `tokens`."""
        text = copy.copy(self)
        for token in tokens:
            text.push(token)
        return text

    def final_after(self, tokens: list[int]) -> str:
        """`after(tokens).final`, with a single call to `decode` in the usual case."""
        if not (self._stops.longest or self._pending_tokens):
            whole = self._decode(self._context + tokens)
            if BROKEN not in whole and whole.startswith(self._context_text):
                return self._settled + whole[len(self._context_text) :]
        return self.after(tokens).final

    def push(self, token: int) -> None:
        if self.stopped:
            return
        if token in self._special:
            # A stop string may match this token's text, or the output's text on both sides of it.
            partial = self._match_stops(self._pending + self._special[token], visible=len(self._pending))
            self._partial = self._partial if self._pending else self._partial | partial
            return
        self._pending_tokens = tokens = [*self._pending_tokens, token]
        whole = self._decode(self._context + tokens)
        if whole.startswith(self._context_text):
            self._pending = whole[len(self._context_text) :]
        else:  # byte fallback: one bad byte spoils the good ones beside it
            self._pending = self._decode(tokens)

        partial = self._match_stops(self._pending.rstrip(BROKEN), visible=len(self._pending))
        if self._pending and not self._pending.endswith(BROKEN):
            self._settled, self._pending, self._pending_tokens = self.final, "", []
            self._context, self._context_text, self._partial = tokens, self._decode(tokens), partial

    def _match_stops(self, new: str, visible: int) -> set[Match]:
        """Stop if `new` completes a stop string, or return those that may have begun.

        `new` follows the settled text, and only its first `visible` characters are part of the output.
        """
        stops, start = self._stops, len(self._settled)
        if not stops.longest:
            return set()
        matches = [(at, seen + new) for at, seen in self._partial]
        matches += [(start + min(i, visible), new[i : i + stops.longest]) for i in range(len(new))]
        if found := [at for at, seen in matches if stops.is_at_start_of(seen)]:
            self._settled, self._pending, self.stopped = self.final[: min(found)], "", True
        return {(at, seen) for at, seen in matches if stops.can_start_with(seen)}

    @property
    def final(self) -> str:
        """The text if no more tokens come."""
        return self._settled + self._pending

    @property
    def safe(self) -> str:
        """The text that no later token can take back: without half a character, or the start of a stop string."""
        return self._settled if self.stopped or not self._partial else self._settled[: min(self._partial)[0]]


def _last_character(decode: Decode, backwards: Iterable[int]) -> list[int]:
    """The latest few tokens that decode to whole characters. Half of one would spoil the bytes that follow it."""
    tokens = list(islice(backwards, CONTEXT_SEARCH))
    runs = (tokens[end : end + size][::-1] for end in range(len(tokens)) for size in range(1, CHARACTER_TOKENS + 1))
    return next((run for run in runs if BROKEN not in decode(run)), [])
