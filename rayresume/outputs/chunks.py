"""A request's outputs as a stream: nothing lost, repeated or taken back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from rayresume.core.detokenizer import CallPiece, OutputGrowth, Splitter
from rayresume.core.request import Chunk, Json, Output, Result, Score
from rayresume.core.request_state import SequenceState


@dataclass(slots=True)
class _Sent:
    """How much of an output."""

    splitter: Splitter | None = None
    tokens: int = 0
    text: int = 0
    reasoning: int = 0
    arguments: dict[int, int] = field(default_factory=dict)  # by the number of each call that has begun

    def rest_of(self, output: Output) -> OutputGrowth:
        calls = []
        for number, call in enumerate(output.tool_calls or ()):
            function = call["function"]
            if rest := function["arguments"][self.arguments.get(number, 0) :]:
                calls.append(CallPiece(number, call["id"], function["name"], rest))
        return OutputGrowth(output.text[self.text :], (output.reasoning or "")[self.reasoning :], calls)

    def delta(self, piece: CallPiece) -> Json:
        """As in OpenAI's streams, only a call's first delta has its id and name."""
        sent = self.arguments.get(piece.number)
        self.arguments[piece.number] = (sent or 0) + len(piece.arguments)
        if sent is not None:
            return {"index": piece.number, "function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return {"index": piece.number, "id": piece.id, "type": "function", "function": function}


class StreamChunker:
    def __init__(self, number: int) -> None:
        self._number = number
        self._sent: dict[int, _Sent] = {}  # by output

    def grown(self, seq: SequenceState) -> Chunk:
        """What is new in a sequence that goes on."""
        assert seq.detokenizer is not None
        if (sent := self._sent.get(seq.index)) is None:
            sent = self._sent[seq.index] = _Sent(parser.stream() if (parser := seq.request.parser) else None)
        tokens = seq.tokens[len(seq.request.prompt) + sent.tokens :]
        new = sent.splitter.push(tokens) if sent.splitter else OutputGrowth(seq.detokenizer.safe[sent.text :], "", [])
        return self._chunk(seq.index, sent, tokens, new, seq.scores or None)

    def finished(self, result: Result) -> Iterator[Chunk]:
        """The rest of each output, with its finish reason."""
        for index in sorted({*range(len(result.outputs)), *self._sent}):
            output = result.outputs[min(index, len(result.outputs) - 1)]  # a failure may have one for all
            sent = self._sent.get(index) or _Sent()
            tokens = output.token_ids[sent.tokens :]
            chunk = self._chunk(index, sent, tokens, sent.rest_of(output), output._scores)
            yield replace(
                chunk,
                finish_reason=output.finish_reason,
                error=result.error,
                tool_calls=output.tool_calls,
                probs=output.probs,
            )

    def _chunk(
        self, index: int, sent: _Sent, tokens: list[int], new: OutputGrowth, scores: list[Score] | None
    ) -> Chunk:
        offset = sent.tokens
        sent.tokens += len(tokens)
        sent.text += len(new.text)
        sent.reasoning += len(new.reasoning)
        return Chunk(
            self._number,
            index,
            offset,
            tokens,
            new.text,
            _scores=None if scores is None else scores[offset:],
            reasoning=new.reasoning,
            tool_call_deltas=joined_deltas(map(sent.delta, new.calls)),
        )


def joined_deltas(deltas: Iterable[Json]) -> list[Json] | None:
    """One delta for each call, or None if there are none."""
    by_call: dict[int, list[Json]] = {}
    for delta in deltas:
        by_call.setdefault(delta["index"], []).append(delta)
    joined = []
    for parts in by_call.values():
        arguments = "".join(part["function"]["arguments"] for part in parts)
        joined.append(parts[0] | {"function": parts[0]["function"] | {"arguments": arguments}})
    return joined or None
