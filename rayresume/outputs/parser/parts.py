"""The parts of one output while they grow: its text, its reasoning and its calls."""

import json

import xxhash

from rayresume.core.detokenizer import CallPiece, OutputGrowth
from rayresume.core.options import Options
from rayresume.core.request import Json
from rayresume.outputs.parser.cursor import MalformedError


class GrowingText:
    """An answer or its reasoning. If its end is to be stripped, whitespace is held back until more text follows."""

    def __init__(self, strips_start: bool, strips_end: bool) -> None:
        self._strips_start = strips_start
        self._strips_end = strips_end
        self._new: list[str] = []
        self._held: list[str] = []  # whitespace
        self._has_text = False

    def write(self, text: str) -> None:
        if self._strips_start and not self._has_text:
            text = text.lstrip()
        body = text.rstrip() if self._strips_end else text
        if body:
            self._new += [*self._held, body]
            self._held = []
            self._has_text = True
        space = text[len(body) :]
        if space:
            self._held.append(space)

    def strip(self) -> None:
        """From now on, strip both ends of the text."""
        self._strips_start = True
        self._strips_end = True

    def separate(self) -> None:
        """Note that something was taken out here, so that the texts on its two sides don't run together."""
        if self._has_text and not self._held:
            self._held.append("\n")

    def new(self) -> str:
        """The text that was added since the last call of this method."""
        text = "".join(self._new)
        self._new.clear()
        return text


class GrowingCalls:
    """An output's tool calls. A reader calls `begin`, `write` and `end` for each of them.

    A call's last brace is held back until its end. So in a stream, a call that breaks off never has valid arguments.
    """

    def __init__(self, prompt: list[int], options: Options) -> None:
        self._prompt = prompt
        self._options = options
        self._new: list[CallPiece] = []
        self._prompt_digest: int | None = None
        self.whole: list[Json] = []  # the calls that have ended, in OpenAI's form
        # The call that is being written
        self._id = ""
        self._name = ""
        self._arguments: list[str] = []
        self._held = ""

    def begin(self, name: str) -> None:
        if not name or not name.isprintable():
            raise MalformedError
        if self.whole and not self._options.parallel_tool_calls:
            raise MalformedError
        self._id = self._id_for(name)
        self._name = name
        self._arguments = []

    def _id_for(self, name: str) -> str:
        """The next call's id, which is the same on every attempt at the request."""
        if self._prompt_digest is None:
            self._prompt_digest = xxhash.xxh3_64_intdigest(json.dumps(self._prompt).encode())
        key = f"{self._prompt_digest} {len(self.whole)} {name}"
        return xxhash.xxh3_64_hexdigest(key.encode())[:9]  # Mistral's templates take only nine letters or digits

    def write(self, text: str) -> None:
        text = self._held + text
        self._held = "}" if text.endswith("}") else ""
        self._send(text.removesuffix(self._held))

    def end(self) -> None:
        self._send(self._held)
        self._held = ""
        function = {"name": self._name, "arguments": "".join(self._arguments)}
        self.whole.append({"id": self._id, "type": "function", "function": function})

    def _send(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._new.append(CallPiece(len(self.whole), self._id, self._name, text))

    def new(self) -> list[CallPiece]:
        """The pieces that were added since the last call of this method."""
        pieces = self._new
        self._new = []
        return pieces


class OutputParts:
    """What a reader writes to. With `strips`, the whitespace around the answer is left out."""

    def __init__(self, prompt: list[int], options: Options, strips: bool) -> None:
        # If an output continues a message that the user began, the whitespace at its start is part of that message.
        continued = options.continue_final_message
        self.text = GrowingText(strips_start=strips and continued is not True, strips_end=strips)
        self.reasoning = GrowingText(strips_start=not continued, strips_end=True)
        self.calls = GrowingCalls(prompt, options)
        self.has_broken_call = False

    def growth(self) -> OutputGrowth:
        """What is new since the last call of this method."""
        return OutputGrowth(self.text.new(), self.reasoning.new(), self.calls.new())
