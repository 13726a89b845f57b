"""Fails a finished output that its grammar allowed and its schema does not."""

import json
from dataclasses import replace
from functools import lru_cache

from rayresume.core.json_options import tool_parameters
from rayresume.core.options import Options
from rayresume.core.request import Output, Result


def checked(result: Result, options: Options) -> Result:
    """An invalid output keeps its text and calls, but ends with "error". The result's error is the first problem."""
    if options.constraint is None:
        return result
    outputs = []
    error = None
    for output in result.outputs:
        problem = _problem(output, options) if output.finish_reason == "stop" else None
        if problem:
            output = replace(output, finish_reason="error")
            error = error or problem
        outputs.append(output)
    return replace(result, outputs=outputs, error=error) if error else result


def _problem(output: Output, options: Options) -> str | None:
    if output._is_json and options.json_schema:
        cause = _validate(output.text, options.json_schema)
        return f"The output is not valid under json_schema: {cause}." if cause else None
    if not options.forces_call or not output.tool_calls:
        return None
    for call in output.tool_calls:
        name = call["function"]["name"]
        schema = _parameters(options.tools)[name]
        cause = _validate(call["function"]["arguments"], schema)
        if cause:
            return f"The arguments of the call of {name} are not valid: {cause}."
    return None


def _validate(text: str, schema: str) -> str | None:
    from rayresume.outputs.schema_validator import problem  # jsonschema is slow to import

    return problem(text, schema)


@lru_cache(maxsize=64)
def _parameters(tools: str) -> dict[str, str]:
    """Each function's schema as JSON text, by its name."""
    return {name: json.dumps(schema) for name, schema in tool_parameters(tools).items()}
