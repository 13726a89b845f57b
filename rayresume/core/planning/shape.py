"""A model's sizes. They are known from its config alone, so no weights have to be loaded."""

from dataclasses import dataclass
from typing import NamedTuple

from rayresume.errors import UsageError


class Packed(NamedTuple):
    """The quantized part of some parameters: how many they are, and their size."""

    parameters: int = 0
    bytes: int = 0


UNPACKED = Packed()


@dataclass(frozen=True)
class LayerShape:
    """The sizes of one layer."""

    parameters: int
    active_parameters: int  # those that one token uses. In a mixture of experts, that is not all of them.
    kv_values: int  # the numbers that it caches for each position
    state_values: int = 0  # the numbers of recurrent state that it keeps for each sequence
    packed: Packed = UNPACKED
    repeated_kv_values: int = 0  # those of `kv_values` that are in both a key and its value. A GPU keeps them once.


@dataclass(frozen=True)
class ModelShape:
    """All that the driver knows about a model in order to split it, size it and admit requests for it."""

    model_type: str
    layers: tuple[LayerShape, ...]  # an encoder's layers come before the decoder's
    embedding_parameters: int
    head_parameters: int
    tied: bool  # the embedding and the head share their weights, so a stage that has both holds them once
    boundary_values: int  # the numbers that cross a boundary for each position
    vocab_size: int
    max_length: int
    dtype: str  # the type of the checkpoint's weights
    parameter_bytes: float  # the size in the checkpoint of a parameter that is not packed
    encoder_layers: int = 0
    cuts: tuple[int, ...] | None = None  # the layers at which a stage may start. None allows every layer.
    scaled_length: int = 0  # the length that its rotary scaling is made for, which may be more than `max_length`
    rope_lengths: tuple[int, int] = (0, 0)  # between these lengths, its rotary frequencies depend on the prompt's
    rope_switch: int | None = None  # past this length, its `generate` drops the cache and runs everything again
    paged: bool = True  # if False, each sequence has one of transformers' own caches in place of blocks
    prefix_type: int | None = None  # in a prefix-LM, the token type of the part that attends in both directions
    embedded_types: int = 0  # in any other model, the number of token types that have an embedding
    packed_embedding: Packed = UNPACKED
    packed_head: Packed = UNPACKED
    has_speculator: bool = False  # if so, its sizes are included in those of the last layer

    @property
    def recurrent(self) -> bool:
        return any(layer.state_values for layer in self.layers)

    def rope_length(self, prompt_length: int) -> int:
        """A prompt's length, clamped to `rope_lengths`. Prompts with the same value get the same rotary frequencies."""
        shortest, longest = self.rope_lengths
        return min(max(prompt_length, shortest), longest)

    def length_limit(self, asked: int | None) -> int:
        """Check the setting `max_model_len`, and return the limit that applies."""
        longest = max(self.max_length, self.scaled_length)
        if asked and asked > longest:
            raise UsageError(f"max_model_len={asked} is more than the model's {longest}.")
        return asked or self.max_length

    def boundary(self, layer: int) -> str:
        """The name of the boundary that enters `layer`."""
        if layer < self.encoder_layers:
            return f"encoder-{layer:03d}"
        return f"decoder-{layer - self.encoder_layers:03d}"
