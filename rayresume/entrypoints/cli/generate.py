"""`rayresume generate`."""

import contextlib
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Exit, Option

from rayresume.entrypoints.cli import flags

if TYPE_CHECKING:
    from rayresume.core.request import Chunk, Result


class _Outcome(NamedTuple):
    errors: list[str]
    was_cut_off: bool  # Some output ended at its limit of tokens.


@flags.grouped(settings=flags.settings, options=flags.options)
def generate(
    prompts: Annotated[list[str], Argument(metavar="PROMPT...")],
    model: flags.Model,
    settings: dict[str, Any],
    options: dict[str, Any],
    chat: Annotated[
        bool | None, Option("--chat/--no-chat", help="Ask as a chat's user. Default: if the model has a chat template.")
    ] = None,
    run_dir: Annotated[str | None, Option(help="Keep the run here.")] = None,
    take_over: flags.TakeOver = False,
) -> None:
    """Print the model's answer to each prompt. A lone answer is printed as it grows."""
    from rayresume.driver.driver import Driver
    from rayresume.driver.prompts import Prompts
    from rayresume.driver.settings import parse_settings
    from rayresume.inputs.options import resolve

    with contextlib.closing(Driver(model, parse_settings(settings), run_dir)) as driver:
        if chat is None:
            chat = driver.source.has_chat_template
        inputs = [[{"role": "user", "content": prompt}] if chat else prompt for prompt in prompts]
        is_lone = len(prompts) == 1 and options.get("num_return_sequences", 1) == 1
        call = Prompts(driver, inputs, options, run_dir=run_dir, take_over=take_over, streams=is_lone)
        constraint = resolve(driver.defaults, options).constraint
        errors, was_cut_off = _print_chunks(call.chunks()) if is_lone else _print_results(call.results())
    if constraint and was_cut_off:
        errors.append(f"An output under {constraint} was cut off. Raise --max-new-tokens, or leave out any --stop.")
    for error in errors:
        logging.getLogger("rayresume").error("%s", error)
    if errors:
        raise Exit(flags.SOME_FAILED)


def _print_chunks(chunks: Iterable["Chunk"]) -> _Outcome:
    errors = []
    was_cut_off = False
    for chunk in chunks:
        ends_line = chunk.finish_reason and not chunk.error
        print(chunk.text, end="\n" if ends_line else "", flush=True)
        if chunk.error:
            errors.append(chunk.error)
        if chunk.finish_reason == "length":
            was_cut_off = True
    return _Outcome(errors, was_cut_off)


def _print_results(results: list["Result"]) -> _Outcome:
    outputs = [output for result in results for output in result.outputs]
    print("\n\n".join(output.text for output in outputs))
    errors = [f"Prompt {result.id}: {result.error}" for result in results if result.error]
    return _Outcome(errors, was_cut_off=any(output.finish_reason == "length" for output in outputs))
