"""Puts a stage together: weights, adapters, fusion, and the runner that its architecture is known to be right on."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from rayresume.core.runner import WorkerConfig
from rayresume.errors import ModelError, UsageError
from rayresume.kernels.environment import uses_triton
from rayresume.model.fusion.optimize import Attached, Optimized, attach_kernels, fuse
from rayresume.model.loader.layers import load_layers
from rayresume.model.loader.quantized import published
from rayresume.model.loader.quantizing import coverage_notes
from rayresume.model.split.architecture import Architecture, quiet
from rayresume.model.split.layer_slice import LayerSlice
from rayresume.model.transformers_private import overflows_float16
from rayresume.model.verify.support import NotPageableError, Support
from rayresume.worker.layers import tensor_parallel
from rayresume.worker.layers.lora import Adapters
from rayresume.worker.layers.rope import Rope
from rayresume.worker.runner.base import BaseRunner, LoadedStage
from rayresume.worker.runner.cache import CacheRunner
from rayresume.worker.runner.paged import PagedRunner
from rayresume.worker.spec_decode.drafter import Drafter
from rayresume.worker.spec_decode.speculators import load_speculator, needs_embedding

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def assemble(
    architecture: Architecture, tensors: Mapping[str, Any], worker_config: WorkerConfig, support: Support
) -> BaseRunner:
    loaded = load_stage(architecture, tensors, worker_config)
    with quiet():
        why_not = None
        if support.paged:
            try:
                return PagedRunner(loaded, support)
            except NotPageableError as error:
                if support.general is None:
                    raise ModelError(f"The model can't use paged attention, because {error}.") from error
                why_not = str(error)
        assert support.general
        return CacheRunner(loaded, support.general, why_not)


def _arithmetic(architecture: Architecture, worker_config: WorkerConfig) -> torch.dtype:
    if worker_config.dtype not in ("auto", *DTYPES):
        raise UsageError(f"dtype must be 'auto' or one of {', '.join(DTYPES)}, not {worker_config.dtype!r}.")
    device, overflows = (
        torch.device(worker_config.device),
        architecture.encoder and overflows_float16(architecture.model),
    )
    dtype = DTYPES.get(worker_config.dtype) or (torch.float32 if device.type == "cpu" else architecture.gpu_dtype)
    if worker_config.dtype == "auto" and dtype == torch.bfloat16 and _lacks_bfloat16(device):
        dtype = torch.float32 if overflows else torch.float16
    if dtype == torch.float16 and overflows:
        raise UsageError(f"The hidden states of {architecture.model_type!r} overflow float16. Use bfloat16 or float32.")
    return dtype


def _lacks_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def load_stage(
    architecture: Architecture, tensors: Mapping[str, Any], worker_config: WorkerConfig, fused: bool = True
) -> LoadedStage:
    """Without `fused`, the model keeps its own modules and plain weights."""
    device, dtype = torch.device(worker_config.device), _arithmetic(architecture, worker_config)
    others_bytes = 0
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)  # Triton and NCCL use the current one
        others_bytes = torch.cuda.memory_allocated(device)
    if worker_config.world_size > 1:
        tensor_parallel.join(worker_config)
    options: dict[str, Any] = {}
    if getattr(architecture.config.get_text_config(decoder=True), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # torch's fused attention has no soft cap
    packs = device.type == "cpu" and not uses_triton("cpu")
    is_quantized = bool(worker_config.quantization or published(architecture))
    optimizable = fused and worker_config.world_size == 1 and (not packs or dtype == torch.float32)
    optimizable &= is_quantized or not architecture.quantization  # another package's layers are left alone
    options |= {"ranks": worker_config.world_size, "quantization": worker_config.quantization}
    speculator = worker_config.speculator if worker_config.layers.stop == architecture.size else None
    options["embedding"] = needs_embedding(speculator)
    model = load_layers(architecture, worker_config.layers, tensors, dtype, device, optimizable and packs, **options)
    if is_quantized and any(hasattr(part, "is_transposed") for part in model.modules()):
        model.set_experts_implementation("eager")  # torch's grouped product would dequantize all experts at once
    tensor_parallel.least(0, worker_config)  # no collective starts before every rank has its weights
    adapters = Adapters(model, worker_config) if worker_config.adapters else None
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    optimized: list[Optimized] = []

    @cache
    def attach_once() -> Attached:
        return attach_kernels(model, device, dtype, worker_config.exact) if optimizable else Attached()

    def optimize_once(probe: Callable[[], None] | None) -> Optimized:
        if not optimized:
            optimized.append(fuse(model, attach_once(), adapters.names if adapters else (), probe))
        return optimized[0]

    parts = {
        stack.path: LayerSlice(
            model, stack, own, model.get_output_embeddings() if stack is architecture.decoder else None
        )
        for stack, own in architecture.divide(worker_config.layers)
        if own
    }
    encoder = parts.get(architecture.encoder.path) if architecture.encoder else None
    decoder = parts.get(architecture.decoder.path)
    is_slow = is_quantized and packs and not optimizable
    notes = ("Quantized weights are fast on a CPU only in float32 and with one rank to a stage.",) if is_slow else ()
    uncovered = coverage_notes(model) if worker_config.quantization else ()
    drafter = None
    if speculator and decoder:
        loaded = load_speculator(speculator, architecture, tensors, model, dtype, device, optimizable)
        drafter = Drafter(loaded, decoder, worker_config)
    extras = adapters, others_bytes, (*notes, *uncovered), architecture.prefix_type, drafter
    return LoadedStage(model, worker_config, dtype, encoder, decoder, Rope(model), attach_once, optimize_once, *extras)
