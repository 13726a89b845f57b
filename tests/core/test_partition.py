from dataclasses import replace
from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayresume.core.planning.partition import partition
from rayresume.core.planning.shape import LayerShape
from rayresume.errors import UsageError
from tests.simulation.model import shape


@given(st.lists(st.integers(1, 9), min_size=1, max_size=7), st.data())
def test_no_split_has_a_cheaper_dearest_stage(costs, data):
    count = data.draw(st.integers(1, len(costs)))
    stages = partition(replace(shape(), layers=tuple(LayerShape(cost, cost, 1) for cost in costs)), count)

    assert len(stages) == count and [layer for stage in stages for layer in stage] == list(range(len(costs)))
    splits = (pairwise([0, *cuts, len(costs)]) for cuts in combinations(range(1, len(costs)), count - 1))
    best = min(max(sum(costs[start:stop]) for start, stop in split) for split in splits)
    assert max(sum(costs[stage.start : stage.stop]) for stage in stages) == best


def test_the_embedding_and_the_head_count():
    def lengths(**sizes):
        return [len(stage) for stage in partition(replace(shape(12), **sizes), 2)]

    assert lengths() == [6, 6]
    assert lengths(head_parameters=8) == [9, 3]
    assert lengths(embedding_parameters=8) == [5, 7]


def test_cuts_fall_between_the_stacks_and_where_the_model_allows():
    assert partition(shape(6, encoder_layers=1), 2) == [range(1), range(1, 6)]
    assert partition(replace(shape(6), cuts=(0, 5)), 2) == [range(5), range(5, 6)]
    assert partition(shape(6), [1, 5]) == [range(1), range(1, 6)]


@pytest.mark.parametrize(
    ("model", "stages", "message"),
    [
        (shape(4), 5, "Too many stages: 5"),
        (shape(4), 0, "positive"),
        (shape(4), [1, 2], "adds up to 3 layers, but the model has 4"),
        (shape(4, encoder_layers=2), [1, 3], "after the encoder"),
        (replace(shape(4), cuts=(2,)), [1, 3], "share state"),
    ],
)
def test_a_split_that_cannot_be_is_refused(model, stages, message):
    with pytest.raises(UsageError, match=message):
        partition(model, stages)
