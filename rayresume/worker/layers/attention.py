"""The attention function that a model's own code calls, with a paged KV cache behind it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.runner import Copies, Pool, Span
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.paged import KVPool
from rayresume.model.transformers_private import attention_of, set_attention
from rayresume.model.verify.support import NotPageableError
from rayresume.worker.layers.latent import Latent, compress, expand

ATTENTION = "rayresume"
# Arguments of an attention function that change nothing, or that the mask has already told us.
IDLE = {"dropout", "position_ids", "use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}
IDLE |= {"return_dict", "sliding_window", "is_causal", "logits_to_keep", "deterministic", "position_embeddings"}

_running: ContextVar["PagedAttention"] = ContextVar("running")


@dataclass(frozen=True)
class _Mask:
    """What the model asked for when it made a mask. It is no tensor, so a model that computes with it fails."""

    window: int | None = None
    chunk: int | None = None

    @property
    def reach(self) -> int:
        """The most positions that a query sees, or 0 for all."""
        return self.window or self.chunk or 0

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


class Metadata(NamedTuple):
    """A step's, for each kind of layer."""

    full: AttentionMetadata
    windowed: AttentionMetadata | None = None


def metadata_of(spans: Sequence[Span], pool: Pool, device: torch.device) -> AttentionMetadata:
    starts, stops = [span.start for span in spans], [span.stop for span in spans]
    tables = [span.window_blocks if pool is Pool.WINDOWED else span.blocks for span in spans]
    both_ways, windows = [span.context.bidirectional for span in spans], [span.context.window for span in spans]
    return AttentionMetadata(starts, stops, tables, device, both_ways, windows)


class PagedAttention:
    """Until `allocate`, a forward only notes the attention calls that it makes."""

    def __init__(
        self, model: Any, keep: Collection[str], dtype: torch.dtype, device: torch.device, on_call: Callable[[], None]
    ) -> None:
        self._model, self._dtype, self._device, self.on_call = model, dtype, device, on_call
        self._stock = attention_of(model.config.get_text_config(decoder=True))
        self.sites: list[_Site] = []
        self.pools: list[KVPool] = []
        self.window = 0  # the layers that see no further back than this have their own blocks
        self._probing = True
        self._calls = 0
        set_attention(model, ATTENTION)
        compress(model, keep, dtype, device)

    def free_outside_windows(self, max_model_len: int) -> None:
        self.window = max((site.mask.reach for site in self.sites if site.mask.reach < max_model_len), default=0)

    def is_windowed(self, site: _Site) -> bool:
        return 0 < site.mask.reach <= self.window

    def block_bytes(self, pool: Pool) -> int:
        sites = (site for site in self.sites if self.is_windowed(site) == (pool is Pool.WINDOWED))
        return sum(site.heads * (site.key_size + site.value_size) for site in sites) * BLOCK_SIZE * self._dtype.itemsize

    def undo(self) -> None:
        set_attention(self._model, self._stock)
        expand(self._model)

    def allocate(self, num_blocks: int, num_window_blocks: int) -> None:
        for site in self.sites:
            blocks = num_window_blocks if self.is_windowed(site) else num_blocks
            self.pools.append(KVPool(blocks, site.heads, site.key_size, site.value_size, self._dtype, self._device))
        self._probing = False
        for module in self._model.modules():
            if vars(module).get("attn_temperature_tuning"):
                module.register_forward_pre_hook(_QueryPositions().as_cache, with_kwargs=True)

    def copy(self, copies: Copies) -> None:
        for site, pool in zip(self.sites, self.pools, strict=True):
            for source, target in copies.blocks[self.is_windowed(site)]:
                pool.copy_block(source, target)

    @contextmanager
    def over(self, metadata: Metadata) -> Iterator[None]:
        """Around one forward."""
        self.metadata, self._calls = metadata, 0
        if self._probing:
            self.sites = []
        previous = _running.set(self)
        try:
            yield
        finally:
            _running.reset(previous)

    def _record(self, module: nn.Module, key: Tensor, value: Tensor, mask: Any, others: dict[str, Any]) -> _Site:
        if unknown := sorted(name for name in others.keys() - IDLE if isinstance(others[name], Tensor | float)):
            raise NotPageableError(f"its attention takes {unknown[0]}")
        if not isinstance(mask, _Mask) or key.shape[0] != 1 or key.shape[2] != self.metadata.full.size:
            raise NotPageableError("its attention has a mask or keys of its own")
        self.sites.append(_Site(mask, key.shape[1], key.shape[3], value.shape[3], getattr(module, "latent", None)))
        return self.sites[-1]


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
    site = self._record(module, key, value, attention_mask, others) if self._probing else self.sites[self._calls]
    if site.latent:
        q = site.latent.queries(q)
    if self._probing:
        out = q.new_zeros(*q.shape[:2], site.value_size)
    else:
        pool, window, chunk = self.pools[self._calls], site.mask.window, site.mask.chunk
        batch = (self.is_windowed(site) and self.metadata.windowed) or self.metadata.full
        out = pool.attend(batch, q, k, v, scale=scale, window=window, chunk=chunk, softcap=softcap, sinks=s_aux)
    self._calls += 1
    self.on_call()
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
        batch = _running.get().metadata.full
        return batch.positions - torch.arange(batch.size, device=batch.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    def as_cache(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"cache": self}


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
