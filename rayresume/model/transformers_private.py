"""Every use of a private transformers name that needs torch. `transformers_light` has the others."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from transformers import core_model_loading
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.distributed import DistributedConfig
from transformers.distributed.utils import TransformersDeviceMesh
from transformers.integrations.moe import _default_apply_gate
from transformers.modeling_layers import MtpModel
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import ContextManagers


def reading_ahead(tensors: int) -> AbstractContextManager[object]:
    """Have `from_pretrained` read this many tensors at once. It would take four at most, too few for a bucket."""
    return mock.patch.object(core_model_loading, "GLOBAL_WORKERS", tensors)


def attention_of(config: Any) -> str:
    return config._attn_implementation


def set_attention(model: nn.Module, name: str) -> None:
    """Choose the attention function. The public setter parses the model's source, and skips a model that it doubts."""
    configs = [vars(module).get("config") for module in model.modules()]
    distinct = {id(config): config for config in configs if config}
    for config in distinct.values():
        config._attn_implementation = name


def has_fused_experts(model: nn.Module) -> bool:
    """Whether any of its modules keeps a layer's experts as one stack of matrices."""
    return any(hasattr(module, "is_transposed") for module in model.modules())


def projection_names(experts: Any) -> tuple[str, str]:
    """The names of a fused experts module's two stacks of matrices."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def has_plain_gate(experts: Any) -> bool:
    """Whether a fused experts module activates the first half of its projection, and multiplies by the second."""
    is_default = experts.has_gate and type(experts)._apply_gate is _default_apply_gate
    return is_default and isinstance(experts.act_fn, nn.Module)


def activate_experts(experts: Any, projected: torch.Tensor) -> torch.Tensor:
    """What a fused experts module does between its two products."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def normalize_experts(experts: Any, outputs: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """What a fused experts module does after its second product."""
    return experts._apply_post_expert_norm(outputs, choices.flatten()) if experts.has_post_expert_norm else outputs


def overflows_float16(model: Any) -> bool:
    """Whether its activations overflow float16, which transformers marks by keeping some modules in float32."""
    return bool(model._keep_in_fp32_modules)


@cache
def _mesh(device_type: str, ranks: int) -> Any:
    """A mesh is made once, because the threads of its process groups live as long as the process."""
    return TransformersDeviceMesh(
        init_device_mesh(device_type, (1, 1, 1, ranks), mesh_dim_names=("pp", "dp_replicate", "fsdp", "tp")),
        init_device_mesh(device_type, (1, 1, 1, ranks), mesh_dim_names=("pp", "dp_replicate", "efsdp", "ep")),
    )


def on_own_mesh(device: torch.device, ranks: int, experts: bool) -> tuple[dict[str, Any], Any]:
    """Class attributes and a `distributed_config` that make `from_pretrained` shard over the current process group.

    It would choose the device by torch's build and by LOCAL_RANK, and so fail on a CPU with a CUDA build of torch.
    """
    config = DistributedConfig(tp_size=ranks, ep_size=ranks if experts else 1, ep_implementation="all_reduce")
    mesh = _mesh(device.type, ranks)
    return {"prepare_distribute_model": staticmethod(lambda *_, **__: (config, device, mesh))}, config


def loading_packed(base: Any, on_host: Collection[str]) -> dict[str, Any]:
    """Class attributes that keep `from_pretrained` from taking a GPU's memory for weights in their unpacked size.

    It would first allocate that much for all its `expected_keys`, to warm the allocator up. The weights named in
    `on_host` are read, merged and handed to their modules in the host's memory.
    """

    def load(model: Any, state_dict: Any, files: Any, config: LoadStateDictConfig) -> Any:
        if config.device_map:
            # A name in a device map is a prefix. So each tensor is named, or `down_proj_bias` would follow `down_proj`.
            device = config.device_map[""]
            names = [*model.state_dict(), *dict(model.named_buffers())]
            places = {name: "cpu" if name in on_host else device for name in names}
            config = replace(config, device_map=config.device_map | places)
        return base._load_pretrained_model(model, state_dict, files, config, expected_keys=[])

    return {"_load_pretrained_model": staticmethod(load)}


def keys_shared_with_mtp(model: Any) -> list[str]:
    """Patterns for those of a model's own weights that its prediction layers load too."""
    return getattr(model, "_keys_shared_with_mtp", [])


def empty_mtp(model: Any, num_layers: int, dtype: torch.dtype) -> Any:
    """A model's prediction layers, on the meta device, and without the modules that they share with it."""
    with ContextManagers(MtpModel.get_init_context(dtype, False, False, None)):
        mtp = MtpModel(model, num_layers)
    del mtp.embed_tokens, mtp.shared_head, mtp.rotary_emb
    return mtp


def fill_mtp(mtp: Any, model: Any, tensors: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> set[str]:
    """`MtpModel.from_pretrained` would find the files by itself. Returns the weights that could not be loaded."""
    config = LoadStateDictConfig(weight_mapping=mtp.get_weight_conversions(model), device_map={"": device}, dtype=dtype)
    report, _ = convert_and_load_state_dict_in_model(mtp, dict(tensors), config)
    return {*report.missing_keys, *(name for name, *_ in report.mismatched_keys)}
