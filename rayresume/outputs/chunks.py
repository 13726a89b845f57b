"""Cuts a request's outputs into the chunks of a stream. Nothing is lost, repeated or taken back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from rayresume.core.detokenizer import CallPiece, OutputGrowth, Splitter
from rayresume.core.request import Chunk, Json, Output, Result, Score
from rayresume.core.request_state import SequenceState


@dataclass(slots=True)
class _Sent:
    """How much of one output has been sent. The numbers are counts of tokens or of characters."""

    splitter: Splitter | None = None
    tokens: int = 0
    text: int = 0
    reasoning: int = 0
    arguments: dict[int, int] = field(default_factory=dict)  # by the number of each call that has begun

    def rest_of(self, output: Output) -> OutputGrowth:
        """The part of a finished output that has not been sent."""
        pieces = []
        calls = output.tool_calls or []
        for number, call in enumerate(calls):
            function = call["function"]
            rest = function["arguments"][self.arguments.get(number, 0) :]
            if rest:
                pieces.append(CallPiece(number=number, id=call["id"], name=function["name"], arguments=rest))
        reasoning = output.reasoning or ""
        return OutputGrowth(text=output.text[self.text :], reasoning=reasoning[self.reasoning :], calls=pieces)

    def delta(self, piece: CallPiece) -> Json:
        """Count a piece of a call as sent. As in OpenAI's streams, only a call's first delta has its id and name."""
        if piece.number in self.arguments:
            self.arguments[piece.number] += len(piece.arguments)
            return {"index": piece.number, "function": {"arguments": piece.arguments}}
        self.arguments[piece.number] = len(piece.arguments)
        function = {"name": piece.name, "arguments": piece.arguments}
        return {"index": piece.number, "id": piece.id, "type": "function", "function": function}


class StreamChunker:
    """Makes the chunks of one request, whose place in the input is `number`."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._sent: dict[int, _Sent] = {}  # by the index of the output

    def grown(self, seq: SequenceState) -> Chunk:
        """What is new in a sequence that has not ended."""
        assert seq.detokenizer is not None
        sent = self._sent.get(seq.index)
        if sent is None:
            parser = seq.request.parser
            sent = _Sent(splitter=parser.stream() if parser else None)
            self._sent[seq.index] = sent
        tokens = seq.tokens[len(seq.request.prompt) + sent.tokens :]
        if sent.splitter:
            growth = sent.splitter.push(tokens)
        else:
            text = seq.detokenizer.safe[sent.text :]
            growth = OutputGrowth(text, reasoning="", calls=[])
        return self._chunk(seq.index, sent, tokens, growth, seq.scores or None)

    def finished(self, result: Result) -> Iterator[Chunk]:
        """The rest of each output, with its finish reason."""
        # A failed request may have just one output, though several have been streamed. It then ends them all.
        last = len(result.outputs) - 1
        indices = set(range(len(result.outputs))) | self._sent.keys()
        for index in sorted(indices):
            output = result.outputs[min(index, last)]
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
        self, index: int, sent: _Sent, tokens: list[int], growth: OutputGrowth, scores: list[Score] | None
    ) -> Chunk:
        """Count what is new as sent, and make its chunk. `scores` are those of the whole output."""
        offset = sent.tokens
        sent.tokens += len(tokens)
        sent.text += len(growth.text)
        sent.reasoning += len(growth.reasoning)
        return Chunk(
            index=self._number,
            output_index=index,
            offset=offset,
            token_ids=tokens,
            text=growth.text,
            _scores=None if scores is None else scores[offset:],
            reasoning=growth.reasoning,
            tool_call_deltas=joined_deltas(map(sent.delta, growth.calls)),
        )


def joined_deltas(deltas: Iterable[Json]) -> list[Json] | None:
    """The deltas, joined into one for each call. None if there are none."""
    by_call: dict[int, list[Json]] = {}
    for delta in deltas:
        by_call.setdefault(delta["index"], []).append(delta)
    joined = []
    for parts in by_call.values():
        arguments = "".join(part["function"]["arguments"] for part in parts)
        first = parts[0]
        function = first["function"] | {"arguments": arguments}
        joined.append(first | {"function": function})
    return joined or None
