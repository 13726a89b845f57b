"""Recovery is one function: from what each stage holds and what is on record, to what each must run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rayresume.core.messages import Read
from rayresume.core.runner import CacheKind


class Plan(NamedTuple):
    """Stage `s` runs positions `starts[s]..target`: up to `needs[s]` from the record, then from stage `s - 1`."""

    starts: list[int]
    needs: list[int]


class CatchUp(NamedTuple):
    """A plan, and the records that it counts on."""

    plan: Plan
    reads: list[list[Read]]  # by stage: what is on record at its input
    recorded: list[int]  # by stage: its output is on record up to here


def catch_up(
    target: int,
    cached: Sequence[int],
    kinds: Sequence[CacheKind],
    find_records: Callable[[int], list[Read]],
    *,
    atomic: int = 0,
    first_unscored: int | None = None,
    final: bool = False,
) -> tuple[int, CatchUp | None]:
    """The first position that any stage must run, and how. With None, every stage simply runs all from there."""
    if first_unscored is None and set(cached) == {target - 1}:  # as for a new beam, which is worth no lookup
        return target - 1, None
    filled = [target if kind is CacheKind.NOTHING else own for kind, own in zip(kinds, cached, strict=True)]
    usable = filled if first_unscored is None else [*filled[:-1], min(filled[-1], first_unscored)]
    reads = [[], *map(find_records, range(1, len(kinds))), []]
    starts, needs = found = plan(
        target,
        usable,
        cut=lambda stage, length: cut(kinds[stage], filled[stage], length, atomic),
        gap=lambda stage, position: gap(reads[stage], position),
        final=final,
    )
    if max(*starts, *needs) == min(starts):
        return starts[0], None
    return min(starts), CatchUp(found, reads, [gap(reads[stage + 1], start) for stage, start in enumerate(starts)])


def plan(
    target: int,
    filled: Sequence[int],
    cut: Callable[[int, int], int],
    gap: Callable[[int, int], int],
    final: bool = False,
) -> Plan:
    """The least work that gets the last stage to position `target - 1` of a sequence of `target` tokens.

    `filled[s]` is how many positions stage `s` holds, and `cut(s, n)` the greatest length up to `n` that it can
    continue from. `gap(s, n)` is the first position from `n` on that is not on record at its input. After a
    `final` pass no cache is needed, so a stage whose output is all on record runs nothing.
    """
    starts, needs = [target] * len(filled), [target] * len(filled)
    need = target - 1
    for stage in reversed(range(len(filled))):
        if final and need == target:
            break
        starts[stage] = cut(stage, min(filled[stage], need))
        need = needs[stage] = min(gap(stage, starts[stage]), target)
    return Plan(starts, needs)


def cut(kind: CacheKind, filled: int, length: int, atomic: int = 0) -> int:
    """The greatest length up to `length` that a cache of `filled` positions can be cut back to.

    The first `atomic` positions attend to each other both ways, so they are kept all or none.
    """
    if length < atomic or (kind is CacheKind.STATE and length != filled):
        return 0
    return length


def gap(reads: Sequence[Read], position: int) -> int:
    """The first position from `position` on that `reads`, which are in order, don't cover."""
    for read in reads:
        if read.start <= position < read.stop:
            position = read.stop
    return position


def clip(reads: Sequence[Read], start: int, stop: int) -> list[Read]:
    """The parts of `reads` that lie within `start..stop`."""
    clipped = (Read(read.extent, max(read.start, start), min(read.stop, stop)) for read in reads)
    return [read for read in clipped if read.start < read.stop]


def common_prefix(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(at for at in range(shorter) if first[at] != second[at])
