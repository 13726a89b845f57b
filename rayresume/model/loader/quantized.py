"""What a checkpoint's quantization config says: whether it can be read, how, and what each matrix will take."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers.quantizers import AutoHfQuantizer

from rayresume.errors import ModelError
from rayresume.kernels.quantized import BLOCK, FP4, FP8, INT4, Scheme
from rayresume.model.loader import quantized_layouts as layouts
from rayresume.model.loader.quantized_keys import KEYS, unknown_settings
from rayresume.model.loader.quantized_layouts import INTEGERS, Conventions, Layout, ZeroPoints
from rayresume.model.split.architecture import Architecture, quiet
from rayresume.model.split.matrices import MatrixShape, matrices
from rayresume.model.split.wrappers import paths_in_wrappers

Config = Mapping[str, Any]

SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore")
DENSE_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
SKIP = "-:"  # marks a pattern in `dynamic` whose modules are not quantized


class Published(NamedTuple):
    """How to read a quantized checkpoint: the layouts that its matrices may have, and what its config adds."""

    layouts: tuple[Layout, ...]
    conventions: Conventions


def published(architecture: Architecture) -> Published | None:
    """How to read the checkpoint. None if it is plain, or is left to a package that transformers knows."""
    config = architecture.quantization
    method = config.get("quant_method")
    if method not in KEYS:
        _require_transformers_reads(config)
        return None
    unknown = next(unknown_settings(config, KEYS[method]), None)
    if unknown is not None:
        raise unread(f"{method} and {unknown}")
    chosen = _layouts(config)
    if not chosen:
        return None
    variants = [config, *(config | override for override in _overrides(config))]
    conventions = Conventions(
        sizes=sorted({size for variant in variants for size in _stated_sizes(variant)}),
        zero_points=_zero_points(config),
        has_symmetric=any(variant.get("sym", True) for variant in variants),
        keeps_zeros=not config.get("sym", True),
        rounds_inputs=_rounds_inputs(config, chosen),
    )
    return Published(chosen, conventions)


def unread(scheme: str) -> ModelError:
    """The error for a quantization that can't be read."""
    return ModelError(
        f"The checkpoint is quantized with {scheme}, which can't be read. "
        "Use an FP8, W8A8, W4A16, AWQ, GPTQ or MXFP4 checkpoint, or the plain one with the quantization setting."
    )


def _require_transformers_reads(config: dict[str, Any]) -> None:
    """Refuse a method that transformers doesn't know. It would only warn, and load the codes as weights."""
    if not config:
        return
    method = config.get("quant_method")
    if method is None and not (config.get("load_in_4bit") or config.get("load_in_8bit")):
        raise unread("a scheme that has no quant_method, as MLX's has none")
    with quiet():
        if not AutoHfQuantizer.supports_quant_method(config):
            raise unread(repr(method))


def _layouts(config: Config) -> tuple[Layout, ...]:
    """The layouts that the config's matrices may have. There are none for a variant that is left to transformers."""
    match config["quant_method"]:
        case "mxfp4":
            return (layouts.MXFP4,)
        case "awq":
            form = "llm-awq" if config.get("backend") == "llm-awq" else _format(config, "gemm")
            if form != "gemm":
                raise unread(f"AWQ in the {form} layout")
            return (layouts.AWQ,)
        case "gptq":
            bits = {config.get("bits")}
            bits.update(override["bits"] for override in _overrides(config) if "bits" in override)
            is_plain = _format(config, "gptq") in ("gptq", "gptq_v2") and not config.get("is_marlin_format")
            return (layouts.GPTQ,) if is_plain and bits <= INTEGERS.keys() else ()
        case "compressed-tensors":
            _require_dense(config)
            return (layouts.PACKED, *layouts.BYTES)
    # The other methods are FP8. Only GPTQModel writes these two keys.
    if config.get("weight_scale_semantics") or config.get("weight_scale_method"):
        return (layouts.DIVIDED,)
    return layouts.BYTES


def _format(config: Config, default: str) -> str:
    """The checkpoint's format. Three keys can name it. They must agree, because readers differ in which they prefer."""
    named = {str(config[key]).lower() for key in ("checkpoint_format", "format", "version") if config.get(key)}
    if len(named) > 1:
        raise unread(f"a config that names the formats {' and '.join(sorted(named))}")
    return named.pop() if named else default


def _weight_groups(config: Config) -> list[Config]:
    """The groups in a compressed-tensors config that quantize weights."""
    groups = (config.get("config_groups") or {}).values()
    return [group for group in groups if group and group.get("weights")]


def _rounds_inputs(config: Config, chosen: tuple[Layout, ...]) -> bool:
    """Whether the checkpoint is W8A8. Its own scales for the inputs are not needed, as each token gets one."""
    if config["quant_method"] != "compressed-tensors":
        return chosen == layouts.BYTES
    for group in _weight_groups(config):
        weights = group["weights"]
        inputs = group.get("input_activations")
        is_alike = inputs and inputs.get("num_bits", 8) == 8 and inputs.get("type", "int") == weights.get("type", "int")
        if weights.get("num_bits", 8) == 8 and not is_alike:
            return False
    return True


def _require_dense(config: Config) -> None:
    for group in _weight_groups(config):
        form = group.get("format") or config.get("format")
        kind = f"{group['weights'].get('type', 'int')}{group['weights'].get('num_bits', 8)}"
        if form not in DENSE_FORMATS or kind not in ("int4", "int8", "float8"):
            raise unread(f"compressed-tensors' {form} {kind}")


def _overrides(config: Config) -> list[dict[str, Any]]:
    """The settings that `dynamic` gives to single modules."""
    rules = config.get("dynamic") or {}
    return [override or {} for pattern, override in rules.items() if not pattern.startswith(SKIP)]


