"""How the GPUs that a job holds become pipelines, and how many more it asks for.

Here a GPU stands for the room for one stage, which may be several cards, part of one, or CPUs.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple


class Part(NamedTuple):
    """A stage's place in a split."""

    stage: int
    layers: range
    num_stages: int


class Holding(NamedTuple):
    """A GPU that is in no whole pipeline."""

    node: str
    part: Part | None = None  # whose weights it holds, or is loading
    replica: int | None = None  # that it was last in


def parts_of(split: Sequence[range]) -> list[Part]:
    return [Part(stage, layers, len(split)) for stage, layers in enumerate(split)]


def stage_count(held: int, counts: Collection[int], current: int, overdue: bool) -> int:
    """How many stages a pipeline has. A re-split reloads every stage, so only one to the full count never waits."""
    best = max((count for count in counts if count <= held), default=current)
    return best if overdue or best == max(counts) else current


def requests_for_room(held: int, counts: Collection[int], replicas: int) -> list[int]:
    """The GPUs to ask for, in groups that come whole or not at all. Each group makes one more pipeline possible."""
    if held < min(counts):  # until then, single GPUs are of no use
        return [min(counts) - held] + [max(counts)] * (replicas - 1)
    useful = {*counts, *(max(counts) * replica for replica in range(1, replicas + 1))}
    return [more - fewer for fewer, more in pairwise([held, *sorted(total for total in useful if total > held)])]


def regroup(holdings: Sequence[Holding], parts: Sequence[Part], most: int) -> list[list[int]]:
    """As many pipelines as can be, up to `most`, as indexes into `holdings`. The fewest GPUs load new weights.

    The replicas with the most survivors stay together, and their holes are filled from nearby where there is a choice.
    """
    count = max(0, min(most, len(holdings) // len(parts)))
    survivors: dict[int, dict[Part, int]] = defaultdict(dict)
    for index, holding in enumerate(holdings):
        if holding.replica is not None and holding.part and holding.part in parts:
            survivors[holding.replica][holding.part] = index
    pipelines = sorted(survivors.values(), key=len, reverse=True)[:count]
    pipelines += [{} for _ in range(count - len(pipelines))]
    free = sorted(set(range(len(holdings))).difference(*(pipeline.values() for pipeline in pipelines)))

    def fill(pipeline: dict[Part, int], part: Part, choices: list[int]) -> None:
        if part in pipeline or not choices:
            return
        near, roomy = (Counter(holdings[i].node for i in indexes) for indexes in (pipeline.values(), free))

        def cost(index: int) -> tuple[bool, int, int]:
            node = holdings[index].node
            return holdings[index].part is not None, -near[node], -roomy[node]

        pipeline[part] = min(choices, key=cost)
        free.remove(pipeline[part])

    for pipeline in pipelines:
        for part in parts:
            fill(pipeline, part, [index for index in free if holdings[index].part == part])
    for pipeline in pipelines:
        for part in parts:
            fill(pipeline, part, free)
    return [[pipeline[part] for part in parts] for pipeline in pipelines]
