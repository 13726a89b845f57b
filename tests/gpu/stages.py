"""What the tests of whole stages share."""

import numpy as np
import torch

from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import SequenceInfo, Span
from rayresume.model.verify.comparison import stock_logits
from tests.chain import stock_model

TOKENS = [[(7 * at + 11 * key + 3) % 250 for at in range(19)] for key in range(3)]


def decoding(key, at, **options):
    return Span(key, SequenceInfo(Options(seed=0, **options), PromptLayout(1)), TOKENS[key], at, at + 1, samples=1)


def logits_of(samples):
    return torch.tensor(np.stack([np.frombuffer(sample.scores[0].logits, "<f4") for sample in samples]))


def assert_as_good_as_stock(got, folder, dtype):
    """No row is much further from the float32 logits than the worst of transformers' own 16-bit ones."""
    expected, narrow = (stock_logits(stock_model(folder, each), TOKENS[0]) for each in (torch.float32, dtype))
    assert (got.cpu() - expected[-len(got) :]).abs().max() <= 3 * (narrow - expected).abs().max()


def assert_near_stock(got, folder, share):
    expected = stock_logits(stock_model(folder), TOKENS[0])
    assert (got - expected).norm() <= share * expected.norm()
