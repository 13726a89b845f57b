"""PEFT adapters on disk: LoRA, and the tables that prompt tuning puts before a prompt."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rayresume.errors import ModelError
from rayresume.model.loader.source import ModelSource, open_source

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
    config = source.read_json(CONFIG)
    tensors = source.tensors()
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
