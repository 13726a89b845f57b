"""What a call did, taken from the snapshots around it, and how to do the same without running it."""

import json
import math
from collections.abc import Callable, Iterator
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch

from rayresume.resumable import randomness, tensors, values
from rayresume.resumable.nodes import SnapshotNode, TensorLayout
from rayresume.resumable.records import MOST_BODY_BYTES, CallRecord, StoredTensor, digest_of
from rayresume.resumable.snapshot import Snapshot

_ALIGNMENT = 64  # Kernels may round differently at another alignment.
_LONGEST_SLIDE = 8
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class UncapturableError(Exception):
    """The call did something that a record can't hold."""


class MismatchError(Exception):
    """The record is intact, but belongs to another call."""


class Growth(NamedTuple):
    """A tensor starts with the last `length` of the node `source`, along `dim`."""

    source: int
    dim: int
    length: int


def capture(before: Snapshot, output: Any, worth_saving: Callable[[int], bool]) -> CallRecord | None:
    """The record of a call that has just returned. None if its size is not `worth_saving`."""
    after, known = before.after(output), len(before.nodes)
    if after.unsupported:
        raise UncapturableError(after.unsupported)
    if sorted(after.hooks) != sorted(before.hooks):
        raise UncapturableError("it adds or removes hooks")
    if after.random.keys() != before.random.keys():
        raise UncapturableError("it is the first to use a device")
    changed = {index: after.nodes[index] for index, node in enumerate(before.nodes) if node != after.nodes[index]}
    new = dict(enumerate(after.nodes[known:], known))
    _check(before, after, changed, new)

    after.read(0, known)
    overwritten = [index for index, digest in before.digests.items() if digest != after.digests[index]]
    allocated = [index for index, node in new.items() if node.kind == "tensor" and node.form.base >= known]
    grown = {index: growth for index, growth in _growths(before, after, changed) if index in allocated}
    parts = {index: _to_store(after.objects[index], grown.get(index)) for index in overwritten + allocated}
    if not worth_saving(sum(part.nbytes for part in parts.values())):
        return None

    after.read(known, len(after.nodes))
    drawn = {name: randomness.as_json(state) for name, state in after.random.items() if state != before.random[name]}
    fields = {
        "call": before.digest(),
        "output": after.roots[0],
        "changed": list(changed.items()),
        "new": list(new.values()),
        "allocations": _allocations(after, allocated),
        "writes": [(index, after.digests[index], grown.get(index)) for index in parts],
        "random": {name: (_random_digest(before, name), state) for name, state in drawn.items()},
    }
    if len(body := json.dumps(fields, separators=(",", ":"))) > MOST_BODY_BYTES:
        raise UncapturableError("it makes too much data outside tensors")
    stored = {
        str(index): StoredTensor(part, digest_of(part) if index in grown else after.digests[index])
        for index, part in parts.items()
    }
    return CallRecord(body, stored)


def prepare(before: Snapshot, body: dict[str, Any], data: dict[str, torch.Tensor]) -> Callable[[], Any]:
    """Decode a record without changing any state. The returned function applies it, and gives the output."""
    for name, (digest, _) in body["random"].items():
        if _random_digest(before, name) != digest:
            raise MismatchError("it drew random numbers from another state")
    objects, known = before.objects.copy(), len(before.objects)
    new = [SnapshotNode(*node) for node in body["new"]]
    allocations = {base: (size, offset) for base, size, offset in body["allocations"]}
    for node in new:
        if node.kind == "tensor":
            objects.append(_tensor(node, objects, allocations.get(len(objects))))
        else:
            objects.append(values.blank(node.name, values.decode(node.form, objects)))

    def write(index: int, growth: list[int] | None) -> None:
        if growth:
            source, dim, length = growth
            objects[index].narrow(dim, 0, length).copy_(objects[source].narrow(dim, -length, length))
        if (part := _new_elements(objects[index], growth)).numel():
            part.copy_(data[str(index)].view(part.dtype).view(part.shape))

    for index, digest, growth in body["writes"]:
        if index >= known:
            write(index, growth)
            if growth and tensors.digest(objects[index]) != digest:
                raise MismatchError("it extends another tensor")
    for index, node in reversed(list(enumerate(new, known))):  # Parts first: a dict hashes its keys.
        _update(objects[index], None, node, objects)()
    updates = [
        _update(objects[index], before.nodes[index], SnapshotNode(*node), objects) for index, node in body["changed"]
    ]
    output = values.decode(body["output"], objects)

    def apply() -> Any:
        for index, _, growth in body["writes"]:
            if index < known:
                write(index, growth)
        for update in updates:
            update()
        for name, (_, state) in body["random"].items():
            randomness.set_state(randomness.global_generators()[name], state)
        return output

    return apply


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


def _random_digest(snapshot: Snapshot, name: str) -> str:
    return tensors.digest_json(randomness.as_json(snapshot.random.get(name)))


