"""What the parts share: the sizes, the large checkpoint, and timing a batch."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, PreTrainedConfig

import rayresume
from benchmarks.gpu.checkpoint import write_random_model

WARM_UP_STEPS = 64  # by which a workload's last prompt has run beside its first rows' decoding


class Workload(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    rows: int

    @property
    def tokens(self) -> int:
        return self.rows * (self.prompt_tokens + self.new_tokens)

    def __str__(self) -> str:
        return f"{self.prompt_tokens:,} / {self.new_tokens:,}"


class Size(NamedTuple):
    config: dict[str, Any]
    workloads: list[Workload]  # the first also serves to compare layouts
    peer_rows: int
    matrix_width: int  # of the product that gives the ceiling
    copy_bytes: int
    feature_stages: int  # of the small models. The last is killed.
    settings: dict[str, Any]


SIZES = {
    # The rows are as many as an H100 runs at once: its 1,024 sequences, or its KV cache of about 400,000 tokens.
    "8b": Size(
        config={
            "model_type": "llama",
            "num_hidden_layers": 32,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
            "max_position_embeddings": 8192,
        },
        workloads=[Workload(128, 128, 1024), Workload(2048, 128, 192), Workload(1000, 1000, 192)],
        peer_rows=256,
        matrix_width=8192,
        copy_bytes=2 << 30,
        feature_stages=2,
        settings={},
    ),
    "tiny": Size(
        config={
            "model_type": "llama",
            "num_hidden_layers": 2,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "vocab_size": 512,
            "max_position_embeddings": 512,
        },
        workloads=[Workload(16, 16, 32), Workload(256, 16, 8), Workload(100, 100, 8)],
        peer_rows=4,
        matrix_width=512,
        copy_bytes=64 << 20,
        feature_stages=1,
        settings={"frozen_timeout": 6},
    ),
}
_QWEN3 = {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 8192}
SIZES["0.6b"] = SIZES["8b"]._replace(
    config={
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        **_QWEN3,
    }
)
# A quarter of Qwen3-30B-A3B's layers, because all 48 would take 61 GB of disk.
SIZES["experts"] = SIZES["8b"]._replace(
    config={
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        **_QWEN3,
    }
)


class Ceilings(NamedTuple):
    flops: float  # a second, in a large matrix product
    bandwidth: float  # bytes read and written a second, in a large copy


@dataclass
class Bench:
    size: Size
    checkpoint: Path
    scratch: Path
    settings: dict[str, Any]
    ceilings: Ceilings | None = None  # once that part has run
    one_stage_speeds: dict[Workload, float] = field(default_factory=dict)  # those measured so far
    _rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def config(self) -> PreTrainedConfig:
        return AutoConfig.for_model(**self.size.config, dtype="bfloat16", bos_token_id=None, eos_token_id=None)

    @cached_property
    def model(self) -> Path:
        if not (self.checkpoint / "config.json").exists():
            began = time.perf_counter()
            write_random_model(self.checkpoint, self.config)
            print(f"Wrote the checkpoint in {time.perf_counter() - began:.0f} s.\n", flush=True)
        return self.checkpoint

    def pipeline_settings(self, share: float = 1, **settings: Any) -> dict[str, Any]:
        """Each stage gets `share` of the card."""
        common = {"progress": False, "gpus_per_stage": share_of_card(share)}
        return common | self.size.settings | self.settings | settings

    def pipeline(self, share: float = 1, **settings: Any) -> rayresume.Pipeline:
        return rayresume.Pipeline(self.model, **self.pipeline_settings(share, **settings))

    def prompts(self, rows: int, length: int) -> list[list[int]]:
        """New ones at each call, so that the prefix cache never helps."""
        return self._rng.integers(self.size.config["vocab_size"], size=(rows, length)).tolist()

    def warm_up(self, pipe: rayresume.Pipeline, workloads: Sequence[Workload] = ()) -> None:
        """Compile the kernels and capture the graphs, as the first seconds of a long job would.

        Each workload's prefill runs once. Then rows end one after another, so that every size of batch occurs.
        """
        for workload in workloads:
            steps = min(workload.new_tokens, WARM_UP_STEPS)
            pipe.generate(self.prompts(workload.rows, workload.prompt_tokens), max_new_tokens=steps)
        rows = self.size.workloads[0].rows
        prompts = self.prompts(rows, 16)
        lengths = self._rng.geometric(1 / 8, rows).tolist()
        requests = [rayresume.Request(each, max_new_tokens=1 + n) for each, n in zip(prompts, lengths, strict=True)]
        pipe.generate(requests)

    def speed(self, pipe: rayresume.Pipeline, workload: Workload) -> float:
        """Prompt and new tokens a second, from the call to its last committed result."""
        prompts = self.prompts(workload.rows, workload.prompt_tokens)
        began = time.perf_counter()
        results = pipe.generate(prompts, max_new_tokens=workload.new_tokens)
        seconds = time.perf_counter() - began
        for result in results:
            assert len(result.token_ids) == workload.new_tokens, result.error
        return workload.tokens / seconds

    def one_stage_speed(self, workload: Workload) -> float:
        """The baseline of the other layouts, and of the peer."""
        if workload not in self.one_stage_speeds:
            with self.pipeline(stages=1) as pipe:
                self.warm_up(pipe, [workload])
                self.one_stage_speeds[workload] = self.speed(pipe, workload)
        return self.one_stage_speeds[workload]


def share_of_card(share: float) -> float:
    """As `gpus_per_stage`. Counting the devices makes no CUDA context, which would take memory from the stages."""
    return share if torch.cuda.device_count() else 0


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
