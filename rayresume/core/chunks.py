"""A request's outputs as a stream: nothing lost, repeated or taken back."""

from collections.abc import Iterator

from rayresume.core.request import Chunk, Result
from rayresume.core.request_state import SequenceState


class StreamChunker:
    def __init__(self, number: int) -> None:
        self._number = number
        self._sent: dict[int, tuple[int, int]] = {}  # by output: tokens and characters

    def grown(self, seq: SequenceState) -> Chunk:
        """What is new in a sequence that goes on."""
        assert seq.detokenizer is not None
        offset, characters = self._sent.get(seq.index, (0, 0))
        tokens, text = seq.tokens[len(seq.request.prompt) + offset :], seq.detokenizer.safe
        self._sent[seq.index] = (offset + len(tokens), len(text))
        return Chunk(self._number, seq.index, offset, tokens, text[characters:], _scores=seq.scores[offset:] or None)

    def finished(self, result: Result) -> Iterator[Chunk]:
        """The rest of each output, with its finish reason."""
        for index in sorted({*range(len(result.outputs)), *self._sent}):
            output = result.outputs[0 if result.error else index]
            offset, characters = self._sent.get(index, (0, 0))
            scores = None if output._scores is None else output._scores[offset:]
            tokens, text = output.token_ids[offset:], output.text[characters:]
            yield Chunk(self._number, index, offset, tokens, text, output.finish_reason, result.error, scores)