def _growths(before: Snapshot, after: Snapshot, changed: dict[int, SnapshotNode]) -> Iterator[tuple[int, Growth]]:
    """Tensors that start with the end of the one they replaced, as a KV cache's do.

    Without this, each generated token's record would hold the whole cache.
    """
    for owner, node in changed.items():
        for name, value in node.attributes.items():
            match before.nodes[owner].attributes.get(name), value:
                case ("@", source), ("@", index) if source in before.digests and index in after.pointers:
                    intact = index != source and before.digests[source] == after.digests[source]
                    if intact and (growth := _growth(after, source, index)):
                        yield index, growth


def _growth(after: Snapshot, source: int, index: int) -> Growth | None:
    old, new = after.objects[source], after.objects[index]
    (_, old_type, was, *_), (_, new_type, now, *_) = after.nodes[source], after.nodes[index]
    if (old_type, was.device, len(was.shape)) != (new_type, now.device, len(now.shape)) or 0 in now.strides:
        return None
    dims = [dim for dim, size in enumerate(was.shape) if size != now.shape[dim]] or [len(was.shape) - 2]
    if len(dims) > 1 or (dim := dims[0]) < 0 or old.itemsize not in _INTEGERS:
        return None
    longest = min(was.shape[dim], now.shape[dim])
    if longest < now.shape[dim] and _is_plain(old) and _is_plain(new) and _ends_agree(old, new, dim):
        after.context.digest_cache.discard(old)
        return Growth(source, dim, longest)
    integers = _INTEGERS[old.itemsize]
    for length in range(longest, max(0, longest - _LONGEST_SLIDE - 1), -1):
        if torch.equal(old.view(integers).narrow(dim, -length, length), new.view(integers).narrow(dim, 0, length)):
            return Growth(source, dim, length)
    return None


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory can be read directly, in the order of its elements. That is far quicker than torch's views."""
    return tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > 0


def _ends_agree(old: torch.Tensor, new: torch.Tensor, dim: int) -> bool:
    """Whether `new` starts with `old` in the first and the last of its rows, such as a cache's heads.

    That is evidence enough: a replay checks the digest of the whole, and runs the call again if that is wrong.
    """
    was, now, rows = tensors.memory(old), tensors.memory(new), math.prod(old.shape[:dim])
    size, last = len(was) // rows, len(now) - len(now) // rows
    return bytes(was[:size]) == bytes(now[:size]) and bytes(was[-size:]) == bytes(now[last : last + size])


def _to_store(tensor: torch.Tensor, growth: Growth | None) -> torch.Tensor | memoryview:
    if growth and _is_plain(tensor):
        data, shape = tensors.memory(tensor), tensor.shape
        row = len(data) // math.prod(shape[: growth.dim])
        kept = row // shape[growth.dim] * growth.length
        return memoryview(bytearray().join([data[at + kept : at + row] for at in range(0, len(data), row)]))
    return _new_elements(tensor, growth)


def _new_elements(tensor: torch.Tensor, growth: Any) -> torch.Tensor:
    """The elements that a record must hold."""
    if growth:
        _, dim, length = growth
        tensor = tensor.narrow(dim, length, tensor.shape[dim] - length)
    return tensors.compact(tensor.detach())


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


def _tensor(node: SnapshotNode, objects: list[Any], allocation: tuple[int, int] | None) -> torch.Tensor:
    layout = TensorLayout(*node.form)
    tensor = torch.empty(0, dtype=values.decode(["torch", node.name], ()), device=layout.device)
    if allocation:
        storage, offset = torch.UntypedStorage(allocation[0], device=layout.device), allocation[1]
    else:
        base = objects[layout.base]
        storage, offset = base.untyped_storage(), base.storage_offset() * base.itemsize + layout.offset
    return tensor.set_(storage, offset // tensor.itemsize, layout.shape, layout.strides)


def _update(value: Any, old: SnapshotNode | None, node: SnapshotNode, objects: list[Any]) -> Callable[[], None]:
    """Decode now, and give the function that makes `value` fit `node`."""
    if node.kind == "generator":
        return lambda: randomness.set_state(value, node.items)
    items, current = values.contents(value)[:2] if node.kind == "object" else ([], vars(value))

    def kept(then: Any, now: Any) -> bool:  # An unchanged value need not be decodable.
        return tensors.digest_json(then) == tensors.digest_json(now)

    attributes = {
        name: current[name]
        if old and name in old.attributes and name in current and kept(old.attributes[name], item)
        else values.decode(item, objects)
        for name, item in node.attributes.items()
    }
    if node.kind == "object":
        if not (old and kept(old.items, node.items)):
            items = [values.decode(item, objects) for item in node.items]
        return lambda: values.fill(value, items, attributes)
    buffers = {name: values.decode(item, objects) for name, item in (node.items or {}).items()}

    def update() -> None:
        for name in old.attributes.keys() - attributes.keys() if old else ():
            del vars(value)[name]
        vars(value).update(attributes)
        if buffers:
            value._buffers.update(buffers)

    return update
