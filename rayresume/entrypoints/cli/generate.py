import contextlib
import logging
from typing import Annotated, Any

from typer import Argument, Exit, Option

from rayresume.entrypoints.cli import flags

SOME_FAILED = 3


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
        chat = driver.source.has_chat_template if chat is None else chat
        inputs = [[{"role": "user", "content": prompt}] if chat else prompt for prompt in prompts]
        lone = len(prompts) == 1 and options.get("num_return_sequences", 1) == 1
        call = Prompts(driver, inputs, options, run_dir=run_dir, take_over=take_over, streams=lone)
        constraint = resolve(driver.defaults, options).constraint
        errors = []
        endings = []
        if lone:
            for chunk in call.chunks():
                print(chunk.text, end="\n" if chunk.finish_reason and not chunk.error else "", flush=True)
                errors += [chunk.error] if chunk.error else []
                endings.append(chunk.finish_reason)
        else:
            results = call.results()
            print("\n\n".join(output.text for result in results for output in result.outputs))
            errors = [f"Prompt {result.id}: {result.error}" for result in results if result.error]
            endings = [output.finish_reason for result in results for output in result.outputs]
    if constraint and "length" in endings:
        errors.append(f"An output under {constraint} was cut off. Raise --max-new-tokens, or leave out any --stop.")
    for error in errors:
        logging.getLogger("rayresume").error("%s", error)
    if errors:
        raise Exit(SOME_FAILED)
