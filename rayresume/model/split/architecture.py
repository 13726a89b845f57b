"""Which class runs a checkpoint, where its layers are, and where it can be cut."""

import copy
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from rayresume.errors import ModelError
from rayresume.model.split.pruning import fill_with_dummies
from rayresume.model.split.token_types import prefix_type
from rayresume.model.split.tracing import LENGTH, LayerStack, trace

QUANTIZATION_FIELDS = ("quantization_config", "compression_config")  # The second is compressed-tensors' old name.
TOWERS = re.compile("vision|visual|image|audio")  # in the names of the parts that text does not pass through


@dataclass(frozen=True)
class Architecture:
    """What tracing a model showed. Layers are numbered through both stacks, with the encoder's first."""

    config: Any  # This is `model.config`. It covers the text part alone, if that part has a class of its own.
    model: Any  # It has no weights and can't be run. It is kept for its class, sizes and attributes.
    model_type: str  # as the checkpoint gives it
    dtype: torch.dtype | None  # as the checkpoint gives it
    decoder: LayerStack
    encoder: LayerStack | None = None
    prefix_type: int | None = None  # In a prefix-LM, the tokens of this type attend to each other in both directions.

    @property
    def quantization(self) -> dict[str, Any]:
        """The checkpoint's quantization config, which is empty if it is not quantized."""
        for config in (self.config, self.config.get_text_config(decoder=True)):
            for name in QUANTIZATION_FIELDS:
                quantization = getattr(config, name, None)
                if quantization:
                    return dict(quantization)
        return {}

    @property
    def gpu_dtype(self) -> torch.dtype:
        return self.dtype if self.dtype in (torch.float32, torch.float16) else torch.bfloat16

    @property
    def encoder_layers(self) -> int:
        return self.encoder.size if self.encoder else 0

    @property
    def size(self) -> int:
        """The number of layers in all."""
        return self.encoder_layers + self.decoder.size

    @property
    def cuts(self) -> tuple[int, ...]:
        """The layers at which a stage may begin."""
        encoder_cuts = self.encoder.cuts if self.encoder else ()
        decoder_cuts = tuple(self.encoder_layers + cut for cut in self.decoder.cuts)
        return encoder_cuts + decoder_cuts

    def divide(self, layers: range) -> list[tuple[LayerStack, range]]:
        """Each stack, the encoder's first, with its share of `layers` in its own numbering. A share may be empty."""
        stacks = [self.encoder, self.decoder] if self.encoder else [self.decoder]
        shares = []
        offset = 0
        for stack in stacks:
            start = max(layers.start - offset, 0)
            stop = max(layers.stop - offset, 0)
            shares.append((stack, range(stack.size)[start:stop]))
            offset += stack.size
        return shares


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers, which would report the weights that a stage leaves out, and draw progress bars."""
    library = transformers.utils.logging
    level = library.get_verbosity()
    had_progress_bars = library.is_progress_bar_enabled()
    library.set_verbosity(logging.ERROR)
    library.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        library.set_verbosity(level)
        if had_progress_bars:
            library.enable_progress_bar()


def build(config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
    """The stock model for a config, with random weights."""
    remote_classes: Mapping[str, Any] = {}
    if trust_remote_code:
        remote_classes = getattr(config, "auto_map", None) or {}
    if config.is_encoder_decoder:
        # No other class is tried. As a causal model, the decoder would load without its encoder, and talk nonsense.
        candidates = {"AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING}
    else:
        candidates = {
            "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        }
    for name, config_classes in candidates.items():
        if name in remote_classes or type(config) in config_classes:
            auto = getattr(transformers, name)
            config = copy.deepcopy(config)
            return auto.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32, **options).eval()
    raise ModelError(f"The architecture {config.model_type!r} does not generate text from text.")


def trace_architecture(config: Any, trust_remote_code: bool = False) -> Architecture:
    """Build the model with no weights, and trace its layers."""
    try:
        with quiet():
            with torch.device("meta"):
                model = build(config, trust_remote_code)
            dtype = config.dtype or config.get_text_config().dtype
            decoder, encoder = _trace_stacks(model)
            return Architecture(
                config=model.config,
                model=model,
                model_type=config.model_type,
                dtype=dtype,
                decoder=decoder,
                encoder=encoder,
                prefix_type=None if encoder else prefix_type(model, decoder),
            )
    except ModelError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        raise ModelError(f"The architecture {config.model_type!r} can't be split: {error!r:.300}") from error


def _trace_stacks(model: Any) -> tuple[LayerStack, LayerStack | None]:
    """The decoder's stack, and the encoder's if there is one."""
    ids = torch.full((1, LENGTH), 3)
    decoder_path = _layers_of(model, model.get_decoder())
    if not model.config.is_encoder_decoder:
        _fill_around(model, [decoder_path])
        decoder = trace(model, decoder_path, lambda: model(input_ids=ids, use_cache=False).logits)
        forbidden = _cuts_across_sharing(model.config.get_text_config(decoder=True))
        cuts = tuple(cut for cut in decoder.cuts if cut not in forbidden)
        return replace(decoder, cuts=cuts), None

    encoder_path = _layers_of(model, model.get_encoder())
    _fill_around(model, [decoder_path, encoder_path])
    encoder = trace(model, encoder_path, lambda: model.get_encoder()(input_ids=ids).last_hidden_state)
    encoded = BaseModelOutput(torch.ones(1, LENGTH, encoder.shape[-1]))
    decoder = trace(model, decoder_path, lambda: model(decoder_input_ids=ids, encoder_outputs=encoded).logits)
    return decoder, encoder


def _fill_around(model: nn.Module, paths: list[str]) -> None:
    """Give placeholder weights to everything but the layers at `paths`, which a trace does not run."""
    fill_with_dummies(model, 1.0, torch.float32, "cpu", but=[model.get_submodule(path) for path in paths])


def _layers_of(model: nn.Module, part: nn.Module) -> str:
    """The path of the `ModuleList` with the most parameters in `part`, or in the whole model if `part` has none."""
    paths = {
        module: path
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and not TOWERS.search(path)
    }
    in_part = [module for module in part.modules() if module in paths]
    largest = max(in_part or paths, key=_count_parameters)
    return paths[largest]


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _cuts_across_sharing(config: Any) -> set[int]:
    """The cuts that would part a layer from an earlier one whose keys or sparse-attention index it uses.

    A trace can't show these, as it does not run the layers. So they are read from the config.
    """
    fields: Mapping[str, Any] = vars(config)
    sources = dict(enumerate(fields.get("kv_source_layers") or ()))  # from a layer to the layer that it borrows from

    # Each of the last layers borrows from the last layer of the same kind that has keys of its own.
    shared_count = fields.get("num_kv_shared_layers")
    if shared_count:
        kinds = config.layer_types
        last_of_kind = {kind: index for index, kind in enumerate(kinds[:-shared_count])}
        for index in range(len(kinds))[-shared_count:]:
            sources[index] = last_of_kind.get(kinds[index], 0)

    indexer_types = fields.get("indexer_types") or ()
    for index, kind in enumerate(indexer_types):
        if kind == "shared":
            sources[index] = index - 1

    cuts: set[int] = set()
    for index, source in sources.items():
        cuts.update(range(source + 1, index + 1))
    return cuts
