"""The arithmetic and the reads that a workload can't do without, and so the least time that it could take."""

from typing import Any, NamedTuple

import rayresume
from benchmarks.gpu.bench import Bench, Ceilings, Workload
from rayresume.core.planning.sizing import Sizing
from rayresume.model.loader.source import open_source
from rayresume.worker.inspection import describe


class Costs(NamedTuple):
    layer_flops: float  # for one position
    head_flops: float
    attention_flops: float  # for one query and one key, in all layers
    weight_bytes: float  # without an embedding that is only looked up
    active_share: float  # of the layers' weights, which one token needs
    kv_bytes: int  # of one position

    @classmethod
    def of(cls, bench: Bench, pipe: rayresume.Pipeline, settings: dict[str, Any]) -> "Costs":
        settings = bench.settings | settings
        shape = describe(open_source(bench.model), quantization=settings.get("quantization"))
        dtype = str(pipe.dtype).removeprefix("torch.")
        sizing = Sizing(shape, shape.max_length, dtype, kv_cache_dtype=settings.get("kv_cache_dtype", "auto"))
        layers = range(len(shape.layers))
        active = sum(layer.active_parameters for layer in shape.layers)
        looked_up_bytes = 0 if shape.tied else shape.packed_embedding.bytes or 2 * shape.embedding_parameters
        return cls(
            layer_flops=2 * active,
            head_flops=2 * shape.head_parameters,
            attention_flops=4 * len(layers) * bench.config.num_attention_heads * bench.config.head_dim,
            weight_bytes=pipe.stats().stages[0].workers[0].weight_bytes - looked_up_bytes,
            active_share=active / sum(layer.parameters for layer in shape.layers),
            kv_bytes=sizing.kv_bytes(layers),
        )

    def weights_read(self, rows: int) -> float:
        """In one step. Each row is taken to choose its experts at random."""
        return self.weight_bytes * (1 - (1 - self.active_share) ** rows)

    def floor_seconds(self, workload: Workload, ceilings: Ceilings) -> float:
        """A prefill is bound by arithmetic, and a decoding step by that or by its reads, whichever takes longer.

        The ceiling is that of 16-bit arithmetic, so 8-bit arithmetic can beat this floor.
        """
        prompt, new, rows = workload
        prefill_flops = prompt * (self.layer_flops + self.attention_flops * prompt / 2) + self.head_flops
        context = prompt + new / 2
        step_flops = rows * (self.layer_flops + self.head_flops + self.attention_flops * context)
        step_bytes = self.weights_read(rows) + rows * context * self.kv_bytes
        step_seconds = max(step_flops / ceilings.flops, step_bytes / ceilings.bandwidth)
        return rows * prefill_flops / ceilings.flops + (new - 1) * step_seconds
