"""Puts a stage together: weights, adapters, kernels, and the runner that its architecture is known to be right on."""

from collections.abc import Mapping
from typing import Any

import torch

from rayresume.core.runner import WorkerConfig
from rayresume.errors import ModelError, UsageError
from rayresume.kernels.backend import KernelBackend
from rayresume.kernels.selection import backend_for
from rayresume.model.fusion.optimize import ModelOptimizer
from rayresume.model.loader.layers import load_layers
from rayresume.model.loader.quantized import published
from rayresume.model.loader.quantizing import coverage_notes
from rayresume.model.split.architecture import Architecture, quiet
from rayresume.model.transformers_private import has_fused_experts, overflows_float16
from rayresume.model.verify.support import NotPageableError, Support
from rayresume.worker.layers import tensor_parallel
from rayresume.worker.layers.lora import Adapters
from rayresume.worker.layers.rope import patch_varying_ropes
from rayresume.worker.runner.base import BaseRunner
from rayresume.worker.runner.cache import CacheRunner
from rayresume.worker.runner.encoder_decoder import EncoderDecoderRunner
from rayresume.worker.runner.layer_slice import LayerSlice
from rayresume.worker.runner.loaded import LoadedStage
from rayresume.worker.runner.paged import PagedRunner
from rayresume.worker.spec_decode.drafter import Drafter
from rayresume.worker.spec_decode.speculators import load_speculator, needs_embedding

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
SLOW_QUANTIZED = "Quantized weights are fast on a CPU only in float32 or bfloat16, and with one rank to a stage."


def assemble(
    architecture: Architecture, tensors: Mapping[str, Any], worker_config: WorkerConfig, support: Support
) -> BaseRunner:
    loaded = load_stage(architecture, tensors, worker_config)
    with quiet():
        why_not_paged = None
        if support.paged:
            try:
                runner = EncoderDecoderRunner if architecture.encoder else PagedRunner
                return runner(loaded, support)
            except NotPageableError as error:
                if support.general is None:
                    raise ModelError(f"The model can't use paged attention, because {error}.") from error
                why_not_paged = str(error)
        assert support.general
        return CacheRunner(loaded, support.general, why_not_paged)


def load_stage(
    architecture: Architecture, tensors: Mapping[str, Any], worker_config: WorkerConfig, fused: bool = True
) -> LoadedStage:
    """Without `fused`, the model keeps its own modules and plain weights."""
    device = torch.device(worker_config.device)
    arithmetic = _arithmetic(architecture, worker_config)
    others_bytes = 0
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)  # Triton and NCCL use the current device
        others_bytes = torch.cuda.memory_allocated(device)
    if worker_config.world_size > 1:
        tensor_parallel.join(worker_config)

    kernels = backend_for(device)
    is_quantized = bool(worker_config.quantization or published(architecture))
    has_foreign_layers = bool(architecture.quantization) and not is_quantized  # another package's, which we leave alone
    suits_kernels = arithmetic != torch.float16 or not kernels.packs_weights
    is_optimized = fused and suits_kernels and worker_config.world_size == 1 and not has_foreign_layers
    layer_kernels = kernels if is_optimized else KernelBackend(device)  # attention may use `kernels` in any case
    dtype = torch.float32 if layer_kernels.packs_weights else arithmetic

    speculator = worker_config.speculator if worker_config.layers.stop == architecture.size else None
    model = load_layers(
        architecture,
        worker_config.layers,
        tensors,
        dtype,
        device,
        layer_kernels.packs_weights,
        ranks=worker_config.world_size,
        quantization=worker_config.quantization,
        embedding=needs_embedding(speculator),
        **_attention_choice(architecture),
    )
    if is_quantized and has_fused_experts(model):
        model.set_experts_implementation("eager")  # torch's grouped product would dequantize all experts at once
    tensor_parallel.least(0, worker_config)  # no collective starts before every rank has its weights
    adapters = Adapters(model, worker_config, kernels) if worker_config.adapters else None
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    encoder = None
    decoder = None
    for stack, layers in architecture.divide(worker_config.layers):
        if layers and stack is architecture.decoder:
            decoder = LayerSlice(model, stack, layers, model.get_output_embeddings())
        elif layers:
            encoder = LayerSlice(model, stack, layers)
    drafter = None
    if speculator and decoder:
        loaded = load_speculator(speculator, architecture, tensors, model, dtype, kernels, layer_kernels)
        drafter = Drafter(loaded, worker_config)

    notes = []
    if is_quantized and kernels.packs_weights and not is_optimized:
        notes.append(SLOW_QUANTIZED)
    if worker_config.quantization:
        notes += coverage_notes(model)
    adapted = adapters.names if adapters else ()
    return LoadedStage(
        model=model,
        worker_config=worker_config,
        dtype=dtype,
        arithmetic=arithmetic,
        kernels=kernels,
        optimizer=ModelOptimizer(model, layer_kernels, arithmetic, worker_config.exact, keep=adapted),
        encoder=encoder,
        decoder=decoder,
        adapters=adapters,
        drafter=drafter,
        rope_varies=patch_varying_ropes(model),
        prefix_type=architecture.prefix_type,
        others_bytes=others_bytes,
        notes=tuple(notes),
    )


def _attention_choice(architecture: Architecture) -> dict[str, Any]:
    """Torch's fused attention has no soft cap, so a model with one needs transformers' eager attention."""
    has_soft_cap = getattr(architecture.config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if has_soft_cap else {}


def _arithmetic(architecture: Architecture, worker_config: WorkerConfig) -> torch.dtype:
    if worker_config.dtype not in ("auto", *DTYPES):
        raise UsageError(f"dtype must be 'auto' or one of {', '.join(DTYPES)}, not {worker_config.dtype!r}.")
    device = torch.device(worker_config.device)
    overflows = architecture.encoder is not None and overflows_float16(architecture.model)
    if worker_config.dtype != "auto":
        dtype = DTYPES[worker_config.dtype]
    elif device.type == "cpu":
        dtype = torch.float32
    elif architecture.gpu_dtype == torch.bfloat16 and _lacks_bfloat16(device):
        dtype = torch.float32 if overflows else torch.float16
    else:
        dtype = architecture.gpu_dtype
    if dtype == torch.float16 and overflows:
        raise UsageError(f"The hidden states of {architecture.model_type!r} overflow float16. Use bfloat16 or float32.")
    return dtype


def _lacks_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
