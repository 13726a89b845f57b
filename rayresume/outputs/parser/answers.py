"""Reads a whole output in one of the formats that we know: its reasoning, and then its text and calls."""

import re

from rayresume.core.json_options import tool_parameters
from rayresume.core.options import Options
from rayresume.inputs.chat.response_formats import HARMONY, CallFormat, ResponseFormat
from rayresume.inputs.grammar.grammar import Reasoning
from rayresume.outputs.parser.calls import CallReader
from rayresume.outputs.parser.cursor import Cursor, MalformedError, Reading
from rayresume.outputs.parser.parts import OutputParts

# gpt-oss writes several messages, each on a channel. A call names its function before or after the channel.
HEADER_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>")
HEADER_LETTERS = re.compile(r"[\w\s.=-]*")
RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")
CHANNEL = re.compile(r"<\|channel\|>(analysis|commentary|final)\b")
CUT_HEADER = re.compile(r"\s*(<\|start\|>\w*)?(<\|channel\|>\w* ?)?")
MESSAGE_ENDS = ("<|end|>", "<|return|>", "<|call|>")


class AnswerReader:
    """Reads one output into `parts`.

    `reasoning` is what is left of the model's reasoning after the prompt. `calls` is None if no calls are to be read.
    """

    def __init__(
        self,
        parts: OutputParts,
        options: Options,
        format: ResponseFormat | None,
        reasoning: Reasoning | None,
        calls: CallFormat | None,
    ) -> None:
        self._parts = parts
        self._options = options
        models_reasoning = format.reasoning if format else None
        self._is_harmony = models_reasoning is not None and models_reasoning.open == HARMONY.open
        self._reasoning = reasoning
        self._calls = calls
        self._cursor = Cursor()
        self._reader = CallReader(self._cursor, parts.calls, tool_parameters(options.tools or "[]"))
        self._reading = self._read()

    def feed(self, text: str, is_last: bool) -> None:
        self._cursor.feed(text, is_last)
        next(self._reading, None)  # this reads as far as the text goes

    def _read(self) -> Reading[None]:
        try:
            if self._options.constraint:
                yield from self._constrained()
            elif self._is_harmony:
                yield from self._begun_message()
                yield from self._messages()
            else:
                yield from self._thought(self._reasoning)
                yield from self._text_and_calls()
        except MalformedError:
            # The broken call goes into the text. So does all that follows, since that may be the inside of the call.
            self._parts.has_broken_call = True
            self._parts.text.write(self._cursor.taken())
        yield from self._cursor.copy_rest(self._parts.text.write)

    def _thought(self, reasoning: Reasoning | None) -> Reading[None]:
        """Read the reasoning, if the output begins with it. Later in an answer, the same marks are only text."""
        cursor = self._cursor
        if reasoning is None:
            return
        if reasoning.open:
            space = yield from cursor.space()
            if not (yield from cursor.take(reasoning.open, reasoning.open.rstrip())):
                self._parts.text.write(space)
                return
        yield from cursor.copy_until((reasoning.close,), self._parts.reasoning.write)
        yield from cursor.take(reasoning.close)
        for letter in reasoning.gap:
            yield from cursor.take(letter)

    def _constrained(self) -> Reading[None]:
        """All that follows the reasoning is the answer, whatever marks it holds, unless it begins as calls do."""
        cursor = self._cursor
        calls = self._calls
        reasoning = self._reasoning
        if reasoning and calls:
            reasoning = reasoning.closed_before(calls.opening)
        yield from self._thought(reasoning)
        if calls and calls.opening.answer:
            is_answer = yield from cursor.take(calls.opening.answer)
            if is_answer:
                return
        cursor.taken()
        if self._options.forces_call:
            yield from self._reader.json_list()
        elif calls and (yield from cursor.peek(*calls.opening.marks)):
            self._parts.text.strip()
            if self._is_harmony:
                yield from self._messages()
            else:
                yield from self._text_and_calls()
        elif calls and calls.opening.is_bare:
            yield from self._bare_calls()

    def _text_and_calls(self) -> Reading[None]:
        cursor = self._cursor
        text = self._parts.text
        if self._calls is None:
            return
        if self._calls.opening.is_bare and not self._options.continue_final_message:
            yield from self._bare_calls()
            return
        read_calls = getattr(self._reader, self._calls.name)
        while (yield from cursor.copy_until(self._calls.opening.marks, text.write)):
            cursor.taken()
            yield from read_calls()
            text.separate()

    def _bare_calls(self) -> Reading[None]:
        """Read calls that may have no mark before them. If they turn out not to be calls, they are the answer."""
        space = yield from self._cursor.space()
        self._parts.text.write(space)
        self._cursor.taken()
        is_marked = yield from self._cursor.peek("<|python_tag|>")
        try:
            yield from self._reader.llama()
        except MalformedError:
            if is_marked or self._parts.calls.whole:
                raise
            self._parts.text.write(self._cursor.taken())

    # gpt-oss

    def _begun_message(self) -> Reading[None]:
        """Read the rest of the message that the prompt has begun, if there is one."""
        if self._reasoning is None:
            yield from self._message_body("final")
        elif not self._reasoning.open:
            yield from self._message_body("analysis")

    def _messages(self) -> Reading[None]:
        cursor = self._cursor
        while not (yield from cursor.at_end()):
            cursor.taken()
            header = yield from self._header()
            if not (yield from cursor.take("<|message|>")):
                if CUT_HEADER.fullmatch(header) and (yield from cursor.at_end()):
                    return  # the output was cut off within a header
                raise MalformedError
            recipient = RECIPIENT.search(header)
            channel = CHANNEL.search(header)
            if recipient and self._calls:
                yield from self._reader.harmony_body(recipient[1])
            elif channel and not recipient:
                yield from self._message_body(channel[1])
            else:
                raise MalformedError

    def _header(self) -> Reading[str]:
        pieces: list[str] = []
        while True:
            yield from self._cursor.copy_while(HEADER_LETTERS, pieces.append)
            mark = yield from self._cursor.take(*HEADER_MARKS)
            if mark is None:
                return "".join(pieces)
            pieces.append(mark)

    def _message_body(self, channel: str) -> Reading[None]:
        part = self._parts.reasoning if channel == "analysis" else self._parts.text
        yield from self._cursor.copy_until(MESSAGE_ENDS, part.write)
        yield from self._cursor.take(*MESSAGE_ENDS)
        part.separate()
