"""The paged runner: a whole batch in one forward pass, over pools of KV blocks and of recurrent state."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, LinearAttentionLayer

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.runner import CacheKind, Copies, Pool, Rows, Span
from rayresume.kernels.checks import noise
from rayresume.kernels.memory import to_host
from rayresume.model.fusion.fuser import UnfitError
from rayresume.model.fusion.layers import FusedForward
from rayresume.model.fusion.trace import trace
from rayresume.model.verify.support import PAGING_FAILURES, Method, NotPageableError, Support
from rayresume.sample.sampler import can_sample_ahead, plain_samples, sample_ahead
from rayresume.worker.forward_batch import ForwardBatch, HeadInputs
from rayresume.worker.layers.attention import PagedAttention
from rayresume.worker.layers.recurrent import RecurrentStates
from rayresume.worker.layers.written_attention import WrittenAttention, with_written_attention
from rayresume.worker.runner import invariance
from rayresume.worker.runner.base import BaseRunner, Output, has_placeholders, probe_span
from rayresume.worker.runner.budget import cache_budget, divide, max_idle_blocks
from rayresume.worker.runner.cuda_graphs import GraphError, Replayed, StepGraphs
from rayresume.worker.runner.explicit_model import ExplicitModel
from rayresume.worker.runner.loaded import LoadedStage
from rayresume.worker.runner.step_buffers import graph_chooses

# The kinds of layer that this runner knows, by their names in a config's `layer_types`
ATTENDING = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT = {name for name, kind in DYNAMIC_LAYER_TYPE_MAPPING.items() if issubclass(kind, LinearAttentionLayer)}
STATELESS = {"dummy", "mlp", "moe"}
SLOTS_PER_KEPT_STATE = 8  # For so many sequences, the prefix cache has room for one recurrent state.
TRACED_ROWS = 3
# The explicit model is checked on the last positions of these tokens: on more rows than were traced, and on one.
CHECKED_TOKENS = [0, 2, 1, 2, 1]
CHECKED_ROWS = (4, 1)


class PagedRunner(BaseRunner):
    def __init__(self, loaded: LoadedStage, support: Support) -> None:
        """If it raises NotPageableError, the model is left in a state that the cache runner can use."""
        super().__init__(loaded)
        text_config = self.model.config.get_text_config(decoder=True)
        layer_types = set(getattr(text_config, "layer_types", None) or ())
        unknown_types = layer_types - ATTENDING - RECURRENT - STATELESS
        if unknown_types:
            raise NotPageableError(f"it has layers of the kind {min(unknown_types)}")
        is_hybrid = bool(layer_types & RECURRENT)

        adapted = loaded.adapters.names if loaded.adapters else ()
        self._attention = PagedAttention(
            self.model, loaded.kernels, loaded.dtype, adapted, self._count_progress, loaded.cache_dtype
        )
        has_whole_mixers = is_hybrid and loaded.worker_config.world_size == 1
        scans = loaded.kernels.recurrent(loaded.dtype) if has_whole_mixers else None
        self._states = RecurrentStates(text_config, self.device, support.general is Method.STEPWISE, scans)
        self.explicit_model: ExplicitModel | None = None
        self._graphs: StepGraphs | None = None
        self._tokens_on_device = False  # the graphs have the last step's tokens, and the host may not yet
        self._discover(is_hybrid)

        self._kv_caches = [self._attention]
        if self.drafter and self.drafter.speculator.attention:
            self._kv_caches.append(self.drafter.speculator.attention)
        if self.device.type == "cuda" or self.drafter:
            self.probe([probe_span(0, self.probe_size, scored=self.probe_size)] * self.probe_count, drafts=True)
        if not is_hybrid:  # A state is not kept under a window, so a hybrid would have no prefix cache.
            self._attention.free_outside_windows(loaded.worker_config.max_model_len)
        sizes = self._allocate()
        self.info = self.describe(
            **sizes,
            cache_kind=CacheKind.STATE if self._states.slot_bytes else CacheKind.POSITIONS,
            exact=support.exact and loaded.optimizer.exact and self._attention.exact and self._states.exact,
            notes=self._attention.notes,
        )

        self.explicit_model = self._make_explicit()
        if loaded.kernels.sums_follow_batch:
            self._check_invariance()
        if loaded.kernels.has_graphs:
            self._enable_graphs()

    # One step

    def _start(
        self, spans: Sequence[Span], rows: Rows | None, wants_drafts: bool, finish_previous: Callable[[], None]
    ) -> Output:
        if not self._tokens_on_device and has_placeholders(spans):
            finish_previous()
        self._tokens_on_device = False
        self._finish_copies()
        replayed = self._replay_graph(spans, rows)
        if replayed is None:
            return super()._start(spans, rows, wants_drafts, finish_previous)
        if replayed.tokens is None:
            return self.fetch_rows(replayed.output)
        if not wants_drafts and graph_chooses(spans):
            self._tokens_on_device = True
            return self.later(to_host(replayed.tokens), lambda tokens: plain_samples(spans, tokens.tolist()))

        # Penalties and grammars need the last tokens on the host. It works them out while the card runs the layers.
        finish_previous()
        if wants_drafts or not can_sample_ahead(spans):
            return self.answer(spans, replayed.output, replayed.head_inputs if wants_drafts else None)
        assert self._graphs
        chosen, samples_of = sample_ahead(spans, replayed.output)
        self._graphs.note_tokens(spans, chosen)
        self._tokens_on_device = True
        return self.later(to_host(chosen), lambda tokens: samples_of(tokens.tolist()))

    def step(self, spans: Sequence[Span], hidden: Tensor | None, head_inputs: HeadInputs | None = None) -> Tensor:
        self._finish_copies()
        # No token type means "no type". So spans with types and spans without can't share a forward pass.
        if self.first and len(set(map(_has_token_types, spans))) > 1:
            runs = [list(run) for _, run in groupby(spans, _has_token_types)]
            return self.join([self.step(run, None, head_inputs) for run in runs])
        return self.run_batch(self.new_batch(spans, hidden, head_inputs))

    def new_batch(self, spans: Sequence[Span], hidden: Tensor | None, head_inputs: HeadInputs | None) -> ForwardBatch:
        batch = super().new_batch(spans, hidden, head_inputs)
        batch.metadata = self._attention.metadata_of(spans)
        batch.state_spans = self._states.spans_of(spans)
        batch.state_groups = self._states.group(spans)
        return batch

    def run_batch(self, batch: ForwardBatch) -> Tensor:
        """One forward pass: through the explicit model if there is one, and otherwise through transformers' own."""
        batch.kv_cache = self._attention
        if self.explicit_model and self.explicit_model.takes(batch):
            return self.explicit_model(batch)
        return self._stock_forward(batch)

    def _stock_forward(self, batch: ForwardBatch) -> Tensor:
        assert batch.metadata
        inputs = {
            "input_ids": batch.input_ids,
            "position_ids": batch.metadata.full.positions[None],
            # With no mask, transformers would look for the ends of sequences, and wait for the device to find them.
            "attention_mask": torch.ones_like(batch.input_ids, dtype=torch.bool),
            "use_cache": False,
        }
        if batch.token_type_ids is not None:
            inputs["token_type_ids"] = batch.token_type_ids
        if batch.cache is not None:  # only while the recurrent layers are being found
            inputs[self.cache_argument] = batch.cache
        if not self._attention.sites:  # An attention call is what counts as progress.
            self._count_progress()
        return self.parts[0].run(batch, lambda: self.model(**inputs).logits)

    def _replay_graph(self, spans: Sequence[Span], rows: Rows | None) -> Replayed | None:
        """Returns None if the step has to run eagerly."""
        if self._graphs is None:
            return None
        self._count_progress()
        try:
            return self._graphs.run(spans, lambda: self.hidden_of(rows))
        except GraphError as error:
            self._add_note(str(error))
            return None

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None and not self._graphs.is_off

    def fork(self, child: int, parent: int, length: int, copies: Copies) -> None:
        with torch.inference_mode():
            for kv_cache in self._kv_caches:
                kv_cache.copy(copies)
            self._states.copy(*copies.slots)

    @torch.inference_mode()
    def keep_state(self, slot: int, place: int) -> None:
        self._states.copy(slot, self._slot_of(place))

    @torch.inference_mode()
    def restore_state(self, slot: int, place: int) -> None:
        self._states.copy(self._slot_of(place), slot)

    def _slot_of(self, place: int) -> int:
        """The kept states follow the sequences' slots, and that of a graph's padding."""
        return (self.info.num_slots or 0) + 1 + place

    def _finish_copies(self) -> None:
        for kv_cache in self._kv_caches:
            kv_cache.finish_copies()

    def free(self, key: int) -> None:
        if self._graphs:
            self._graphs.free(key)

    def preserved(self, state_slots: Tensor) -> AbstractContextManager[None]:
        return self._states.preserved(state_slots)

    # Starting up

    def _discover(self, is_hybrid: bool) -> None:
        """Find the attention calls and the recurrent modules, and fuse what can be fused."""
        failures: list[Exception] = []
        rows = min(TRACED_ROWS, self.probe_size)
        spans = [probe_span(0, rows, scored=rows)]
        layers = self.parts[0].modules

        @torch.inference_mode()
        def probe(cache: Any = None) -> None:
            batch = self.new_batch(spans, self.probe_hidden(spans), None)
            batch.cache = cache
            try:
                self.run_batch(batch)
            except PAGING_FAILURES as error:
                failures.append(error)  # it is raised later, as the fusion must not stop halfway

        if is_hybrid:
            self.loaded.optimizer.attach_kernels()
            try:
                self._states.discover(layers, probe)
            except NotPageableError as error:
                failures.append(error)
        elif any(isinstance(module, torch.nn.Conv1d) for layer in layers for module in layer.modules()):
            failures.append(NotPageableError("it convolves over positions"))
        written = [] if is_hybrid else with_written_attention(layers)
        for module in written:
            module.forward = WrittenAttention(module, self.loaded.worker_config.max_model_len)
        if not failures:
            self.loaded.optimizer.fuse(probe)
            probe()
        if not (failures or is_hybrid or self._attention.sites):
            failures.append(NotPageableError("its attention is its own"))
        if failures:
            for module in written:
                del module.forward
            self._states.undo()
            self._attention.undo()
            raise NotPageableError(str(failures[0])) from failures[0]

    def _allocate(self) -> dict[str, Any]:
        """Make the pools, and return their sizes. Each has one block or slot more, for a graph's padding."""
        config = self.loaded.worker_config
        window = self._attention.window
        block_bytes = sum(kv_cache.block_bytes(Pool.FULL) for kv_cache in self._kv_caches)
        window_block_bytes = sum(kv_cache.block_bytes(Pool.WINDOWED) for kv_cache in self._kv_caches)
        slot_bytes = self._states.slot_bytes + self._states.slot_bytes // SLOTS_PER_KEPT_STATE
        num_blocks, num_slots = cache_budget(
            config,
            block_bytes + window_block_bytes,
            slot_bytes,
            others=self.loaded.others_bytes,
            working=config.max_sequences * self._states.working_bytes,
        )
        num_window_blocks = None
        if window:
            num_blocks, num_window_blocks = divide(config, num_blocks, block_bytes, window_block_bytes, window)
        for kv_cache in self._kv_caches:
            kv_cache.allocate(num_blocks + 1, (num_window_blocks or 0) + 1)
        # To keep a state, a sequence runs a prefix again, into blocks that others read. So it must write the same bits.
        num_kept_states = (num_slots or 0) // SLOTS_PER_KEPT_STATE if self._states.exact else 0
        self._states.allocate((num_slots or 0) + 1 + num_kept_states)
        return {
            "num_blocks": num_blocks,
            "block_bytes": block_bytes,
            "num_slots": num_slots,
            "slot_bytes": slot_bytes,
            "num_kept_states": num_kept_states,
            "window": window,
            "num_window_blocks": num_window_blocks,
            "window_block_bytes": window_block_bytes,
            "max_idle_blocks": max_idle_blocks(config, block_bytes + window_block_bytes),
        }

    @torch.inference_mode()
    def _make_explicit(self) -> ExplicitModel | None:
        """Build it from a trace. Then compare it with the model's own forward, on other rows, tokens and positions."""
        are_fused = all(isinstance(layer.forward, FusedForward) for layer in self.parts[0].modules)
        if not are_fused or self.loaded.worker_config.max_model_len < len(CHECKED_TOKENS):
            return None

        def new_batch(start: int, tokens: list[int]) -> ForwardBatch:
            rows = len(tokens) - start
            span = replace(probe_span(start, len(tokens), scored=rows), tokens=tokens)
            hidden = None if self.first else noise(rows, self.width).to(self.device, self.loaded.dtype)
            batch = self.new_batch([span], hidden, None)
            batch.kv_cache = self._attention
            return batch

        traced = trace(self.model, lambda: self._stock_forward(new_batch(0, [0, 1, 2])))
        try:
            explicit_model = ExplicitModel(self.loaded, self._attention, traced)
        except UnfitError:
            return None
        for rows in CHECKED_ROWS:
            start = len(CHECKED_TOKENS) - rows
            expected = self._stock_forward(new_batch(start, CHECKED_TOKENS))
            try:
                got = explicit_model(new_batch(start, CHECKED_TOKENS))
            except (torch.AcceleratorError, torch.OutOfMemoryError):
                raise
            except (RuntimeError, UnfitError):  # the trace has fixed a size
                return None
            if not invariance.same_bits(got, expected):
                return None
        return explicit_model

    @torch.inference_mode()
    def _check_invariance(self) -> None:
        if not self.info.exact:
            return
        num_blocks = min(self.info.num_blocks, self.info.num_window_blocks or self.info.num_blocks)
        length = min(invariance.LENGTH, self.loaded.worker_config.max_model_len, BLOCK_SIZE * num_blocks)
        hidden = noise(length, self.width).to(self.device, self.loaded.dtype)

        def step(span: Span) -> Tensor:
            return self.step([span], None if self.first else hidden[span.start : span.stop].clone())

        if not invariance.is_invariant(step, length, self.model.config.get_text_config(decoder=True).vocab_size):
            note = f"This run is not bit-exact: on this {self.info.device}, a row's bits depend on its batch."
            self.info = replace(self.info, exact=False, notes=(*self.info.notes, note))

    def _enable_graphs(self) -> None:
        if self.loaded.worker_config.world_size > 1:
            return  # its ranks would have to capture and replay in step
        self.info = replace(self.info, is_async=True)
        obstacle = self.loaded.kernels.sampling_obstacle() if self.last else None
        if obstacle:
            note = f"Sampling runs in plain torch, which is slower and not bit-exact: {obstacle}."
            self.info = replace(self.info, exact=False, notes=(*self.info.notes, note))
        elif self.loaded.rope_varies:
            reason = "the model's rotary frequencies depend on each sequence's length"
            self._add_note(f"Steps run without CUDA graphs, which is slower: {reason}.")
        elif self._attention.exact:  # otherwise attention runs in plain torch, and has already said so
            self._graphs = StepGraphs(self)

    def _add_note(self, note: str) -> None:
        self.info = replace(self.info, notes=(*self.info.notes, note))


def _has_token_types(span: Span) -> bool:
    return bool(span.context.prompt.token_types)
