"""What a call did, taken from the snapshots around it."""

import json
from collections.abc import Callable
from operator import mul
from typing import Any

import numpy as np
import torch

from rayresume.resumable import growth, randomness, tensors, values
from rayresume.resumable.kv_rows import KVRows
from rayresume.resumable.nodes import SnapshotNode
from rayresume.resumable.records import MOST_BODY_BYTES, CallRecord
from rayresume.resumable.snapshot import Snapshot

_ALIGNMENT = 64  # Kernels may round differently at another alignment.


class UncapturableError(Exception):
    """The call did something that a record can't hold."""


def capture(before: Snapshot, output: Any, worth_saving: Callable[[int], bool]) -> CallRecord | None:
    """The record of a call that has just returned. None if its size is not `worth_saving`, or it is in doubt."""
    after, known = before.after(output), len(before.nodes)
    if after.unsupported:
        raise UncapturableError(after.unsupported)
    if sorted(after.hooks) != sorted(before.hooks):
        raise UncapturableError("it adds or removes hooks")
    if after.random.keys() != before.random.keys():
        raise UncapturableError("it is the first to use a device")
    changed = {index: after.nodes[index] for index, node in enumerate(before.nodes) if node != after.nodes[index]}
    new = dict(enumerate(after.nodes[known:], known))
    if before.kv and not _only_added_rows(before.kv, before, after, changed):
        before.context.kv_tracker.is_usable = False  # The next passes are described tensor by tensor.
        return None
    _check(before, after, changed, new)

    after.read(0, known)
    overwritten = [index for index, digest in before.digests.items() if digest != after.digests[index]]
    allocated = [index for index, node in new.items() if node.kind == "tensor" and node.form.base >= known]
    grown = growth.find(before, after, changed, set(allocated))
    parts = {index: growth.new_elements(after.objects[index], grown.get(index)) for index in overwritten + allocated}
    if not worth_saving(sum(part.nbytes for part in parts.values()) + (before.kv.added_bytes() if before.kv else 0)):
        return None

    after.read(known, len(after.nodes))
    drawn = {name: randomness.as_json(state) for name, state in after.random.items() if state != before.random[name]}
    fields = {
        "call": before.digest(),
        "helpers": before.helpers_digest(),
        "output": after.roots[0],
        "changed": list(changed.items()),
        "new": list(new.values()),
        "allocations": _allocations(after, allocated),
        "writes": [(index, after.digests[index], grown.get(index)) for index in parts],
        "random": {name: (randomness.digest(before.random[name]), state) for name, state in drawn.items()},
    }
    copies = {}
    if before.kv:
        if (added := before.context.kv_tracker.extend(before.kv)) is None:
            return None
        fields["kv"], copies["kv"] = added[0], memoryview(added[1])
    if len(body := json.dumps(fields, separators=(",", ":"))) > MOST_BODY_BYTES:
        raise UncapturableError("it makes too much data outside tensors")
    digests = {index: tensors.digest(part) if index in grown else after.digests[index] for index, part in parts.items()}
    return CallRecord(body, copies, {str(index): (part, digests[index]) for index, part in parts.items()})


def _only_added_rows(kv: KVRows, before: Snapshot, after: Snapshot, changed: dict[int, SnapshotNode]) -> bool:
    """As far as can be seen at a glance. The tracker checks that the earlier rows are as they were."""
    if before.shares_kv or not changed.keys().isdisjoint(before.kv_layers):
        return False
    return kv.seems_extended() and not kv.shares_memory(after.bases)


def _check(before: Snapshot, after: Snapshot, changed: dict[int, SnapshotNode], new: dict[int, SnapshotNode]) -> None:
    for index, node in changed.items():
        if node[:3] != before.nodes[index][:3]:
            raise UncapturableError(f"it reshapes or rebuilds a {type(after.objects[index]).__name__} in place")
    if any(after.pointers[index] != pointer for index, pointer in before.pointers.items()):
        raise UncapturableError("it swaps a tensor's memory")
    arrays = {(torch.device("cpu"), each.ctypes.data) for each in before.objects if type(each) is np.ndarray}
    made = [after.roots[0]]
    for index, node in new.items():
        value = after.objects[index]
        if node.kind not in ("tensor", "object"):
            raise UncapturableError(f"it makes a {type(value).__name__}, which can't be stored")
        if node.kind == "tensor":
            if value.requires_grad or type(value) is not torch.Tensor:
                raise UncapturableError("it returns a parameter, or a tensor that requires gradients")
            if (storage := tensors.storage_of(value)) in before.context.weights.storages or storage in arrays:
                raise UncapturableError("it returns a view of a weight or of an array")
        made += [node.items, *node.attributes.values(), node.form if node.kind == "object" else None]
    for index, node in changed.items():
        old = before.nodes[index]
        made += [value for name, value in node.attributes.items() if value != old.attributes.get(name)]
        made += [node.items] if node.kind == "object" and node.items != old.items else []
    if not all(map(values.can_decode, made)):
        raise UncapturableError("it makes a value that can't be stored")


def _allocations(after: Snapshot, allocated: list[int]) -> list[tuple[int, int, int]]:
    """For each new allocation: its first node, its size, and that node's offset. Only the span in use counts."""
    spans: dict[int, tuple[int, int]] = {}
    for index in allocated:
        tensor, layout = after.objects[index], after.nodes[index].form
        last = sum(map(mul, layout.shape, layout.strides)) - sum(layout.strides)
        low, high = spans.get(layout.base, (0, 0))
        if 0 not in layout.shape:
            low, high = min(low, layout.offset), max(high, layout.offset + (last + 1) * tensor.itemsize)
        spans[layout.base] = low, high
    padding = {base: (after.pointers[base] + low) % _ALIGNMENT for base, (low, _) in spans.items()}
    return [(base, padding[base] + high - low, padding[base] - low) for base, (low, high) in spans.items()]
