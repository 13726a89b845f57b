"""What a model's stages take, and how many it needs. The arithmetic of both `plan` and `stages="auto"`."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rayresume.core.planning.partition import partition
from rayresume.core.planning.shape import ModelShape, Packed
from rayresume.errors import UsageError

GIB = 1 << 30
USABLE, RESERVE = 0.95, 2 * GIB  # of a GPU; and what its context, activations and scratch take of that
BATCH_POSITIONS = 1 << 16  # of KV cache, below which batches are too small to keep a GPU busy
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

# By Ray's accelerator type: the GiB that CUDA reports, for the smallest and the largest card of that name.
GPU_GIB = {
    **{"T4": (14.5, 16), "V100": (15.7, 32), "L4": (22, 24), "A10G": (22, 24), "A10": (22, 24), "L40S": (44.3, 48)},
    **{"A100": (39.4, 80), "A100-40G": (39.4, 40), "A100-80G": (79.1, 80), "H100": (79.1, 94), "H200": (139.7, 141)},
    **{"B200": (178, 192), "RTX-PRO-6000": (94.9, 96)},
}


class Gpus(NamedTuple):
    """The GPUs that stages may land on."""

    smallest: float  # bytes
    largest: float
    most: int | None = None  # None: as many as it takes

    @classmethod
    def named(cls, name: str) -> "Gpus | None":
        sizes = GPU_GIB.get(name.upper())
        return cls(sizes[0] * GIB, sizes[1] * GIB) if sizes else None


@dataclass(frozen=True)
class Sizing:
    """A model as a pipeline would hold it. Sizes are in bytes, for one worker of a stage."""

    shape: ModelShape
    max_model_len: int
    dtype: str = "auto"
    share: float = 1  # a worker's, of a GPU; 0 on CPUs
    ranks: int = 1
    max_sequences: int = 256

    @property
    def arithmetic(self) -> str:
        if self.dtype != "auto":
            return self.dtype
        return self.shape.dtype if self.share and self.shape.dtype in ITEM_BYTES else "float32"

    @property
    def boundary_bytes(self) -> int:
        """Of one position."""
        return self.shape.boundary_values * ITEM_BYTES[self.arithmetic]

    def weight_bytes(self, layers: range) -> int:
        shape, width = self.shape, ITEM_BYTES[self.arithmetic]
        # Another package's quantized weights stay as they are, and so do 16-bit ones under the CPU's float32 kernels.
        kept = shape.parameter_bytes < 2 or (not self.share and self.ranks == 1)
        narrow = min(width, shape.parameter_bytes) if kept else width

        def size(parameters: int, packed: Packed, each: float) -> float:
            return (parameters - packed.parameters) * each + packed.bytes

        inner = sum(size(shape.layers[index].parameters, shape.layers[index].packed, narrow) for index in layers)
        first, last = layers.start == 0, layers.stop == len(shape.layers)
        head = size(shape.head_parameters, shape.packed_head, max(narrow, 2))
        embedding = size(shape.embedding_parameters, shape.packed_embedding, max(narrow, 2))
        outer = head * last, embedding * first
        return round(inner / self.ranks + (max(outer) if shape.tied else sum(outer)))

    def kv_bytes(self, layers: range) -> int:
        """Of one position."""
        values = sum(self.shape.layers[index].kv_values for index in layers)
        return values * ITEM_BYTES[self.arithmetic] // self.ranks

    def sequence_bytes(self, layers: range, length: int) -> int:
        """The KV cache and the recurrent state of one sequence. State is kept in float32."""
        state_values = sum(self.shape.layers[index].state_values for index in layers)
        return length * self.kv_bytes(layers) + state_values * ITEM_BYTES["float32"] // self.ranks

    def activation_bytes(self, layers: range) -> int:
        """About what one position takes during a step: the outputs of one layer's matrices, and any logits."""
        shape = self.shape
        widest = max(shape.layers[index].active_parameters for index in layers)
        values = max(widest // shape.boundary_values // self.ranks, shape.boundary_values)
        if layers.stop == len(shape.layers):
            values += shape.vocab_size
        return values * ITEM_BYTES[self.arithmetic]

    def spare_bytes(self, layers: range, gpu_bytes: float) -> int:
        """What is left for caches. Negative if the stage doesn't fit."""
        return round((gpu_bytes * USABLE - RESERVE) * self.share - self.weight_bytes(layers))

    def is_roomy(self, split: Sequence[range], gpu_bytes: float) -> bool:
        """Whether every stage has the cache for the longest sequence, and for a fair batch."""
        positions = min(max(self.max_model_len, BATCH_POSITIONS), self.max_sequences * self.max_model_len)
        return all(self.spare_bytes(part, gpu_bytes) >= positions * self.kv_bytes(part) for part in split)

    def split(self, stages: int | Sequence[int] | Literal["auto"], gpus: Gpus | None) -> list[range]:
        """Each stage's layers. "auto" takes the fewest stages that are roomy. Refuses a split that can't fit."""
        if gpus is None or not self.share:
            return partition(self.shape, 1 if stages == "auto" else stages)
        split = self._choose(gpus) if stages == "auto" else partition(self.shape, stages)
        if not self._fits(split, gpus.largest):
            raise UsageError(self._refusal(split, gpus))
        return split

    def splits(
        self, stages: int | Sequence[int] | Literal["auto"], min_stages: int | None, gpus: Gpus | None
    ) -> list[list[range]]:
        """The shorter splits that a pipeline may make do with, and last its own."""
        own = self.split(stages, gpus)
        if min_stages is not None:
            shortest = self.split(min_stages, gpus)
            own = max(own, shortest, key=len)
        elif stages == "auto" and gpus and self.share:
            shortest = self._fewest(lambda split: self._fits(split, gpus.smallest), len(own))
        else:
            shortest = own
        return [*(partition(self.shape, count) for count in range(len(shortest), len(own))), own]

    def _fits(self, split: Sequence[range], gpu_bytes: float) -> bool:
        return all(self.spare_bytes(part, gpu_bytes) > 0 for part in split)

    def _fewest(self, good: Callable[[list[range]], bool], most: float = math.inf) -> list[range]:
        """The split into the fewest stages that is good, or failing that the one into the most."""
        shape = self.shape
        possible = len(shape.layers) if shape.cuts is None else len({0, *shape.cuts})
        counts = range(1, int(min(most, possible)))
        return partition(shape, 1 + bisect_left(counts, True, key=lambda count: good(partition(shape, count))))

    def _choose(self, gpus: Gpus) -> list[range]:
        most = math.inf if gpus.most is None else gpus.most * math.floor(1 / self.share + 1e-9) // self.ranks
        return self._fewest(lambda split: self.is_roomy(split, gpus.smallest), most)

    def _refusal(self, split: list[range], gpus: Gpus) -> str:
        heaviest = max(map(self.weight_bytes, split))
        room = max(0, (gpus.largest * USABLE - RESERVE) * self.share)
        better = self._fewest(lambda other: self._fits(other, gpus.smallest))
        cure = "No split fits: use larger GPUs or tensor_parallel."
        if self._fits(better, gpus.smallest):
            enough = len(better)
            cure = f"It needs at least {enough} stages, on {math.ceil(enough * self.ranks * self.share)} such GPUs"
            cure += "." if gpus.most is None else f", and there can be {gpus.most}."
        return (
            f"The model does not fit: in {len(split)} stage{'s' * (len(split) > 1)}, one worker has "
            f"{heaviest / GIB:.1f} GiB of weights, and its GPU has room for {room / GIB:.1f} GiB. {cure}"
        )

    def check_hosts(self, split: Sequence[range], memories: Sequence[float]) -> None:
        """Refuse a split on CPUs whose weights alone are more than the machines hold."""
        stages = [self.weight_bytes(part) * self.ranks for part in split]
        for what, need, room in (
            ("its weights are", sum(stages), sum(memories)),
            ("one stage's weights are", max(stages), max(memories)),
        ):
            if need > room:
                raise UsageError(
                    f"The model does not fit: {what} {need / GIB:.1f} GiB, for {room / GIB:.1f} GiB of memory. "
                    "`rayresume plan` shows what it needs."
                )
