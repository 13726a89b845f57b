"""Tokens to text, a piece at a time, so that what is streamed is always a prefix of the final text."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

BROKEN = "\ufffd"  # what half a character decodes to


class Detokenizer:
    """The text of a growing list of tokens, up to the first stop string. A function of the tokens alone."""

    def __init__(self, decode: Decode, stops: Sequence[str] = ()) -> None:
        self._decode, self._stops = decode, stops
        self._longest = max(map(len, stops), default=0)
        self._settled = ""  # no later token can change it
        self._pending = ""  # ends in what may be half a character
        # A token's text depends on the ones before it, so the last settled tokens stay in the window.
        self._window: list[int] = []
        self._context, self._context_text = 0, ""
        self.stopped = False

    def push(self, token: int) -> None:
        if self.stopped:
            return
        self._window.append(token)
        whole = self._decode(self._window)
        if whole.startswith(self._context_text):
            self._pending = whole[len(self._context_text) :]
        else:  # byte fallback: one bad byte spoils the good ones beside it
            self._pending = self._decode(self._window[self._context :])

        if self._stops and (at := self._find_stop()) is not None:
            self._settled, self._pending, self.stopped = self.final[:at], "", True
        elif self._pending and not self._pending.endswith(BROKEN):
            self._settled, self._pending = self.final, ""
            del self._window[: self._context]
            self._context, self._context_text = len(self._window), self._decode(self._window)

    def _find_stop(self) -> int | None:
        text, since = self.final.rstrip(BROKEN), max(0, len(self._settled) - self._longest)
        return min((at for stop in self._stops if (at := text.find(stop, since)) >= 0), default=None)

    @property
    def final(self) -> str:
        """The text if no more tokens come."""
        return self._settled + self._pending

    @property
    def safe(self) -> str:
        """The text that stands whatever comes: without half a character, or what may begin a stop string."""
        for held in range(min(self._longest - 1, len(self._settled)), 0, -1):
            if not self.stopped and any(stop.startswith(self._settled[-held:]) for stop in self._stops):
                return self._settled[:-held]
        return self._settled


def follow(decode: Decode, stops: Sequence[str], tokens: Sequence[int]) -> Detokenizer:
    text = Detokenizer(decode, stops)
    for token in tokens:
        text.push(token)
    return text


def final_text(decode: Decode, stops: Sequence[str], tokens: list[int]) -> str:
    """What `follow` ends with, in a single call to `decode` where nothing is tricky."""
    whole = decode(tokens)
    return follow(decode, stops, tokens).final if stops or BROKEN in whole else whole
