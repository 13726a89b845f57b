"""The paged runner: all of a micro-batch in one forward, with a paged KV cache behind the attention function."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from rayresume.core.block_manager import BLOCK_SIZE
from rayresume.core.runner import Span
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.paged import KVPool
from rayresume.model.transformers_private import attention_of, set_attention
from rayresume.model.verify.support import NotPageableError
from rayresume.worker.budget import block_budget
from rayresume.worker.latent import Latent, compress, expand
from rayresume.worker.runner import BaseRunner, LoadedStage

ATTENTION = "rayresume"
KINDS = {"full_attention", "sliding_attention", "chunked_attention"}
# Arguments of an attention function that change nothing, or that the mask has already told us.
IDLE = {"dropout", "position_ids", "use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}
IDLE |= {"return_dict", "sliding_window", "is_causal", "logits_to_keep", "deterministic", "position_embeddings"}

_running: ContextVar["PagedRunner"] = ContextVar("running")


@dataclass(frozen=True)
class _Mask:
    """What the model asked for when it made a mask. It is no tensor, so a model that computes with it fails."""

    window: int | None = None
    chunk: int | None = None

    def __getitem__(self, index: tuple[Any, ...]) -> "_Mask":
        if not all(each in (slice(None), slice(0, None)) for each in index):
            raise NotPageableError("it slices its mask")
        return self


@dataclass(frozen=True)
class _Site:
    """One call of the attention function in a forward. Most layers make one."""

    mask: _Mask
    heads: int
    key_size: int
    value_size: int
    latent: Latent | None


class PagedRunner(BaseRunner):
    def __init__(self, loaded: LoadedStage, exact: bool) -> None:
        super().__init__(loaded)
        self._sites: list[_Site] = []
        self._pools: list[KVPool] = []
        self._probing = True
        self._calls = 0
        self._discover()

        values = sum(site.heads * (site.key_size + site.value_size) for site in self._sites)
        block_bytes = values * BLOCK_SIZE * loaded.dtype.itemsize
        count = block_budget(loaded.worker_config, block_bytes)
        self._pools = [KVPool(count, s.heads, s.key_size, s.value_size, loaded.dtype, self.device) for s in self._sites]
        self._probing = False
        self.info = self.describe(
            num_blocks=count,
            block_bytes=block_bytes,
            exact=exact and loaded.optimize(None).exact and all(pool.exact for pool in self._pools),
            notes=[note for pool in self._pools for note in pool.notes],
        )

    def step(self, spans: Sequence[Span], hidden: Tensor | None) -> Tensor:
        tables = [span.blocks for span in spans]
        self._batch = AttentionMetadata(
            [span.start for span in spans], [span.stop for span in spans], tables, self.device
        )
        self._calls = 0
        ids = self.token_ids(spans)
        # With no mask, transformers would look for sequence boundaries, and wait for the device to find them.
        inputs = {"position_ids": self._batch.positions[None], "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
        previous = _running.set(self)
        try:
            return self.through(self.parts[0], spans, hidden, input_ids=ids, use_cache=False, **inputs)
        finally:
            _running.reset(previous)

    def fork(self, child: int, parent: int, length: int, copies: Sequence[tuple[int, int]]) -> None:
        for pool in self._pools:
            for source, target in copies:
                pool.copy_block(source, target)

    def free(self, key: int) -> None:
        """It keeps nothing outside the blocks."""

    def _discover(self) -> None:
        """Find the attention calls, or leave the model as it was and raise UnpackableError."""
        config, layers = self.model.config.get_text_config(decoder=True), self.parts[0].modules
        if other := set(getattr(config, "layer_types", None) or ()) - KINDS:
            raise NotPageableError(f"it has layers of the kind {min(other)}")
        if any(isinstance(module, nn.Conv1d) for layer in layers for module in layer.modules()):
            raise NotPageableError("it convolves over positions")
        stock = attention_of(config)
        set_attention(self.model, ATTENTION)
        compress(self.model, self.loaded.adapters.names if self.loaded.adapters else (), self.loaded.dtype, self.device)
        outcomes: list[list[_Site] | Exception] = []

        def probe() -> None:
            try:
                self.probe(0, self.probe_size, scored=self.probe_size)
                outcomes.append(list(self._sites) or NotPageableError("its attention is its own"))
            except (NotPageableError, TypeError, AttributeError, LookupError, ValueError) as error:
                outcomes.append(error)  # the fusion still has to finish

        self.loaded.optimize(probe)
        if not outcomes:
            probe()
        if isinstance(outcomes[0], Exception):
            set_attention(self.model, stock)
            expand(self.model)
            raise NotPageableError(str(outcomes[0])) from outcomes[0]
        self._sites = outcomes[0]
        for module in self.model.modules():
            if vars(module).get("attn_temperature_tuning"):
                module.register_forward_pre_hook(_QueryPositions().as_cache, with_kwargs=True)

    def _record(self, module: nn.Module, key: Tensor, value: Tensor, mask: Any, others: dict[str, Any]) -> _Site:
        if unknown := sorted(name for name in others.keys() - IDLE if isinstance(others[name], Tensor | float)):
            raise NotPageableError(f"its attention takes {unknown[0]}")
        if not isinstance(mask, _Mask) or key.shape[0] != 1 or key.shape[2] != self._batch.size:
            raise NotPageableError("its attention has a mask or keys of its own")
        self._sites.append(_Site(mask, key.shape[1], key.shape[3], value.shape[3], getattr(module, "latent", None)))
        return self._sites[-1]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, rows, size]` to `[1, rows, heads, size]`."""
    self = _running.get()
    q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    site = self._record(module, key, value, attention_mask, others) if self._probing else self._sites[self._calls]
    if site.latent:
        q = site.latent.queries(q)
    if self._probing:
        out = q.new_zeros(*q.shape[:2], site.value_size)
    else:
        pool, window, chunk = self._pools[self._calls], site.mask.window, site.mask.chunk
        out = pool.attend(self._batch, q, k, v, scale=scale, window=window, chunk=chunk, softcap=softcap, sinks=s_aux)
    self._calls += 1
    self.progress += 1
    return (site.latent.outputs(out) if site.latent else out)[None], None


def _mask(mask_function: Callable[..., Any], config: Any, local_size: int | None = None, **_: Any) -> _Mask | None:
    """The masks are the truth about windows: not every model tells its attention function."""
    if not _running.get()._probing:
        return None
    if mask_function(*torch.tensor([0, 0, 0, 1])):  # batch, head, query, key
        raise NotPageableError("its attention is not causal")
    chunked = local_size == getattr(config, "attention_chunk_size", None)
    return _Mask(chunk=local_size) if chunked else _Mask(window=local_size)


class _QueryPositions:
    """Llama 4 scales its queries by `arange(rows)` plus its cache's length. This makes the sum their positions."""

    def get_seq_length(self, layer: int) -> Tensor:
        batch = _running.get()._batch
        return batch.positions - torch.arange(batch.size, device=batch.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    def as_cache(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"cache": self}


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
