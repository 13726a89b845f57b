"""A stage as a function of plain tensors, which `torch.export` can trace."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.integrations.moe import ExpertsInterface

from rayresume.model.split.pruning import MissingModule
from rayresume.model.transformers_private import activate_experts, has_fused_experts, normalize_experts
from rayresume.worker.forward_batch import ForwardBatch
from rayresume.worker.runner import hf_cache
from rayresume.worker.runner.cache import CacheRunner

EXPERTS = "rayresume_export"

Tensors = tuple[Tensor, ...]


class ExportableStage(nn.Module):
    """Takes over a runner's model. A cache is each layer's keys and values, as `[batch, heads, past, size]`."""

    def __init__(self, runner: CacheRunner) -> None:
        super().__init__()
        self.model = runner.model
        self._runner = runner
        self._part = runner.parts[0]
        shape = self._part.stack.shape
        self._axes = shape.index(-1) - 1, shape.index(-1)  # of the batch and the positions, in the model's own layout
        self._rest = [size for axis, size in enumerate(shape) if axis not in self._axes]
        if has_fused_experts(self.model):
            self.model.set_experts_implementation(EXPERTS)
        names = self._part.stack.path.split(".")
        for depth in range(len(names)):
            _call_unseen(self.model.get_submodule(".".join(names[:depth])))
        _drop_missing_tables(self.model)

        cache = self._new_cache()
        hidden = None if runner.first else torch.ones(1, 2, runner.width, dtype=runner.loaded.dtype)
        self._run(torch.full((1, 2), 3), hidden, cache, 0)
        self._filled = [index for index, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None]
        self._layouts = [(each.shape[1], each.shape[3], each.dtype) for each in self._tensors(cache)]

    def zero_cache(self, batch: int, past: int) -> Tensors:
        return tuple(torch.zeros(batch, heads, past, size, dtype=dtype) for heads, size, dtype in self._layouts)

    def forward(self, input_ids: Tensor, hidden: Tensor | None, cache: Tensors) -> tuple[Tensor, Tensors]:
        own = self._new_cache()
        past = cache[0].shape[2]
        for index, keys, values in zip(self._filled, cache[::2], cache[1::2], strict=True):
            own.layers[index].lazy_initialization(keys, values)
            own.layers[index].keys = keys
            own.layers[index].values = values
        hf_cache.mark_unfilled(own)
        hf_cache.report_length(own, past)
        return self._run(input_ids, hidden, own, past), self._tensors(own)

    def _new_cache(self) -> Any:
        cache = DynamicCache(config=self.model.config)
        hf_cache.keep_all_positions(cache)  # so that every layer has the same past length
        return cache

    def _tensors(self, cache: Any) -> Tensors:
        return tuple(each for index in self._filled for each in (cache.layers[index].keys, cache.layers[index].values))

    def _run(self, input_ids: Tensor, hidden: Tensor | None, cache: Any, past: int) -> Tensor:
        runner = self._runner
        inputs = {"input_ids": input_ids, runner.cache_argument: cache, "use_cache": True}
        if runner.is_rotary:
            inputs["position_ids"] = (torch.arange(input_ids.shape[1]) + past)[None]
        if hidden is not None:  # a copy, as a layer may write to its input
            hidden = hidden.clone().unflatten(2, self._rest).movedim((0, 1), self._axes)
        batch = ForwardBatch(spans=(), input_ids=input_ids, hidden=hidden, cache=cache)
        output = self._part.run_in_model_layout(batch, lambda: self.model(**inputs).logits)
        return output if runner.last else output.movedim(self._axes, (0, 1)).flatten(2).to(runner.loaded.dtype)


def _call_unseen(module: nn.Module) -> None:
    """Hide a module's calls from the tracer, whose stack would be upset when a stage leaves by an exception."""
    kind = type(module)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    module.__class__ = type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _drop_missing_tables(model: Any) -> None:
    """Keep placeholder embeddings out of the program. A later stage looks tokens up in them, and ignores the result."""

    def look_up(table: nn.Embedding, ids: Tensor) -> Tensor:
        return ids.new_full((*ids.shape, table.embedding_dim), torch.nan, dtype=table.weight.dtype)

    for module in model.modules():
        table = module.original if isinstance(module, MissingModule) else None
        takes_ids = type(table) is nn.Embedding or module is model.get_input_embeddings()
        if isinstance(table, nn.Embedding) and takes_ids:
            vars(module)["call"] = partial(look_up, table)


def _each_expert(module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For transformers' fused experts: every expert on its own rows, even if it has none.

    The stock ways branch on the choices, need transformers' operators, or copy an expert for each token.
    """

    def project(name: str, expert: int, rows: Tensor) -> Tensor:
        weight = getattr(module, name)[expert]
        bias = getattr(module, f"{name}_bias")[expert] if module.has_bias else None
        return nn.functional.linear(rows, weight.T if module.is_transposed else weight, bias)

    choices = top_k_index.flatten()
    top_k = top_k_index.shape[1]
    outputs = x.new_zeros(choices.shape[0], x.shape[1])
    for expert in range(module.down_proj.shape[0]):
        pairs = (choices == expert).nonzero()[:, 0]
        inner = project("gate_up_proj" if module.has_gate else "up_proj", expert, x[pairs // top_k])
        outputs.index_copy_(0, pairs, project("down_proj", expert, activate_experts(module, inner)))
    outputs = normalize_experts(module, outputs, top_k_index).unflatten(0, top_k_index.shape)
    return (outputs * top_k_weights[..., None]).sum(1).to(x.dtype)


ExpertsInterface.register(EXPERTS, _each_expert)
