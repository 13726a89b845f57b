"""Puts a stage together: weights, adapters, tuning, and the executor that its architecture is known to be right on."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from rayresume.core.compute import Placement
from rayresume.errors import ModelError, UsageError
from rayresume.model import parallel
from rayresume.model.adapters import Adapters
from rayresume.model.anatomy import Anatomy, quiet
from rayresume.model.executor import Executor, Loaded
from rayresume.model.general import General
from rayresume.model.loading import load_layers
from rayresume.model.packed import Packed, Unpackable
from rayresume.model.part import Part
from rayresume.model.rope import Rope
from rayresume.model.support import Support
from rayresume.model.transformers_private import overflows_float16
from rayresume.model.tuning import Tuned, tune

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def assemble(anatomy: Anatomy, tensors: Mapping[str, Any], placement: Placement, support: Support) -> Executor:
    loaded = _load(anatomy, tensors, placement)
    notes = []
    with quiet():
        if support.packed:
            try:
                return Packed(loaded, support.exact)
            except Unpackable as error:
                if support.general is None:
                    raise ModelError(f"The model can't be packed, because {error}.") from error
                notes.append(f"This model runs one sequence at a time, because {error}.")
        assert support.general
        return General(loaded, support.general, notes)


def _arithmetic(anatomy: Anatomy, placement: Placement) -> torch.dtype:
    if placement.dtype not in ("auto", *DTYPES):
        raise UsageError(f"dtype must be 'auto' or one of {', '.join(DTYPES)}, not {placement.dtype!r}.")
    on_cpu = torch.device(placement.device).type == "cpu"
    dtype = DTYPES.get(placement.dtype) or (None if on_cpu else anatomy.dtype) or torch.float32
    if dtype == torch.float16 and anatomy.encoder and overflows_float16(anatomy.model):
        raise UsageError(f"The hidden states of {anatomy.model_type!r} overflow float16. Use bfloat16 or float32.")
    return dtype


def _load(anatomy: Anatomy, tensors: Mapping[str, Any], placement: Placement) -> Loaded:
    device, dtype = torch.device(placement.device), _arithmetic(anatomy, placement)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)  # Triton and NCCL use the current one
    if placement.world_size > 1:
        parallel.join(placement)
    options = {}
    if getattr(anatomy.config.get_text_config(decoder=True), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # torch's fused attention has no soft cap
    tunable = placement.world_size == 1 and (device.type != "cpu" or dtype == torch.float32)
    narrow = tunable and device.type == "cpu" and not anatomy.quantization
    model = load_layers(anatomy, placement.layers, tensors, dtype, device, narrow, placement.world_size, **options)
    tunable &= not getattr(model, "is_quantized", False)  # it isn't, if it was dequantized for this device
    parallel.least(0, placement)  # no collective starts before every rank has its weights
    adapters = Adapters(model, placement) if placement.adapters else None
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    tuned: list[Tuned] = []

    def tune_once(probe: Callable[[], None] | None) -> Tuned:
        if not tuned:
            keep = adapters.names if adapters else ()
            tuned.append(tune(model, device, keep=keep, probe=probe) if tunable else Tuned(exact=False))
        return tuned[0]

    parts = {
        stack.path: Part(model, stack, own, model.get_output_embeddings() if stack is anatomy.decoder else None)
        for stack, own in anatomy.divide(placement.layers)
        if own
    }
    encoder = parts.get(anatomy.encoder.path) if anatomy.encoder else None
    return Loaded(model, placement, dtype, encoder, parts.get(anatomy.decoder.path), Rope(model), tune_once, adapters)
