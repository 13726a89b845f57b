"""A stage's share of a model, as a runner gets it."""

from dataclasses import dataclass
from typing import Any

import torch

from rayresume.core.runner import WorkerConfig
from rayresume.kernels.backend import KernelBackend
from rayresume.model.fusion.optimize import ModelOptimizer
from rayresume.worker.layers.lora import Adapters
from rayresume.worker.runner.layer_slice import LayerSlice
from rayresume.worker.spec_decode.drafter import Drafter


@dataclass(frozen=True, kw_only=True)
class LoadedStage:
    model: Any  # a transformers model that has only this stage's weights
    worker_config: WorkerConfig
    dtype: torch.dtype  # of the tensors that pass between its modules
    arithmetic: torch.dtype  # that its matrices multiply in, which the CPU's kernels may round those tensors to
    kernels: KernelBackend
    optimizer: ModelOptimizer  # the runner decides when it acts
    encoder: LayerSlice | None  # None if the stage has no layer of an encoder
    decoder: LayerSlice | None
    adapters: Adapters | None
    drafter: Drafter | None
    rope_varies: bool  # the rotary frequencies depend on each sequence's length
    prefix_type: int | None  # the token type that marks a prefix-LM's prefix
    others_bytes: int  # of the GPU's memory, that this process held before it loaded the stage
    notes: tuple[str, ...]  # warnings for the user

    @property
    def cache_dtype(self) -> torch.dtype:
        """Of the paged KV cache."""
        return torch.float8_e4m3fn if self.worker_config.kv_cache_dtype == "fp8" else self.arithmetic
