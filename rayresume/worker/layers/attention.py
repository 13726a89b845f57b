"""The attention function that a model's own code calls, with a paged KV cache behind it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.runner import Copies, Pool, Span
from rayresume.kernels.backend import KernelBackend
from rayresume.kernels.memory import to_device
from rayresume.kernels.metadata import AttentionMetadata
from rayresume.kernels.paged import AttentionKernel, AttentionLayer, KVPool, KVShape, StepMetadata
from rayresume.kernels.reference import AttentionOptions
from rayresume.model.transformers_private import attention_of, set_attention
from rayresume.model.verify.support import NotPageableError
from rayresume.worker.forward_batch import ForwardBatch, current_batch
from rayresume.worker.layers.latent import Latent, compress, expand

ATTENTION = "rayresume"  # the name under which transformers knows our attention function
OPTION_NAMES = {"scaling", "softcap", "s_aux"}  # the arguments of an attention function that we apply
# The arguments that change nothing, or that the mask has already told us about
IGNORED = {"dropout", "position_ids", "use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}
IGNORED |= {"return_dict", "sliding_window", "is_causal", "logits_to_keep", "deterministic", "position_embeddings"}


@dataclass(frozen=True)
class Mask:
    """What the model asked for when it made a mask. It is no tensor, so a model that computes with it fails."""

    window: int | None = None
    chunk: int | None = None

    @property
    def reach(self) -> int:
        """The most positions that a query sees, or 0 for all."""
        return self.window or self.chunk or 0

    def __getitem__(self, index: tuple[Any, ...]) -> "Mask":
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise NotPageableError("it slices its mask")
        return self

    def to(self, *_: Any) -> "Mask":
        return self


@dataclass(frozen=True)
class Site:
    """One call of the attention function in a forward pass. Most layers make one."""

    mask: Mask
    shape: KVShape
    options: AttentionOptions
    latent: Latent | None


class PagedAttention:
    """A model's KV cache: a pool of blocks for each attention call, in the order of the calls.

    Until `allocate`, it is probing: a forward pass only notes its attention calls, which return zeros.
    """

    def __init__(
        self,
        model: Any,
        kernels: KernelBackend,
        dtype: torch.dtype,
        keep: Collection[str] = (),
        count_progress: Callable[[], None] = lambda: None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        """`keep` names the modules that must still be called, as they have adapters."""
        self._model = model
        self._kernels = kernels
        self._dtype = dtype
        self._cache_dtype = cache_dtype or dtype
        self._stock_attention = attention_of(model.config.get_text_config(decoder=True))
        self.count_progress = count_progress
        self.is_probing = True
        self.sites: list[Site] = []
        self.pools: list[KVPool] = []
        self._pending_copies: dict[Pool, dict[int, int]] = {kind: {} for kind in Pool}  # each target's source
        self.window = 0  # the layers that see no further back than this have block tables of their own
        set_attention(model, ATTENTION)
        compress(model, keep, dtype, kernels)

    # One step

    def metadata_of(self, spans: Sequence[Span]) -> StepMetadata:
        """Where the spans' rows lie in the pools."""
        starts = [span.start for span in spans]
        stops = [span.stop for span in spans]
        bidirectional = [span.context.prompt.bidirectional_length for span in spans]
        windows = [span.context.window for span in spans]

        def under(tables: list[Sequence[int]]) -> AttentionMetadata:
            return AttentionMetadata(starts, stops, tables, self._kernels.device, bidirectional, windows)

        full = under([span.blocks for span in spans])
        return StepMetadata(full, under([span.window_blocks for span in spans]) if self.window else None)

    def attend(
        self,
        batch: ForwardBatch,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Any,
        options: AttentionOptions,
        others: dict[str, Any],
    ) -> Tensor:
        """The batch's next attention call. From `[1, heads, rows, size]` to `[rows, heads, size]`."""
        assert batch.metadata
        number = batch.num_attention_calls
        batch.num_attention_calls += 1
        if self.is_probing:
            del self.sites[number:]
            self.sites.append(site_of(module, k, v, mask, options, others, batch.metadata.full.size))
        site = self.sites[number]

        q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
        if site.latent:
            q = site.latent.queries(q)
        if self.is_probing:
            mixed = q.new_zeros(*q.shape[:2], site.shape.value_size)
        else:
            metadata = batch.metadata.of_layer(self._is_windowed(site))
            options = options._replace(window=site.mask.window, chunk=site.mask.chunk)
            mixed = self.pools[number].attend(metadata, q, k, v, options)
        self.count_progress()
        return site.latent.outputs(mixed) if site.latent else mixed

    def copy(self, copies: Copies) -> None:
        """Note the copies for `finish_copies`. A step may follow hundreds of forks, and makes their copies together."""
        for kind, pending in self._pending_copies.items():
            for source, target in copies.blocks[kind]:
                pending[target] = pending.get(source, source)  # A copy of a pending copy reads the original.

    def finish_copies(self) -> None:
        """Call it before the cache is used."""
        for kind, pending in self._pending_copies.items():
            if not pending:
                continue
            sources, targets = to_device(torch.tensor([list(pending.values()), list(pending)]), self._kernels.device)
            for site, pool in zip(self.sites, self.pools, strict=True):
                if self._pool_kind(site) is kind:
                    pool.copy_blocks(sources, targets)
            pending.clear()

    # Starting up

    def mask_for(self, is_causal: bool, local_size: int | None, config: Any) -> Mask:
        if not is_causal:
            raise NotPageableError("its attention is not causal")
        is_chunked = local_size == getattr(config, "attention_chunk_size", None)
        return Mask(chunk=local_size) if is_chunked else Mask(window=local_size)

    def free_outside_windows(self, max_model_len: int) -> None:
        """Give the layers with a sliding window their own block tables, so that older blocks can be freed."""
        self.window = max((site.mask.reach for site in self.sites if site.mask.reach < max_model_len), default=0)

    def block_bytes(self, pool: Pool) -> int:
        """What one block takes in all layers that use this kind of pool."""
        shapes = [self._storage(site)[1] for site in self.sites if self._pool_kind(site) is pool]
        return sum(shape.size for shape in shapes) * BLOCK_SIZE * self._cache_dtype.itemsize

    def _storage(self, site: Site) -> tuple[AttentionKernel, KVShape]:
        kernel = self._kernels.attention(site.shape, self._dtype, self._cache_dtype)
        return kernel, site.shape._replace(values_in_keys=site.latent is not None and kernel.reads_values_in_keys)

    def allocate(self, num_blocks: int, num_window_blocks: int) -> None:
        for site in self.sites:
            kernel, shape = self._storage(site)
            blocks = num_window_blocks if self._is_windowed(site) else num_blocks
            self.pools.append(KVPool(kernel, blocks, shape, self._cache_dtype, self._kernels.device))
        self.is_probing = False
        for module in self._model.modules():
            if vars(module).get("attn_temperature_tuning"):
                module.register_forward_pre_hook(_QueryPositions().as_cache, with_kwargs=True)

    def undo(self) -> None:
        """Give the model its own attention back."""
        set_attention(self._model, self._stock_attention)
        expand(self._model)

    @property
    def exact(self) -> bool:
        return all(pool.kernel.exact for pool in self.pools)

    @property
    def notes(self) -> list[str]:
        return [note for pool in self.pools for note in pool.kernel.notes]

    def layers(self) -> list[AttentionLayer]:
        """Each call's pool and options, for a caller that goes to the kernels itself. Latent attention is left out."""
        return [
            AttentionLayer(pool, site.options, self._is_windowed(site))
            for site, pool in zip(self.sites, self.pools, strict=True)
            if not site.latent
        ]

    def _is_windowed(self, site: Site) -> bool:
        return 0 < site.mask.reach <= self.window

    def _pool_kind(self, site: Site) -> Pool:
        return Pool.WINDOWED if self._is_windowed(site) else Pool.FULL


