"""The depth of drafts, against a made-up machine with a clock of its own."""

import random

import pytest

from rayresume.worker.spec_decode.backoff import DraftDepth


class Machine:
    """A step takes 1, or longer if it has more than `free_rows`. Drafting at all adds `overhead`."""

    def __init__(self, free_rows, guessed=4, overhead=0.05):
        self.free_rows = free_rows
        self.overhead = overhead
        self.now = 0.0
        self.rng = random.Random(0)
        self.policy = DraftDepth(most=3, free_rows=guessed, clock=lambda: self.now)

    def seconds(self, sequences, depth):
        rows = sequences * (1 + depth)
        overhead = self.overhead if depth else 0
        return max(1, rows / self.free_rows) + overhead

    def step(self, sequences, rate):
        """Run one step, in which each draft is right with the probability `rate`. Returns its depth."""
        depth = self.policy.choose(sequences, is_decode=True)
        self.now += self.seconds(sequences, depth) * self.rng.uniform(0.9, 1.1)
        if self.rng.random() < 0.001:  # a rare stall
            self.now += 5
        for _ in range(sequences):
            accepted = 0
            while accepted < depth and self.rng.random() <= rate:
                accepted += 1
            self.policy.observe(depth, accepted)
        return depth

    def share_of_best(self, sequences, rate, steps):
        """The speed over these steps, as a share of the best depth's."""
        began = self.now
        tokens = 0
        for _ in range(steps):
            depth = self.step(sequences, rate)
            tokens += expected_tokens(depth, rate)
        speed = tokens / (self.now - began)
        best_speed = max(expected_tokens(depth, rate) / self.seconds(sequences, depth) for depth in range(4))
        return speed / best_speed


def expected_tokens(depth, rate):
    return sum(rate**index for index in range(depth + 1))


@pytest.mark.parametrize(
    ("machine", "sequences", "rate"),
    [
        ({"free_rows": 4}, 1, 0.6),
        ({"free_rows": 4}, 32, 0.6),
        ({"free_rows": 2}, 1, 0.0),
        ({"free_rows": 4, "overhead": 2}, 1, 0.3),
        ({"free_rows": 128}, 16, 0.7),
        ({"free_rows": 16, "guessed": 128}, 16, 0.5),
    ],
    ids=["alone", "a full batch", "wrong guesses", "a high price", "more room than guessed", "less room than guessed"],
)
def test_it_comes_close_to_the_best_depth(machine, sequences, rate):
    machine = Machine(**machine)
    machine.share_of_best(sequences, rate, 500)
    assert machine.share_of_best(sequences, rate, 3000) > 0.96


def test_it_drafts_again_once_the_guesses_get_better_and_keeps_each_batch_size_apart():
    machine = Machine(free_rows=4, overhead=0.3)
    machine.share_of_best(1, 0.0, 1000)
    assert machine.policy.choose(1, is_decode=False) == 0
    machine.share_of_best(1, 0.9, 5000)
    assert machine.share_of_best(1, 0.9, 500) > 0.94 and machine.share_of_best(32, 0.9, 30) > 0.97
