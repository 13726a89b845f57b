"""`recovery.plan` against a search of all possible plans, on sequences that are short enough for that."""

from functools import partial
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from rayresume.core import recovery
from rayresume.core.messages import Read
from rayresume.core.recovery import CatchUp, Held
from rayresume.core.runner import CacheKind

CACHES = ["paged", "cropped", "recurrent"]


def can_run(run, target, filled, cache, final):
    """Whether a stage may run this set of positions, and then holds what it must."""
    if not run:
        return final or filled == target
    if cache == "paged":
        must_hold = max(run) + 1 if final else target
        return run >= set(range(filled, must_hold))
    starts_well = min(run) in (0, filled) or (cache == "cropped" and min(run) < filled)
    return starts_well and run == set(range(min(run), target))


def is_supplied(runs, recorded, target):
    """Whether the last stage runs the last position, and each stage gets its inputs from upstream or from a record."""
    if target - 1 not in runs[-1]:
        return False
    return all(runs[stage] <= runs[stage - 1] | recorded[stage] for stage in range(1, len(runs)))


def all_valid_plans(target, filled, caches, recorded, final):
    """Each plan has a set of positions for each stage."""
    subsets = [{position for position in range(target) if bits >> position & 1} for bits in range(1 << target)]
    allowed = []
    for length, cache in zip(filled, caches, strict=True):
        allowed.append([run for run in subsets if can_run(run, target, length, cache, final)])
    return [runs for runs in product(*allowed) if is_supplied(runs, recorded, target)]


def held_by(length, cache):
    kind = CacheKind.STATE if cache == "recurrent" else CacheKind.POSITIONS
    return Held(length=length, cut=partial(recovery.cut, kind, length), in_place=cache == "paged")


def positions_sent(catch_up, target):
    """The positions that each stage gets, when the plan is cut into pieces as the scheduler cuts it."""
    sent = tuple(set() for _ in catch_up.runs)
    stop = 0
    while stop < target:
        start = catch_up.next_position(stop)
        stop = catch_up.piece_stop(start, target)
        for stage, positions in enumerate(sent):
            positions.update(catch_up.share(stage, start, stop))
    return sent


def work(runs):
    return sum(map(len, runs))


@settings(max_examples=300)
@given(st.data(), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_the_plan_is_correct_and_no_other_does_less(data, target, stages, final):
    def for_each_stage(strategy):
        return data.draw(st.lists(strategy, min_size=stages, max_size=stages))

    filled = for_each_stage(st.integers(0, target))
    caches = for_each_stage(st.sampled_from(CACHES))
    recorded = for_each_stage(st.sets(st.integers(0, target - 1)))
    recorded[0] = set()  # the first stage's input is the tokens
    held = [held_by(length, cache) for length, cache in zip(filled, caches, strict=True)]
    reads = [[Read(None, position, position + 1) for position in sorted(positions)] for positions in recorded]

    catch_up = CatchUp(recovery.plan(range(target - 1, target), held, reads, final), reads)

    planned = tuple({position for run in runs for position in run} for runs in catch_up.runs)
    valid_plans = all_valid_plans(target, filled, caches, recorded, final)
    assert planned in valid_plans
    assert work(planned) == min(map(work, valid_plans))
    assert positions_sent(catch_up, target) == planned
