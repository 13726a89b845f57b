"""The parts of one output while they grow: its text, its reasoning and its calls."""

import json

import xxhash

from rayresume.core.detokenizer import CallPiece, OutputGrowth
from rayresume.core.options import Options
from rayresume.core.request import Json
from rayresume.outputs.parser.cursor import MalformedError


class GrowingText:
    """Whitespace that is to be stripped from its end is held back until more text follows."""

    def __init__(self, strips_start: bool, strips_end: bool) -> None:
        self._strips_start = strips_start
        self._strips_end = strips_end
        self._new: list[str] = []
        self._held: list[str] = []
        self._has_text = False

    def write(self, text: str) -> None:
        if self._strips_start and not self._has_text:
            text = text.lstrip()
        body = text.rstrip() if self._strips_end else text
        if body:
            self._new += [*self._held, body]
            self._held = []
            self._has_text = True
        if space := text[len(body) :]:
            self._held.append(space)

    def strip(self) -> None:
        """Strip both ends after all."""
        self._strips_start = True
        self._strips_end = True

    def separate(self) -> None:
        """Something was taken out here, and the texts on its two sides must not run together."""
        if self._has_text and not self._held:
            self._held.append("\n")

    def new(self) -> str:
        text = "".join(self._new)
        self._new.clear()
        return text


class GrowingCalls:
    """A call's last brace is held back until its end, so one that breaks off never has valid arguments in a stream."""

    def __init__(self, prompt: list[int], options: Options) -> None:
        self._prompt = prompt
        self._options = options
        self._new: list[CallPiece] = []
        self._id = ""
        self._name = ""
        self._arguments: list[str] = []
        self._held = ""
        self._digest: int | None = None
        self.whole: list[Json] = []  # in OpenAI's form

    def begin(self, name: str) -> None:
        if not (name and name.isprintable()):
            raise MalformedError
        if self.whole and not self._options.parallel_tool_calls:
            raise MalformedError
        if self._digest is None:
            self._digest = xxhash.xxh3_64_intdigest(json.dumps(self._prompt).encode())
        # The id is the same on every attempt. Mistral's templates take only nine letters or digits.
        self._id = xxhash.xxh3_64_hexdigest(f"{self._digest} {len(self.whole)} {name}".encode())[:9]
        self._name = name
        self._arguments = []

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
        pieces = self._new
        self._new = []
        return pieces


class OutputParts:
    def __init__(self, prompt: list[int], options: Options, strips: bool) -> None:
        # The space with which an output goes on from the user's own beginning is part of it.
        continued = options.continue_final_message
        self.text = GrowingText(strips_start=strips and continued is not True, strips_end=strips)
        self.reasoning = GrowingText(strips_start=not continued, strips_end=True)
        self.calls = GrowingCalls(prompt, options)
        self.has_broken_call = False

    def growth(self) -> OutputGrowth:
        """What is new since this was last called."""
        return OutputGrowth(self.text.new(), self.reasoning.new(), self.calls.new())
