"""PEFT adapters, chosen by each request: LoRA, and the tables that prompt tuning puts before a prompt."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rayresume.core.request import Json
from rayresume.core.runner import Span, WorkerConfig
from rayresume.errors import ModelError
from rayresume.kernels.quantized import SLAB, quantize
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.fusion.optimize import optimize
from rayresume.model.loader.source import ModelSource, open_source
from rayresume.model.split.wrappers import is_in_tower, own_path

CONFIG = "adapter_config.json"
TABLE = "prompt_embeddings"
LORA_KEY = re.compile(
    r"base_model\.model\.(.+)\.(?:lora_([AB])\.weight|lora_embedding_([AB])|base_layer\.(?:weight|bias))"
)
# Any other setting that is turned on changes the arithmetic in a way that we don't know.
LORA_SETTINGS = frozenset(
    {
        *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
        *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_dropout"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
        *("inference_mode", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    }
)
# The other ways to initialize, such as PiSSA, also change the model's own weights.
LORA_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "orthogonal", "eva")}


class AdapterInfo(NamedTuple):
    """What the driver knows of an adapter, and sends to the stages."""

    digest: str
    virtual_tokens: int  # positions that it puts before a prompt
    source: ModelSource


def describe_adapter(
    location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None, revision: str | None = None
) -> AdapterInfo:
    """Pin an adapter's content without reading its weights, and refuse one that would not run as it does in peft."""
    source = open_source(location, revision=revision, storage_options=storage_options)
    if not source.has(CONFIG):
        raise ModelError(f"{source.name} is not a PEFT adapter: it has no {CONFIG}.")
    config, tensors = source.read_json(CONFIG), source.tensors()
    kind = config.get("peft_type")
    if kind == "LORA":
        problems = [
            f"{name}={value!r:.60}"
            for name, value in config.items()
            if value and name not in LORA_SETTINGS and value not in LORA_VALUES.get(name, ())
        ]
        problems += [f"the tensor {key}" for key in tensors if not LORA_KEY.fullmatch(key)]
    elif kind in ("PROMPT_TUNING", "P_TUNING"):  # both are saved as a finished table
        problems = [f"task_type={config.get('task_type')!r}"] if config.get("task_type") != "CAUSAL_LM" else []
        problems += [f"the tensor {key}" for key in tensors if key != TABLE]
    else:
        problems = [f"peft_type={kind!r}"]
    if problems or not tensors:
        raise ModelError(
            f"The adapter {source.name} has {problems[0] if problems else 'no tensors'}, which is not supported. "
            "Use plain LoRA or prompt tuning, or merge the adapter into the model."
        )
    return AdapterInfo(source.digest, 0 if kind == "LORA" else tensors[TABLE].shape[0], source)


class _Lora(nn.Module):
    """What one adapter adds to one module's output. As in peft, it is computed in float32."""

    def __init__(self, down: Tensor, up: Tensor, scale: float, embeds: bool) -> None:
        super().__init__()
        self.down = nn.Embedding.from_pretrained(down.T.contiguous()) if embeds else _linear(down)
        self.up, self.scale = _linear(up), scale

    def forward(self, rows: Tensor) -> Tensor:
        return self.up(self.down(rows.float() if rows.is_floating_point() else rows[:, 0])) * self.scale


