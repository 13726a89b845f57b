"""Whether a model can be run, on which runner, and how large it is. All from its config alone."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rayresume.core.planning.shape import ModelShape, Packed
from rayresume.errors import ModelError
from rayresume.model.loader.medusa import MedusaSource, open_medusa
from rayresume.model.loader.mtp import count_mtp_layers
from rayresume.model.loader.quantized import planned_schemes, published
from rayresume.model.loader.quantizing import schemes_on_load
from rayresume.model.loader.source import ModelSource
from rayresume.model.split.architecture import Architecture, trace_architecture
from rayresume.model.split.parallel_plan import require_divisible
from rayresume.model.split.shape import shape_of
from rayresume.model.verify.comparison import check_tiny_copy
from rayresume.model.verify.support import Support, table
from rayresume.worker.assembly import assemble
from rayresume.worker.spec_decode.speculators import MTP, needs_embedding

_inspected: dict[tuple[str, bool], tuple[Architecture, Support]] = {}


def inspect_model(source: ModelSource, ranks: int = 1) -> tuple[Architecture, Support]:
    """Raises ModelError for a model that isn't known to give right answers."""
    key = source.digest, source.trust_remote_code
    if key not in _inspected:
        _inspected[key] = _inspect(source)
    architecture, support = _inspected[key]
    if ranks > 1:
        require_divisible(architecture, ranks)
        if not support.parallel:
            raise ModelError(
                f"The tensor-parallel plan for {architecture.model_type!r} is not known to give right answers."
            )
    return architecture, support


def _inspect(source: ModelSource) -> tuple[Architecture, Support]:
    config = source.config()
    text = vars(config.get_text_config(decoder=True))
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") in (True, "all"):
        raise ModelError(f"{source.name} attends to later positions too, so it can't be run a token at a time.")
    remote = source.trust_remote_code and getattr(config, "auto_map", None)
    support = None if remote else table().get((config.model_type, config.is_encoder_decoder))
    support = support or check_tiny_copy(config, assemble, source.trust_remote_code)
    if not (support.paged or support.general):
        raise ModelError(f"{source.name} has the unsupported architecture {config.model_type!r}: {support.reason}")
    architecture = trace_architecture(config, source.trust_remote_code)
    published(architecture)  # refuses a scheme that can't be read
    return architecture, support


def describe(
    source: ModelSource,
    tensor_parallel: int = 1,
    quantization: str | None = None,
    speculator: MedusaSource | str | None = None,
) -> ModelShape:
    architecture, support = inspect_model(source, tensor_parallel)
    schemes = schemes_on_load(architecture, quantization, tensor_parallel) or planned_schemes(architecture)
    shape = shape_of(architecture, support.splits, support.paged, schemes)
    if speculator is None:
        return shape
    # The speculator's weights and cache are counted as part of the last layer.
    *others, last = shape.layers
    if isinstance(speculator, MedusaSource):
        last = replace(last, parameters=last.parameters + tensor_parallel * speculator.parameters)
    else:  # a prediction layer is like the last layer, and every rank has all of it
        copies = 1 + count_mtp_layers(architecture) * tensor_parallel
        packed = last.packed
        if not quantization:  # a published checkpoint's prediction layers are quantized too
            packed = Packed._make(copies * size for size in packed)
        last = replace(last, parameters=copies * last.parameters, kv_values=copies * last.kv_values, packed=packed)
    if needs_embedding(speculator) and not shape.tied:
        last = replace(last, parameters=last.parameters + shape.embedding_parameters)
    return replace(shape, layers=(*others, last), has_speculator=True)


def open_speculator(
    source: ModelSource, location: str | os.PathLike[str] | None, storage_options: Mapping[str, Any] | None = None
) -> MedusaSource | str | None:
    """Check the setting `speculator` against the model, and pin any files that it names."""
    if location is None:
        return None
    architecture, _ = inspect_model(source)
    shape = describe(source)
    if shape.recurrent:
        raise ModelError(f"{source.name} can't use a speculator: its recurrent state can't take back a wrong draft.")
    if location != MTP:
        width = architecture.model.get_output_embeddings().weight.shape[-1]
        return open_medusa(location, width, shape.vocab_size, storage_options)
    if not count_mtp_layers(architecture):
        raise ModelError(f"{source.name} has no multi-token prediction layers that transformers knows of.")
    if not shape.paged:
        raise ModelError(f"Prediction layers need paged attention, which {source.name} can't use.")
    try:
        architecture.config.get_mtp_config()
    except ValueError as error:
        raise ModelError(f"The config of {source.name} doesn't describe its prediction layers: {error}.") from None
    return MTP
