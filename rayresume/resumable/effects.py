"""What a call did, taken from the snapshots around it."""

import json
from collections.abc import Callable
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
    """The record of a call that has just returned.

    Returns None if its size is not `worth_saving`, or if it did more to a KV cache described by rows than add some.
    """
    after = before.after(output)
    if after.unsupported:
        raise UncapturableError(after.unsupported)
    if sorted(after.hooks) != sorted(before.hooks):
        raise UncapturableError("it adds or removes hooks")
    if after.random.keys() != before.random.keys():
        raise UncapturableError("it is the first to use a device")

    num_old = len(before.nodes)  # The nodes from this index on are new.
    changed = {index: after.nodes[index] for index, node in enumerate(before.nodes) if node != after.nodes[index]}
    new = dict(enumerate(after.nodes[num_old:], num_old))
    if before.kv and not _only_added_rows(before.kv, before, after, changed):
        before.context.kv_tracker.is_usable = False  # The next passes are described tensor by tensor.
        return None
    _require_replayable(before, after, changed, new)

    # Find the tensors whose bytes must be stored. The new ones are hashed only if the record is worth saving.
    after.read(0, num_old)
    overwritten = [index for index, digest in before.digests.items() if digest != after.digests[index]]
    allocated = [index for index, node in new.items() if node.kind == "tensor" and node.form.base >= num_old]
    grown = growth.find(before, after, changed, set(allocated))
    parts = {index: growth.new_elements(after.objects[index], grown.get(index)) for index in overwritten + allocated}
    size = sum(part.nbytes for part in parts.values())
    if before.kv:
        size += before.kv.added_bytes()
    if not worth_saving(size):
        return None
    after.read(num_old, len(after.nodes))

    fields = {
        "call": before.digest(),
        "helpers": before.helpers_digest(),
        "output": after.roots[0],
        "changed": list(changed.items()),
        "new": list(new.values()),
        "allocations": _allocations(after, allocated),
        "writes": [(index, after.digests[index], grown.get(index)) for index in parts],
        "random": _advanced_generators(before, after),
    }
    copies = {}
    if before.kv:
        extension = before.context.kv_tracker.extend(before.kv)
        if extension is None:
            return None
        shapes_and_strides, added_rows = extension
        fields["kv"] = shapes_and_strides
        copies["kv"] = memoryview(added_rows)
    body = json.dumps(fields, separators=(",", ":"))
    if len(body) > MOST_BODY_BYTES:
        raise UncapturableError("it makes too much data outside tensors")

    views = {}
    for index, part in parts.items():
        digest = tensors.digest(part) if index in grown else after.digests[index]
        views[str(index)] = (part, digest)
    return CallRecord(body=body, copies=copies, views=views)


def _advanced_generators(before: Snapshot, after: Snapshot) -> dict[str, tuple[str, Any]]:
    """For each global generator that the call drew from: a digest of its state before, and its state after."""
    advanced = {}
    for name, state in after.random.items():
        if state != before.random[name]:
            advanced[name] = (randomness.digest(before.random[name]), randomness.as_json(state))
    return advanced


def _only_added_rows(kv: KVRows, before: Snapshot, after: Snapshot, changed: dict[int, SnapshotNode]) -> bool:
    """Whether the call seems only to have added rows to the cache. The tracker checks the earlier rows' bytes."""
    if before.shares_kv or not changed.keys().isdisjoint(before.kv_layers):
        return False
    return kv.seems_extended() and not kv.shares_memory(after.bases)


def _require_replayable(
    before: Snapshot, after: Snapshot, changed: dict[int, SnapshotNode], new: dict[int, SnapshotNode]
) -> None:
    """Raise `UncapturableError` if the call changed or made something that a replay could not."""
    for index, node in changed.items():
        old = before.nodes[index]
        if (node.kind, node.name, node.form) != (old.kind, old.name, old.form):
            raise UncapturableError(f"it reshapes or rebuilds a {type(after.objects[index]).__name__} in place")
    if any(after.pointers[index] != pointer for index, pointer in before.pointers.items()):
        raise UncapturableError("it swaps a tensor's memory")

    arrays = [value for value in before.objects if type(value) is np.ndarray]
    array_storages = {(torch.device("cpu"), array.ctypes.data) for array in arrays}
    to_decode = [after.roots[0]]  # all the values that a replay would have to rebuild
    for index, node in new.items():
        value = after.objects[index]
        if node.kind == "tensor":
            if value.requires_grad or type(value) is not torch.Tensor:
                raise UncapturableError("it returns a parameter, or a tensor that requires gradients")
            storage = tensors.storage_of(value)
            if storage in before.context.weights.storages or storage in array_storages:
                raise UncapturableError("it returns a view of a weight or of an array")
        elif node.kind == "object":
            to_decode += [node.items, node.form]
        else:
            raise UncapturableError(f"it makes a {type(value).__name__}, which can't be stored")
        to_decode += node.attributes.values()
    for index, node in changed.items():
        old = before.nodes[index]
        to_decode += [value for name, value in node.attributes.items() if value != old.attributes.get(name)]
        if node.kind == "object" and node.items != old.items:
            to_decode.append(node.items)
    if not all(map(values.can_decode, to_decode)):
        raise UncapturableError("it makes a value that can't be stored")


def _allocations(after: Snapshot, allocated: list[int]) -> list[tuple[int, int, int]]:
    """For each new allocation: its first node, its size, and that node's offset. Only the span in use counts."""
    spans: dict[int, tuple[int, int]] = {}  # by first node: the bytes in use, counted from that node's first element
    for index in allocated:
        layout = after.nodes[index].form
        low, high = spans.get(layout.base, (0, 0))
        if 0 not in layout.shape:
            last_element = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
            end = layout.offset + (last_element + 1) * after.objects[index].itemsize
            low = min(low, layout.offset)
            high = max(high, end)
        spans[layout.base] = (low, high)

    allocations = []
    for base, (low, high) in spans.items():
        padding = (after.pointers[base] + low) % _ALIGNMENT
        allocations.append((base, padding + high - low, padding - low))
    return allocations
