"""A micro-batch as the driver sees it, and each stage's share of it."""

from dataclasses import dataclass, field

from rayresume.core.messages import Op, Piece, Read, Step
from rayresume.core.recovery import clip
from rayresume.core.request_state import Repair, Seq


@dataclass(slots=True)
class Batch:
    ops: list[Op] = field(default_factory=list)
    sequences: list[Seq] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)  # one for each sequence
    repairs: dict[int, Repair] = field(default_factory=dict)  # by key
    rows: int = 0

    def steps(self, stages: int, epoch: int, crowd: int) -> list[Step]:
        if not self.repairs:
            return [Step(epoch, self.ops, self.pieces, {}, {}, crowd)] * stages
        return [Step(epoch, self.ops, *self.share(stage), crowd) for stage in range(stages)]

    def share(self, stage: int) -> tuple[list[Piece], dict[int, list[Read]], dict[int, int]]:
        """What one stage runs: of a sequence under repair, only the positions that it lacks."""
        pieces, reads, recorded = [], {}, {}
        for key, start, tokens, samples, scored in self.pieces:
            stop = start + len(tokens)
            if repair := self.repairs.get(key):
                first = max(start, repair.plan.starts[stage])
                if first >= stop:
                    continue
                start, tokens, scored = first, tokens[first - start :], min(scored, stop - first)
                recorded[key] = repair.recorded[stage]
                if replayed := clip(repair.reads[stage], start, min(stop, repair.plan.needs[stage])):
                    reads[key] = replayed
            pieces.append((key, start, tokens, samples, scored))
        return pieces, reads, recorded

    def frontier(self) -> list[Seq]:
        """The sequences that run positions which have never come through."""
        ends = (start + len(tokens) for _, start, tokens, _, _ in self.pieces)
        return [seq for seq, stop in zip(self.sequences, ends, strict=True) if stop > seq.reached]