class Adapters:
    """The part of every adapter that belongs to one stage. Make it before `module` is optimized."""

    def __init__(self, module: nn.Module, worker_config: WorkerConfig) -> None:
        self._module, self._device = module, worker_config.device
        self._loras: dict[str, dict[str, _Lora]] = defaultdict(dict)  # by module, then by adapter
        self._tables: dict[str, Tensor] = {}
        self._embedding = self._head = ""
        self.weight_bytes = 0
        if not worker_config.adapters:
            return
        paths = {id(part): path for path, part in module.named_modules() if _is_loaded(part)}
        self._embedding = paths.get(id(_part(module, "get_input_embeddings")), "")
        self._head = paths.get(id(_part(module, "get_output_embeddings")), "")
        for name, info in worker_config.adapters.items():
            if info.virtual_tokens:
                self._load_table(name, info.source)
            elif worker_config.world_size > 1:
                raise ModelError(f"The LoRA adapter {info.source.name} can't be combined with tensor parallelism.")
            else:
                self._load_lora(name, info.source)
        loras = nn.ModuleList(lora for each in self._loras.values() for lora in each.values()).eval()
        optimize(loras, self._device)
        self.weight_bytes = sum(part.nbytes for part in (*loras.parameters(), *loras.buffers(), *self._tables.values()))

    @property
    def names(self) -> set[str]:
        """The modules that get hooks, and so must still be called after fusion."""
        return {*self._loras, *([self._embedding] if self._tables else [])}

    @contextmanager
    def applied(self, spans: Sequence[Span]) -> Iterator[None]:
        """Within this, a forward pass over `spans` gives each its adapter. The head sees only the rows that sample."""
        adapters = [span.context.options.adapter for span in spans]
        with ExitStack() as hooks:
            if any(adapter is not None for adapter in adapters):
                rows = self._rows(adapters, [span.stop - span.start for span in spans])
                head_rows = self._rows(adapters, [max(span.samples, span.scored) for span in spans])
                for path, loras in self._loras.items():
                    if not loras.keys().isdisjoint(rows):
                        hook = partial(_add_loras, path, loras, head_rows if path == self._head else rows)
                        hooks.enter_context(self._module.get_submodule(path).register_forward_hook(hook))
                if any(span.start < span.context.prefix for span in spans) and self._tables:
                    embedding = self._module.get_submodule(self._embedding)
                    hooks.enter_context(embedding.register_forward_hook(partial(self._put_tables, spans)))
            yield

    def _rows(self, adapters: Sequence[str | None], counts: Sequence[int]) -> dict[str | None, Tensor | slice]:
        if len(set(adapters)) == 1:
            return {adapters[0]: slice(None)}
        rows, start = defaultdict[str | None, list[int]](list), 0
        for adapter, count in zip(adapters, counts, strict=True):
            rows[adapter] += range(start, start + count)
            start += count
        return {adapter: torch.tensor(each, device=self._device) for adapter, each in rows.items() if each}

    def _put_tables(self, spans: Sequence[Span], embedding: nn.Module, inputs: Any, output: Tensor) -> None:
        rows, start = output.view(-1, output.shape[-1]), 0
        for span in spans:
            if span.context.options.adapter in self._tables:
                part = self._tables[span.context.options.adapter][span.start : span.stop]
                rows[start : start + len(part)] = part
            start += span.stop - span.start

    def _load_table(self, name: str, source: ModelSource) -> None:
        if self._embedding:
            table, weight = source.tensors()[TABLE], self._module.get_parameter(f"{self._embedding}.weight")
            if table.shape[1:] != weight.shape[1:]:
                raise _misfit(source, f"its table has the shape {table.get_shape()}, for a width of {weight.shape[1]}")
            self._tables[name] = table[...].to(self._device)

    def _load_lora(self, name: str, source: ModelSource) -> None:
        config = source.read_json(CONFIG)
        parts = _text_parts(source)
        if config.get("ensure_weight_tying"):
            self._require_tied(parts, source)
        for saved_path, tensors in parts.items():
            path = own_path(self._module, saved_path)
            if (target := _find(self._module, path, source)) is None:
                continue
            down, up = tensors.pop("A", None), tensors.pop("B", None)
            inputs, outputs = _widths(target, path, source)
            if not (down and up and down.shape[1:] == (inputs,) and up.shape == (outputs, down.shape[0])):
                raise _misfit(source, f"its matrices for {path} don't map {inputs} features to {outputs}")
            # peft saves a copy of an embedding or a head that it adapts, in case that was trained too.
            for field, tensor in tensors.items():
                if not _is_copy(tensor[...], getattr(target, field)):
                    raise _misfit(source, f"it replaces {path}.{field}")
            scale = _scale(config, saved_path, down.shape[0]) * float(getattr(target, "embed_scale", 1))
            lora = _Lora(down[...].float(), up[...].float(), scale, isinstance(target, nn.Embedding))
            self._loras[path][name] = lora.to(self._device)

    def _require_tied(self, parts: Mapping[str, Mapping[str, Any]], source: ModelSource) -> None:
        """peft saves tied matrices under both names. Moving the model while it trains can untie them unnoticed."""
        by_path = {own_path(self._module, path): tensors for path, tensors in parts.items()}
        embedding_path = _tied_embedding(self._module)
        if self._head not in by_path or embedding_path not in by_path:
            return
        head = by_path[self._head]
        embedding = by_path[embedding_path]
        for own, other in ("AB", "BA"):
            if not (own in head and other in embedding and torch.equal(head[own][...], embedding[other][...].T)):
                raise _misfit(source, "it has ensure_weight_tying, but its head and its embedding differ")


