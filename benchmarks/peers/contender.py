"""What the race needs from an engine."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.engines import converted
from benchmarks.peers.jobs import Chat, Job
from benchmarks.workloads import Workload

Windows = list[list[int]]
CONTEXT = 2048  # No request is longer.


class Finished(NamedTuple):
    seconds: float
    new_tokens: int  # of all rows


class Contender(NamedTuple):
    seconds: Callable[[Workload], float | None]  # prefill included; None if it can't run such work
    run_job: Callable[[Job, list[Chat]], Finished]  # from text to text, with the prefix cache on
    score: Callable[[Windows], float]  # the mean negative log-likelihood of the tokens that `loss` scores
    version: str  # a score is kept for as long as this stays the same
    weight_bytes: int


@dataclass(frozen=True)
class Bench:
    model: str
    work: Path

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        return converted(self.model, name, make, self.work / "models")

    def checkpoint(self) -> Path:
        from huggingface_hub import snapshot_download

        if Path(self.model).is_dir():
            return Path(self.model)
        return Path(snapshot_download(self.model, allow_patterns=["*.json", "model*.safetensors", "*.model"]))
