"""Chooses how a request's outputs are read, and puts the parts into each `Output`."""

import logging
from dataclasses import replace
from functools import cache

from rayresume.core.detokenizer import Detokenizer, OutputGrowth
from rayresume.core.options import Options
from rayresume.core.request import Output
from rayresume.core.rules import CURRENT_RULES, edition
from rayresume.inputs.grammar.grammar import Reasoning, grammar_of
from rayresume.inputs.tokenizer import Tokenizer
from rayresume.outputs.parser.answers import AnswerReader
from rayresume.outputs.parser.marks import MarkedText, marks_of
from rayresume.outputs.parser.own_template import OwnTemplateReader
from rayresume.outputs.parser.parts import OutputParts
from rayresume.sample.grammars import Grammars

log = logging.getLogger("rayresume")


class OutputSplitter:
    """Turns one output's tokens into text, and has a reader split that text into parts."""

    def __init__(self, text: MarkedText, reader: AnswerReader | OwnTemplateReader, parts: OutputParts) -> None:
        self._text = text
        self._reader = reader
        self.parts = parts

    def push(self, tokens: list[int]) -> OutputGrowth:
        self._reader.feed(self._text.push(tokens), is_last=False)
        return self.parts.growth()

    def finish(self, tokens: list[int]) -> OutputGrowth:
        self._reader.feed(self._text.finish(tokens), is_last=True)
        return self.parts.growth()


class StructureParser:
    """Reads the reasoning, tool calls and JSON in one request's outputs. It is the request's `OutputParser`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        grammars: Grammars,
        is_seq2seq: bool,
        prompt: list[int],
        options: Options,
        reasoning: Reasoning | None,
    ) -> None:
        """`reasoning` is what is left of the model's reasoning after the prompt."""
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._prompt = prompt
        self._context = () if is_seq2seq else prompt  # the tokens whose text an output continues
        self._options = options
        # A constrained output is read in the format that its grammar was made for.
        rules = CURRENT_RULES if options.constraint else options.rules
        format = tokenizer.response_format(rules) if options.parse_response else None
        self._format = format
        self._reasoning = reasoning if format and format.reasoning else None
        is_free_text = options.parse_response is not None and not options.constraint
        keeps_unknown = is_free_text and edition(rules).reads_all_formats
        known = format.markers if format else frozenset()
        self._marks = marks_of(tokenizer, known, options.eos_token_id, keeps_unknown)

        reads_calls = options.may_call and format is not None and format.has_calls
        if options.may_call and not reads_calls:
            _warn_of_unread_calls()
        # Where reasoning or a call stays in the text, so do the marks around it.
        keeps_ends = options.parse_response is False or (bool(options.tools) and not reads_calls)
        self._trimmed = frozenset() if keeps_ends else self._marks.unknown

    def stream(self) -> OutputSplitter | None:
        """A splitter for one output. None if all of an output's text is its answer."""
        options = self._options
        if not self._format and not options.forces_call and not self._marks.unknown:
            return None
        strips = self._format is not None and not options.constraint
        parts = OutputParts(self._prompt, options, strips=strips)
        reader = self._reader(parts)
        detokenizer = Detokenizer(self._marks.decode, options.stop, self._context, self._marks.hidden)
        text = MarkedText(detokenizer, hidden=self._marks.hidden, trimmed=self._trimmed)
        return OutputSplitter(text, reader, parts)

    def _reader(self, parts: OutputParts) -> AnswerReader | OwnTemplateReader:
        options = self._options
        format = self._format
        if format and format.own and not options.constraint:
            all_marks = format.markers.union(self._tokenizer.special_tokens)
            prompt = self._tokenizer.decode(self._prompt, keep=all_marks)
            tools = options.tools if options.may_call else None
            return OwnTemplateReader(parts, format, prompt=prompt, tools=tools)
        calls = format.calls if format and options.may_call else None
        return AnswerReader(parts, options, format=format, reasoning=self._reasoning, calls=calls)

    def finish(self, output: Output, shown: list[int]) -> Output:
        """The output with its parts. `shown` is the tokens that make its text."""
        options = self._options
        has_broken_call = False
        splitter = self.stream()
        if splitter:
            whole = splitter.finish(shown)
            calls = splitter.parts.calls.whole
            output = replace(output, text=whole.text, reasoning=whole.reasoning or None, tool_calls=calls or None)
            has_broken_call = splitter.parts.has_broken_call
        if options.constraint and output.finish_reason == "stop":
            # A constrained output that was stopped before it was complete counts as cut off.
            is_complete = not has_broken_call and (output.tool_calls or self._is_valid(output.text))
            if not is_complete:
                output = replace(output, finish_reason="length")
        is_json = options.constraint == "json_schema" and not output.tool_calls
        return replace(output, _is_json=is_json)

    def _is_valid(self, text: str) -> bool:
        """Whether the grammar accepts the whole text. It always does, unless something else may have ended it."""
        options = self._options
        if not (options.stop or options.stop_token_sequences or options.stopping_criteria):
            return True
        grammar = grammar_of(options)
        return grammar is None or self._grammars.accepts(grammar, text)


@cache
def _warn_of_unread_calls() -> None:
    log.warning('Tool calls that this model chooses to make stay in its text. tool_choice="required" works on any.')
