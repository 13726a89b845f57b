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

    # Make the new objects. Tensors get their memory, and other objects stay empty for now.
    objects = before.objects.copy()
    num_old = len(objects)
    new_nodes = [SnapshotNode._make(node) for node in body["new"]]
    allocations = {base: (size, offset) for base, size, offset in body["allocations"]}
    for index, node in enumerate(new_nodes, num_old):
        if node.kind == "tensor":
            objects.append(_tensor(node, objects, allocations.get(index)))
        else:
            objects.append(values.blank(node.name, values.decode(node.form, objects)))

    def write(index: int, growth: list[int] | None) -> None:
        """Fill a tensor: with the end of the one that it grew from, if any, and then with the record's bytes."""
        tensor = objects[index]
        if growth:
            source, dim, length = growth
            tensor.narrow(dim, 0, length).copy_(objects[source].narrow(dim, -length, length))
        part = new_elements(tensor, growth)
        if part.numel():
            part.copy_(data[str(index)].view(part.dtype).view(part.shape))

    # Nothing else can see the new objects yet, so they are filled at once.
    for index, digest, growth in body["writes"]:
        if index >= num_old:
            write(index, growth)
            if growth and tensors.digest(objects[index]) != digest:
                raise MismatchError("it extends another tensor")
    for index in reversed(range(num_old, len(objects))):  # An object's parts come first, as a dict hashes its keys.
        fill = _prepare_update(objects[index], None, new_nodes[index - num_old], objects)
        fill()

    # The changes to old objects wait for `apply`.
    updates = []
    for index, node in body["changed"]:
        updates.append(_prepare_update(objects[index], before.nodes[index], SnapshotNode._make(node), objects))
    if before.kv:
        updates.append(before.kv.prepare(body["kv"], data["kv"]))
    output = values.decode(body["output"], objects)

    def apply() -> Any:
        for index, _, growth in body["writes"]:
            if index < num_old:
                write(index, growth)
        for update in updates:
            update()
        for name, (_, state) in body["random"].items():
            randomness.set_state(randomness.global_generators()[name], state)
        return output

    return apply


def _tensor(node: SnapshotNode, objects: list[Any], allocation: tuple[int, int] | None) -> torch.Tensor:
    """A tensor with a node's layout. It lies in a new `allocation` (a size and an offset), or else is a view."""
    layout = TensorLayout._make(node.form)
    dtype = values.decode(["torch", node.name], ())
    tensor = torch.empty(0, dtype=dtype, device=layout.device)
    if allocation:
        size, offset = allocation
        storage = torch.UntypedStorage(size, device=layout.device)
    else:
        base = objects[layout.base]
        storage = base.untyped_storage()
        offset = base.storage_offset() * base.itemsize + layout.offset
    return tensor.set_(storage, offset // tensor.itemsize, layout.shape, layout.strides)


def _prepare_update(value: Any, old: SnapshotNode | None, node: SnapshotNode, objects: list[Any]) -> Callable[[], None]:
    """Decode a node now, and return the function that makes `value` fit it. `old` is None if the object is new.

    What the call left unchanged is kept as it is, because it may be something that can't be decoded.
    """
    if node.kind == "generator":
        return lambda: randomness.set_state(value, node.items)

    if node.kind == "object":
        items, current_attributes, _ = values.contents(value)
        attributes = _decode_attributes(current_attributes, old, node, objects)
        if old is None or not _is_same(old.items, node.items):
            items = [values.decode(item, objects) for item in node.items]
        return lambda: values.fill(value, items, attributes)

    # It is a module or a tensor.
    attributes = _decode_attributes(vars(value), old, node, objects)
    encoded_buffers = node.items or {}
    buffers = {name: values.decode(item, objects) for name, item in encoded_buffers.items()}

    def update() -> None:
        if old is not None:
            for name in old.attributes.keys() - attributes.keys():
                del vars(value)[name]
        vars(value).update(attributes)
        if buffers:
            value._buffers.update(buffers)

    return update


def _decode_attributes(
    current: dict[str, Any], old: SnapshotNode | None, node: SnapshotNode, objects: list[Any]
) -> dict[str, Any]:
    """The attributes that `node` describes. Those that are as in `old` are taken from the `current` ones."""
    old_attributes = {} if old is None else old.attributes
    attributes = {}
    for name, encoded in node.attributes.items():
        if name in old_attributes and name in current and _is_same(old_attributes[name], encoded):
            attributes[name] = current[name]
        else:
            attributes[name] = values.decode(encoded, objects)
    return attributes


def _is_same(in_snapshot: Any, in_record: Any) -> bool:
    """Whether two encoded values are equal. They are compared as JSON, because a record has lists for tuples."""
    return tensors.to_json(in_snapshot) == tensors.to_json(in_record)
