"""Fails a finished output that its grammar allowed and its schema does not."""

import json
from dataclasses import replace
from functools import lru_cache

from rayresume.core.json_options import tool_parameters
from rayresume.core.options import Options
from rayresume.core.request import Output, Result


def checked(result: Result, options: Options) -> Result:
    """An invalid output keeps its text and calls, but ends with "error". The result has the first one's cause."""
    if options.constraint is None:
        return result
    outputs = []
    error = None
    for output in result.outputs:
        problem = _problem(output, options) if output.finish_reason == "stop" else None
        outputs.append(replace(output, finish_reason="error") if problem else output)
        error = error or problem
    return replace(result, outputs=outputs, error=error) if error else result


def _problem(output: Output, options: Options) -> str | None:
    if output._is_json and options.json_schema:
        cause = _validate(output.text, options.json_schema)
        return cause and f"The output is not valid under json_schema: {cause}."
    if not options.forces_call:
        return None
    for call in output.tool_calls or ():
        name = call["function"]["name"]
        if cause := _validate(call["function"]["arguments"], _parameters(options.tools)[name]):
            return f"The arguments of the call of {name} are not valid: {cause}."
    return None


def _validate(text: str, schema: str) -> str | None:
    from rayresume.outputs.schema_validator import problem  # jsonschema is slow to import

    return problem(text, schema)


@lru_cache(maxsize=64)
def _parameters(tools: str) -> dict[str, str]:
    """Each function's schema as JSON text, by its name."""
    return {name: json.dumps(schema) for name, schema in tool_parameters(tools).items()}
