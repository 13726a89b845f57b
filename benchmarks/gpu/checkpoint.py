"""A large model with random weights, written a layer at a time so that it is never whole in memory."""

import json
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedConfig

MAX_WRITERS = 16


def write_random_model(folder: Path, config: PreTrainedConfig) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    shards = defaultdict(list)
    for name in shapes:
        module = ".".join(name.split(".")[:3])
        shards[f"{module}.safetensors"].append(name)

    def write(seed: int, file: str) -> None:
        generator = torch.Generator().manual_seed(seed)
        save_file({name: _weight(shapes[name], generator) for name in shards[file]}, folder / file)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_WRITERS)) as writers:
        list(writers.map(write, range(len(shards)), shards))
    weight_map = {name: file for file, names in shards.items() for name in names}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config.save_pretrained(folder)  # last, as it marks the checkpoint as whole


def _weight(shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    is_norm = len(shape) == 1
    if is_norm:
        return torch.ones(shape, dtype=torch.bfloat16)
    return torch.empty(shape).normal_(std=0.02, generator=generator).bfloat16()
