"""The request bodies of KServe v2 and Triton, and their BYTES tensors in JSON or in binary form."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from rayresume.core.request import Json
from rayresume.core.validation import FieldError, invalid
from rayresume.inputs.fields import client_options

INPUT = "text_input"
OUTPUT = "text_output"
# The protocol's own parameters, which change no answer
IGNORED = ("binary_data_output", "priority", "timeout", "stream")
# An answer here is one text, so each of these options may have only this value.
ONE_TEXT_ONLY = {"num_return_sequences": 1, "logprobs": None, "prompt_logprobs": None}


class InputTensor(BaseModel, strict=True):
    name: Literal["text_input"]
    datatype: Literal["BYTES"]
    shape: Annotated[list[Annotated[int, Field(gt=0)]], Field(max_length=8, fail_fast=True)]
    parameters: Json | None = None
    data: Any = None

    def texts(self, binary: bytes) -> list[str]:
        """The elements in row-major order. `binary` is what follows the body's JSON header."""
        parameters = self.parameters or {}
        size = parameters.get("binary_data_size")
        if (size or 0) != len(binary):
            raise invalid("inputs[0].parameters.binary_data_size", size, f"{len(binary)} bytes follow the header")
        texts = _flattened(self.data, max_depth=len(self.shape) + 1) if size is None else _unpacked(binary)
        if len(texts) != math.prod(self.shape):
            raise invalid("inputs[0].shape", self.shape, f"the data has {len(texts)} elements")
        return texts


class RequestedOutput(BaseModel):
    name: Literal["text_output"]
    parameters: Json | None = None


class TritonBody(BaseModel, strict=True):
    id: str | None = None
    parameters: Json | None = None

    def options(self) -> Json:
        """The decoding options that the body sets."""
        given = (self.model_extra or {}) | (self.parameters or {})
        for name, allowed in ONE_TEXT_ONLY.items():
            if given.get(name) not in (None, allowed):
                raise FieldError(f"{name} is not supported here: the answer is one text. Use /v1/completions.", name)
        if given.get("tools") or given.get("parse_response"):
            raise FieldError("Tools and reasoning need /v1/chat/completions.", "tools")
        options = client_options({name: value for name, value in given.items() if name not in IGNORED})
        return options | {"num_return_sequences": 1}


class GenerateBody(TritonBody, extra="allow"):
    """The body of /generate and /generate_stream. Triton also takes parameters at its top level."""

    text_input: str


class InferBody(TritonBody, extra="forbid"):
    inputs: Annotated[list[InputTensor], Field(min_length=1, max_length=1, fail_fast=True)]
    outputs: Annotated[list[RequestedOutput], Field(fail_fast=True)] | None = None

    def output(self, texts: list[str]) -> tuple[Json, bytes]:
        """The output tensor, and its data if the client asked for the binary form."""
        tensor: Json = {"name": OUTPUT, "datatype": "BYTES", "shape": self.inputs[0].shape}
        if not self._wants_binary():
            return tensor | {"data": texts}, b""
        data = _packed(texts)
        return tensor | {"parameters": {"binary_data_size": len(data)}}, data

    def _wants_binary(self) -> bool:
        """The output's own parameter overrides that of the whole request."""
        of_output = self.outputs[0].parameters if self.outputs else None
        if of_output and "binary_data" in of_output:
            return bool(of_output["binary_data"])
        return bool(self.parameters and self.parameters.get("binary_data_output"))


def _flattened(data: Any, max_depth: int) -> list[str]:
    if not isinstance(data, list) or max_depth == 0:
        raise invalid("inputs[0].data", data, "expected a list of strings")
    texts = []
    for item in data:
        if isinstance(item, str):
            texts.append(item)
        else:
            texts += _flattened(item, max_depth - 1)
    return texts


def _packed(texts: list[str]) -> bytes:
    """The binary form of a BYTES tensor: each element's length in 4 bytes, and then the element."""
    elements = [text.encode() for text in texts]
    return b"".join(len(element).to_bytes(4, "little") + element for element in elements)


def _unpacked(data: bytes) -> list[str]:
    """The inverse of `_packed`."""
    texts: list[str] = []
    stop = 0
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
