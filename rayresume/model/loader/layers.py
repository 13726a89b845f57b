"""Loads the weights of some layers, and no others, through the stock `from_pretrained`."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from rayresume.errors import ModelError, RayResumeError
from rayresume.model.loader.quantized import published
from rayresume.model.loader.quantized_matrices import config_to_load, gather_matrices, require_packed, require_plain
from rayresume.model.loader.quantizing import one_at_a_time, quantize_when_set, schemes_on_load, settle
from rayresume.model.split.architecture import Architecture, quiet
from rayresume.model.split.parallel_plan import splits_experts
from rayresume.model.split.pruning import MissingModule, children, fill_with_dummies, named_tensors, prune
from rayresume.model.transformers_private import loading_packed, on_own_mesh

HALVES = (torch.bfloat16, torch.float16)
BIAS_TABLE = "relative_attention_bias"


def load_layers(
    architecture: Architecture,
    layers: range,
    tensors: Mapping[str, Any],
    dtype: torch.dtype,
    device: torch.device,
    narrow: bool = False,
    ranks: int = 1,
    quantization: str | None = None,
    embedding: bool = False,
    **options: Any,
) -> Any:
    """The model, with all but `layers` and what they need put outside.

    With `narrow`, matrices that the checkpoint has in 16 bits stay so, for `optimize` to widen as it computes.
    With `embedding`, that is loaded even if the layers don't start at the first.
    """
    base, shares = type(architecture.model), architecture.divide(layers)
    needed = frozenset(architecture.decoder.entry if embedding else ()).union(
        *(stack.needed(own) for stack, own in shares)
    )
    runnable = [stack.path for stack, _ in shares]
    tables = _bias_tables(architecture, layers)
    schemes, method = schemes_on_load(architecture, quantization, ranks), architecture.quantization.get("quant_method")
    if layout := published(architecture):
        tensors = gather_matrices(architecture, layout, tensors)
    elif not architecture.quantization:
        require_plain(tensors)
    config = config_to_load(architecture) if layout else copy.deepcopy(architecture.config)
    if hasattr(config, "rescale_every") and (narrow or layout or schemes):
        config.rescale_every = 0  # RWKV divides some weights in place, to keep within float16's range

    def stored(name: str) -> Any:
        prefix = f"{base.base_model_prefix}."
        return next((tensors[key] for key in (name, name.removeprefix(prefix), prefix + name) if key in tensors), None)

    def initialize(self: Any, config: Any, **kwargs: Any) -> None:
        base.__init__(self, config, **kwargs)
        ties = _ties(self.all_tied_weights_keys, needed, lambda name: stored(name) is not None)
        prune(self, needed | {*ties.values()} | {f"{path}.weight" for path in tables}, runnable)
        kept = dict(named_tensors(self))
        self.all_tied_weights_keys = {target: source for target, source in ties.items() if target in kept}
        for name, parameter in self.named_parameters() if narrow else ():
            if parameter.ndim > 1:
                found = stored(name)
                kind = architecture.dtype if found is None else found.dtype
                parameter.data = parameter.data.to(kind if kind in HALVES else parameter.dtype)
        quantize_when_set(self, schemes, device)

    # Under another module's name it would count as custom code, whose keys are not renamed.
    attributes = {"__init__": initialize, "__module__": base.__module__}
    if layout or schemes:
        attributes |= loading_packed(base, on_host=schemes if ranks == 1 else ())  # a shard is made on its device
    if ranks > 1:
        sharding, options["distributed_config"] = on_own_mesh(device, ranks, splits_experts(architecture, ranks))
        attributes |= sharding
    elif device.type != "cpu":
        options["device_map"] = {"": device}
    pruned: Any = type(base.__name__, (base,), attributes)
    try:
        with quiet(), one_at_a_time() if schemes else nullcontext():
            model, report = pruned.from_pretrained(
                None,
                config=config,
                state_dict=dict(tensors),
                dtype=dtype,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # so that they are reported, and named below
                output_loading_info=True,
                **options,
            )
    except (RayResumeError, MemoryError, torch.OutOfMemoryError):
        raise
    except (ImportError, ValueError, RuntimeError, NotImplementedError) as error:
        kind = f"{method} checkpoint" if method else "checkpoint"
        raise ModelError(f"The {kind} can't be loaded on {device.type}: {error}") from error
    _require_whole(report, method)
    settle(model)
    if layout:
        require_packed(model, tensors, str(method))
    elif method and not getattr(model, "is_quantized", False):
        raise ModelError(f"The {method} checkpoint would be widened on {device.type}. Use the plain one.")
    _unshare(model, architecture.model)

    for table, attention in tables.items():
        first = model.get_submodule(attention)
        setattr(first, BIAS_TABLE, model.get_submodule(table))
        first.has_relative_attention_bias = True
    prune(model, needed | {f"{path}.{BIAS_TABLE}" for path in tables.values()}, runnable)
    for name, module in model.named_modules():
        if isinstance(module, MissingModule) and name.rpartition(".")[0] not in runnable:
            fill_with_dummies(module, torch.nan, dtype, device)  # if a result did depend on them, it would show
    return model.requires_grad_(False)


def _unshare(model: nn.Module, other: nn.Module) -> None:
    """Some models hold one of transformers' global activation modules, which fusion must not change for all."""
    shared = set(other.modules())
    for module in list(model.modules()):
        for name, child in children(module):
            if child in shared:
                setattr(module, name, copy.deepcopy(child))


def _ties(ties: Mapping[str, str], needed: Collection[str], is_stored: Callable[[str], bool]) -> dict[str, str]:
    """For each needed tensor that is tied, the one to load it from."""
    groups = defaultdict(list)
    for target, source in ties.items():
        groups[source].append(target)
    chosen = {}
    for source, targets in groups.items():
        first = next(filter(is_stored, [source, *targets]), source)
        for name in [source, *targets]:
            if name in needed and name != first and (first in needed or not is_stored(name)):
                chosen[name] = first
    return chosen


def _bias_tables(architecture: Architecture, layers: range) -> dict[str, str]:
    """T5's first block computes the position bias for all. A later stage's first block needs its table."""
    tables = {}
    for stack, own in architecture.divide(layers):
        if own and own.start:
            first: nn.Module = architecture.model.get_submodule(f"{stack.path}.0")
            for name, _ in first.named_modules():
                path, _, last = name.rpartition(".")
                attention = f"{stack.path}.{own.start}.{path}"
                if last == BIAS_TABLE and not hasattr(architecture.model.get_submodule(attention), BIAS_TABLE):
                    tables[f"{stack.path}.0.{name}"] = attention
    return tables


def _require_whole(report: Mapping[str, Any], method: str | None) -> None:
    """transformers would fill these in at random."""
    if missing := sorted(report["missing_keys"]):
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        cause = f" Its {method} weights may be in a layout that can't be read for this architecture." if method else ""
        raise ModelError(f"The checkpoint lacks {', '.join(missing[:5])}{more}.{cause}")
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise ModelError(f"The checkpoint's {name} has the shape {list(found)}, but the config says {list(expected)}.")
