"""A model's stages in one process."""

import socket
from itertools import pairwise

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)

from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout, encoder_input
from rayresume.core.runner import SequenceInfo, Span, WorkerConfig
from rayresume.model.loader.source import open_source
from rayresume.model.verify.chain import Chain
from rayresume.worker.inspection import describe
from rayresume.worker.loading import load


def load_stages(model, cuts=(), **worker_config):
    """One stage, and one more that starts at each of `cuts`."""
    source = open_source(model)
    edges = [0, *cuts, len(describe(source).layers)]
    return Chain(load(source, WorkerConfig(range(*each), **worker_config)) for each in pairwise(edges))


def greedy(stages, prompt, count, prefix=0, key=0):
    tokens, start = list(prompt), 0
    context = SequenceInfo(Options(seed=0, max_new_tokens=count), PromptLayout(len(prompt), encoder_input(prefix)))
    for _ in range(count):
        (answer,) = stages.run([Span(key, context, tokens, start, len(tokens), samples=1)])
        start = len(tokens)
        tokens += answer.tokens
    return tokens[len(prompt) :]


def stock_model(model, dtype=torch.float32):
    config = AutoConfig.from_pretrained(model)
    auto = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else auto
    return auto.from_pretrained(model, dtype=dtype, attn_implementation="eager", use_kernels=False)


def free_rendezvous():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@torch.no_grad()
def masked_logits(model, tokens, max_attention_window_size, sink_token_length=0, dtype=torch.float32):
    """Stock logits where a token sees only the sink and the latest tokens, within any window of the layer's own."""
    stock, key = stock_model(model, dtype), torch.arange(len(tokens))
    back = key[:, None] - key
    seen = (back >= 0) & ((key < sink_token_length) | (back < max_attention_window_size - sink_token_length))
    sliding = seen & (back < (getattr(stock.config, "sliding_window", None) or len(tokens)))
    full, sliding = (torch.where(each, 0.0, -torch.inf).to(dtype)[None, None] for each in (seen, sliding))
    by_kind = {"full_attention": full, "sliding_attention": sliding, "linear_attention": None}
    mask = by_kind if getattr(stock.config, "layer_types", None) else sliding
    return stock(torch.tensor([tokens]), attention_mask=mask, use_cache=False).logits[0]
