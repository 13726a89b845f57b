"""A batch as the engine sees it, and each stage's share of it."""

from dataclasses import dataclass, field

from rayresume.core.messages import Op, Piece, Read, Step
from rayresume.core.recovery import CatchUp, clip_reads, gaps
from rayresume.core.request_state import RequestState, SequenceState


@dataclass(slots=True)
class Batch:
    """The positions that go through the stages together, and the ops that come before them."""

    number: int
    ops: list[Op] = field(default_factory=list)
    sequences: list[SequenceState] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)  # one for each of the sequences, in the same order
    catch_ups: dict[int, CatchUp] = field(default_factory=dict)  # by key, for the sequences that are catching up
    depends_on: set[int] = field(default_factory=set)  # the batches that sample the tokens for its placeholders
    num_tokens: int = 0

    def add(self, seq: SequenceState, tokens: list[int], samples: int, scored: int = 0) -> None:
        """Add a piece with a sequence's next positions, and count them as scheduled."""
        self.sequences.append(seq)
        self.pieces.append((seq.key, seq.num_scheduled, tokens, samples, scored))
        num_positions = max(len(tokens), samples)  # a placeholder is one token, but takes a position for each sample
        self.num_tokens += num_positions
        seq.num_scheduled += num_positions
        seq.last_batch = self.number

    def steps(self, stages: int, epoch: int, concurrency: int) -> list[Step]:
        """The step to send to each stage."""
        if self.catch_ups:
            return [self._step_for(stage, epoch, concurrency) for stage in range(stages)]
        step = Step(epoch=epoch, ops=self.ops, pieces=self.pieces, reads={}, unrecorded={}, concurrency=concurrency)
        return [step] * stages

    def _step_for(self, stage: int, epoch: int, concurrency: int) -> Step:
        """One stage's step. Of a sequence that is catching up, it has only the positions that this stage must run."""
        pieces: list[Piece] = []
        reads: dict[int, list[Read]] = {}
        unrecorded: dict[int, list[range]] = {}
        for piece in self.pieces:
            key, start, tokens, samples, scored = piece
            catch_up = self.catch_ups.get(key)
            if catch_up is None:
                pieces.append(piece)
                continue

            share = catch_up.share(stage, start, start + len(tokens))
            if not share:
                continue
            share_tokens = tokens[share.start - start : share.stop - start]
            pieces.append((key, share.start, share_tokens, samples, min(scored, len(share))))

            # The stage replays the inputs that are on record, and records the outputs that are not.
            replayed = clip_reads(catch_up.reads[stage], share.start, share.stop)
            if replayed:
                reads[key] = replayed
            unrecorded[key] = gaps(catch_up.reads[stage + 1], share.start, share.stop)
        return Step(
            epoch=epoch, ops=self.ops, pieces=pieces, reads=reads, unrecorded=unrecorded, concurrency=concurrency
        )

    def advancing(self) -> list[RequestState]:
        """The requests that run a position in this batch which has never yet come out of the last stage."""
        requests = []
        for seq, (_, start, tokens, _, _) in zip(self.sequences, self.pieces, strict=True):
            if start + len(tokens) > seq.num_computed:
                requests.append(seq.request)
        return requests
