"""A micro-batch as the engine sees it, and each stage's share of it."""

from dataclasses import dataclass, field

from rayresume.core.messages import Op, Piece, Read, Step
from rayresume.core.recovery import CatchUp, clip_reads, gaps
from rayresume.core.request_state import RequestState, SequenceState


@dataclass(slots=True)
class Batch:
    number: int
    ops: list[Op] = field(default_factory=list)
    sequences: list[SequenceState] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)  # one for each sequence
    catch_ups: dict[int, CatchUp] = field(default_factory=dict)  # by key
    depends_on: set[int] = field(default_factory=set)  # the batches that sample the tokens for its placeholders
    num_tokens: int = 0

    def add(self, seq: SequenceState, tokens: list[int], samples: int, scored: int = 0) -> None:
        """Add a sequence's next positions."""
        self.sequences.append(seq)
        self.pieces.append((seq.key, seq.num_scheduled, tokens, samples, scored))
        self.num_tokens += (count := max(len(tokens), samples))
        seq.num_scheduled += count
        seq.last_batch = self.number

    def steps(self, stages: int, epoch: int, concurrency: int) -> list[Step]:
        if not self.catch_ups:
            return [Step(epoch, self.ops, self.pieces, {}, {}, concurrency)] * stages
        return [Step(epoch, self.ops, *self._share(stage), concurrency) for stage in range(stages)]

    def _share(self, stage: int) -> tuple[list[Piece], dict[int, list[Read]], dict[int, list[range]]]:
        """What one stage runs: of a sequence that is catching up, only the positions that the stage lacks."""
        pieces, reads, unrecorded = [], {}, {}
        for key, start, tokens, samples, scored in self.pieces:
            if catch_up := self.catch_ups.get(key):
                if not (share := catch_up.share(stage, start, start + len(tokens))):
                    continue
                start, tokens = share.start, tokens[share.start - start : share.stop - start]
                scored, unrecorded[key] = min(scored, len(share)), gaps(catch_up.reads[stage + 1], start, share.stop)
                if replayed := clip_reads(catch_up.reads[stage], start, share.stop):
                    reads[key] = replayed
            pieces.append((key, start, tokens, samples, scored))
        return pieces, reads, unrecorded

    def advancing(self) -> list[RequestState]:
        """The requests that run positions which have never come through."""
        ends = (start + len(tokens) for _, start, tokens, _, _ in self.pieces)
        return [seq.request for seq, stop in zip(self.sequences, ends, strict=True) if stop > seq.num_computed]
