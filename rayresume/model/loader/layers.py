"""Loads the weights of some layers, and no others, through the stock `from_pretrained`."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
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
from rayresume.model.transformers_private import loading_packed, on_own_mesh, reading_ahead

HALVES = (torch.bfloat16, torch.float16)
BIAS_TABLE = "relative_attention_bias"
TENSORS_AT_ONCE = 8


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
    """The model with the weights of `layers`, and of whatever else those need. Its other modules are pruned away.

    With `narrow`, matrices that the checkpoint has in 16 bits stay so, for `optimize` to widen as it computes.
    With `embedding`, the embedding is loaded even if the layers don't start at the first.
    """
    base = type(architecture.model)
    shares = architecture.divide(layers)
    needed: frozenset[str] = frozenset(architecture.decoder.entry if embedding else ())
    for stack, own_layers in shares:
        needed = needed.union(stack.needed(own_layers))
    runnable = [stack.path for stack, _ in shares]
    bias_tables = _bias_tables(architecture, layers)

    schemes = schemes_on_load(architecture, quantization, ranks)  # for the matrices that we quantize as they load
    method = architecture.quantization.get("quant_method")  # for a checkpoint that is quantized already
    layout = published(architecture)
    if layout:
        tensors = gather_matrices(architecture, layout, tensors)
    elif not architecture.quantization:
        require_plain(tensors)
    config = config_to_load(architecture) if layout else copy.deepcopy(architecture.config)
    if hasattr(config, "rescale_every") and (narrow or layout or schemes):
        config.rescale_every = 0  # Otherwise RWKV divides some weights in place, to keep within float16's range.

    def initialize(self: Any, config: Any, **kwargs: Any) -> None:
        """Build the empty model and prune it, so that `from_pretrained` asks only for the weights that are left."""
        base.__init__(self, config, **kwargs)
        ties = _ties(self.all_tied_weights_keys, needed, lambda name: _stored(architecture, tensors, name) is not None)
        table_weights = {f"{path}.weight" for path in bias_tables}
        prune(self, needed | set(ties.values()) | table_weights, runnable)
        kept = dict(named_tensors(self))
        self.all_tied_weights_keys = {target: source for target, source in ties.items() if target in kept}
        if narrow:
            _keep_halves(self, architecture, tensors)
        quantize_when_set(self, schemes, device)

    # The subclass claims its base's module. Otherwise transformers would take it for custom code, and rename no keys.
    attributes = {"__init__": initialize, "__module__": base.__module__}
    if layout or schemes:
        on_host = schemes if ranks == 1 else ()  # A rank's shard is made on its device.
        attributes |= loading_packed(base, on_host=on_host)
    if ranks > 1:
        sharding, distributed_config = on_own_mesh(device, ranks, splits_experts(architecture, ranks))
        attributes |= sharding
        options["distributed_config"] = distributed_config
    elif device.type != "cpu":
        options["device_map"] = {"": device}
    pruned_class: Any = type(base.__name__, (base,), attributes)

    reading_order = one_at_a_time() if schemes else reading_ahead(TENSORS_AT_ONCE)
    try:
        with quiet(), reading_order:
            model, report = pruned_class.from_pretrained(
                None,
                config=config,
                state_dict=dict(tensors),
                dtype=dtype,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # They are then reported, and `_require_whole` names them.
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

    moved_tables = _move_bias_tables(model, bias_tables)
    prune(model, needed | moved_tables, runnable)
    for name, module in model.named_modules():
        parent_path = name.rpartition(".")[0]
        if isinstance(module, MissingModule) and parent_path not in runnable:
            fill_with_dummies(module, torch.nan, dtype, device)  # If a result did depend on them, NaN would show it.
    return model.requires_grad_(False)


def _stored(architecture: Architecture, tensors: Mapping[str, Any], name: str) -> Any:
    """The checkpoint's tensor for a parameter, or None. Its key may add or lack the base model's prefix."""
    prefix = f"{type(architecture.model).base_model_prefix}."
    for key in (name, name.removeprefix(prefix), prefix + name):
        if key in tensors:
            return tensors[key]
    return None


def _keep_halves(model: nn.Module, architecture: Architecture, tensors: Mapping[str, Any]) -> None:
    """Give the empty model's matrices the 16-bit type that the checkpoint has them in, so that they load in it."""
    for name, parameter in model.named_parameters():
        if parameter.ndim <= 1:
            continue
        stored = _stored(architecture, tensors, name)
        stored_dtype = architecture.dtype if stored is None else stored.dtype
        if stored_dtype in HALVES:
            parameter.data = parameter.data.to(stored_dtype)


def _unshare(model: nn.Module, other: nn.Module) -> None:
    """Give `model` its own copy of each module that it shares with `other`.

    Some models hold one of transformers' global activation modules. Fusion must not change that for all models.
    """
    shared = set(other.modules())
    for module in list(model.modules()):
        for name, child in children(module):
            if child in shared:
                setattr(module, name, copy.deepcopy(child))


def _ties(ties: Mapping[str, str], needed: Collection[str], is_stored: Callable[[str], bool]) -> dict[str, str]:
    """For each needed tensor that is tied to another, the name of the tensor to load it from."""
    groups = defaultdict(list)
    for target, source in ties.items():
        groups[source].append(target)
    chosen = {}
    for source, targets in groups.items():
        group = [source, *targets]
        origin = next(filter(is_stored, group), source)  # the first of the group that the checkpoint has
        for name in group:
            if name not in needed or name == origin:
                continue
            # A tensor that is stored under its own name is tied only if the origin gets loaded anyway.
            if origin in needed or not is_stored(name):
                chosen[name] = origin
    return chosen


def _bias_tables(architecture: Architecture, layers: range) -> dict[str, str]:
    """For each table of position biases that these layers must borrow, the path of the attention that will hold it.

    T5's first block computes the position bias for all blocks. So a later stage's first block needs that block's table.
    """
    tables = {}
    for stack, own_layers in architecture.divide(layers):
        if not own_layers or own_layers.start == 0:
            continue
        first_block: nn.Module = architecture.model.get_submodule(f"{stack.path}.0")
        for name, _ in first_block.named_modules():
            path, _, last_part = name.rpartition(".")
            if last_part != BIAS_TABLE:
                continue
            attention = f"{stack.path}.{own_layers.start}.{path}"
            if not hasattr(architecture.model.get_submodule(attention), BIAS_TABLE):
                tables[f"{stack.path}.0.{name}"] = attention
    return tables


def _move_bias_tables(model: nn.Module, tables: Mapping[str, str]) -> set[str]:
    """Hand each table that `_bias_tables` found to its attention. Returns the tables' new paths."""
    for table_path, attention_path in tables.items():
        attention: Any = model.get_submodule(attention_path)
        setattr(attention, BIAS_TABLE, model.get_submodule(table_path))
        attention.has_relative_attention_bias = True
    return {f"{attention_path}.{BIAS_TABLE}" for attention_path in tables.values()}


def _require_whole(report: Mapping[str, Any], method: str | None) -> None:
    """Refuse a checkpoint with missing or misshapen weights, which transformers would fill in at random."""
    missing = sorted(report["missing_keys"])
    if missing:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        cause = f" Its {method} weights may be in a layout that can't be read for this architecture." if method else ""
        raise ModelError(f"The checkpoint lacks {', '.join(missing[:5])}{more}.{cause}")
    if report["mismatched_keys"]:
        name, stored, expected = min(report["mismatched_keys"])
        raise ModelError(f"The checkpoint's {name} has the shape {list(stored)}, but the config says {list(expected)}.")
