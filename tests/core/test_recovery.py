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
        return run >= set(range(filled, max(run) + 1 if final else target))
    starts_well = min(run) in (0, filled) or (cache == "cropped" and min(run) < filled)
    return starts_well and run == set(range(min(run), target))


def is_supplied(runs, recorded, target):
    inputs = zip(runs[1:], runs, recorded[1:], strict=False)
    return target - 1 in runs[-1] and all(run <= upstream | on_record for run, upstream, on_record in inputs)


@settings(max_examples=300)
@given(st.data(), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_the_plan_is_correct_and_no_other_does_less(data, target, stages, final):
    each = lambda strategy: data.draw(st.lists(strategy, min_size=stages, max_size=stages))  # noqa: E731
    filled, caches = each(st.integers(0, target)), each(st.sampled_from(CACHES))
    recorded = [set(), *each(st.sets(st.integers(0, target - 1)))[1:]]
    kinds = [CacheKind.STATE if cache == "recurrent" else CacheKind.POSITIONS for cache in caches]
    held = [Held(n, partial(recovery.cut, k, n), c == "paged") for n, k, c in zip(filled, kinds, caches, strict=True)]
    reads = [[Read(None, at, at + 1) for at in sorted(positions)] for positions in recorded]

    catch_up = CatchUp(recovery.plan(range(target - 1, target), held, reads, final), reads)

    subsets = [{at for at in range(target) if bits >> at & 1} for bits in range(1 << target)]
    allowed = [[s for s in subsets if can_run(s, target, *stage, final)] for stage in zip(filled, caches, strict=True)]
    plans = [runs for runs in product(*allowed) if is_supplied(runs, recorded, target)]
    planned = tuple({at for run in runs for at in run} for runs in catch_up.runs)
    assert planned in plans and sum(map(len, planned)) == min(sum(map(len, runs)) for runs in plans)

    sent, stop = tuple(set() for _ in held), 0
    while stop < target:
        stop = catch_up.piece_stop(start := catch_up.next_position(stop), target)
        for stage, positions in enumerate(sent):
            positions.update(catch_up.share(stage, start, stop))
    assert sent == planned
