"""Checkpoint files written by hand, for tests of where models come from."""

import json

import torch
from safetensors.torch import save_file


def weights(seed=0, rows=64):
    generator = torch.Generator().manual_seed(seed)
    return {f"layers.{layer}.weight": torch.randn(rows, 256, generator=generator) for layer in range(6)}


def shard_name(number):
    return f"model-{number:05}.safetensors"


def save(folder, tensors, *, per_shard=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    if per_shard is None:
        save_file(tensors, folder / "model.safetensors")
        return folder
    index = {key: shard_name(number // per_shard) for number, key in enumerate(tensors)}
    for file in set(index.values()):
        save_file({key: tensors[key] for key in index if index[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])
