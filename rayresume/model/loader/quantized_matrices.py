"""Quantized checkpoints: their matrices as lazy tensors like any other.

transformers' own quantizers are not used for these. They download kernels as code, or widen the weights.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from rayresume.errors import ModelError
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.loader.quantized import Published, unread
from rayresume.model.loader.quantized_layouts import AWQ, Conventions, Layout, Parts, UnreadableError
from rayresume.model.split.architecture import QUANTIZATION_FIELDS, Architecture
from rayresume.model.split.matrices import is_transposed, matrices


class LazyMatrix:
    """A quantized matrix's tensors, as one lazy tensor."""

    dtype = torch.float32

    def __init__(self, key: str, layout: Layout, parts: Parts, conventions: Conventions, transposed: bool) -> None:
        self._key = key
        self._layout = layout
        self._parts = parts
        self._conventions = conventions
        self._transposed = transposed
        self.weights_read = 0

    def __getitem__(self, index: Any) -> torch.Tensor:
        matrix = self._checked(lambda: self._layout.read(self._parts, self._conventions))
        part = matrix.like(transposed=self._transposed)[index]
        self.weights_read += part.numel()
        return part

    def get_shape(self) -> list[int]:
        *lead, width, depth = self._checked(lambda: self._layout.shape(self._parts))
        return [*lead, depth, width] if self._transposed else [*lead, width, depth]

    def _checked(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except KeyError as error:
            raise ModelError(f"The checkpoint's {self._key} is quantized, but lacks its {error.args[0]}.") from None
        except UnreadableError as error:
            raise ModelError(f"The checkpoint's {self._key} {error}.") from None
        except (RuntimeError, IndexError, ValueError) as error:
            raise ModelError(f"The tensors of the checkpoint's {self._key} don't fit together: {error}") from error


class _Unscaled:
    """A tensor that no layout claimed. If it holds codes, casting it would make nonsense of it."""

    def __init__(self, key: str, tensor: Any) -> None:
        self._key, self._tensor = key, tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tensor, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        if self.dtype.itemsize == 1 and self.dtype != torch.bool:
            raise ModelError(f"The checkpoint's {self._key} is of {self.dtype}, but has no scales.")
        return self._tensor[index]


def gather_matrices(architecture: Architecture, found: Published, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """`tensors`, with each quantized matrix under the key that it would have in a plain checkpoint."""
    prefix = f"{architecture.model.base_model_prefix}."
    transposed = {name.removeprefix(prefix) for name, each in matrices(architecture.model).items() if each.transposed}
    left, gathered = dict(tensors), {}
    for layout in found.layouts:
        for stem in [key.removesuffix(layout.parts[0]) for key in left if key.endswith(layout.parts[0])]:
            if "" in layout.parts and stem not in left:  # the scale of an input, or of the cache
                continue
            key, parts = stem + layout.name, {end: left.pop(stem + end) for end in layout.parts if stem + end in left}
            is_turned = key.removeprefix(prefix) in transposed and not layout.lies_as_in_model
            gathered[key] = LazyMatrix(key, layout, parts, found.conventions, is_turned)
    if (scaled := next((key for key in left if key.endswith(".scales")), None)) and AWQ in found.layouts:
        raise unread(f"AWQ's scaled activations ({scaled})")
    return {key: _Unscaled(key, tensor) for key, tensor in left.items()} | gathered


def require_plain(tensors: Mapping[str, Any]) -> None:
    """Some tools say that a checkpoint is quantized only in a file of their own. Its codes would load as weights."""
    for key in tensors:
        if key.endswith(".weight") and any(key + end in tensors for end in ("_scale", "_scale_inv")):
            if tensors[key].dtype.itemsize == 1:
                raise ModelError(f"The checkpoint's {key} is quantized, but its config has no quantization_config.")
            return  # so that no more shards are opened


def config_to_load(architecture: Architecture) -> Any:
    """Without what would make transformers choose a quantizer."""
    config = copy.deepcopy(architecture.config)
    for each in (config, config.get_text_config(decoder=True)):
        for name in QUANTIZATION_FIELDS:
            vars(each).pop(name, None)
    return config


def require_packed(model: nn.Module, tensors: Mapping[str, Any], method: str) -> None:
    """transformers reshapes some models' weights as it loads them, in ways that would dequantize them."""
    read = sum(each.weights_read for each in tensors.values() if isinstance(each, LazyMatrix))
    held = {
        id(each): each.numel()
        for module in model.modules()
        for each in module.parameters(recurse=False)
        if isinstance(each, QuantizedTensor)
        and each.transposed == is_transposed(module)  # or it sums across its groups
    }
    if read > sum(held.values()):
        raise ModelError(f"The checkpoint's {method} weights can't stay quantized in this architecture's layout.")
