"""Flags that several subcommands share, and what they mean to the API."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from rayresume.entrypoints.batch.small_files import read_text
from rayresume.errors import UsageError

Model = Annotated[str, Option("--model", "-m", help="A Hub id, a folder or a URL.")]
RunArgument = Annotated[str, Argument(metavar="RUN", help="A run directory: a path or a URL.")]
TakeOver = Annotated[bool, Option("--take-over", help="Take the run even from a driver that is still alive.")]
StorageOptions = Annotated[
    list[str] | None,
    Option("--storage-option", metavar="NAME=VALUE", help="An fsspec option, such as endpoint_url. May be repeated."),
]


def pairs(flag: str, given: list[str] | None) -> dict[str, Any]:
    """NAME=VALUE pairs. A value that is JSON means that, and any other is a string."""
    parsed = {}
    for pair in given or ():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise UsageError(f"{flag} takes NAME=VALUE.")
        try:
            parsed[name] = json.loads(value)
        except ValueError:
            parsed[name] = value
    return parsed


def storage_options(given: list[str] | None) -> dict[str, Any] | None:
    return pairs("--storage-option", given) or None


def settings(
    stages: Annotated[str, Option(help="A count, layer counts such as 10,20, or auto.")] = "auto",
    replicas: Annotated[str, Option(help="Copies of the pipeline: a count, or auto for as many as help.")] = "1",
    spares: Annotated[int, Option(help="Warm actors, ready to replace a stage.")] = 0,
    gpus_per_stage: Annotated[float | None, Option(help="A fraction shares a GPU, and 0 uses CPUs.")] = None,
    tensor_parallel: Annotated[int, Option(help="Actors to a stage.")] = 1,
    dtype: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    quantization: Annotated[str | None, Option(help="int8, int4 or fp8, applied as the weights load.")] = None,
    speculator: Annotated[str | None, Option(help="Medusa heads, or mtp, to draft tokens with.")] = None,
    max_model_len: Annotated[int | None, Option(help="The most tokens in a sequence.")] = None,
    setting: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Any other setting of a Pipeline. May be repeated.")
    ] = None,
    storage_option: StorageOptions = None,
) -> dict[str, Any]:
    try:
        counts = [int(count) for count in stages.split(",")] if stages != "auto" else [stages]
    except ValueError:
        raise UsageError(f"--stages takes a count, layer counts such as 10,20, or auto, not {stages!r}.") from None
    return {
        "stages": counts if counts[1:] else counts[0],
        "replicas": int(replicas) if replicas.isdecimal() else replicas,
        "spares": spares,
        "gpus_per_stage": gpus_per_stage,
        "tensor_parallel": tensor_parallel,
        "dtype": dtype,
        "quantization": quantization,
        "speculator": speculator,
        "max_model_len": max_model_len,
        "storage_options": storage_options(storage_option),
        **pairs("--setting", setting),
    }


def options(
    max_new_tokens: Annotated[int | None, Option(help="Default: the model's own, or until it stops.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: Annotated[list[str] | None, Option(help="A string to stop before. May be repeated.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end-of-text token.")] = False,
    json_schema: Annotated[str | None, Option(metavar="FILE", help="Write JSON that is valid under it.")] = None,
    continue_final_message: Annotated[
        bool, Option("--continue-final-message", help="Go on with each chat's last message, which is the assistant's.")
    ] = False,
    option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Any other decoding option. May be repeated.")
    ] = None,
) -> dict[str, Any]:
    named: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
    }
    named |= {"seed": seed, "stop": stop or None, "ignore_eos": ignore_eos or None}
    named["continue_final_message"] = continue_final_message or None
    named["json_schema"] = json_schema and read_text("--json-schema", json_schema)
    return {name: value for name, value in named.items() if value is not None} | pairs("--option", option)


def grouped(**groups: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command each group's flags. It gets the group's result as the parameter of that name."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}
        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own + [p for f in flags.values() for p in f.values()]]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            results = {name: groups[name](**{flag: given.pop(flag) for flag in flags[name]}) for name in groups}
            command(**given, **results)

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
