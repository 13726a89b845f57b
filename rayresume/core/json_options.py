"""Options whose values are JSON.

Each is kept as compact text, because the order of its keys changes the answer. The functions that make this text are
pydantic validators, so they raise ValueError.
"""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

TOOL_MODES = ("none", "auto", "required")


def schema_text(schema: Any) -> str:
    """The option `json_schema` as text.

    The schema itself is not checked here. Its faults are found when it is compiled, and fail only its own request.
    """
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
    if not isinstance(schema, str | Mapping):
        raise ValueError("expected a dict, JSON text or a pydantic class")
    try:
        schema = _loaded(schema)
    except ValueError:
        return str(schema)
    if _is_openai_wrapper(schema):  # read as a schema, the wrapper would allow anything
        schema = schema["schema"]
    return _dumped(schema)


def _is_openai_wrapper(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() - {"name", "strict", "description"} == {"schema"}


def object_text(value: Any) -> str | None:
    """A JSON object as text, or None if it is empty."""
    value = _loaded(value)
    if not isinstance(value, Mapping | None):
        raise ValueError("expected a JSON object")
    return _dumped(value) if value else None


def tools_text(tools: Any) -> str | None:
    """The option `tools` as text, with each tool in OpenAI's form. It is None if there are no tools."""
    tools = _loaded(tools)
    if not isinstance(tools, list | tuple | None):
        raise ValueError("expected a list of tools")
    if not tools:
        return None
    tools = [_checked_tool(tool) for tool in tools]
    names = {tool["function"]["name"] for tool in tools}
    if len(names) < len(tools):
        raise ValueError("two tools have the same name")
    return _dumped(tools)


def _checked_tool(tool: Any) -> Any:
    """A tool in OpenAI's form. The caller may have left out its "type", or given only its function."""
    if isinstance(tool, Mapping) and "type" not in tool:
        if "function" not in tool:
            tool = {"function": tool}
        tool = {"type": "function", **tool}

    is_function = isinstance(tool, Mapping) and tool["type"] == "function"
    name = _function_name(tool) if is_function else None
    if not name:
        raise ValueError('a tool is like {"type": "function", "function": {"name": "f", "parameters": {}}}')
    if not isinstance(tool["function"].get("parameters"), Mapping | None):
        raise ValueError("a tool's parameters are a JSON schema")
    return tool


def _function_name(value: Mapping[str, Any]) -> str | None:
    """The name in `{"function": {"name": ...}}`, or None if the value does not have that form."""
    function = value.get("function")
    if not isinstance(function, Mapping):
        return None
    name = function.get("name")
    return name if isinstance(name, str) else None


def tool_choice_name(choice: Any) -> Any:
    """The option `tool_choice` as one of `TOOL_MODES`, or as a function's name."""
    if not isinstance(choice, Mapping):
        return choice
    name = _function_name(choice)
    if choice.get("type", "function") != "function" or name is None:
        raise ValueError('expected none, auto, required or {"type": "function", "function": {"name": ...}}')
    if name in TOOL_MODES:
        raise ValueError(f"a function named {name} can't be chosen by its name")
    return name


def _loaded(value: Any) -> Any:
    """Parse JSON text. Any other value is returned as it is."""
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
