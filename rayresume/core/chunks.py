"""A request's outputs as a stream: nothing lost, repeated or taken back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rayresume.core.request import Chunk, Result, Score
from rayresume.core.request_state import SequenceState
from rayresume.core.text import Splitter


@dataclass(slots=True)
class _Sent:
    """How much of an output."""

    splitter: Splitter | None = None
    tokens: int = 0
    text: int = 0
    reasoning: int = 0


class StreamChunker:
    def __init__(self, number: int) -> None:
        self._number = number
        self._sent: dict[int, _Sent] = {}  # by output

    def grown(self, seq: SequenceState) -> Chunk:
        """What is new in a sequence that goes on."""
        assert seq.detokenizer is not None
        if (sent := self._sent.get(seq.index)) is None:
            sent = self._sent[seq.index] = _Sent(parser.stream() if (parser := seq.request.parser) else None)
        tokens, text, reasoning = seq.tokens[len(seq.request.prompt) + sent.tokens :], seq.detokenizer.safe, ""
        if sent.splitter:
            sent.splitter.push(tokens)
            text, reasoning = sent.splitter.text, sent.splitter.reasoning
        return self._chunk(seq.index, sent, tokens, text, reasoning, seq.scores or None)

    def finished(self, result: Result) -> Iterator[Chunk]:
        """The rest of each output, with its finish reason."""
        for index in sorted({*range(len(result.outputs)), *self._sent}):
            output = result.outputs[min(index, len(result.outputs) - 1)]  # a failure may have one for all
            sent = self._sent.get(index) or _Sent()
            tokens = output.token_ids[sent.tokens :]
            chunk = self._chunk(index, sent, tokens, output.text, output.reasoning or "", output._scores)
            yield replace(
                chunk,
                finish_reason=output.finish_reason,
                error=result.error,
                tool_calls=output.tool_calls,
                probs=output.probs,
            )

    def _chunk(
        self, index: int, sent: _Sent, new_tokens: list[int], text: str, reasoning: str, scores: list[Score] | None
    ) -> Chunk:
        offset, new_text, new_reasoning = sent.tokens, text[sent.text :], reasoning[sent.reasoning :]
        sent.tokens, sent.text, sent.reasoning = offset + len(new_tokens), len(text), len(reasoning)
        scores = None if scores is None else scores[offset:]
        return Chunk(self._number, index, offset, new_tokens, new_text, _scores=scores, reasoning=new_reasoning)
