from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from rayresume.core import recovery
from rayresume.core.runner import CacheKind


def works(starts, target, filled, memories, recorded, final):
    """Whether stages that run from `starts` all have their input, and leave the caches that are needed."""
    for stage, start in enumerate(starts):
        if start == target and final and stage < len(starts) - 1:
            continue
        keeps = (
            start == filled[stage] or start == 0 or (start < filled[stage] and memories[stage] is CacheKind.POSITIONS)
        )
        supplied = stage == 0 or all(at in recorded[stage] or at >= starts[stage - 1] for at in range(start, target))
        if not (keeps and supplied):
            return False
    return starts[-1] < target


@settings(max_examples=400)
@given(st.data(), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_the_plan_is_correct_and_no_other_does_less(data, target, stages, final):
    each = lambda strategy: data.draw(st.lists(strategy, min_size=stages, max_size=stages))  # noqa: E731
    filled, memories = each(st.integers(0, target)), each(st.sampled_from([CacheKind.POSITIONS, CacheKind.STATE]))
    recorded = [set(), *each(st.sets(st.integers(0, target - 1)))[1:]]

    plan = recovery.plan(
        target,
        filled,
        cut=lambda stage, length: recovery.cut(memories[stage], filled[stage], length),
        gap=lambda stage, start: min(set(range(start, target + 1)) - recorded[stage]),
        final=final,
    )

    case = (target, filled, memories, recorded, final)
    assert works(plan.starts, *case)
    assert sum(plan.starts) == max(sum(s) for s in product(range(target + 1), repeat=stages) if works(s, *case))
    for stage in range(1, stages):
        assert set(range(plan.starts[stage], plan.needs[stage])) <= recorded[stage]
        assert plan.starts[stage - 1] <= plan.needs[stage]
