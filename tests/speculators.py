"""Speculators for tiny models, in the layouts that they are published in."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import one_hot, silu

from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout
from rayresume.core.runner import SequenceInfo, Span
from tests.chain import stock_model
from tests.tiny import tiny_model

HEADS, LAYERS = 3, 2


def through_blocks(tensors, head, hidden):
    for layer in range(LAYERS):
        name = f"{head}.{layer}.linear"
        hidden = hidden + silu(hidden @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"])
    return hidden


@torch.no_grad()
def fitted_heads(model, prompt, new=48):
    """In their authors' layout. They foresee the first `new` tokens that follow `prompt`, and little else."""
    stock, ids = stock_model(model), torch.tensor([prompt])
    tokens = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new + HEADS)[
        0, len(prompt) :
    ].tolist()
    hidden = stock(torch.tensor([prompt + tokens]), output_hidden_states=True).hidden_states[-1][0, len(prompt) - 1 :]
    generator, width, tensors = torch.Generator().manual_seed(0), hidden.shape[1], {}
    for head in range(HEADS):
        for layer in range(LAYERS):
            tensors[f"{head}.{layer}.linear.weight"] = torch.randn(width, width, generator=generator) / 8
            tensors[f"{head}.{layer}.linear.bias"] = torch.randn(width, generator=generator)
        targets = one_hot(torch.tensor(tokens[head + 1 :][:new]), stock.config.vocab_size).float()
        fit = torch.linalg.pinv(through_blocks(tensors, head, hidden[:new])) @ targets
        tensors[f"{head}.{LAYERS}.weight"] = fit.T.contiguous()
    return tensors


def save_heads(folder, tensors, file="medusa_lm_head.safetensors", **config):
    folder.mkdir(exist_ok=True)
    (save_file if file.endswith("safetensors") else torch.save)(tensors, folder / file)
    (folder / "config.json").write_text(json.dumps({"medusa_num_heads": 2, "medusa_num_layers": LAYERS} | config))
    return folder


def model_with_mtp(folder, model_type, num_layers=1, **sizes):
    """As DeepSeek-V3 stores them: after its 4 layers. With 8 tokens, random guesses are sometimes right."""
    sizes |= {"vocab_size": 8, "eos_token_id": None}
    deeper = tiny_model(folder / "deeper", model_type, seed=1, num_hidden_layers=4 + num_layers, **sizes)
    tiny_model(folder, model_type, num_mtp_layers=num_layers, **sizes)
    tensors, generator = load_file(deeper / "model.safetensors"), torch.Generator().manual_seed(0)
    width = len(tensors["model.norm.weight"])
    for layer in range(4, 4 + num_layers):
        tensors[f"model.layers.{layer}.eh_proj.weight"] = torch.randn(width, 2 * width, generator=generator) / 8
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"model.layers.{layer}.{norm}.weight"] = 0.5 + torch.rand(width, generator=generator)
    save_file(tensors | load_file(folder / "model.safetensors"), folder / "model.safetensors", {"format": "pt"})
    return folder


def guesses(stages):
    """The drafts after each of a few prompts."""
    prompts = [[(at * (key + 2) + key) % 8 for at in range(3 + key)] for key in range(6)]
    spans = (
        Span(0, SequenceInfo(Options(seed=0), PromptLayout(len(each))), each, 0, len(each), samples=1)
        for each in prompts
    )
    return [list(stages.run([span])[0].drafts) for span in spans]
