"""An engine's loss: the rise in mean negative log-likelihood over stock transformers in float32, in nats a token.

llama-perplexity scores only the second half of each window, so every engine is scored on those tokens.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pydoc_data.topics import topics

from benchmarks.peers.contender import Bench, Contender, Windows

# From Python's language reference. It changes a little between minor versions of Python.
TEXT = " ".join(" ".join(topics[name] for name in ("execmodel", "import")).split())
WINDOW, WINDOWS = 1024, 2
FIRST = WINDOW // 2 + 1  # the first token of a window that is scored


@cache
def windows(model: str) -> Windows:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer.encode(TEXT)
    cut = [ids[i * WINDOW : (i + 1) * WINDOW] for i in range(WINDOWS)]
    # As llama-perplexity does, for a model whose texts start with BOS.
    return [[ids[0], *each[1:]] for each in cut] if ids[0] == tokenizer.bos_token_id else cut


def _stock_score(model: str, texts: Windows) -> float:
    import torch
    from transformers import AutoModelForCausalLM

    loaded, ids = AutoModelForCausalLM.from_pretrained(model, dtype="float32", use_kernels=False), torch.tensor(texts)
    with torch.inference_mode():
        logits = loaded(ids, logits_to_keep=WINDOW - FIRST + 1, use_cache=False).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, FIRST:].flatten()).item()


def _kept(bench: Bench, version: str, score: Callable[[Windows], float]) -> float:
    texts = windows(bench.model)
    key = hashlib.sha256(repr((version, FIRST, texts)).encode()).hexdigest()[:16]
    return float(bench.kept(f"score-{key}", lambda to: to.write_text(str(score(texts)))).read_text())


def baseline(bench: Bench) -> float:
    return _kept(bench, "transformers", lambda texts: _stock_score(bench.model, texts))


def loss(bench: Bench, contender: Contender) -> float:
    return _kept(bench, contender.version, contender.score) - baseline(bench)
