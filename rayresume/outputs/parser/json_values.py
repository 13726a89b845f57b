"""Copies a JSON value as it is written, checking it on the way. The copy has one space after each comma and colon."""

import json
import re

from rayresume.outputs.parser.cursor import Cursor, MalformedError, Reading, Sink

MAX_NESTING = 128
WORD_LETTERS = re.compile(r"[\w.+-]*")
WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
STRING_LETTERS = re.compile(r'[^"\\\x00-\x1f]*')
BARE_KEY_LETTERS = re.compile(r"[^:{}<\n]*")
HEX_DIGITS = "0123456789abcdefABCDEF"


def escaped(text: str) -> str:
    """Text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class JsonCopier:
    """Each public method copies one value of its kind to the sink, or raises `MalformedError`."""

    def __init__(self, cursor: Cursor, sink: Sink) -> None:
        self._cursor = cursor
        self._sink = sink

    def value(self, depth: int = 0) -> Reading[None]:
        if depth > MAX_NESTING:
            raise MalformedError
        yield from self._cursor.space()
        start = yield from self._cursor.peek("{", "[", '"', "<")  # Gemma's strings begin with "<"
        if start == "{":
            yield from self.object(depth)
        elif start == "[":
            yield from self._members("[", "]", depth)
        elif start:
            yield from self.string()
        else:
            yield from self._word()

    def object(self, depth: int = 0) -> Reading[None]:
        yield from self._members("{", "}", depth)

    def _members(self, open: str, close: str, depth: int) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.expect(open)
        self._sink(open)
        yield from cursor.space()
        mark = yield from cursor.take(close)
        while mark != close:
            if open == "{":
                yield from self._key()
                yield from cursor.expect(":")
                self._sink(": ")
            yield from self.value(depth + 1)
            mark = yield from cursor.expect(",", close)
            if mark == ",":
                self._sink(", ")
        self._sink(close)

    def _key(self) -> Reading[None]:
        yield from self.string()

    def _word(self) -> Reading[None]:
        """Copy a number, `true`, `false` or `null`. Python's spellings of those three are translated."""
        word = yield from self._cursor.word(WORD_LETTERS)
        word = PYTHON_WORDS.get(word, word)
        if not WORD.fullmatch(word):
            raise MalformedError
        self._sink(word)

    def string(self) -> Reading[None]:
        yield from self._cursor.expect('"')
        self._sink('"')
        while True:
            yield from self._cursor.copy_while(STRING_LETTERS, self._sink)
            quote_or_backslash = yield from self._letter('"\\')
            if quote_or_backslash == '"':
                return
            escape = yield from self._letter('"\\/bfnrtu')
            if escape == "u":
                for _ in range(4):
                    yield from self._letter(HEX_DIGITS)

    def _letter(self, letters: str) -> Reading[str]:
        """Copy the next character, which must be one of `letters`."""
        letter = yield from self._cursor.take(*letters)
        if letter is None:
            raise MalformedError
        self._sink(letter)
        return letter


class GemmaCopier(JsonCopier):
    """Gemma's keys have no quotes. Its strings have no escapes, and their quote is a special token."""

    QUOTE = '<|"|>'

    def _key(self) -> Reading[None]:
        yield from self._cursor.space()
        if (yield from self._cursor.peek(self.QUOTE, '"')):
            yield from self.string()
        else:
            key = yield from self._cursor.word(BARE_KEY_LETTERS)
            self._sink(f'"{escaped(key.strip())}"')

    def string(self) -> Reading[None]:
        if not (yield from self._cursor.take(self.QUOTE)):
            yield from super().string()
            return
        self._sink('"')
        yield from self._cursor.copy_until((self.QUOTE,), lambda text: self._sink(escaped(text)))
        yield from self._cursor.expect(self.QUOTE)
        self._sink('"')


def read_string(cursor: Cursor) -> Reading[str]:
    """The value of the JSON string that comes next."""
    pieces: list[str] = []
    yield from JsonCopier(cursor, pieces.append).string()
    return json.loads("".join(pieces))


def object_text(arguments: object) -> str:
    """A call's arguments as JSON text. They are given as an object, or as JSON text that holds one."""
    value = arguments
    try:
        if isinstance(arguments, str):
            value = json.loads(arguments or "{}")
        text = strict_json(value)
    except (ValueError, RecursionError):
        raise MalformedError from None
    if not isinstance(value, dict):
        raise MalformedError
    return text


def strict_json(value: object) -> str:
    """Raises `ValueError` if the value has a number that is not finite, or a string with half of a character."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()  # this fails on a lone surrogate, which a JSON escape can make
    return text
