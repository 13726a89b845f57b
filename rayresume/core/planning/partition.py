"""Where to cut a model's layers into stages.

A cut is the number of the layer at which a stage starts. A split's edges are 0, its cuts, and the number of layers.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from rayresume.core.planning.shape import ModelShape
from rayresume.errors import UsageError

# The cost of a parameter, compared with one in a layer, which costs both memory and time.
EMBEDDING_COST = 0.25  # it costs only memory
HEAD_COST = 0.75  # the head does not run on most of a prompt's positions


class _PartialSplit(NamedTuple):
    """A way to split the layers up to some edge. Of two ways, the better one compares as smaller."""

    highest_cost: float  # that any of its stages has
    sum_of_squares: float  # of its stages' costs. It is smallest when they are even.
    edges: list[int]


def partition(shape: ModelShape, stages: int | Sequence[int]) -> list[range]:
    """Each stage's layers. `stages` is the number of stages, or a list with each stage's number of layers."""
    counts = list(stages) if isinstance(stages, list | tuple) else [stages]
    if not counts or not all(type(count) is int and count > 0 for count in counts):
        raise UsageError(f"stages must be a positive count, a list of layer counts or 'auto', not {stages!r}.")

    edges = _balanced_edges(shape, stages) if isinstance(stages, int) else _given_edges(shape, list(stages))
    return [range(start, stop) for start, stop in pairwise(edges)]


def possible_cuts(shape: ModelShape) -> list[int]:
    """The layers at which a stage other than the first may start, in order."""
    if shape.cuts is None:
        return list(range(1, len(shape.layers)))
    return sorted(set(shape.cuts) - {0})


def _given_edges(shape: ModelShape, counts: list[int]) -> list[int]:
    """The edges of a split that the user has chosen. Raises UsageError if the model can't be split there."""
    num_layers = len(shape.layers)
    cuts = possible_cuts(shape)
    edges = [0, *accumulate(counts)]
    if edges[-1] != num_layers:
        raise UsageError(f"stages={counts} adds up to {edges[-1]} layers, but the model has {num_layers}.")
    if not set(edges[1:-1]) <= set(cuts):
        raise UsageError(f"stages={counts} parts layers that share state. Stages may start at layers {cuts}.")
    if shape.encoder_layers and len(counts) > 1 and shape.encoder_layers not in edges:
        raise UsageError(f"stages={counts} must cut after the encoder's {shape.encoder_layers} layers.")
    return edges


def _balanced_edges(shape: ModelShape, num_stages: int) -> list[int]:
    """The edges that make the costliest stage as cheap as possible, and then the other stages as even as possible."""
    num_layers = len(shape.layers)
    cuts = possible_cuts(shape)
    if num_stages > len(cuts) + 1:
        raise UsageError(
            f"Too many stages: {num_stages}. This model's {num_layers} layers make at most {len(cuts) + 1}."
        )

    costs = [float(layer.parameters) for layer in shape.layers]
    costs[0] += EMBEDDING_COST * shape.embedding_parameters
    costs[-1] += HEAD_COST * shape.head_parameters
    cost_before = [0.0, *accumulate(costs)]

    # Each round adds one stage. `best` has, for each edge, the best way to reach it with the stages so far.
    best = {0: _PartialSplit(highest_cost=0, sum_of_squares=0, edges=[0])}
    for _ in range(num_stages):
        next_best: dict[int, _PartialSplit] = {}
        for start, way in best.items():
            for stop in (*cuts, num_layers):
                if stop <= start:
                    continue
                if num_stages > 1 and start < shape.encoder_layers < stop:
                    continue  # there must be a cut after the encoder, so that the encoder's output is on record
                cost = cost_before[stop] - cost_before[start]
                highest_cost = max(way.highest_cost, cost)
                sum_of_squares = way.sum_of_squares + cost * cost
                rival = next_best.get(stop)
                if rival is None or (highest_cost, sum_of_squares, [*way.edges, stop]) < rival:
                    next_best[stop] = _PartialSplit(highest_cost, sum_of_squares, [*way.edges, stop])
        best = next_best
    return best[num_layers].edges
