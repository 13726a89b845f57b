"""Runs all of a CPU stage's layers in one kernel call, which is to a CPU what a graph is to a GPU.

The model's own loop still calls each layer, but all but the last only note their arguments and hand their input on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from rayresume.kernels.cpu.layer import CpuLayer, CpuLayers
from rayresume.model.fusion.layers import FusedForward
from rayresume.model.fusion.trace import ModuleCall, trace
from rayresume.worker.layers.attention import PagedAttention

MOST_ROWS = 64  # beyond these Python costs next to nothing, and one call could be long enough to pass for stuck
OPTIONS = {"scaling", "softcap", "s_aux"}


class _Deferred:
    def __init__(self, layers: Sequence[FusedForward], attention: PagedAttention) -> None:
        self._layers, self._attention = layers, attention
        self._calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        windowed = [attention.is_windowed(site) for site in attention.sites]
        self._blocks = {(kind, len(pool.keys)) for kind, pool in zip(windowed, attention.pools, strict=True)}
        caches = []
        for layer, site, pool in zip(layers, attention.sites, attention.pools, strict=True):
            scale, sinks = layer.fixed.get("scaling"), layer.fixed.get("s_aux")
            rule = site.mask.window or 0, site.mask.chunk or 0, layer.fixed.get("softcap") or 0
            scale = site.key_size**-0.5 if scale is None else scale
            caches.append(
                (pool.keys.data_ptr(), pool.values.data_ptr(), scale, *rule, 0 if sinks is None else sinks.data_ptr())
            )
        kernels = [layer.layer for layer in layers if isinstance(layer.layer, CpuLayer)]
        self._run = CpuLayers(kernels, caches, windowed)

    def __call__(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if self._attention.metadata.full.size > MOST_ROWS:
            return None
        del self._calls[index:]
        self._calls.append((args, kwargs))
        return self._finish() if index == len(self._layers) - 1 else args[0]

    def _finish(self) -> Tensor:
        calls, self._calls = self._calls, []
        x, (full, windowed) = calls[0][0][0], self._attention.metadata
        batches, angles = (full, windowed or full), []
        checked: dict[tuple[int, int], Any] = {}  # most layers share their angles
        for layer, (_, kwargs) in zip(self._layers, calls, strict=True):
            given = kwargs["position_embeddings"] if layer.rotary else None
            if (key := (id(given), layer.rotary)) not in checked:
                checked[key] = layer.checked_angles(x, given)
            angles.append(checked[key])
        fits = all(batches[kind].blocks_needed <= blocks for kind, blocks in self._blocks) and x.shape[1] == full.size
        if fits and None not in checked.values():
            self._attention.on_call()
            return self._run(x.contiguous(), angles, (batches[0].addresses, batches[1].addresses))
        for layer, (args, kwargs) in zip(self._layers, calls, strict=True):  # which say what is wrong
            x = layer.now((x, *args[1:]), kwargs)
        return x


def defer_layers(
    model: nn.Module, layers: Sequence[nn.Module], attention: PagedAttention, probe: Callable[[], Tensor]
) -> None:
    """Do so if each layer is fused, the model does nothing between them, and the result keeps its bits."""
    forwards: list[Any] = [layer.forward for layer in layers]
    if not all(isinstance(each, FusedForward) and OPTIONS.isdisjoint(each.passed) for each in forwards):
        return
    if len(attention.sites) != len(layers) or any(site.latent for site in attention.sites):
        return
    if not all(pool.exact for pool in attention.pools) or not _are_chained(trace(model, probe), layers):
        return
    expected, deferred = probe(), _Deferred(forwards, attention)
    for index, forward in enumerate(forwards):
        forward.defer = partial(deferred, index)
    if not probe().equal(expected):
        for forward in forwards:
            forward.defer = None


def _are_chained(root: ModuleCall, layers: Sequence[nn.Module]) -> bool:
    places = [
        (call, at)
        for call in root.calls()
        for at, step in enumerate(call.steps)
        if getattr(step, "module", None) in layers
    ]
    if [call.steps[at].module for call, at in places] != list(layers):  # type: ignore[union-attr]
        return False
    return all(a is b and after == before + 1 for (a, before), (b, after) in pairwise(places))
