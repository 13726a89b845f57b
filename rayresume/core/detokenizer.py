"""Tokens to text, a piece at a time, so that what is streamed is always a prefix of the final text."""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Protocol, Self

from rayresume.core.request import Output

Decode = Callable[[list[int]], str]  # it leaves out special tokens
# A place where a stop string may begin: its offset in the output's text, and the characters seen from there on.
Match = tuple[int, str]

BROKEN = "\ufffd"  # what half a character decodes to
CHARACTER_TOKENS = 4  # the most tokens that one character takes
CONTEXT_SEARCH = 64  # how many of a prompt's last tokens are searched for a whole character


class CallPiece(NamedTuple):
    """The next part of the arguments of a tool call."""

    number: int  # which of the output's calls it is
    id: str
    name: str
    arguments: str


class OutputGrowth(NamedTuple):
    """What some tokens add to an output. No later token takes any of its text or reasoning back."""

    text: str
    reasoning: str
    calls: list[CallPiece]


class Splitter(Protocol):
    """Splits one output into text, reasoning and tool calls, as its tokens come."""

    def push(self, tokens: list[int]) -> OutputGrowth: ...


class OutputParser(Protocol):
    """Reads the structure of one request's outputs: reasoning, tool calls and JSON."""

    def stream(self) -> Splitter | None:
        """A splitter for one streamed output, or None if all of its text is the answer."""

    def finish(self, output: Output, shown: list[int]) -> Output:
        """Split a whole output, and check it. `shown` are the tokens that its text was made from."""


class StopStrings:
    """A request's stop strings. They are sorted for binary search, so that many cost little more than one does."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted: list[str] = []
        for stop in sorted(stops):
            if self._sorted and stop.startswith(self._sorted[-1]):
                continue  # the shorter string that it begins with would always match first
            self._sorted.append(stop)
        self.longest = max(map(len, self._sorted), default=0)

    def is_at_start_of(self, text: str) -> bool:
        """Whether `text` begins with a stop string."""
        index = bisect_right(self._sorted, text)
        return index > 0 and text.startswith(self._sorted[index - 1])

    def can_start_with(self, text: str) -> bool:
        """Whether a stop string begins with `text`."""
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)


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
        self._decode = decode
        self._stops = StopStrings(stops)
        self._special = special or {}

        # `push` replaces the values below and never changes one in place, so a shallow copy is independent.
        self.stopped = False  # a stop string has matched
        self._settled = ""  # text that no later token can decode differently
        self._pending = ""  # the text after that, which ends in what may be half a character
        self._pending_tokens: list[int] = []
        self._partial: set[Match] = set()  # the stop strings that may have begun

        # A token's text depends on the tokens before it: SentencePiece drops the space that starts a text.
        # So new tokens are always decoded after a few earlier ones, which are called the context.
        prompt_backwards = (token for token in reversed(prompt) if token not in self._special)
        self._context = _last_whole_character(decode, prompt_backwards)
        self._context_text = decode(self._context)

    @property
    def final(self) -> str:
        """The text if no more tokens come."""
        return self._settled + self._pending

    @property
    def safe(self) -> str:
        """The text that no later token can take back: without half a character, or the start of a stop string."""
        if self.stopped or not self._partial:
            return self._settled
        earliest_offset, _ = min(self._partial)
        return self._settled[:earliest_offset]

    def after(self, tokens: Iterable[int]) -> Self:
        """A copy that has also taken `tokens`."""
        detokenizer = copy.copy(self)
        for token in tokens:
            detokenizer.push(token)
        return detokenizer

    def final_after(self, tokens: list[int]) -> str:
        """The same as `after(tokens).final`, but with a single call to `decode` in the usual case."""
        if not self._stops.longest and not self._pending_tokens:
            whole = self._decode(self._context + tokens)
            if BROKEN not in whole and whole.startswith(self._context_text):
                return self._settled + whole[len(self._context_text) :]
        return self.after(tokens).final

    def push(self, token: int) -> None:
        """Take one more token. Once a stop string has matched, tokens are ignored."""
        if self.stopped:
            return
        if token in self._special:
            self._push_special(self._special[token])
            return

        tokens = [*self._pending_tokens, token]
        self._pending_tokens = tokens
        whole = self._decode(self._context + tokens)
        if whole.startswith(self._context_text):
            self._pending = whole[len(self._context_text) :]
        else:  # Under byte fallback, one bad byte spoils the good ones beside it, even those of the context.
            self._pending = self._decode(tokens)

        partial = self._match_stops(self._pending.rstrip(BROKEN), visible=len(self._pending))
        if self._pending and not self._pending.endswith(BROKEN):  # it ends in a whole character, so it is settled
            self._settled += self._pending
            self._pending = ""
            self._pending_tokens = []
            self._context = tokens
            self._context_text = self._decode(tokens)
            self._partial = partial

    def _push_special(self, text: str) -> None:
        """A stop string may match a special token's text, or skip it and match the output on both sides of it."""
        partial = self._match_stops(self._pending + text, visible=len(self._pending))
        if not self._pending:
            self._partial = self._partial | partial

    def _match_stops(self, new: str, visible: int) -> set[Match]:
        """Stop if `new` completes a stop string. Returns the matches that later text may still complete.

        `new` follows the settled text, and only its first `visible` characters are part of the output.
        """
        stops = self._stops
        if not stops.longest:
            return set()

        matches = [(offset, seen + new) for offset, seen in self._partial]
        for index in range(len(new)):
            offset = len(self._settled) + min(index, visible)
            matches.append((offset, new[index : index + stops.longest]))

        stop_offsets = [offset for offset, seen in matches if stops.is_at_start_of(seen)]
        if stop_offsets:
            self._settled = self.final[: min(stop_offsets)]
            self._pending = ""
            self.stopped = True
        return {(offset, seen) for offset, seen in matches if stops.can_start_with(seen)}


def _last_whole_character(decode: Decode, backwards: Iterable[int]) -> list[int]:
    """The latest few tokens that decode to whole characters. Half of a character would spoil the bytes after it.

    `backwards` yields a prompt's tokens from its end. The result is in the normal order, and is empty if none is found.
    """
    latest_first = list(islice(backwards, CONTEXT_SEARCH))
    for num_skipped in range(len(latest_first)):
        for size in range(1, CHARACTER_TOKENS + 1):
            tokens = latest_first[num_skipped : num_skipped + size][::-1]
            if BROKEN not in decode(tokens):
                return tokens
    return []
