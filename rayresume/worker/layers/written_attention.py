"""Paged attention for a module that writes attention out as two products and a softmax, as those with ALiBi do.

While such a module runs, the first product makes no tensor. It makes a `Scores`, which notes what is done to it: a
scale, a bias, a mask, the softmax. The second product then calls the paged cache with all of that.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rayresume.kernels.reference import BIAS_MARGIN, AttentionOptions
from rayresume.model.verify.support import NotPageableError
from rayresume.worker.forward_batch import current_batch
from rayresume.worker.layers.attention import Mask

PRODUCTS = {"matmul", "bmm", "baddbmm"}
LINEAR_TOLERANCE = 1e-2  # A bias may have been rounded to 16 bits.


@dataclass(frozen=True)
class Scores:
    """Stands for `queries @ keys * scale + bias`. A method that it lacks ends the attempt to page the model."""

    queries: Tensor  # `[..., heads, rows, size]`
    keys: Tensor  # `[..., heads, size, rows]`
    scale: float = 1.0
    bias: Tensor | None = None  # `[..., heads, 1, rows]`
    mask: Mask | None = None
    are_weights: bool = False  # after the softmax

    def __mul__(self, factor: float) -> Self:
        if not isinstance(factor, float) or self.bias is not None or self.are_weights:
            raise NotPageableError("it multiplies its attention scores")
        return replace(self, scale=self.scale * factor)

    def __add__(self, other: Tensor | Mask) -> Self:
        if isinstance(other, Mask):
            return self.masked_fill(other, -torch.inf)
        if self.bias is not None or self.are_weights:
            raise NotPageableError("it adds more than one bias to its attention scores")
        return replace(self, bias=other)

    def masked_fill(self, mask: Mask, _: float) -> Self:
        if not isinstance(mask, Mask) or self.are_weights:
            raise NotPageableError("its attention has a mask of its own")
        return replace(self, mask=mask)

    def _unchanged(self, *_: Any) -> Self:
        return self

    view = to = float = _unchanged

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """With this, torch's functions accept it as an argument. `WrittenAttention` then takes their calls."""
        raise NotPageableError("it computes with its attention scores")


class WrittenAttention(TorchFunctionMode):
    """The `forward` of such a module."""

    def __init__(self, module: nn.Module, max_model_len: int) -> None:
        super().__init__()
        self.__wrapped__ = module.forward
        self._module = module
        self._reach = max_model_len + BIAS_MARGIN
        self._bias: Tensor | None = None  # as `AttentionOptions.bias`. It is worked out in the first pass.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self.__wrapped__(*args, **kwargs)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match function.__name__, args:
            case "baddbmm", (bias,) if kwargs.get("beta", 1) == 1:
                return Scores(kwargs["batch1"], kwargs["batch2"], kwargs.get("alpha", 1.0), bias)
            case "matmul" | "bmm", (Tensor(ndim=3 | 4) as queries, Tensor(ndim=3 | 4) as keys):
                return Scores(queries, keys)
            case "softmax", (Scores() as scores,) if kwargs.get("dim") == -1:
                return replace(scores, are_weights=True)
            case "dropout", (Scores() as scores, *_):
                return scores
            case "matmul" | "bmm", (Scores(are_weights=True) as scores, values):
                return self._attend(scores, values)
        return function(*args, **kwargs)

    def _attend(self, scores: Scores, values: Tensor) -> Tensor:
        batch = current_batch()
        assert batch.kv_cache
        if scores.bias is not None and self._bias is None:
            self._bias = _alibi(scores.bias, self._reach)
        q, k, v = (x.reshape(1, -1, *x.shape[-2:]) for x in (scores.queries, scores.keys.mT, values))
        options = AttentionOptions(scores.scale, bias=self._bias)
        mixed = batch.kv_cache.attend(batch, self._module, q, k, v, scores.mask, options, {})
        return mixed.transpose(0, 1).view(values.shape)


def _alibi(bias: Tensor, reach: int) -> Tensor:
    """The table for a bias that rises evenly with a key's position. A softmax is the same wherever that is 0."""
    if bias.shape[-2] != 1 or bias.shape[-1] < 3:
        raise NotPageableError("its attention has a bias that is not ALiBi")
    rises = bias.flatten(0, -2).float().diff()
    slopes = rises[:, :1]
    if not torch.allclose(rises, slopes.expand_as(rises), rtol=LINEAR_TOLERANCE, atol=0):
        raise NotPageableError("its attention has a bias that is not ALiBi")
    return slopes * torch.arange(-reach, reach + 1, device=bias.device)


def with_written_attention(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules whose own code has a softmax and a product, unless the layers call an attention function."""
    names = {}
    for layer in layers:
        for module in layer.modules():
            names[module] = set(inspect.unwrap(type(module).forward).__code__.co_names)
    if any("ALL_ATTENTION_FUNCTIONS" in used for used in names.values()):
        return []
    return [module for module, used in names.items() if "softmax" in used and used & PRODUCTS]
