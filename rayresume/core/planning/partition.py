"""Where to cut a model's layers into stages."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from rayresume.core.planning.shape import ModelShape
from rayresume.errors import UsageError

# A layer's parameters cost memory and time. The embedding's cost only memory, and the head skips prompts.
EMBEDDING_COST, HEAD_COST = 0.25, 0.75


def partition(shape: ModelShape, stages: int | Sequence[int]) -> list[range]:
    """Each stage's layers, from a stage count or a list of layer counts."""
    total = len(shape.layers)
    cuts = list(shape.cuts if shape.cuts is not None else range(1, total))
    cuts = sorted(set(cuts) - {0})
    counts = list(stages) if isinstance(stages, list | tuple) else [stages]
    if not counts or not all(type(count) is int and count > 0 for count in counts):
        raise UsageError(f"stages must be a positive count, a list of layer counts or 'auto', not {stages!r}.")

    if isinstance(stages, int):
        if stages > len(cuts) + 1:
            raise UsageError(f"Too many stages: {stages}. This model's {total} layers make at most {len(cuts) + 1}.")
        edges = _balance(shape, cuts, stages)
    else:
        edges = [0, *accumulate(stages)]
        if edges[-1] != total:
            raise UsageError(f"stages={counts} adds up to {edges[-1]} layers, but the model has {total}.")
        if not set(edges[1:-1]) <= set(cuts):
            raise UsageError(f"stages={counts} parts layers that share state. Stages may start at layers {cuts}.")
        if shape.encoder_layers and len(counts) > 1 and shape.encoder_layers not in edges:
            raise UsageError(f"stages={counts} must cut after the encoder's {shape.encoder_layers} layers.")
    return [range(start, stop) for start, stop in pairwise(edges)]


def _balance(shape: ModelShape, cuts: list[int], count: int) -> list[int]:
    """The edges that make the dearest stage cheapest, and then the rest most even."""
    costs = [float(layer.parameters) for layer in shape.layers]
    costs[0] += EMBEDDING_COST * shape.embedding_parameters
    costs[-1] += HEAD_COST * shape.head_parameters
    before = [0.0, *accumulate(costs)]

    # For each edge, the best way found to reach it: (dearest stage, sum of squares, edges).
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [0])}
    for _ in range(count):
        reached: dict[int, tuple[float, float, list[int]]] = {}
        for start, (dearest, squares, edges) in best.items():
            for stop in (*cuts, len(costs)):
                # A cut between the stacks puts the encoder's output on record.
                if stop > start and not (count > 1 and start < shape.encoder_layers < stop):
                    cost = before[stop] - before[start]
                    way = (max(dearest, cost), squares + cost * cost, [*edges, stop])
                    reached[stop] = min(way, reached.get(stop, way))
        best = reached
    return best[len(costs)][2]
