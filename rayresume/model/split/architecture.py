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

QUANTIZATION_FIELDS = ("quantization_config", "compression_config")  # the second is compressed-tensors' old name
TOWERS = re.compile("vision|visual|image|audio")


@dataclass(frozen=True)
class Architecture:
    config: Any  # as `model.config`: of the text part alone, where that has a class of its own
    model: Any  # with no weights; for its class, sizes and attributes, not to be run
    model_type: str  # the checkpoint's
    dtype: torch.dtype | None  # the checkpoint's
    decoder: LayerStack
    encoder: LayerStack | None = None
    prefix_type: int | None = None  # of the tokens of a prompt that attends to itself both ways

    @property
    def quantization(self) -> dict[str, Any]:
        configs = (self.config, self.config.get_text_config(decoder=True))
        found = (getattr(each, name, None) for each in configs for name in QUANTIZATION_FIELDS)
        return dict(next(filter(None, found), {}))

    @property
    def gpu_dtype(self) -> torch.dtype:
        return self.dtype if self.dtype in (torch.float32, torch.float16) else torch.bfloat16

    @property
    def encoder_layers(self) -> int:
        return self.encoder.size if self.encoder else 0

    @property
    def size(self) -> int:
        return self.encoder_layers + self.decoder.size

    @property
    def cuts(self) -> tuple[int, ...]:
        decoder = (self.encoder_layers + cut for cut in self.decoder.cuts)
        return (*(self.encoder.cuts if self.encoder else ()), *decoder)

    def divide(self, layers: range) -> list[tuple[LayerStack, range]]:
        """Each stack, the encoder's first, with its share of `layers` in its own numbering."""
        shares, offset = [], 0
        for stack in filter(None, (self.encoder, self.decoder)):
            shares.append((stack, range(stack.size)[max(layers.start - offset, 0) : max(layers.stop - offset, 0)]))
            offset += stack.size
        return shares


@contextmanager
def quiet() -> Iterator[None]:
    """transformers reports the weights that a stage leaves out, and draws progress bars."""
    library = transformers.utils.logging
    level, bars = library.get_verbosity(), library.is_progress_bar_enabled()
    library.set_verbosity(logging.ERROR)
    library.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        library.set_verbosity(level)
        if bars:
            library.enable_progress_bar()


def build(config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
    """The stock model for a config, with random weights."""
    remote = getattr(config, "auto_map", None) or {} if trust_remote_code else {}
    names = ["AutoModelForSeq2SeqLM"] * config.is_encoder_decoder + ["AutoModelForCausalLM"]
    mappings = {
        "AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    }
    # The decoder of a checkpoint that also has an encoder would load alone, and talk nonsense.
    for name in names[:1] if config.is_encoder_decoder else [*names, "AutoModelForImageTextToText"]:
        if name in remote or type(config) in mappings[name]:
            auto = getattr(transformers, name)
            config = copy.deepcopy(config)
            return auto.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32, **options).eval()
    raise ModelError(f"The architecture {config.model_type!r} does not generate text from text.")


def trace_architecture(config: Any, trust_remote_code: bool = False) -> Architecture:
    try:
        with quiet():
            with torch.device("meta"):
                model = build(config, trust_remote_code)
            dtype = config.dtype or config.get_text_config().dtype
            decoder, encoder = _trace_stacks(model)
            marked = None if encoder else prefix_type(model, decoder)
            return Architecture(model.config, model, config.model_type, dtype, decoder, encoder, marked)
    except ModelError:
        raise
    except Exception as error:  # from the model's own code, so of any kind
        raise ModelError(f"The architecture {config.model_type!r} can't be split: {error!r:.300}") from error


def _trace_stacks(model: Any) -> tuple[LayerStack, LayerStack | None]:
    config, ids = model.config, torch.full((1, LENGTH), 3)
    paths = [_layers_of(model, model.get_decoder())]
    if config.is_encoder_decoder:
        paths.append(_layers_of(model, model.get_encoder()))
    fill_with_dummies(model, 1.0, torch.float32, "cpu", but=[model.get_submodule(path) for path in paths])
    if not config.is_encoder_decoder:
        decoder = trace(model, paths[0], lambda: model(input_ids=ids, use_cache=False).logits)
        cuts = tuple(cut for cut in decoder.cuts if cut not in _shared_across(config.get_text_config(decoder=True)))
        return replace(decoder, cuts=cuts), None
    encoder = trace(model, paths[1], lambda: model.get_encoder()(input_ids=ids).last_hidden_state)
    encoded = BaseModelOutput(torch.ones(1, LENGTH, encoder.shape[-1]))
    decoder = trace(model, paths[0], lambda: model(decoder_input_ids=ids, encoder_outputs=encoded).logits)
    return decoder, encoder


def _layers_of(model: nn.Module, part: nn.Module) -> str:
    """The path of the list that has the most parameters in `part`, or else in the model."""
    lists = {each: name for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    lists = {each: name for each, name in lists.items() if not TOWERS.search(name)}
    inside = [module for module in part.modules() if module in lists] or list(lists)
    return lists[max(inside, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))]


def _shared_across(config: Any) -> set[int]:
    """The cuts between a layer and the one whose keys or index it borrows, which no trace shows."""
    fields: Mapping[str, Any] = vars(config)
    sources = dict(enumerate(fields.get("kv_source_layers") or ()))
    if shared := fields.get("num_kv_shared_layers"):
        kinds = config.layer_types
        last = {kind: index for index, kind in enumerate(kinds[:-shared])}
        sources |= {index: last.get(kinds[index], 0) for index in range(len(kinds))[-shared:]}
    sources |= {index: index - 1 for index, kind in enumerate(fields.get("indexer_types") or ()) if kind == "shared"}
    return {cut for index, source in sources.items() for cut in range(source + 1, index + 1)}