def _stated_sizes(config: Config) -> list[tuple[int, int]]:
    """The rows and the inputs that share a scale, for each kind of matrix that the config describes."""
    descriptions = [group["weights"] for group in _weight_groups(config)] or [config]
    sizes = []
    for description in descriptions:
        block = description.get("weight_block_size") or description.get("block_structure")
        if not block:
            rows = 1
            inputs = description.get("group_size") or 0
        elif isinstance(block, str):  # Older configs say "128x128".
            rows, inputs = map(int, block.split("x"))
        else:
            rows, inputs = block
        sizes.append((rows, max(inputs, 0)))  # A group size of -1 means a whole row, which is 0 here.
    return sizes


def _zero_points(config: Config) -> ZeroPoints:
    if config["quant_method"] != "gptq" or _format(config, "gptq") == "gptq_v2":
        return ZeroPoints.AS_THEY_ARE
    meta = config.get("meta") or {}
    writers = f"{meta.get('quantizer')} {meta.get('packer')}"  # each is "name:version", or a list of those
    return ZeroPoints.WORDS_LESS_ONES if "gptqmodel:" in writers.lower() else ZeroPoints.EACH_LESS_ONE


def planned_schemes(architecture: Architecture) -> dict[str, Scheme]:
    """The matrices that the config says are quantized, by name. This is for planning: loading goes by the tensors."""
    if not published(architecture):
        return {}
    config = architecture.quantization
    skipped = _skipped(config)
    rules = _dynamic_rules(config)
    schemes = {}
    for name, matrix in matrices(architecture.model).items():
        path = name.removesuffix(".weight")
        if not _may_be_quantized(config, matrix) or any(pattern.match(path) for pattern in skipped):
            continue
        override = _override(rules, _stored_paths(architecture, path))
        if override is not None:
            schemes[name] = _scheme(config, override, architecture.dtype)
    return schemes


def _may_be_quantized(config: Config, matrix: MatrixShape) -> bool:
    if config["quant_method"] == "mxfp4":
        return len(matrix.shape) == 3  # Only stacks of experts are quantized.
    return not matrix.is_outer or bool(config.get("lm_head"))


def _skipped(config: Config) -> list[re.Pattern[str]]:
    """Patterns for the paths of the modules that the config leaves unquantized."""
    names: list[str] = []
    for key in SKIP_LISTS:
        names += config.get(key) or ()
    names += [name.replace("language_model.", "") for name in names]  # The text model alone has them without it.
    return [_compiled(_skip_pattern(name)) for name in names]


def _skip_pattern(name: str) -> str:
    """A name is a regular expression after "re:". Otherwise it is part of a path, and `*` stands for one name in it."""
    if name.startswith("re:"):
        return name.removeprefix("re:")
    escaped = re.escape(name).replace(r"\*", "[^.]*")
    return rf"(.*\.)?{escaped}(\.|$)"


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise unread(f"a config that has the pattern {pattern!r} ({error})") from None


class _Rule(NamedTuple):
    pattern: re.Pattern[str]
    override: Config | None  # None if the modules that match are not quantized


def _dynamic_rules(config: Config) -> list[_Rule]:
    """The rules in `dynamic`, in the order that GPTQModel tries them: first those that skip."""
    skipping = []
    changing = []
    dynamic = config.get("dynamic") or {}
    for pattern, override in dynamic.items():
        if pattern.startswith(SKIP):
            skipping.append(_Rule(_compiled(pattern.removeprefix(SKIP)), None))
        else:
            changing.append(_Rule(_compiled(pattern.removeprefix("+:")), override or {}))
    return skipping + changing


def _override(rules: Sequence[_Rule], paths: Sequence[str]) -> Config | None:
    """The settings of the first rule that matches one of a module's paths. None if that rule skips the module."""
    for rule in rules:
        if any(map(rule.pattern.match, paths)):
            return rule.override
    return {}


def _stored_paths(architecture: Architecture, path: str) -> list[str]:
    """What the tool that quantized it may have called this module. The first expert stands for a stack of them."""
    first_expert = path.replace(".experts.gate_up_proj", ".experts.0.gate_proj")
    first_expert = first_expert.replace(".experts.down_proj", ".experts.0.down_proj")
    is_text_part = architecture.config.model_type != architecture.model_type
    return paths_in_wrappers(first_expert) if is_text_part else [first_expert]


def _scheme(config: Config, override: Config, dtype: torch.dtype | None) -> Scheme:
    """The scheme that a matrix will have once it is loaded."""
    own = {**config, **override}
    _, group = _stated_sizes(own)[0]
    match config["quant_method"]:
        case "mxfp4":
            return Scheme(FP4, BLOCK, half_scales=True)
        case "awq":
            return Scheme(INT4, group, has_zeros=True)
        case "gptq":
            is_symmetric = config.get("sym", True) and own.get("sym", True)
            return Scheme(INTEGERS[own["bits"]], group, has_zeros=not is_symmetric)
        case "compressed-tensors":
            return _compressed_scheme(config, group, dtype)
    return Scheme(FP8, group)


def _compressed_scheme(config: Config, group: int, dtype: torch.dtype | None) -> Scheme:
    groups = _weight_groups(config)
    weights = groups[0]["weights"] if groups else {}
    bits = 8 if config.get("format") == "int-quantized" else weights.get("num_bits", 8)  # that format packs nothing
    encoding = FP8 if weights.get("type") == "float" else INTEGERS[bits]
    return Scheme(encoding, group, half_scales=dtype == torch.bfloat16, has_zeros=not weights.get("symmetric", True))
