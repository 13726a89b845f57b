"""Chooses how a request's outputs are read, and puts the parts into each `Output`."""

import logging
from dataclasses import replace
from functools import cache

from rayresume.core.detokenizer import Detokenizer, OutputGrowth
from rayresume.core.options import Options
from rayresume.core.request import Output
from rayresume.core.rules import CURRENT_RULES, FIRST_RULES
from rayresume.inputs.grammar.grammar import Reasoning, grammar_of
from rayresume.inputs.tokenizer import Tokenizer
from rayresume.outputs.parser.answers import AnswerReader
from rayresume.outputs.parser.marks import MarkedText, marks_of
from rayresume.outputs.parser.own_template import OwnTemplateReader
from rayresume.outputs.parser.parts import OutputParts
from rayresume.sample.grammars import Grammars

log = logging.getLogger("rayresume")


class OutputSplitter:
    """One output's way from tokens to parts."""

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
    """For one request's outputs."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        grammars: Grammars,
        is_seq2seq: bool,
        prompt: list[int],
        options: Options,
        reasoning: Reasoning | None,
    ) -> None:
        """`reasoning` is what the prompt leaves of the model's."""
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._prompt = prompt
        self._context = () if is_seq2seq else prompt
        self._options = options
        # A constrained output is read in the format that its grammar was made for.
        rules = CURRENT_RULES if options.constraint else options.rules
        self._format = format = tokenizer.response_format(rules) if options.parse_response else None
        self._reasoning = reasoning if format and format.reasoning else None
        keeps_unknown = rules > FIRST_RULES and options.parse_response is not None and not options.constraint
        known = format.markers if format else frozenset()
        self._marks = marks_of(tokenizer, known, options.eos_token_id, keeps_unknown)

        reads_calls = options.may_call and format is not None and format.has_calls
        if options.may_call and not reads_calls:
            _warn_of_unread_calls()
        # Where reasoning or a call stays in the text, so do the marks around it.
        keeps_ends = options.parse_response is False or (bool(options.tools) and not reads_calls)
        self._trimmed = frozenset() if keeps_ends else self._marks.unknown

    def stream(self) -> OutputSplitter | None:
        """None if the output's text is its answer."""
        options = self._options
        format = self._format
        if not (format or options.forces_call or self._marks.unknown):
            return None
        parts = OutputParts(self._prompt, options, strips=format is not None and not options.constraint)
        reader: AnswerReader | OwnTemplateReader
        if format and format.own and not options.constraint:
            prompt = self._tokenizer.decode(self._prompt, keep=format.markers.union(self._tokenizer.special_tokens))
            reader = OwnTemplateReader(parts, format, prompt, options.tools if options.may_call else None)
        else:
            calls = format.calls if format and options.may_call else None
            reader = AnswerReader(parts, options, format, self._reasoning, calls)
        detokenizer = Detokenizer(self._marks.decode, options.stop, self._context, self._marks.hidden)
        return OutputSplitter(MarkedText(detokenizer, self._marks.hidden, self._trimmed), reader, parts)

    def finish(self, output: Output, shown: list[int]) -> Output:
        options = self._options
        has_broken_call = False
        if splitter := self.stream():
            text, reasoning, _ = splitter.finish(shown)
            calls = splitter.parts.calls.whole
            output = replace(output, text=text, reasoning=reasoning or None, tool_calls=calls or None)
            has_broken_call = splitter.parts.has_broken_call
        if options.constraint and output.finish_reason == "stop":
            is_whole = not has_broken_call and (output.tool_calls or self._is_valid(output.text))
            if not is_whole:
                output = replace(output, finish_reason="length")
        return replace(output, _is_json=options.constraint == "json_schema" and not output.tool_calls)

    def _is_valid(self, text: str) -> bool:
        """The grammar sees to that, unless something else ended the output."""
        options = self._options
        if not (options.stop or options.stop_token_sequences or options.stopping_criteria):
            return True
        return (grammar := grammar_of(options)) is None or self._grammars.accepts(grammar, text)


@cache
def _warn_of_unread_calls() -> None:
    log.warning('Tool calls that this model chooses to make stay in its text. tool_choice="required" works on any.')
