"""KServe v2's BYTES tensors, in JSON and in Triton's binary form: a JSON header, then length-prefixed strings."""

import math
from typing import Any

from rayresume.core.fields import FieldError, invalid
from rayresume.core.request import Json

INPUT, OUTPUT = "text_input", "text_output"


def read_input(header: Json, binary: bytes) -> tuple[list[str], list[int]]:
    """The texts in row-major order, and their shape."""
    inputs = header.get("inputs")
    if not (isinstance(inputs, list) and len(inputs) == 1 and isinstance(tensor := inputs[0], dict)):
        raise FieldError(f"inputs must be a list of one tensor, {INPUT}. Options go in parameters.", "inputs")
    for name, expected in (("name", INPUT), ("datatype", "BYTES")):
        if tensor.get(name) != expected:
            raise invalid(f"inputs[0].{name}", tensor.get(name), f"expected {expected}")
    shape, size = tensor.get("shape"), parameters_of(tensor, "inputs[0].").get("binary_data_size")
    if not (isinstance(shape, list) and len(shape) <= 8 and all(type(n) is int and n > 0 for n in shape)):
        raise invalid("inputs[0].shape", shape, "expected a list of positive integers")
    if (size or 0) != len(binary):
        raise invalid("inputs[0].parameters.binary_data_size", size, f"{len(binary)} bytes follow the header")
    texts = _flattened(tensor.get("data"), len(shape) + 1) if size is None else _unpacked(binary)
    if len(texts) != math.prod(shape):
        raise invalid("inputs[0].shape", shape, f"the data has {len(texts)} elements")
    return texts, shape


def wants_binary(header: Json) -> bool:
    binary, outputs = parameters_of(header).get("binary_data_output"), header.get("outputs") or [{"name": OUTPUT}]
    if not (isinstance(outputs, list) and all(isinstance(one, dict) and one.get("name") == OUTPUT for one in outputs)):
        raise invalid("outputs", outputs, f"the only output is {OUTPUT}")
    return bool(parameters_of(outputs[0], "outputs[0].").get("binary_data", binary))


def write_output(texts: list[str], shape: list[int], binary: bool) -> tuple[Json, bytes]:
    tensor: Json = {"name": OUTPUT, "datatype": "BYTES", "shape": shape}
    if not binary:
        return tensor | {"data": texts}, b""
    data = b"".join(len(raw).to_bytes(4, "little") + raw for raw in map(str.encode, texts))
    return tensor | {"parameters": {"binary_data_size": len(data)}}, data


def parameters_of(holder: Json, where: str = "") -> Json:
    if not isinstance(parameters := holder.get("parameters"), dict | None):
        raise invalid(f"{where}parameters", parameters, "expected an object")
    return parameters or {}


def _flattened(data: Any, depth: int) -> list[str]:
    if not (isinstance(data, list) and depth):
        raise invalid("inputs[0].data", data, "expected a list of strings")
    return [text for item in data for text in ([item] if isinstance(item, str) else _flattened(item, depth - 1))]


def _unpacked(data: bytes) -> list[str]:
    texts, stop = [], 0
    while stop < len(data):
        start = stop + 4
        stop = start + int.from_bytes(data[stop:start], "little")
        if stop > len(data):
            raise FieldError(f"The binary data of {INPUT} ends in the middle of an element.", INPUT)
        try:
            texts.append(data[start:stop].decode())
        except UnicodeDecodeError:
            raise FieldError(f"Element {len(texts)} of {INPUT} is not UTF-8.", INPUT) from None
    return texts
