"""Options whose values are JSON. They are kept as compact text, as the order of their keys changes an answer."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

TOOL_MODES = ("none", "auto", "required")


def schema_text(schema: Any) -> str:
    """What is wrong with the schema itself is found when it is compiled, and fails only its own request."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
    if not isinstance(schema, str | Mapping):
        raise ValueError("expected a dict, JSON text or a pydantic class")
    try:
        schema = _loaded(schema)
    except ValueError:
        return str(schema)
    if isinstance(schema, Mapping) and schema.keys() - {"name", "strict", "description"} == {"schema"}:
        schema = schema["schema"]  # OpenAI's wrapper, which as a schema would allow anything
    return _dumped(schema)


def object_text(value: Any) -> str | None:
    if not isinstance(value := _loaded(value), Mapping | None):
        raise ValueError("expected a JSON object")
    return _dumped(value) if value else None


def tools_text(tools: Any) -> str | None:
    if not isinstance(tools := _loaded(tools), list | tuple | None):
        raise ValueError("expected a list of tools")
    tools = list(map(_tool, tools or ()))
    if len({tool["function"]["name"] for tool in tools}) < len(tools):
        raise ValueError("two tools have the same name")
    return _dumped(tools) if tools else None


def _tool(tool: Any) -> Any:
    if isinstance(tool, Mapping) and "type" not in tool:
        tool = {"type": "function", **(tool if "function" in tool else {"function": tool})}
    function = tool.get("function") if isinstance(tool, Mapping) and tool["type"] == "function" else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise ValueError('a tool is like {"type": "function", "function": {"name": "f", "parameters": {}}}')
    if not isinstance(function.get("parameters"), Mapping | None):
        raise ValueError("a tool's parameters are a JSON schema")
    return tool


def tool_choice_name(choice: Any) -> Any:
    """One of `TOOL_MODES`, or a function's name."""
    if not isinstance(choice, Mapping):
        return choice
    function = choice.get("function")
    name = function.get("name") if isinstance(function, Mapping) else None
    if choice.get("type", "function") != "function" or not isinstance(name, str):
        raise ValueError('expected none, auto, required or {"type": "function", "function": {"name": ...}}')
    if name in TOOL_MODES:
        raise ValueError(f"a function named {name} can't be chosen by its name")
    return name


def _loaded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _dumped(value: Any) -> str:
    try:
        return json.dumps(value, separators=(",", ":"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except TypeError as error:
        raise ValueError(str(error)) from None


def tool_parameters(tools: str) -> dict[str, Any]:
    """Each function's schema, by its name. `tools` is the option's text."""
    functions = [tool["function"] for tool in json.loads(tools)]
    return {function["name"]: function.get("parameters") or {} for function in functions}
