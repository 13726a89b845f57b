from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from rayresume.core.topology import Holding, parts_of, regroup, requests_for_room, stage_count

PARTS = parts_of([range(n, n + 1) for n in range(3)])


def test_the_fullest_replica_is_mended_with_the_weights_that_others_hold():
    survivors = [(0, 1), (1, 0), (1, 2), (2, 0)]
    holdings = [Holding("a"), *(Holding("a", PARTS[stage], replica) for replica, stage in survivors)]
    assert regroup(holdings, PARTS, 9) == [[2, 1, 3]]


def test_new_room_is_grouped_by_node_and_used_before_weights_are_thrown_away():
    holdings = [Holding(node) for node in "ababab"]
    assert regroup(holdings, PARTS, 9) == [[0, 2, 4], [1, 3, 5]]
    holdings = [*(Holding("a", part, 0) for part in PARTS[:2]), Holding("a", PARTS[0], 1), Holding("b")]
    assert regroup(holdings, PARTS, 9) == [[0, 1, 3]]


@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 2))), st.integers(0, 7), st.integers(-1, 6))
def test_as_many_pipelines_form_as_can_and_the_fewest_stages_load(survivors, new, most):
    holdings = [Holding(str(replica), PARTS[stage], replica) for replica, stage in sorted(survivors)]
    holdings += [Holding("new")] * new
    pipelines = regroup(holdings, PARTS, most)
    count = max(0, min(most, len(holdings) // 3))
    assert len(pipelines) == count and len({index for pipeline in pipelines for index in pipeline}) == 3 * count
    placed = [pair for pipeline in pipelines for pair in zip(pipeline, PARTS, strict=True)]
    kept = [index for index, part in placed if holdings[index].part == part]
    assert len(kept) == sum(min(count, held) for held in Counter(stage for _, stage in survivors).values())


def test_a_resplit_waits_unless_it_is_to_the_full_count():
    counts = range(2, 5)
    assert [stage_count(held, counts, 4, overdue=False) for held in range(6)] == [4] * 6
    assert [stage_count(held, counts, 4, overdue=True) for held in range(6)] == [4, 4, 2, 3, 4, 4]
    assert [stage_count(held, counts, 2, overdue=False) for held in range(6)] == [2, 2, 2, 2, 4, 4]


def test_each_request_for_room_makes_a_pipeline_possible():
    assert requests_for_room(0, [4], 2) == [4, 4]
    assert requests_for_room(7, [4], 3) == [1, 4]
    assert requests_for_room(9, [4], 2) == []
    assert requests_for_room(0, [2, 3, 4], 2) == [2, 4]
    assert requests_for_room(2, [2, 3, 4], 2) == [1, 1, 4]
