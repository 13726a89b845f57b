"""Recovery is one pure function, `plan`: from what each stage holds and what is on record, to what each must run.

A stage that runs a position needs that position's input. It reads the input from a record if there is one (a replay).
Otherwise the stage before it must run the position too (a recompute). So `plan` works backwards from the last stage.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from rayresume.core.messages import Read
from rayresume.core.runner import CacheKind


class Held(NamedTuple):
    """What one stage holds of a sequence."""

    length: int  # the number of positions in its cache
    cut: Callable[[int], int]  # given a position, it returns the nearest one at or before it from which it can run
    in_place: bool  # running some positions again leaves the cache of the later positions intact


class CatchUp(NamedTuple):
    """What each stage must run of a sequence, and which of its inputs are on record."""

    runs: list[list[range]]  # for each stage, the positions that it runs, in order

    # For each stage, what is on record at its input. One more entry stands for the last stage's output, and is empty.
    reads: list[list[Read]]

    def next_position(self, position: int) -> int:
        """The first position, from `position` on, that any stage runs."""
        remaining = [run for stage_runs in self.runs for run in stage_runs if run.stop > position]
        return max(position, min(run.start for run in remaining))

    def piece_stop(self, start: int, stop: int) -> int:
        """Where a piece that may cover `start..stop` must end, so that no stage's share of it has a gap."""
        for stage_runs in self.runs:
            inside = clip(stage_runs, start, stop)
            if len(inside) > 1:
                stop = inside[1].start
        # The piece ends with the last position that any stage runs.
        return max(run.stop for stage_runs in self.runs for run in clip(stage_runs, start, stop))

    def share(self, stage: int, start: int, stop: int) -> range:
        """The positions that a stage runs of the piece `start..stop`. The range may be empty."""
        inside = clip(self.runs[stage], start, stop)
        return inside[0] if inside else range(0)


def plan(wanted: range, stages: Sequence[Held], reads: Sequence[Sequence[Read]], final: bool) -> list[list[range]]:
    """The positions that each stage must run.

    It is the least work after which the last stage has run `wanted`, and every stage holds all positions up to the end
    of `wanted`. `reads` has what is on record at each stage's input.

    A `final` pass is the sequence's last. No cache is needed after it, so a stage runs only as far as the next needs.
    """
    runs: list[list[range]] = []
    needed = [wanted]  # the positions that the present stage must put out
    for index in reversed(range(len(stages))):
        stage = stages[index]

        # The stage runs what is needed from it, and what its own cache lacks.
        cache_stop = wanted.stop
        if final:
            cache_stop = max((part.stop for part in needed), default=0)
        required = union([*needed, range(stage.length, cache_stop)])

        # It may have to start earlier than that. If a run spoils the later positions, it must also go on to the end.
        widened = []
        for part in required:
            stop = part.stop if stage.in_place else wanted.stop
            widened.append(range(stage.cut(part.start), stop))
        stage_runs = union(widened)
        runs.insert(0, stage_runs)

        # The stage before must supply the inputs that are not on record.
        needed = []
        for run in stage_runs:
            needed += gaps(reads[index], run.start, run.stop)
    return runs


def cut(kind: CacheKind, filled: int, length: int, unsplittable: int = 0) -> int:
    """The greatest length, up to `length`, to which a cache of `filled` positions can be cut back.

    The first `unsplittable` positions attend to each other in both directions, so a cache keeps all of them or none.
    """
    if length < unsplittable:
        return 0
    if kind is CacheKind.STATE and length != filled:
        return 0
    return length


# Arithmetic on ranges of positions


def union(ranges: Iterable[range]) -> list[range]:
    """The same positions as ranges that are in order, are not empty, and don't touch each other."""
    merged: list[range] = []
    for part in sorted(ranges, key=attrgetter("start")):
        if not part:
            continue
        if merged and part.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, part.stop))
        else:
            merged.append(part)
    return merged


def gaps(reads: Sequence[Read], start: int, stop: int) -> list[range]:
    """The parts of `start..stop` that `reads` don't cover. The reads must be in order."""
    uncovered = []
    position = start
    for read in clip_reads(reads, start, stop):
        if position < read.start:
            uncovered.append(range(position, read.start))
        position = read.stop
    if position < stop:
        uncovered.append(range(position, stop))
    return uncovered


def clip(ranges: Iterable[range], start: int, stop: int) -> list[range]:
    """The parts of `ranges` that lie within `start..stop`."""
    clipped = (range(max(part.start, start), min(part.stop, stop)) for part in ranges)
    return [part for part in clipped if part]


def clip_reads(reads: Sequence[Read], start: int, stop: int) -> list[Read]:
    """The parts of `reads` that lie within `start..stop`."""
    clipped = (Read(read.extent, max(read.start, start), min(read.stop, stop)) for read in reads)
    return [read for read in clipped if read.start < read.stop]


def common_prefix(first: list[int], second: list[int]) -> int:
    """The number of leading items that two lists have in common."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:  # the usual case, and far quicker than the search below
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])
