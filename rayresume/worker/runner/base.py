"""What the model runners have in common: rows in and out, adapters, sampling, and the meaning of errors."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rayresume.core.blocks import blocks_for
from rayresume.core.options import Options
from rayresume.core.runner import Copies, DeviceError, Rows, RunnerInfo, Sample, SequenceInfo, Span, WorkerConfig
from rayresume.kernels.memory import is_out_of_memory, to_device, to_host
from rayresume.kernels.threads import set_threads
from rayresume.model.fusion.optimize import Optimized
from rayresume.model.split.layer_slice import LayerSlice
from rayresume.model.split.pruning import named_tensors
from rayresume.sample.grammars import Grammars, Matcher
from rayresume.sample.sampler import sample
from rayresume.worker.layers import tensor_parallel
from rayresume.worker.layers.rope import Rope
from rayresume.worker.spec_decode.drafter import Drafter

PROBE = -1  # the key of the sequence that a runner tries itself on
CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")

T = TypeVar("T")


@dataclass(frozen=True)
class LoadedStage:
    """A stage's share of a model, ready to run."""

    model: Any
    worker_config: WorkerConfig
    dtype: torch.dtype  # of the arithmetic
    encoder: LayerSlice | None
    decoder: LayerSlice | None
    rope: Rope
    attach_kernels: Callable[[], object]  # for a runner that must run the model before `optimize`, which does it too
    optimize: Callable[[Callable[[], None] | None], Optimized]  # takes a probe to watch; only the first call acts
    adapters: Any = None
    others_bytes: int = 0  # of the GPU, that this process held before
    notes: tuple[str, ...] = ()  # warnings for the user
    prefix_type: int | None = None  # the architecture's
    drafter: Drafter | None = None


