"""A transformers model whose forward pass runs on a pipeline's stages, where its KV cache stays."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils.deprecation import deprecate_kwarg

from rayresume.entrypoints.forward import ForwardRow
from rayresume.errors import UsageError

# As in transformers' own models, `past_key_values` is accepted as the old name of `cache`.
old_cache_name = deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")


class ForwardClient(Protocol):
    """Forward passes on the stages. A handle names the cache that one row left there."""

    def forward(self, rows: Sequence[ForwardRow]) -> list[tuple[int, NDArray[np.float32]]]:
        """For each row, a new handle and the logits of its last `keep` positions."""

    def release(self, handles: Sequence[int]) -> None:
        """Free caches. The garbage collector may call this, so it can happen at any point of any thread."""


class _Lease:
    """One forward pass's handles, released when the last cache that has them lets go."""

    def __init__(self, client: ForwardClient, handles: list[int]) -> None:
        weakref.finalize(self, client.release, handles).atexit = False

    def __deepcopy__(self, memo: Any) -> "_Lease":
        return self


class RemoteCache(Cache):
    """The tokens so far, padding included, and handles that spare the stages from running them again."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.tokens = torch.empty(0, 0, dtype=torch.long)
        self.handles: list[int | None] = []
        self.lease: _Lease | None = None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.tokens.shape[1]

    def batch_select_indices(self, indices: Tensor) -> None:
        rows = torch.arange(len(self.tokens))[indices].tolist()
        self.tokens = self.tokens[rows]
        self.handles = [self.handles[row] for row in rows]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.tokens)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative count is removed and a positive one is kept."""
        stop = int(tokens_to_remove)
        if stop != 0:
            self.tokens = self.tokens[:, :stop]

    def reset(self) -> None:
        self.tokens = self.tokens[:0, :0]
        self.release()

    def release(self) -> None:
        """Free the stages' memory. The cache stays valid, at the price of running its tokens again."""
        self.handles = [None] * len(self.tokens)
        self.lease = None


class _Row(NamedTuple):
    """A row of a batch, without its padding. Rows that are equal run only once."""

    tokens: tuple[int, ...]
    keep: int


