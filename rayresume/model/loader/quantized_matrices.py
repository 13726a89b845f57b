"""Presents each matrix of a quantized checkpoint as one lazy tensor, which transformers loads like any other.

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
        """Call `read`, and turn its failure into an error that names the matrix."""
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
        self._key = key
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tensor, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        if self.dtype.itemsize == 1 and self.dtype != torch.bool:
            raise ModelError(f"The checkpoint's {self._key} is of {self.dtype}, but has no scales.")
        return self._tensor[index]


def gather_matrices(architecture: Architecture, reading: Published, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """`tensors`, with each quantized matrix under the key that it would have in a plain checkpoint."""
    prefix = f"{architecture.model.base_model_prefix}."
    model_matrices = matrices(architecture.model)
    transposed = {name.removeprefix(prefix) for name, matrix in model_matrices.items() if matrix.transposed}
    unclaimed = dict(tensors)
    gathered = {}
    for layout in reading.layouts:
        marker = layout.parts[0]
        stems = [key.removesuffix(marker) for key in unclaimed if key.endswith(marker)]
        for stem in stems:
            if "" in layout.parts and stem not in unclaimed:
                continue  # This scale has no weight. It belongs to an input, or to the cache.
            parts = {}
            for suffix in layout.parts:
                if stem + suffix in unclaimed:
                    parts[suffix] = unclaimed.pop(stem + suffix)
            key = stem + layout.name
            must_transpose = key.removeprefix(prefix) in transposed and not layout.lies_as_in_model
            gathered[key] = LazyMatrix(key, layout, parts, reading.conventions, transposed=must_transpose)
    if AWQ in reading.layouts:
        for key in unclaimed:
            if key.endswith(".scales"):
                raise unread(f"AWQ's scaled activations ({key})")
    return {key: _Unscaled(key, tensor) for key, tensor in unclaimed.items()} | gathered


def require_plain(tensors: Mapping[str, Any]) -> None:
    """Refuse a checkpoint that is quantized, though its config doesn't say so. Its codes would load as weights.

    Some tools say it only in a file of their own.
    """
    for key in tensors:
        if key.endswith(".weight") and any(key + suffix in tensors for suffix in ("_scale", "_scale_inv")):
            if tensors[key].dtype.itemsize == 1:
                raise ModelError(f"The checkpoint's {key} is quantized, but its config has no quantization_config.")
            return  # Looking at the others would open more shards.


def config_to_load(architecture: Architecture) -> Any:
    """A copy of the config without the fields that would make transformers choose a quantizer."""
    config = copy.deepcopy(architecture.config)
    for part in (config, config.get_text_config(decoder=True)):
        for name in QUANTIZATION_FIELDS:
            vars(part).pop(name, None)
    return config


def require_packed(model: nn.Module, tensors: Mapping[str, Any], method: str) -> None:
    """Refuse a model that holds fewer quantized weights than were read for it.

    transformers reshapes some models' weights as it loads them, in ways that dequantize them.
    """
    num_read = sum(tensor.weights_read for tensor in tensors.values() if isinstance(tensor, LazyMatrix))
    sizes = {}  # by id, so that a tied matrix counts once
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            # A matrix that lies the wrong way for its module would be summed across its groups.
            if isinstance(weight, QuantizedTensor) and weight.transposed == is_transposed(module):
                sizes[id(weight)] = weight.numel()
    if num_read > sum(sizes.values()):
        raise ModelError(f"The checkpoint's {method} weights can't stay quantized in this architecture's layout.")
