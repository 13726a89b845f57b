"""The paged runner: all of a micro-batch in one forward, over pools of KV blocks and of recurrent state."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, LinearAttentionLayer

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.options import Options
from rayresume.core.runner import CacheKind, Copies, Pool, Rows, Sample, SequenceInfo, Span
from rayresume.kernels.checks import noise
from rayresume.kernels.environment import uses_triton
from rayresume.kernels.memory import to_host
from rayresume.model.verify.support import Method, NotPageableError, Support
from rayresume.sample.sampler import plain_samples
from rayresume.worker.layers.attention import Metadata, PagedAttention, metadata_of
from rayresume.worker.layers.recurrent import RecurrentStates, SpanGroup
from rayresume.worker.runner import invariance
from rayresume.worker.runner.base import PROBE, BaseRunner, LoadedStage
from rayresume.worker.runner.budget import cache_budget, divide, max_idle_blocks

if TYPE_CHECKING:
    from rayresume.worker.runner.cuda_graphs import Decoded, DecodeGraphs

ATTENDING = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT = {name for name, kind in DYNAMIC_LAYER_TYPE_MAPPING.items() if issubclass(kind, LinearAttentionLayer)}
STATELESS = {"dummy", "mlp", "moe"}
TRACED_ROWS = 3


class PagedRunner(BaseRunner):
    def __init__(self, loaded: LoadedStage, support: Support) -> None:
        """Raises NotPageableError, and then leaves the model as it was."""
        super().__init__(loaded)
        config, text = loaded.worker_config, self.model.config.get_text_config(decoder=True)
        kinds = set(getattr(text, "layer_types", None) or ())
        if other := kinds - ATTENDING - RECURRENT - STATELESS:
            raise NotPageableError(f"it has layers of the kind {min(other)}")
        keep = loaded.adapters.names if loaded.adapters else ()
        self._attention = PagedAttention(self.model, keep, loaded.dtype, self.device, self._count_progress)
        self._states = RecurrentStates(text, self.device, stepwise=support.general is Method.STEPWISE)
        self._graphs: DecodeGraphs | None = None
        self._tokens_on_device = False  # a graph chose those of the last step
        self._model_cache: Any = None
        self._discover(is_hybrid=bool(kinds & RECURRENT))
        drafting = self.drafter.speculator.attention if self.drafter else None
        self._attentions = [self._attention, drafting] if drafting else [self._attention]

        if self.device.type == "cuda" or self.drafter:
            self.probe(0, self.probe_size, scored=self.probe_size, drafts=True, count=self.probe_count)
        if not kinds & RECURRENT:  # its beams fork by copying, which would take twice the window
            self._attention.free_outside_windows(config.max_model_len)
        sizes = self._allocate()
        exact = support.exact and loaded.optimize(None).exact and all(pool.exact for pool in self._attention.pools)
        self.info = self.describe(
            **sizes,
            cache_kind=CacheKind.STATE if self._states.slot_bytes else CacheKind.POSITIONS,
            exact=exact,
            notes=[note for pool in self._attention.pools for note in pool.notes],
        )
        if uses_triton(self.device.type):
            self._check_invariance()
            self._enable_graphs()
        elif self.device.type == "cpu" and exact and not kinds & RECURRENT:
            self._defer_layers()

    # The step

    def step(self, spans: Sequence[Span], hidden: Tensor | None) -> Tensor:
        if self.first and len({bool(span.context.token_types) for span in spans}) > 1:  # no type stands for none
            runs = groupby(spans, lambda span: bool(span.context.token_types))
            return self.join([self.step(list(run), None) for _, run in runs])
        windowed = metadata_of(spans, Pool.WINDOWED, self.device) if self._attention.window else None
        batch = Metadata(metadata_of(spans, Pool.FULL, self.device), windowed)
        self._states.groups = self._states.group(spans)
        return self._through(spans, self.token_ids(spans), hidden, batch)

    def decode(
        self, ids: Tensor, hidden: Tensor | None, batch: Metadata, state_slots: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """`step` for a graph, which must read nothing from the host. Also returns what a drafter needs."""
        self._states.groups = [SpanGroup(state_slots, 1, fresh=False)]
        with self.watching_head() as watched:
            return self._through([], ids, hidden, batch), watched

    def _through(self, spans: Sequence[Span], ids: Tensor, hidden: Tensor | None, batch: Metadata) -> Tensor:
        # With no mask, transformers would look for sequence boundaries, and wait for the device to find them.
        inputs = {"position_ids": batch.full.positions[None], "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
        inputs |= self.embedded_types(spans)
        if self._model_cache is not None:
            inputs[self.cache_argument] = self._model_cache
        self.progress += bool(self._states.groups)
        with self._attention.over(batch):
            return self.through(self.parts[0], spans, hidden, input_ids=ids, use_cache=False, **inputs)

    def _start(self, spans: Sequence[Span], rows: Rows | None, drafts: bool) -> Callable[[], Rows | list[Sample]]:
        self._tokens_on_device = False
        decoded = self._replay(self._graphs, spans, rows) if self._graphs and self._graphs.takes(spans) else None
        if decoded is None:
            return super()._start(spans, rows, drafts)
        if decoded.tokens is None:
            return self.fetch_rows(decoded.output)
        if not drafts and all(span.context.plain and span.samples == 1 for span in spans):
            self._tokens_on_device = True
            return self.later(to_host(decoded.tokens), lambda tokens: plain_samples(tokens.tolist()))
        return self._answer(spans, decoded.output, decoded.watched if drafts else [])

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None

    def takes_placeholders(self, spans: Sequence[Span]) -> bool:
        graphs = self._graphs if self._tokens_on_device else None
        is_plain = all(span.context.plain and span.samples == 1 for span in spans)
        return bool(graphs and is_plain and graphs.takes(spans) and graphs.has(len(spans)))

    def _replay(self, graphs: "DecodeGraphs", spans: Sequence[Span], rows: Rows | None) -> "Decoded | None":
        from rayresume.worker.runner.cuda_graphs import GraphError

        self.progress += 1
        try:
            return graphs.run(spans, self.hidden_of(rows))
        except GraphError as error:
            self._without_graphs(str(error))
            return None

    def fork(self, child: int, parent: int, length: int, copies: Copies) -> None:
        with torch.inference_mode():
            for attention in self._attentions:
                attention.copy(copies)
            self._states.copy(*copies.slots)

    def free(self, key: int) -> None:
        if self._graphs:
            self._graphs.free(key)

    def preserved(self, state_slots: Tensor) -> Any:
        return self._states.preserved(state_slots)

    def _count_progress(self) -> None:
        self.progress += 1

    # Starting up

    def _discover(self, is_hybrid: bool) -> None:
        """Find the attention calls and the recurrent modules, and fuse what can be."""
        failures: list[Exception] = []

        def probe(cache: Any = None) -> None:
            self._model_cache = cache
            try:
                self.probe(0, min(TRACED_ROWS, self.probe_size), scored=min(TRACED_ROWS, self.probe_size))
            except (NotPageableError, TypeError, AttributeError, LookupError, ValueError) as error:
                failures.append(error)  # the fusion still has to finish
            finally:
                self._model_cache = None

        if is_hybrid:
            self.loaded.attach_kernels()
            try:
                self._states.discover(self.parts[0].modules, probe)
            except NotPageableError as error:
                failures.append(error)
        elif any(isinstance(module, torch.nn.Conv1d) for layer in self.parts[0].modules for module in layer.modules()):
            failures.append(NotPageableError("it convolves over positions"))
        if not failures:
            self.loaded.optimize(probe)
            probe()
        if not (failures or is_hybrid or self._attention.sites):
            failures.append(NotPageableError("its attention is its own"))
        if failures:
            self._states.undo()
            self._attention.undo()
            raise NotPageableError(str(failures[0])) from failures[0]

    def _allocate(self) -> dict[str, Any]:
        """Make the pools, and return their sizes. Each has one block or slot more, for a graph's padding."""
        config, window, slot_bytes = self.loaded.worker_config, self._attention.window, self._states.slot_bytes
        block_bytes, window_bytes = (sum(each.block_bytes(pool) for each in self._attentions) for pool in Pool)
        others, working = self.loaded.others_bytes, config.max_sequences * self._states.working_bytes
        num_blocks, num_slots = cache_budget(config, block_bytes + window_bytes, slot_bytes, 1, others, working)
        num_windowed = None
        if window:
            num_blocks, num_windowed = divide(config, num_blocks, block_bytes, window_bytes, window)
        for attention in self._attentions:
            attention.allocate(num_blocks + 1, (num_windowed or 0) + 1)
        self._states.allocate((num_slots or 0) + 1)
        return {
            "num_blocks": num_blocks,
            "block_bytes": block_bytes,
            "num_slots": num_slots,
            "slot_bytes": slot_bytes,
            "window": window,
            "num_window_blocks": num_windowed,
            "window_block_bytes": window_bytes,
            "max_idle_blocks": max_idle_blocks(config, block_bytes + window_bytes),
        }

    @torch.inference_mode()
    def _check_invariance(self) -> None:
        if not self.info.exact:
            return
        room = BLOCK_SIZE * min(self.info.num_blocks, self.info.num_window_blocks or self.info.num_blocks)
        length = min(invariance.LENGTH, self.loaded.worker_config.max_model_len, room)
        hidden = noise(length, self.width).to(self.device, self.loaded.dtype)

        def step(spans: Sequence[Span], rows: slice) -> Tensor:
            return self.step(spans, None if self.first else hidden[rows].clone())

        if not invariance.is_invariant(step, length, self.model.config.get_text_config(decoder=True).vocab_size):
            note = f"This run is not bit-exact: on this {self.info.device}, a row's bits depend on its batch."
            self.info = replace(self.info, exact=False, notes=(*self.info.notes, note))

    @torch.inference_mode()
    def _defer_layers(self) -> None:
        from rayresume.worker.runner.cpu_steps import defer_layers

        rows = min(TRACED_ROWS, self.probe_size)
        span = Span(PROBE, SequenceInfo(Options(), rows), [0, 1, 2], 0, rows, 0, rows, [0], window_blocks=[0])
        hidden = None if self.first else noise(rows, self.width)
        defer_layers(self.model, self.parts[0].modules, self._attention, lambda: self.step([span], hidden))

    def _enable_graphs(self) -> None:
        from rayresume.kernels.cuda.checks import sampling_obstacle

        if self.loaded.worker_config.world_size > 1:
            return  # its ranks would have to capture and replay in step
        self.info = replace(self.info, is_async=True)
        if obstacle := sampling_obstacle(self.device) if self.last else None:
            note = f"Sampling runs in plain torch, which is slower and not bit-exact: {obstacle}."
            self.info = replace(self.info, exact=False, notes=(*self.info.notes, note))
        elif self.loaded.rope.varies:
            self._without_graphs("the model's rotary frequencies depend on each sequence's length")
        elif all(pool.exact for pool in self._attention.pools):  # else the attention has already warned
            from rayresume.worker.runner.cuda_graphs import DecodeGraphs

            self._graphs = DecodeGraphs(self, self.loaded.worker_config)

    def _without_graphs(self, reason: str) -> None:
        note = f"Decoding runs without CUDA graphs, which is slower: {reason}."
        self._graphs, self.info = None, replace(self.info, notes=(*self.info.notes, note))
