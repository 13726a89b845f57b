"""Quantized checkpoints: which schemes are read, and their matrices as lazy tensors like any other.

transformers' own quantizers are not used for these. They download kernels as code, or widen the weights.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.quantizers import AutoHfQuantizer

from rayresume.errors import ModelError
from rayresume.kernels.quantized import BLOCK, FP4, FP8, Scheme
from rayresume.kernels.quantized_tensor import QuantizedTensor
from rayresume.model.loader import quantized_layouts as layouts
from rayresume.model.loader.quantized_layouts import INTEGERS, Layout, Parts, UnreadableError, stated_sizes
from rayresume.model.split.architecture import QUANTIZATION_FIELDS, Architecture, quiet
from rayresume.model.split.matrices import MatrixShape, is_transposed, matrices

SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore")
DENSE_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision")


class Published(NamedTuple):
    layouts: tuple[Layout, ...]
    scheme: Scheme  # as the config has it, for planning. The tensors have the last word.


def published(architecture: Architecture) -> Published | None:
    """How to read the checkpoint. None if it is plain, or is left to a package that transformers knows."""
    config = architecture.quantization
    method, group = config.get("quant_method"), stated_sizes(config)[0][1]
    match method:
        case "fp8" | "fbgemm_fp8":
            return Published(layouts.BYTES, Scheme(FP8, group))
        case "mxfp4":
            return Published((layouts.MXFP4,), Scheme(FP4, BLOCK, half_scales=True))
        case "awq":
            version, bits = str(config.get("version") or config.get("format") or "gemm").lower(), config.get("bits", 4)
            if (version, bits) != ("gemm", 4):
                raise _unread(f"{bits}-bit AWQ in the {version} layout")
            return Published((layouts.AWQ,), Scheme(INTEGERS[4], group, has_zeros=True))
        case "gptq":
            form = config.get("checkpoint_format") or config.get("format") or "gptq"
            if config.get("bits") not in INTEGERS or form not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
                return None
            return Published(
                (layouts.GPTQ,), Scheme(INTEGERS[config["bits"]], group, False, not config.get("sym", True))
            )
        case "compressed-tensors":
            return Published((layouts.PACKED, *layouts.BYTES), _compressed_scheme(config, group, architecture.dtype))
        case None if config and not (config.get("load_in_4bit") or config.get("load_in_8bit")):
            raise _unread("a scheme that has no quant_method, as MLX's has none")
    with quiet():  # transformers would only warn, and read the quantized values as weights
        if config and not AutoHfQuantizer.supports_quant_method(config):
            raise _unread(repr(method))
    return None


def _compressed_scheme(config: Mapping[str, Any], group: int, dtype: torch.dtype | None) -> Scheme:
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unread(f"compressed-tensors' {sparse}")
    if config.get("transform_config"):
        raise _unread("compressed-tensors' transforms")
    groups = [each for each in (config.get("config_groups") or {}).values() if each.get("weights")]
    for each in groups:
        form, weights = each.get("format") or config.get("format"), each["weights"]
        kind = weights.get("type", "int"), weights.get("num_bits", 8)
        if form not in DENSE_FORMATS or kind not in (("int", 4), ("int", 8), ("float", 8)):
            raise _unread(f"compressed-tensors' {form} {kind[0]}{kind[1]}")
    weights = groups[0]["weights"] if groups else {}
    bits = 8 if config.get("format") == "int-quantized" else weights.get("num_bits", 8)  # that format packs nothing
    encoding = FP8 if weights.get("type") == "float" else INTEGERS[bits]
    return Scheme(encoding, group, dtype == torch.bfloat16, not weights.get("symmetric", True))


def _unread(scheme: str) -> ModelError:
    return ModelError(
        f"The checkpoint is quantized with {scheme}, which can't be read. "
        "Use an FP8, W8A8, W4A16, AWQ, GPTQ or MXFP4 checkpoint, or the plain one with the quantization setting."
    )


def planned_schemes(architecture: Architecture) -> dict[str, Scheme]:
    """The matrices that the config says are quantized, by name."""
    if not (found := published(architecture)):
        return {}
    config = architecture.quantization
    skipped = [pattern for name in SKIP_LISTS for pattern in config.get(name) or ()]
    skipped += [f"re:{pattern[2:]}" for pattern in config.get("dynamic") or () if pattern.startswith("-:")]
    skipped += [each.replace("language_model.", "") for each in skipped]  # as the text model alone names them
    patterns = [each[3:] if each.startswith("re:") else rf"(.*\.)?{_wildcards(each)}(\.|$)" for each in skipped]

    def is_quantized(name: str, matrix: MatrixShape) -> bool:
        if (matrix.is_outer and not config.get("lm_head")) or (found.scheme.encoding == FP4 and len(matrix.shape) < 3):
            return False
        return not any(re.match(pattern, name.removesuffix(".weight")) for pattern in patterns)

    return {name: found.scheme for name, matrix in matrices(architecture.model).items() if is_quantized(name, matrix)}


def _wildcards(pattern: str) -> str:
    return re.escape(pattern).replace(r"\*", "[^.]*")


class LazyMatrix:
    """A quantized matrix's tensors, as one lazy tensor."""

    dtype = torch.float32

    def __init__(self, key: str, layout: Layout, parts: Parts, config: Mapping[str, Any], transposed: bool) -> None:
        self._key, self._layout, self._parts, self._config, self._transposed = key, layout, parts, config, transposed
        self.weights_read = 0

    def __getitem__(self, index: Any) -> torch.Tensor:
        matrix = self._checked(lambda: self._layout.read(self._parts, self._config))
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
            # A byte for each weight lies as the model has it. The other layouts are all [width, depth].
            is_turned = key.removeprefix(prefix) in transposed and "" not in layout.parts
            gathered[key] = LazyMatrix(key, layout, parts, architecture.quantization, is_turned)
    if (scaled := next((key for key in left if key.endswith(".scales")), None)) and layouts.AWQ in found.layouts:
        raise _unread(f"AWQ's scaled activations ({scaled})")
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
