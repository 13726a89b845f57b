"""The request bodies of KServe v2 and Triton, and their BYTES tensors in JSON or in binary form."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from rayresume.core.request import Json
from rayresume.core.validation import FieldError, invalid
from rayresume.inputs.fields import client_options

INPUT, OUTPUT = "text_input", "text_output"
IGNORED = ("binary_data_output", "priority", "timeout", "stream")  # the protocol's own, which change no answer
ONE_TEXT_ONLY = {"num_return_sequences": 1, "logprobs": None, "prompt_logprobs": None}  # with the value allowed


class InputTensor(BaseModel, strict=True):
    name: Literal["text_input"]
    datatype: Literal["BYTES"]
    shape: Annotated[list[Annotated[int, Field(gt=0)]], Field(max_length=8, fail_fast=True)]
    parameters: Json | None = None
    data: Any = None

    def texts(self, binary: bytes) -> list[str]:
        """The elements in row-major order. `binary` is what follows the body's JSON header."""
        size = (self.parameters or {}).get("binary_data_size")
        if (size or 0) != len(binary):
            raise invalid("inputs[0].parameters.binary_data_size", size, f"{len(binary)} bytes follow the header")
        texts = _flattened(self.data, len(self.shape) + 1) if size is None else _unpacked(binary)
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
        given = (self.model_extra or {}) | (self.parameters or {})
        for name, allowed in ONE_TEXT_ONLY.items():
            if given.get(name) not in (None, allowed):
                raise FieldError(f"{name} is not supported here: the answer is one text. Use /v1/completions.", name)
        if given.get("tools") or given.get("parse_response"):
            raise FieldError("Tools and reasoning need /v1/chat/completions.", "tools")
        options = client_options({name: value for name, value in given.items() if name not in IGNORED})
        return options | {"num_return_sequences": 1}


class GenerateBody(TritonBody, extra="allow"):
    """Triton also takes parameters at the top level of this body."""

    text_input: str


class InferBody(TritonBody, extra="forbid"):
    inputs: Annotated[list[InputTensor], Field(min_length=1, max_length=1, fail_fast=True)]
    outputs: Annotated[list[RequestedOutput], Field(fail_fast=True)] | None = None

    def output(self, texts: list[str]) -> tuple[Json, bytes]:
        """The output tensor, and its data if the client asked for the binary form."""
        tensor: Json = {"name": OUTPUT, "datatype": "BYTES", "shape": self.inputs[0].shape}
        own = self.outputs[0].parameters if self.outputs else None
        if not (own or {}).get("binary_data", (self.parameters or {}).get("binary_data_output")):
            return tensor | {"data": texts}, b""
        data = b"".join(len(raw).to_bytes(4, "little") + raw for raw in map(str.encode, texts))
        return tensor | {"parameters": {"binary_data_size": len(data)}}, data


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
