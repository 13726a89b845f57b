"""Does what a recorded call did, without running it."""

from collections.abc import Callable
from typing import Any

import torch

from rayresume.resumable import randomness, tensors, values
from rayresume.resumable.growth import new_elements
from rayresume.resumable.nodes import SnapshotNode, TensorLayout
from rayresume.resumable.snapshot import Snapshot


class MismatchError(Exception):
    """The record is intact, but belongs to another call."""


def prepare(before: Snapshot, body: dict[str, Any], data: dict[str, torch.Tensor]) -> Callable[[], Any]:
    """Decode a record without changing any state. The returned function applies it, and gives the output."""
    for name, (digest, _) in body["random"].items():
        if randomness.digest(before.random.get(name)) != digest:
            raise MismatchError("it drew random numbers from another state")
    if before.shares_kv:
        raise MismatchError("its KV cache shares memory")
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
        if (part := new_elements(objects[index], growth)).numel():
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
    if before.kv:
        updates.append(before.kv.prepare(body["kv"], data["kv"]))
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
