"""How much memory a model's stages take, and how many stages it needs.

This is the arithmetic behind both `rayresume plan` and `stages="auto"`.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rayresume.core.planning.partition import partition, possible_cuts
from rayresume.core.planning.shape import ModelShape, Packed
from rayresume.errors import UsageError

GIB = 1 << 30
USABLE = 0.95  # the share of a GPU's memory that we count on
RESERVE = 2 * GIB  # the part of that which goes to the CUDA context, activations and scratch space
BATCH_POSITIONS = 1 << 16  # with a smaller KV cache than this, batches are too small to keep a GPU busy
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
NO_FP8_CACHE = 'kv_cache_dtype="fp8" needs paged attention, which this model does not use. Leave the setting out.'

# For each of Ray's accelerator types: the GiB that CUDA reports for the smallest and the largest card of that name.
GPU_GIB = {
    "T4": (14.5, 16),
    "V100": (15.7, 32),
    "L4": (22, 24),
    "A10G": (22, 24),
    "A10": (22, 24),
    "L40S": (44.3, 48),
    "A100": (39.4, 80),
    "A100-40G": (39.4, 40),
    "A100-80G": (79.1, 80),
    "H100": (79.1, 94),
    "H200": (139.7, 141),
    "B200": (178, 192),
    "RTX-PRO-6000": (94.9, 96),
}


class Gpus(NamedTuple):
    """The GPUs that stages may land on."""

    smallest: float  # the memory of the smallest card, in bytes
    largest: float
    most: int | None = None  # how many there can be. None means as many as it takes.

    @classmethod
    def named(cls, name: str) -> "Gpus | None":
        """The cards of one of Ray's accelerator types, or None if their size is not known."""
        sizes = GPU_GIB.get(name.upper())
        if sizes is None:
            return None
        smallest, largest = sizes
        return cls(smallest=smallest * GIB, largest=largest * GIB)


