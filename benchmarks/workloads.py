"""The requests that the benchmarks run: (prompt token ids, new tokens), decoded greedily with EOS ignored.

Every round repeats them, so a benchmark must turn the prefix cache off, or give each call a salt of its own.
"""

import random

Workload = list[tuple[list[int], int]]


def requests(shapes: list[tuple[int, int]]) -> Workload:
    """Seeded prompts for (prompt length, new tokens) pairs, with ids that every benchmarked model knows."""
    rng = random.Random(0)
    return [([rng.randrange(100, 49000) for _ in range(prompt)], new) for prompt, new in shapes]


WORKLOADS: dict[str, Workload] = {
    "single": requests([(32, 64)]),
    "mixed": requests([(16 + 37 * i % 113, 16 + 29 * i % 81) for i in range(32)]),
}
UNIFORM_BATCH = requests([(72, 56)] * 32)  # about as many tokens as "mixed", for a peer that takes only uniform work
