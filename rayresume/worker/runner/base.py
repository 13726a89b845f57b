"""What the model runners have in common: rows in and out, sampling, drafts, and the meaning of errors."""

import inspect
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rayresume.core.blocks import blocks_for
from rayresume.core.options import Options
from rayresume.core.prompt import PromptLayout, encoder_input
from rayresume.core.runner import Copies, DeviceError, Rows, RunnerInfo, Sample, SequenceInfo, Span, WorkerConfig
from rayresume.kernels.memory import is_out_of_memory, to_device, to_host
from rayresume.kernels.threads import set_threads
from rayresume.model.split.pruning import named_tensors
from rayresume.sample.grammars import Grammars, Matcher
from rayresume.sample.sampler import sample
from rayresume.worker.forward_batch import ForwardBatch, HeadInputs
from rayresume.worker.layers import tensor_parallel
from rayresume.worker.runner.loaded import LoadedStage

PROBE = -1  # the key of the made-up sequence that a runner tries itself on
PROBE_TOKEN = 3
CPU_PROBE_ROWS = 3
CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # the names that models have for their cache

T = TypeVar("T")
Output = Callable[[], Rows | list[Sample]]  # waits for a step's result


class BaseRunner(ABC):
    """A `ModelRunner`. A subclass keeps the caches, and says in `step` how spans go through the model."""

    info: RunnerInfo
    grammars: Grammars
    progress = 0
    why_not_paged: str | None = None  # if the paged runner was tried first

    def __init__(self, loaded: LoadedStage) -> None:
        config = loaded.worker_config
        self.loaded = loaded
        self.model = loaded.model
        self.drafter = loaded.drafter
        self.device = torch.device(config.device)
        self.parts = [part for part in (loaded.encoder, loaded.decoder) if part]
        self.first = config.layers.start == 0
        self.last = loaded.decoder is not None and loaded.decoder.last
        self.width = math.prod(size for size in self.parts[0].stack.shape if size != -1)  # values in a row
        arguments = inspect.signature(self.model.forward).parameters
        self.cache_argument = next((name for name in CACHE_ARGUMENTS if name in arguments), CACHE_ARGUMENTS[0])
        # A GPU's KV cache gets the memory that the largest batch leaves free. That batch may hold several sequences.
        probe_rows = config.max_batch_tokens if self.device.type == "cuda" else CPU_PROBE_ROWS
        self.probe_size = min(probe_rows, config.max_model_len)
        self.probe_count = math.ceil(probe_rows / self.probe_size)

    # One step

    def start(
        self, spans: Sequence[Span], rows: Rows | None, finish_previous: Callable[[], None] = lambda: None
    ) -> Output:
        with device_errors(self.loaded.worker_config), torch.inference_mode():
            wants_drafts = self.drafter is not None and self.drafter.begin(spans)
            return self._start(spans, rows, wants_drafts, finish_previous)

    def _start(
        self, spans: Sequence[Span], rows: Rows | None, wants_drafts: bool, finish_previous: Callable[[], None]
    ) -> Output:
        if has_placeholders(spans):
            finish_previous()
        head_inputs = self.new_head_inputs() if wants_drafts else None
        result = self.step(spans, self.hidden_of(rows), head_inputs)
        return self.answer(spans, result, head_inputs) if self.last else self.fetch_rows(result)

    @abstractmethod
    def step(self, spans: Sequence[Span], hidden: Tensor | None, head_inputs: HeadInputs | None = None) -> Tensor:
        """Run the spans through this stage's layers.

        `hidden` is `[rows, values]`, or None on the first stage, which reads the spans' tokens. The result has the same
        shape, or on the last stage it is the logits that the spans need.
        """

    def answer(self, spans: Sequence[Span], logits: Tensor, head_inputs: HeadInputs | None) -> Output:
        """Sample from the logits, and add drafts if the head's inputs were kept."""
        samples = sample(spans, logits)
        if self.drafter and head_inputs and head_inputs.tensors:
            samples = self.drafter.add_drafts(spans, samples, head_inputs)
        return lambda: samples

    def run(self, spans: Sequence[Span], rows: Rows | None) -> Rows | list[Sample]:
        """Start a step and wait for it."""
        return self.start(spans, rows)()

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], rows: Rows | None) -> Rows | Tensor:
        """The same as `run`, but the last stage returns its logits and doesn't sample."""
        result = self.step(spans, self.hidden_of(rows))
        return result if self.last else self.fetch_rows(result)()

    def _count_progress(self, *_: Any) -> None:
        """It takes any arguments, so that it can be a module's hook."""
        self.progress += 1

    # The rest of `ModelRunner`

    @abstractmethod
    def fork(self, child: int, parent: int, length: int, copies: Copies) -> None: ...

    @abstractmethod
    def free(self, key: int) -> None: ...

    def keep_state(self, slot: int, place: int) -> None:
        raise NotImplementedError("this runner has no room for kept states")

    def restore_state(self, slot: int, place: int) -> None:
        raise NotImplementedError("this runner has no room for kept states")

    def matcher(self, context: SequenceInfo) -> Matcher | None:
        return self.grammars.matcher(context) if self.last else None

    def agree(self, ready: bool) -> bool:
        with device_errors(self.loaded.worker_config):
            return bool(tensor_parallel.least_in_step(ready))

    def use_threads(self, count: int) -> None:
        set_threads(count)

    # A step's inputs

    def new_batch(self, spans: Sequence[Span], hidden: Tensor | None, head_inputs: HeadInputs | None) -> ForwardBatch:
        """The parts of a batch that any runner needs. A subclass adds its caches."""
        tokens = [token for span in spans for token in span.tokens[span.start : span.stop]]
        input_ids = torch.from_numpy(np.array([tokens], np.int64))  # NumPy reads a list faster than torch does
        batch = ForwardBatch(
            spans=spans,
            input_ids=to_device(input_ids, self.device),
            token_type_ids=self._token_type_ids(spans),
            hidden=hidden,
            logit_rows=self._logit_rows(spans) if self.last else None,
            head_inputs=head_inputs,
        )
        if self.loaded.adapters:
            self.loaded.adapters.assign_rows(batch)
        return batch

    def new_head_inputs(self) -> HeadInputs | None:
        return self.drafter.new_head_inputs() if self.drafter else None

    def _token_type_ids(self, spans: Sequence[Span]) -> Tensor | None:
        """The types for the model to embed. Either all of the spans have types, or none has."""
        if not (self.first and spans[0].context.prompt.token_types):
            return None
        types = []
        for span in spans:
            of_prompt = span.context.prompt.token_types
            # A new token has the type of the prompt's last token.
            types += [of_prompt[min(position, len(of_prompt) - 1)] for position in range(span.start, span.stop)]
        return to_device(torch.tensor([types]), self.device)

    def _logit_rows(self, spans: Sequence[Span]) -> Tensor | None:
        if all(span.samples == span.stop - span.start for span in spans):
            return None
        rows: list[int] = []
        end = 0
        for span in spans:
            end += span.stop - span.start
            rows += range(end - max(span.samples, span.scored), end)
        return None if len(rows) == end else to_device(torch.tensor(rows, dtype=torch.long), self.device)

    def hidden_of(self, rows: Rows | None) -> Tensor | None:
        """The bytes from the stage before, as a tensor on the device."""
        if self.first or rows is None:
            return None
        # Some 16-bit models keep their residual stream in 32 bits.
        dtype = torch.float32 if rows.shape[1] == 4 * self.width else self.loaded.dtype
        # This copies, because `rows` may be read-only and a layer may write to its input.
        host = torch.empty(rows.shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        host.numpy()[:] = rows
        return host.to(self.device, non_blocking=True).view(dtype)

    # A step's outputs

    def join(self, results: list[Tensor]) -> Tensor:
        """The results of several forward passes as one. A pass that needed no logits has an empty result."""
        results = [result for result in results if len(result)]
        if not results:
            return torch.empty(0, 0, device=self.device)
        return results[0] if len(results) == 1 else torch.cat(results)

    def fetch_rows(self, hidden: Tensor) -> Callable[[], Rows]:
        """Start copying this stage's output to the host, as bytes."""
        as_bytes = hidden.contiguous().view(torch.uint8)
        if not self.info.is_async and as_bytes.is_cpu:
            return as_bytes.numpy
        # The rows are copied out of pinned memory, which is never given back, as the journal keeps them for a while.
        return self.later(to_host(as_bytes), lambda host: host.numpy().copy())

    def later(self, wait: Callable[[], Tensor], convert: Callable[[Tensor], T]) -> Callable[[], T]:
        """A function that waits for a copy from the device and converts it, however often it is called."""
        lock = threading.Lock()  # Converting may move a grammar on, so two threads must not both do it.

        @cache
        def converted() -> T:
            with device_errors(self.loaded.worker_config):
                return convert(wait())

        def result() -> T:
            with lock:
                return converted()

        return result

    # Starting up

    @torch.inference_mode()
    def probe(self, spans: Sequence[Span], drafts: bool = False) -> None:
        """Run made-up spans, to learn the cache's sizes, and to fail now rather than on the first request."""
        head_inputs = self.new_head_inputs() if drafts else None
        self.step(spans, self.probe_hidden(spans), head_inputs)
        if self.drafter and head_inputs:
            self.drafter.probe(spans, head_inputs)

    def probe_hidden(self, spans: Sequence[Span]) -> Tensor | None:
        if self.first:
            return None
        ramp = torch.linspace(-1, 1, self.width, dtype=self.loaded.dtype, device=self.device)
        return ramp.repeat(sum(span.stop - span.start for span in spans), 1)

    def describe(self, notes: Sequence[str], **sizes: Any) -> RunnerInfo:
        """Takes the fields of `RunnerInfo` that depend on the kind of runner."""
        all_notes = (*self.loaded.notes, *self.loaded.optimizer.notes, *notes)
        return RunnerInfo(
            weight_bytes=self._weight_bytes(),
            dtype=str(self.loaded.arithmetic).removeprefix("torch."),
            is_mixed=self.loaded.dtype != self.loaded.arithmetic,
            device=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU",
            notes=tuple(dict.fromkeys(all_notes)),
            **sizes,
        )

    def _weight_bytes(self) -> int:
        modules = [self.model, self.drafter.speculator.module] if self.drafter else [self.model]
        sizes = {}  # by address, so that tied weights count once
        for module in modules:
            for _, tensor in named_tensors(module):
                # A tensor-parallel rank counts only its own slice.
                local = tensor.to_local() if hasattr(tensor, "to_local") else tensor.detach()
                sizes[local.data_ptr()] = local.nbytes
        adapter_bytes = self.loaded.adapters.weight_bytes if self.loaded.adapters else 0
        return sum(sizes.values()) + adapter_bytes


def has_placeholders(spans: Sequence[Span]) -> bool:
    return any(span.tokens[span.start] < 0 for span in spans)


def checked_source_length(span: Span) -> int:
    """The length of the encoder's input. A span must have all of that input, or begin after it."""
    source_length = span.context.prompt.encoder_length
    if 0 < span.start < source_length or span.stop < source_length:
        raise ValueError(f"Positions {span.start}..{span.stop} cut through the encoder's input of {source_length}.")
    return source_length


def probe_span(start: int, stop: int, scored: int, encoder_length: int = 0) -> Span:
    """A made-up span in the pools' first blocks."""
    blocks = range(blocks_for(stop))
    return Span(
        key=PROBE,
        context=SequenceInfo(Options(), PromptLayout(stop, encoder_input(encoder_length))),
        tokens=[PROBE_TOKEN] * stop,
        start=start,
        stop=stop,
        scored=scored,
        blocks=blocks,
        window_blocks=blocks,
    )


@contextmanager
def device_errors(worker_config: WorkerConfig) -> Iterator[None]:
    """Tell a batch that was too large (MemoryError) from a device that can't be trusted again (DeviceError)."""
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if is_out_of_memory(error):
            if worker_config.world_size == 1:
                raise MemoryError(text) from error
            # One rank can't retry alone: the others are still inside this step's collectives.
            raise DeviceError(text) from error
        is_broken = isinstance(error, torch.AcceleratorError | torch.distributed.DistError)
        if is_broken or any(word in text for word in ("CUDA", "CUBLAS", "cuDNN", "NCCL", "gloo")):
            raise DeviceError(text) from error
        raise