@dataclass(frozen=True)
class Sizing:
    """A model as a pipeline would hold it. All sizes are in bytes, for one worker of a stage."""

    shape: ModelShape
    max_model_len: int
    dtype: str = "auto"
    share: float = 1  # the share of a GPU that one worker gets. It is 0 on CPUs.
    ranks: int = 1  # the tensor-parallel workers of one stage
    max_sequences: int = 256
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        if self.kv_cache_dtype != "auto" and not self.shape.paged:
            raise UsageError(NO_FP8_CACHE)

    # Sizes

    @property
    def arithmetic(self) -> str:
        """The type that the stages compute in."""
        if self.dtype != "auto":
            return self.dtype
        if self.share and self.shape.dtype in ITEM_BYTES:
            return self.shape.dtype
        return "float32"

    @property
    def _uses_cpu_kernels(self) -> bool:
        """They keep 16-bit weights as they are, and pass float32 from layer to layer."""
        return not self.share and self.ranks == 1 and self.arithmetic != "float16"

    @property
    def boundary_bytes(self) -> int:
        """The size of one position's hidden states at a boundary."""
        return self.shape.boundary_values * ITEM_BYTES["float32" if self._uses_cpu_kernels else self.arithmetic]

    def weight_bytes(self, layers: range) -> int:
        """The size of a stage's weights. Its ranks divide the layers, but each has a whole embedding and head."""
        shape = self.shape
        parameter_bytes = self._parameter_bytes()
        layer_shapes = [shape.layers[index] for index in layers]
        layer_bytes = sum(_size(layer.parameters, layer.packed, parameter_bytes) for layer in layer_shapes)

        outer_parameter_bytes = max(parameter_bytes, 2)  # other packages don't quantize the embedding or the head
        embedding_bytes = 0.0
        if layers.start == 0:
            embedding_bytes = _size(shape.embedding_parameters, shape.packed_embedding, outer_parameter_bytes)
        head_bytes = 0.0
        if layers.stop == len(shape.layers):
            head_bytes = _size(shape.head_parameters, shape.packed_head, outer_parameter_bytes)
        outer_bytes = max(head_bytes, embedding_bytes) if shape.tied else head_bytes + embedding_bytes
        return round(layer_bytes / self.ranks + outer_bytes)

    def _parameter_bytes(self) -> float:
        """The size in memory of one parameter that is not packed."""
        arithmetic_bytes = ITEM_BYTES[self.arithmetic]
        is_quantized_by_another_package = self.shape.parameter_bytes < 2
        if is_quantized_by_another_package or self._uses_cpu_kernels:
            return min(arithmetic_bytes, self.shape.parameter_bytes)
        return arithmetic_bytes

    def kv_bytes(self, layers: range) -> int:
        """The size of one position's KV cache."""
        layer_shapes = [self.shape.layers[index] for index in layers]
        values = sum(layer.kv_values for layer in layer_shapes)
        if self.share and self.shape.paged:
            values -= sum(layer.repeated_kv_values for layer in layer_shapes)
        return values * self._kv_value_bytes() // self.ranks

    def _kv_value_bytes(self) -> int:
        if self.kv_cache_dtype == "fp8":
            return 1
        if self._uses_cpu_kernels and not self.shape.paged:  # The model's own cache keeps what its layers pass.
            return ITEM_BYTES["float32"]
        return ITEM_BYTES[self.arithmetic]

    def sequence_bytes(self, layers: range, length: int) -> int:
        """The size of one sequence's KV cache and recurrent state. State is kept in float32."""
        state_values = sum(self.shape.layers[index].state_values for index in layers)
        state_bytes = state_values * ITEM_BYTES["float32"] // self.ranks
        return length * self.kv_bytes(layers) + state_bytes

    def activation_bytes(self, layers: range) -> int:
        """Roughly what one position takes during a step: the outputs of one layer's matrices, and any logits."""
        shape = self.shape
        widest = max(shape.layers[index].active_parameters for index in layers)
        values = max(widest // shape.boundary_values // self.ranks, shape.boundary_values)
        if layers.stop == len(shape.layers):
            values += shape.vocab_size
        return values * ITEM_BYTES[self.arithmetic]

    def _room_bytes(self, gpu_bytes: float) -> float:
        """The memory that one worker has on such a GPU, for its weights and caches."""
        return (gpu_bytes * USABLE - RESERVE) * self.share

    def spare_bytes(self, layers: range, gpu_bytes: float) -> int:
        """The memory that is left for caches. It is negative if the stage's weights don't fit."""
        return round(self._room_bytes(gpu_bytes) - self.weight_bytes(layers))

    # Splits

    def _fits(self, split: Sequence[range], gpu_bytes: float) -> bool:
        """Whether every stage's weights fit."""
        return all(self.spare_bytes(layers, gpu_bytes) > 0 for layers in split)

    def is_roomy(self, split: Sequence[range], gpu_bytes: float) -> bool:
        """Whether every stage also has enough cache for the longest sequence, and for a batch of a fair size."""
        positions_wanted = max(self.max_model_len, BATCH_POSITIONS)
        positions = min(positions_wanted, self.max_sequences * self.max_model_len)  # more could never be used
        return all(self.spare_bytes(layers, gpu_bytes) >= positions * self.kv_bytes(layers) for layers in split)

    def split(self, stages: int | Sequence[int] | Literal["auto"], gpus: Gpus | None) -> list[range]:
        """Each stage's layers. "auto" takes the fewest stages that are roomy. Raises UsageError if they can't fit."""
        if gpus is None or not self.share:
            return partition(self.shape, 1 if stages == "auto" else stages)
        split = self._fewest_roomy(gpus) if stages == "auto" else partition(self.shape, stages)
        if not self._fits(split, gpus.largest):
            raise UsageError(self._refusal(split, gpus))
        return split

    def splits(
        self, stages: int | Sequence[int] | Literal["auto"], min_stages: int | None, gpus: Gpus | None
    ) -> list[list[range]]:
        """The splits that a pipeline may use, shortest first. It wants the last, and makes do with the others."""
        full = self.split(stages, gpus)
        if min_stages is not None:
            shortest = self.split(min_stages, gpus)
            full = max(full, shortest, key=len)
        elif stages == "auto" and gpus and self.share:
            shortest = self._fewest(lambda split: self._fits(split, gpus.smallest), max_stages=len(full))
        else:
            shortest = full
        shorter = [partition(self.shape, count) for count in range(len(shortest), len(full))]
        return [*shorter, full]

    def _fewest(self, is_good: Callable[[list[range]], bool], max_stages: float = math.inf) -> list[range]:
        """The good split that has the fewest stages. If none is good, this returns the one that has the most."""
        max_count = int(min(max_stages, len(possible_cuts(self.shape)) + 1))
        # If a split is good, so is one into more stages. A binary search therefore finds how many counts are too low.
        lower_counts = range(1, max_count)
        num_too_low = bisect_left(lower_counts, True, key=lambda count: is_good(partition(self.shape, count)))
        return partition(self.shape, num_too_low + 1)

    def _fewest_roomy(self, gpus: Gpus) -> list[range]:
        max_stages = math.inf
        if gpus.most is not None:
            workers_on_a_gpu = math.floor(1 / self.share + 1e-9)  # the small term makes up for rounding
            max_stages = gpus.most * workers_on_a_gpu // self.ranks
        return self._fewest(lambda split: self.is_roomy(split, gpus.smallest), max_stages)

    # Refusals

    def _refusal(self, split: list[range], gpus: Gpus) -> str:
        """The message for a split that does not fit."""
        heaviest = max(map(self.weight_bytes, split))
        room = max(0, self._room_bytes(gpus.largest))
        stages = "1 stage" if len(split) == 1 else f"{len(split)} stages"
        return (
            f"The model does not fit: in {stages}, one worker has {heaviest / GIB:.1f} GiB of weights, "
            f"and its GPU has room for {room / GIB:.1f} GiB. {self._cure(gpus)}"
        )

    def _cure(self, gpus: Gpus) -> str:
        split = self._fewest(lambda split: self._fits(split, gpus.smallest))
        if not self._fits(split, gpus.smallest):
            return "No split fits: use larger GPUs or tensor_parallel."
        num_gpus = math.ceil(len(split) * self.ranks * self.share)
        need = f"It needs at least {len(split)} stages, on {num_gpus} such GPUs"
        if gpus.most is None:
            return f"{need}."
        return f"{need}, and there can be {gpus.most}."

    def check_hosts(self, split: Sequence[range], memories: Sequence[float]) -> None:
        """Refuse a split on CPUs if its weights alone are more than the machines, with these `memories`, can hold."""
        stage_bytes = [self.weight_bytes(layers) * self.ranks for layers in split]
        _check_memory("its weights are", need=sum(stage_bytes), room=sum(memories))
        _check_memory("one stage's weights are", need=max(stage_bytes), room=max(memories))


def _size(parameters: int, packed: Packed, parameter_bytes: float) -> float:
    """The size of some parameters, of which `packed` are quantized. Each of the others takes `parameter_bytes`."""
    return (parameters - packed.parameters) * parameter_bytes + packed.bytes


def _check_memory(what: str, need: float, room: float) -> None:
    if need > room:
        raise UsageError(
            f"The model does not fit: {what} {need / GIB:.1f} GiB, for {room / GIB:.1f} GiB of memory. "
            "`rayresume plan` shows what it needs."
        )