class BaseRunner(ABC):
    """A `ModelRunner`. A subclass keeps the caches, and says how spans go through the model."""

    info: RunnerInfo
    grammars: Grammars
    progress = 0
    why_not_paged: str | None = None  # if the paged runner was tried first

    def __init__(self, loaded: LoadedStage) -> None:
        self.loaded, self.model, self.drafter = loaded, loaded.model, loaded.drafter
        self.device = torch.device(loaded.worker_config.device)
        self.parts = [part for part in (loaded.encoder, loaded.decoder) if part]
        self.first = loaded.worker_config.layers.start == 0
        self.last = bool(loaded.decoder and loaded.decoder.last)
        self.width = -int(np.prod(self.parts[0].stack.shape))  # values in a row
        arguments = inspect.signature(self.model.forward).parameters
        self.cache_argument = next((name for name in CACHE_ARGUMENTS if name in arguments), CACHE_ARGUMENTS[0])
        # A GPU's KV budget is what the largest micro-batch leaves free. That may hold several whole sequences.
        largest = loaded.worker_config.max_batch_tokens if self.device.type == "cuda" else 3
        self.probe_size = min(largest, loaded.worker_config.max_model_len)
        self.probe_count = math.ceil(largest / self.probe_size)

    def start(self, spans: Sequence[Span], rows: Rows | None) -> Callable[[], Rows | list[Sample]]:
        with device_errors(self.loaded.worker_config), torch.inference_mode():
            return self._start(spans, rows, drafts=bool(self.drafter and self.drafter.begin(spans)))

    def _start(self, spans: Sequence[Span], rows: Rows | None, drafts: bool) -> Callable[[], Rows | list[Sample]]:
        with self.watching_head(drafts) as watched:
            result = self.step(spans, self.hidden_of(rows))
        return self._answer(spans, result, watched) if self.last else self.fetch_rows(result)

    def watching_head(self, drafts: bool = True) -> AbstractContextManager[list[Tensor]]:
        return self.drafter.watching() if self.drafter and drafts else nullcontext([])

    def _answer(self, spans: Sequence[Span], logits: Tensor, watched: list[Tensor]) -> Callable[[], list[Sample]]:
        samples = sample(spans, logits)
        if self.drafter and watched:
            samples = self.drafter.add_drafts(spans, samples, watched)
        return lambda: samples

    def takes_placeholders(self, spans: Sequence[Span]) -> bool:
        return False

    def matcher(self, context: SequenceInfo) -> Matcher | None:
        return self.grammars.matcher(context) if self.last else None

    def run(self, spans: Sequence[Span], rows: Rows | None) -> Rows | list[Sample]:
        return self.start(spans, rows)()

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], rows: Rows | None) -> Rows | Tensor:
        """`run`, but stopping at the logits."""
        result = self.step(spans, self.hidden_of(rows))
        return result if self.last else self.fetch_rows(result)()

    @abstractmethod
    def step(self, spans: Sequence[Span], hidden: Tensor | None) -> Tensor:
        """From `[positions, values]` (or the tokens) to the same, or to the logits that the spans want."""

    @abstractmethod
    def fork(self, child: int, parent: int, length: int, copies: Copies) -> None: ...

    @abstractmethod
    def free(self, key: int) -> None: ...

    def agree(self, ready: bool) -> bool:
        with device_errors(self.loaded.worker_config):
            return bool(tensor_parallel.least_in_step(ready))

    def use_threads(self, count: int) -> None:
        set_threads(count)

    def through(self, part: LayerSlice, spans: Sequence[Span], hidden: Tensor | None, **inputs: Any) -> Tensor:
        """One forward of the model, whose input is the spans' positions side by side."""
        self.loaded.rope.spans = spans
        with self.loaded.adapters.applied(spans) if self.loaded.adapters else nullcontext():
            if part is self.loaded.encoder:
                return part(lambda: self.model.get_encoder()(**inputs).last_hidden_state, hidden)
            return part(lambda: self.model(**inputs).logits, hidden, self._wanted(spans) if self.last else None)

    def token_ids(self, spans: Sequence[Span]) -> Tensor:
        tokens = [token for span in spans for token in span.tokens[span.start : span.stop]]
        return to_device(torch.from_numpy(np.array([tokens], np.int64)), self.device)  # NumPy reads a list faster

    def embedded_types(self, spans: Sequence[Span]) -> dict[str, Tensor]:
        """As the model's keyword. Either all of the spans have types, or none."""
        if not (self.first and spans and spans[0].context.token_types):
            return {}
        given = [(span.context.token_types, at) for span in spans for at in range(span.start, span.stop)]
        types = [each[min(at, len(each) - 1)] for each, at in given]
        return {"token_type_ids": to_device(torch.tensor([types]), self.device)}

    def join(self, results: list[Tensor]) -> Tensor:
        results = [each for each in results if len(each)] or [torch.empty(0, 0, device=self.device)]
        return results[0] if len(results) == 1 else torch.cat(results)

    @torch.inference_mode()
    def probe(
        self, start: int, stop: int, prefix: int = 0, scored: int = 1, drafts: bool = False, count: int = 1
    ) -> None:
        """Run `count` made-up spans, to learn the cache's sizes and to fail now rather than on the first request."""
        span = Span(
            PROBE, SequenceInfo(Options(), stop, prefix), [3] * stop, start, stop, 0, scored, range(blocks_for(stop))
        )
        ramp = torch.linspace(-1, 1, self.width, dtype=self.loaded.dtype, device=self.device)
        with self.watching_head(drafts) as watched:
            self.step([span] * count, None if self.first else ramp.repeat(count * (stop - start), 1))
        if self.drafter and drafts:
            self.drafter.probe([span] * count, watched)

    def describe(self, **info: Any) -> RunnerInfo:
        parts = [self.model, *([self.drafter.speculator.module] if self.drafter else [])]
        # A tensor-parallel rank counts only its own slice.
        tensors = [getattr(each, "to_local", each.detach)() for part in parts for _, each in named_tensors(part)]
        adapters = self.loaded.adapters.weight_bytes if self.loaded.adapters else 0
        return RunnerInfo(
            weight_bytes=sum({each.data_ptr(): each.nbytes for each in tensors}.values()) + adapters,
            dtype=str(self.loaded.dtype).removeprefix("torch."),
            device=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU",
            notes=tuple(dict.fromkeys((*self.loaded.notes, *self.loaded.optimize(None).notes, *info.pop("notes", ())))),
            **info,
        )

    def _wanted(self, spans: Sequence[Span]) -> Tensor | None:
        if all(span.samples == span.stop - span.start for span in spans):
            return None
        rows: list[int] = []
        end = 0
        for span in spans:
            end += span.stop - span.start
            rows += range(end - max(span.samples, span.scored), end)
        return None if len(rows) == end else to_device(torch.tensor(rows, dtype=torch.long), self.device)

    def hidden_of(self, rows: Rows | None) -> Tensor | None:
        if self.first or rows is None:
            return None
        # Some 16-bit models keep their residual stream in 32 bits.
        dtype = torch.float32 if rows.shape[1] == 4 * self.width else self.loaded.dtype
        host = torch.empty(rows.shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        host.numpy()[:] = rows  # which may be read-only, while a layer may write to its input
        return host.to(self.device, non_blocking=True).view(dtype)

    def fetch_rows(self, hidden: Tensor) -> Callable[[], Rows]:
        raw = hidden.contiguous().view(torch.uint8)
        if not self.info.is_async and raw.is_cpu:
            return raw.numpy
        # A copy, as the journal keeps rows for a while, and pinned memory is never given back.
        return self.later(to_host(raw), lambda host: host.numpy().copy())

    def later(self, wait: Callable[[], Tensor], convert: Callable[[Tensor], T]) -> Callable[[], T]:
        @cache
        def result() -> T:
            with device_errors(self.loaded.worker_config):
                return convert(wait())

        return result


@contextmanager
def device_errors(worker_config: WorkerConfig) -> Iterator[None]:
    """Tell a batch that was too large from a device that can't be trusted again."""
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if is_out_of_memory(error):
            # One rank can't retry alone: the others are still inside this step's collectives.
            raise (MemoryError if worker_config.world_size == 1 else DeviceError)(text) from error
        broken = isinstance(error, torch.AcceleratorError | torch.distributed.DistError)
        if broken or any(word in text for word in ("CUDA", "CUBLAS", "cuDNN", "NCCL", "gloo")):
            raise DeviceError(text) from error
        raise
