"""A faster product is used only on the problems where it gives the bits of our own."""

import pytest
import torch

from rayresume.kernels.checks import noise
from rayresume.kernels.cuda import shortcuts


@pytest.fixture(autouse=True)
def nothing_chosen(monkeypatch):
    monkeypatch.setattr(shortcuts, "_chosen", {})


def ours(x, weight, bias):
    return (x.float() @ weight.float().T).to(x.dtype)


def splits_small_batches(x, weight, bias):
    """As cuBLAS does. The result is as good, but a few of its bits differ."""
    if len(x) > 16:
        return ours(x, weight, bias)
    parts = zip(x.float().chunk(3, 1), weight.float().chunk(3, 1), strict=True)
    return sum(part @ matrix.T for part, matrix in parts).to(x.dtype)


def refuses(x, weight, bias):
    raise RuntimeError("not supported")


def chosen(rows, weight, exact=True):
    x = torch.zeros(rows, weight.shape[1], dtype=torch.bfloat16)
    return shortcuts.choose([refuses, splits_small_batches], ours, x, weight.bfloat16(), None, exact)


def test_each_size_of_batch_is_checked_by_itself():
    weight = noise(1024, 200)
    assert [chosen(rows, weight) for rows in (64, 16, 4, 64)] == [
        splits_small_batches,
        ours,
        ours,
        splits_small_batches,
    ]
    assert chosen(16, weight, exact=False) is splits_small_batches


def test_a_check_that_could_show_nothing_passes_nothing():
    assert chosen(16, torch.zeros(1024, 200)) is ours
    assert chosen(32, noise(8, 200)) is ours
    assert chosen(33, noise(1024, 200)) is ours