def _tied_embedding(model: Any) -> str | None:
    """The path of the embedding, on whichever stage it is, if the head is tied to it."""
    if not getattr(model.config, "tie_word_embeddings", False):
        return None
    embedding = _part(model, "get_input_embeddings")
    return next((path for path, module in model.named_modules() if module is embedding), None)


def _text_parts(source: ModelSource) -> dict[str, dict[str, Any]]:
    """A LoRA's tensors, by the path of their module. What it does to images and sound has no effect on text."""
    parts = defaultdict[str, dict[str, Any]](dict)
    for key, tensor in source.tensors().items():
        match = LORA_KEY.fullmatch(key)
        if match and not is_in_tower(match[1]):
            parts[match[1]][match[2] or match[3] or key.rpartition(".")[2]] = tensor
    if not parts:
        raise _misfit(source, "it adapts no module that text passes through")
    return parts


def _add_loras(
    path: str,
    loras: Mapping[str, _Lora],
    rows: Mapping[str | None, Tensor | slice],
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    output: Tensor,
) -> Tensor:
    after = output.reshape(-1, output.shape[-1])
    if not len(after):
        return output
    before = inputs[0].reshape(len(after), -1)
    expected = sum(len(each) if isinstance(each, Tensor) else len(after) for each in rows.values())
    if len(after) != expected:
        raise ModelError(f"Adapters can't be mixed in {path}, which got {len(after)} rows for {expected} positions.")
    for adapter, each in rows.items():
        if adapter is not None and adapter in loras:
            after[each] = (after[each] + loras[adapter](before[each])).to(after.dtype)
    return after.view(output.shape)


def _is_copy(saved: Tensor, loaded: Tensor) -> bool:
    """It is compared a few rows at a time, since an embedding takes gigabytes of a GPU's memory."""
    if saved.shape != loaded.shape:
        return False
    step = math.ceil(SLAB / saved.shape[-1])
    held = loaded.words if isinstance(loaded, QuantizedTensor) else loaded
    for rows, expected in zip(saved.split(step), held.split(step), strict=True):
        found = rows.to(loaded.device, loaded.dtype)
        if isinstance(loaded, QuantizedTensor):
            found = quantize(loaded.scheme, found)
        if not torch.equal(found, expected):
            return False
    return True


def _find(module: nn.Module, path: str, source: ModelSource) -> nn.Module | None:
    """The module at `path`, or None if another stage has it."""
    for name in path.split("."):
        children = dict(module.named_children())
        if name not in children:
            raise _misfit(source, f"the model has no module {path}")
        if not _is_loaded(module := children[name]):
            return None
    return module


def _is_loaded(module: nn.Module) -> bool:
    return any(not parameter.is_meta for parameter in module.parameters())


def _part(module: nn.Module, getter: str) -> nn.Module | None:
    try:
        return getattr(module, getter)()
    except (AttributeError, NotImplementedError):
        return None


def _widths(target: nn.Module, path: str, source: ModelSource) -> tuple[int, int]:
    # torch's Linear and Embedding, and transformers' Conv1D
    for inputs, outputs in (("in_features", "out_features"), ("num_embeddings", "embedding_dim"), ("nx", "nf")):
        if hasattr(target, inputs):
            return getattr(target, inputs), getattr(target, outputs)
    raise _misfit(source, f"{path} is a {type(target).__name__}, and only linear layers and embeddings can be adapted")


def _scale(config: Json, path: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    matches = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
    return next(matches, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _linear(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


def _misfit(source: ModelSource, reason: str) -> ModelError:
    return ModelError(f"The adapter {source.name} does not fit this model: {reason}.")