def site_of(
    module: nn.Module, k: Tensor, v: Tensor, mask: Any, options: AttentionOptions, others: dict[str, Any], rows: int
) -> Site:
    """Raises NotPageableError for a call that our kernels would get wrong."""
    unknown = sorted(name for name in others.keys() - IGNORED if isinstance(others[name], Tensor | float))
    if unknown:
        raise NotPageableError(f"its attention takes {unknown[0]}")
    if not isinstance(mask, Mask) or k.shape[0] != 1 or k.shape[2] != rows:
        raise NotPageableError("its attention has a mask or keys of its own")
    return Site(
        mask=mask,
        shape=KVShape(kv_heads=k.shape[1], key_size=k.shape[3], value_size=v.shape[3]),
        options=options._replace(window=mask.window, chunk=mask.chunk),
        latent=getattr(module, "latent", None),
    )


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
    """What transformers calls. From `[1, heads, rows, size]` to `[1, rows, heads, size]`, with no attention weights."""
    batch = current_batch()
    assert batch.kv_cache
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, softcap=softcap, sinks=s_aux)
    return batch.kv_cache.attend(batch, module, query, key, value, attention_mask, options, others)[None], None


def _mask(mask_function: Callable[..., Any], config: Any, local_size: int | None = None, **_: Any) -> Mask:
    """What transformers calls to make a mask. Windows are learnt here, as not every model tells its attention."""
    kv_cache = current_batch().kv_cache
    if not (kv_cache and kv_cache.is_probing):
        return Mask()  # The cache knows each call's mask by now.
    # Does query 0 see key 1? The first two arguments are the batch and the head.
    sees_ahead = mask_function(*torch.tensor([0, 0, 0, 1]))
    return kv_cache.mask_for(not sees_ahead, local_size, config)


class _QueryPositions:
    """Stands in for a cache. Llama 4 scales its queries by `arange(rows)` plus its cache's length.

    This one's "length" has a value for each row, which makes that sum the row's position.
    """

    def get_seq_length(self, layer: int) -> Tensor:
        metadata = current_batch().metadata
        assert metadata
        return metadata.full.positions - torch.arange(metadata.full.size, device=metadata.full.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    def as_cache(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"cache": self}


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
