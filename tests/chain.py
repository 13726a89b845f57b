"""A model's stages in one process."""

from itertools import pairwise

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from rayresume.core.compute import Context, Placement, Span
from rayresume.core.options import Options
from rayresume.model.shape import describe
from rayresume.model.source import open_source
from rayresume.model.stage import load


def load_stages(model, cuts=(), **placement):
    """One stage, and one more that starts at each of `cuts`."""
    source = open_source(model)
    edges = [0, *cuts, len(describe(source).layers)]
    return [load(source, Placement(range(*each), **placement)) for each in pairwise(edges)]


def run(stages, spans, rows=None):
    for stage in stages:
        rows = stage.run(spans, rows)
    return rows


def greedy(stages, prompt, count, prefix=0, key=0):
    tokens, start = list(prompt), 0
    context = Context(Options(seed=0, max_new_tokens=count), len(prompt), prefix)
    for _ in range(count):
        (answer,) = run(stages, [Span(key, context, tokens, start, len(tokens), samples=1)])
        start = len(tokens)
        tokens += answer.tokens
    return tokens[len(prompt) :]


def stock_model(model, dtype=torch.float32):
    seq2seq = AutoConfig.from_pretrained(model).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
    return auto.from_pretrained(model, dtype=dtype, attn_implementation="eager", use_kernels=False)