class RemoteModel(PreTrainedModel, GenerationMixin):
    """What `Pipeline.as_transformers()` returns. It survives the loss of a stage, but not of its own process."""

    def __init__(
        self,
        config: PreTrainedConfig,
        generation_config: Mapping[str, Any],
        client: ForwardClient,
        rope_switch: int | None = None,
    ) -> None:
        if config.is_encoder_decoder:
            raise UsageError("as_transformers() needs a decoder-only model. Use generate() or stream() for this one.")
        # Given the model's own config, transformers would look in this class for the model's kernels.
        super().__init__(PreTrainedConfig())
        self.config = copy.deepcopy(config)
        self.generation_config = GenerationConfig.from_dict({**generation_config, "cache_implementation": None})
        self.client = client
        self._rope_switch = rope_switch
        # transformers reads a model's device and dtype from its parameters, so this has an empty one.
        self.anchor = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        self.eval()
        if config.architectures:  # transformers.pipeline() judges a model by its class's name
            self.__class__ = type(config.architectures[0], (RemoteModel,), {"__module__": __name__})

    @old_cache_name
    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.pop("cache", None)
        cache = RemoteCache() if given is None else _checked(given)
        try:
            return super().generate(inputs, generation_config, *args, cache=cache, **kwargs)
        except BaseException:
            cache.release()  # The traceback would keep it alive.
            raise

    def prepare_inputs_for_generation(self, input_ids: Tensor, cache: Any = None, **kwargs: Any) -> Any:
        """As Phi-3 does, run everything again when the sequence outgrows the short rotary factors."""
        if self._rope_switch and cache is not None and cache.get_seq_length() <= self._rope_switch < input_ids.shape[1]:
            cache.release()
        return super().prepare_inputs_for_generation(input_ids, cache=cache, **kwargs)

    @old_cache_name
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **unsupported: Any,
    ) -> Any:
        """The model's logits, without gradients. Padding is never run, and its logits are 0."""
        for name, value in unsupported.items():
            if value is not None and value is not False:
                raise UsageError(f"as_transformers() does not support {name}: only tokens and logits reach the stages.")
        if input_ids is None or input_ids.ndim != 2 or input_ids.is_floating_point() or not input_ids.numel():
            raise UsageError("input_ids must be a tensor of token ids with the shape [batch, length].")
        cache = RemoteCache() if cache is None or use_cache is False else _checked(cache)
        tokens = _with_cached_tokens(cache, input_ids)
        mask = _mask(tokens, attention_mask, position_ids)

        keep = input_ids.shape[1]
        if type(logits_to_keep) is int and logits_to_keep != 0:  # 0 means all.
            keep = min(keep, logits_to_keep)
        logits = self._run(cache, tokens, mask, keep)
        if isinstance(logits_to_keep, Tensor):
            logits = logits[:, logits_to_keep]
        logits = logits.to(input_ids.device)

        loss = None
        if labels is not None:
            loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=None if use_cache is False else cache)
        return output.to_tuple() if return_dict is False else output

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError("as_transformers() holds no weights to save: they are on the stages.")

    def _run(self, cache: RemoteCache, tokens: Tensor, mask: Tensor, keep: int) -> Tensor:
        """The logits of the last `keep` columns of `tokens`, which the cache then holds."""
        wanted = mask[:, -keep:]  # [batch, keep]: the positions that need logits
        rows = []
        for row_tokens, row_mask, num_wanted in zip(tokens, mask, wanted.sum(1).tolist(), strict=True):
            rows.append(_Row(tokens=tuple(row_tokens[row_mask].tolist()), keep=max(num_wanted, 1)))

        # Beams start as copies of one row, which then runs once and shares its blocks.
        old_handles = cache.handles if cache.get_seq_length() else [None] * len(rows)
        parents = dict(zip(rows, old_handles, strict=True))
        distinct = [row for row in parents if row.tokens]
        if not distinct:
            raise UsageError("attention_mask hides every token.")
        replies = self.client.forward([ForwardRow(list(row.tokens), parents[row], row.keep) for row in distinct])
        handle_of = {}
        logits_of = {}
        for row, (handle, row_logits) in zip(distinct, replies, strict=True):
            handle_of[row] = handle
            logits_of[row] = row_logits

        cache.lease = _Lease(self.client, list(handle_of.values()))
        cache.tokens = tokens
        cache.handles = [handle_of.get(row) for row in rows]

        vocab_size = logits_of[distinct[0]].shape[1]
        logits = np.zeros((len(rows), keep, vocab_size), np.float32)
        for index, (row, row_wanted) in enumerate(zip(rows, wanted.numpy(), strict=True)):
            if row_wanted.any():
                logits[index, row_wanted] = logits_of[row]
        return torch.from_numpy(logits)


def _with_cached_tokens(cache: RemoteCache, input_ids: Tensor) -> Tensor:
    """A new tensor with the cache's tokens, followed by `input_ids`."""
    if cache.get_seq_length() == 0:
        return input_ids.cpu().clone()
    if len(cache.tokens) != len(input_ids):
        raise UsageError(f"The cache has {len(cache.tokens)} rows, but input_ids has {len(input_ids)}.")
    return torch.cat([cache.tokens, input_ids.cpu()], 1)


def _checked(cache: Cache) -> RemoteCache:
    if not isinstance(cache, RemoteCache):
        raise UsageError(
            f"as_transformers() can't use a {type(cache).__name__}. Pass a cache that it returned, or none."
        )
    return cache


def _mask(tokens: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """Which of `tokens` are not padding. It refuses positions that differ from those that the stages will use."""
    mask = torch.ones_like(tokens, dtype=torch.bool) if attention_mask is None else attention_mask.cpu().bool()
    if mask.shape != tokens.shape:
        raise UsageError(
            f"attention_mask must cover the cache and input_ids: {list(tokens.shape)}, not {list(mask.shape)}."
        )
    if position_ids is not None:
        new = slice(-position_ids.shape[-1], None)
        expected = mask.cumsum(1)[:, new] - 1
        is_wrong = (position_ids.cpu() != expected) & mask[:, new]
        if is_wrong.any():
            raise UsageError("position_ids must count each row's unmasked tokens from 0. To generate, pad on the left.")
    return mask
