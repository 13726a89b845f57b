"""A model's sizes, known from its config alone."""

from dataclasses import dataclass
from typing import NamedTuple

from rayresume.errors import UsageError


class Packed(NamedTuple):
    """Those of some parameters that are quantized."""

    parameters: int = 0
    bytes: int = 0


UNPACKED = Packed()


@dataclass(frozen=True)
class LayerShape:
    parameters: int
    active_parameters: int  # used for one token: fewer than all in a mixture of experts
    kv_values: int  # cached for each position
    state_values: int = 0  # cached for each sequence
    packed: Packed = UNPACKED


@dataclass(frozen=True)
class ModelShape:
    model_type: str
    layers: tuple[LayerShape, ...]  # an encoder's, then the decoder's
    embedding_parameters: int
    head_parameters: int
    tied: bool  # one stage that holds both the embedding and the head holds them once
    boundary_values: int  # cross a boundary for each position
    vocab_size: int
    max_length: int
    dtype: str  # the checkpoint's
    parameter_bytes: float  # in the checkpoint, of those that are not packed
    encoder_layers: int = 0
    cuts: tuple[int, ...] | None = None  # the layers that a stage may start at, if not all
    scaled_length: int = 0  # what its rotary scaling is made for, which may be more than `max_length`
    rope_lengths: tuple[int, int] = (0, 0)  # between these, its rotary frequencies follow the prompt's length
    rope_switch: int | None = None  # past this length, its `generate` drops the cache and runs everything again
    paged: bool = True  # or each sequence has a cache of transformers' own
    prefix_type: int | None = None  # a prefix-LM's token type for the part that attends to itself both ways
    embedded_types: int = 0  # how many token types another model has embeddings for
    packed_embedding: Packed = UNPACKED
    packed_head: Packed = UNPACKED
    has_speculator: bool = False  # whose sizes are then in the last layer's

    @property
    def recurrent(self) -> bool:
        return any(layer.state_values for layer in self.layers)

    def rope_length(self, prompt_length: int) -> int:
        """Equal for prompts whose positions get the same rotary frequencies."""
        return min(max(prompt_length, self.rope_lengths[0]), self.rope_lengths[1])

    def length_limit(self, asked: int | None) -> int:
        """The setting `max_model_len`, checked."""
        if asked and asked > (longest := max(self.max_length, self.scaled_length)):
            raise UsageError(f"max_model_len={asked} is more than the model's {longest}.")
        return asked or self.max_length

    def boundary(self, layer: int) -> str:
        """The name of the boundary that enters `layer`."""
        if layer < self.encoder_layers:
            return f"encoder-{layer:03d}"
        return f"decoder-{layer - self.encoder_layers:03d}"
