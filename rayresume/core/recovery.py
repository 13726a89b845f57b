"""Recovery is one function: from what each stage holds and what is on record, to what each must run."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rayresume.core.messages import Read
from rayresume.core.runner import CacheKind


class Held(NamedTuple):
    """What one stage holds of a sequence."""

    length: int
    cut: Callable[[int], int]  # the greatest position, up to the one given, from which it can run again
    in_place: bool  # running some positions again leaves the later ones as they are


class CatchUp(NamedTuple):
    """What each stage runs of a sequence. It takes from the records what they have, and the rest from upstream."""

    runs: list[list[range]]  # by stage, in order
    reads: list[list[Read]]  # by boundary: what is on record at each stage's input, and lastly nothing

    def next_position(self, position: int) -> int:
        """The first one from `position` on that any stage runs."""
        return min(max(position, run.start) for runs in self.runs for run in runs if run.stop > position)

    def piece_stop(self, start: int, stop: int) -> int:
        """Where a piece must end, so that no stage's share of it has a gap."""
        for runs in self.runs:
            if len(inside := clip(runs, start, stop)) > 1:
                stop = inside[1].start
        return max(run.stop for runs in self.runs for run in clip(runs, start, stop))

    def share(self, stage: int, start: int, stop: int) -> range:
        return next(iter(clip(self.runs[stage], start, stop)), range(0))


def plan(wanted: range, stages: Sequence[Held], reads: Sequence[Sequence[Read]], final: bool) -> list[list[range]]:
    """The least work that has the last stage run `wanted`, and every stage hold all positions up to its end.

    After a `final` pass no cache is needed, so a stage runs only as far as the next one needs.
    """
    runs, needed, target = list[list[range]](), [wanted], wanted.stop
    for stage, recorded in reversed(list(zip(stages, reads, strict=False))):
        stop = max((each.stop for each in needed), default=0) if final else target
        own = union([*needed, range(stage.length, stop)])
        own = union(range(stage.cut(each.start), each.stop if stage.in_place else target) for each in own)
        runs.insert(0, own)
        needed = [gap for each in own for gap in gaps(recorded, each.start, each.stop)]
    return runs


def cut(kind: CacheKind, filled: int, length: int, atomic: int = 0) -> int:
    """The greatest length up to `length` that a cache of `filled` positions can be cut back to.

    The first `atomic` positions attend to each other both ways, so they are kept all or none.
    """
    if length < atomic or (kind is CacheKind.STATE and length != filled):
        return 0
    return length


def union(ranges: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        if merged and each.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, each.stop))
        else:
            merged.append(each)
    return merged


def gaps(reads: Sequence[Read], start: int, stop: int) -> list[range]:
    """The parts of `start..stop` that `reads`, which are in order, don't cover."""
    edges = [start, *(edge for read in clip_reads(reads, start, stop) for edge in (read.start, read.stop)), stop]
    return list(filter(None, map(range, edges[::2], edges[1::2])))


def clip(ranges: Iterable[range], start: int, stop: int) -> list[range]:
    return list(filter(None, (range(max(each.start, start), min(each.stop, stop)) for each in ranges)))


def clip_reads(reads: Sequence[Read], start: int, stop: int) -> list[Read]:
    clipped = (Read(read.extent, max(read.start, start), min(read.stop, stop)) for read in reads)
    return [read for read in clipped if read.start < read.stop]


def common_prefix(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(at for at in range(shorter) if first[at] != second[at])
