"""`ForwardBatch` has all that one forward pass needs, apart from weights and caches.

A transformers model has no argument for most of it. So the runner makes the batch current for the pass, and the parts
that we have put into the model (attention, recurrent state, rotary embeddings, adapters) read it from there.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor, nn

from rayresume.core.runner import Span
from rayresume.kernels.paged import StepMetadata
from rayresume.kernels.reference import AttentionOptions

# Which rows use which adapter. The key None has the rows with no adapter.
AdapterRows = Mapping[str | None, Tensor | slice]

_current: ContextVar["ForwardBatch | None"] = ContextVar("forward_batch", default=None)


class KVCache(Protocol):
    """The paged cache behind a model's attention calls. `layers/attention.py` has it."""

    is_probing: bool

    def mask_for(self, is_causal: bool, local_size: int | None, config: Any) -> Any:
        """What the model gets in place of a mask, while the cache is probing."""

    def attend(
        self,
        batch: "ForwardBatch",
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        options: AttentionOptions,
        others: dict[str, Any],
    ) -> Tensor: ...


class AdapterNumbers(NamedTuple):
    """Which rows use which adapter, known only to the device."""

    numbers: Tensor  # of each row's adapter
    groups: Any  # the same, for `GroupedKernels.linear`


class SpanGroup(NamedTuple):
    """Spans of one length, which a recurrent layer takes as one batch."""

    slots: Tensor  # of their recurrent state
    length: int
    fresh: bool  # they begin their sequences, so they have no state yet
    rows: Tensor | None = None  # their rows in the batch, span after span. None for all rows.


@dataclass(slots=True)
class HeadInputs:
    """Collects the hidden states that the model's head reads, from which a speculator drafts."""

    all_rows: bool  # or only the rows that need logits
    tensors: list[Tensor] = field(default_factory=list)  # `[rows, width]`, one for each forward pass


@dataclass(slots=True, kw_only=True)
class ForwardBatch:
    """The positions of some spans, side by side and with no padding. A row is one position."""

    spans: Sequence[Span]  # empty inside a CUDA graph, which may read nothing from the host
    input_ids: Tensor  # `[1, rows]`
    token_type_ids: Tensor | None = None
    hidden: Tensor | None = None  # `[rows, values]` from the stage before. None on the first stage.
    logit_rows: Tensor | None = None  # the rows that need logits. None for all rows.
    head_inputs: HeadInputs | None = None
    adapter_rows: AdapterRows = field(default_factory=dict)  # empty if no row has an adapter
    adapter_logit_rows: AdapterRows = field(default_factory=dict)  # the same among `logit_rows`, for the head
    # Inside a CUDA graph, these two take the place of those.
    adapter_numbers: AdapterNumbers | None = None
    adapter_logit_numbers: AdapterNumbers | None = None

    # The paged runner's caches
    kv_cache: KVCache | None = None
    metadata: StepMetadata | None = None
    state_spans: Tensor | None = None  # `[fields of StateSpans, spans]`, for the recurrent kernels
    state_groups: Sequence[SpanGroup] = ()  # the same, for a mixer that runs on a transformers cache
    # The cache runner's: one sequence's transformers cache. With None, the model makes one, and it is put here.
    cache: Any = None

    # How far the pass has come
    num_attention_calls: int = 0
    has_selected_rows: bool = False

    _token: Token["ForwardBatch | None"] = field(init=False, repr=False)

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    @property
    def needs_logits(self) -> bool:
        """False for a batch that has only the middles of prompts."""
        return self.logit_rows is None or len(self.logit_rows) > 0

    def select_logit_rows(self, hidden: Tensor, are_selected: bool = False) -> Tensor:
        """Keep only the rows that need logits, just before the head. Only the first call acts.

        The head is a large share of the work, and most positions of a prompt need no logits. With `are_selected`,
        `hidden` has only those rows already.
        """
        if self.has_selected_rows:
            return hidden
        self.has_selected_rows = True
        selected = hidden if self.logit_rows is None or are_selected else hidden.index_select(-2, self.logit_rows)
        if self.head_inputs:
            kept = hidden if self.head_inputs.all_rows else selected
            self.head_inputs.tensors.append(kept.flatten(0, -2))
        return selected


def current_batch() -> ForwardBatch:
    batch = _current.get()
    assert batch is not None, "this module can only run inside a `with ForwardBatch(...)`"
    return batch


def current_batch_or_none() -> ForwardBatch | None:
    """For the embedding and the head, which a speculator also calls on its own."""
    return _current.get()
