"""Decoding in one process, around a stock model, and the same request put to stock transformers."""

import copy
import json

import torch
from transformers import AutoModelForCausalLM

from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout, Segment, SegmentKind
from rayresume.core.runner import OutputKind, SequenceInfo, Span
from rayresume.core.search.beams import BeamSearch
from rayresume.sample.sampler import sample
from tests.tiny import tiny_config


def random_model(model_type="llama", seed=0, **overrides):
    """Weights large enough that the next token depends on the whole history."""
    config = tiny_config(model_type, **{"initializer_range": 0.2, "eos_token_id": None} | overrides)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config).eval()


def save_adapter(model_folder, folder, config, loader=AutoModelForCausalLM):
    """Save a random adapter that is no identity, and return peft's model as loaded from the files."""
    import peft

    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = peft.get_peft_model(loader.from_pretrained(model_folder), copy.deepcopy(config))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.15)
        model.save_pretrained(folder)
        return peft.PeftModel.from_pretrained(loader.from_pretrained(model_folder), folder).eval()


def span_of(tokens, *, prompt_length=None, samples=1, scored=0, index=0, prefix=0, **options):
    virtual = (Segment(0, prefix, SegmentKind.VIRTUAL),) if prefix else ()
    kind = OutputKind.CANDIDATES if options.get("num_beams", 1) > 1 else OutputKind.TOKENS
    prompt = PromptLayout(prompt_length or len(tokens), virtual)
    context = SequenceInfo(Options(**{"seed": 0} | options), prompt, index, kind)
    return Span(0, context, list(tokens), 0, len(tokens), samples, scored)


@torch.inference_mode()
def stock_tokens(model, prompt, **options):
    """Each output's new tokens, without the padding that follows an EOS."""
    ids = torch.tensor([prompt])
    rows = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)[
        :, len(prompt) :
    ].tolist()
    eos = options.get("eos_token_id") or ()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in eos), None)] for row in rows]


def ending(options):
    def ends(tokens):
        if tokens[-1] in options.get("eos_token_id", ()):
            return "stop"
        return "length" if len(tokens) == options["max_new_tokens"] else None

    return ends


@torch.inference_mode()
def decode(model, prompt, **options):
    new = []
    while True:
        logits = model(torch.tensor([prompt + new])).logits[0, -1:]
        [answer] = sample([span_of(prompt + new, prompt_length=len(prompt), **options)], logits)
        new += answer.tokens
        if answer.stopped or ending(options)(new):
            return new


@torch.inference_mode()
def search(model, prompt, **options):
    """A beam search that passes through its stored form at every step."""
    resolved = span_of(prompt, **options).context.options
    beams = BeamSearch(resolved)
    while before := beams.beams:
        spans = [span_of(prompt + new, prompt_length=len(prompt), index=i, **options) for i, new in enumerate(before)]
        answers = sample(spans, model(torch.tensor([span.tokens for span in spans])).logits[:, -1])
        parents = beams.advance([answer.candidates for answer in answers], ending(options))
        assert [before[parent] for parent in parents] == [new[:-1] for new in beams.beams]
        beams = BeamSearch(resolved, json.loads(json.dumps(beams.to_json(), allow_nan=False)))
    return beams.best()
