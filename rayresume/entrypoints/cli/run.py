import contextlib
import shlex
import signal
import sys
from typing import Annotated, Any

from typer import Exit, Option

from rayresume.entrypoints.cli import flags
from rayresume.entrypoints.cli.generate import SOME_FAILED
from rayresume.errors import ResumableError, UsageError


@flags.grouped(flags.settings, flags.options)
def run(
    model: flags.Model,
    input: Annotated[
        list[str], Option("--input", "-i", help="The prompts: a path or a URL. Repeat it for more files.")
    ],
    settings: dict[str, Any],
    options: dict[str, Any],
    run_dir: Annotated[str | None, Option(help="Keep the run here: a path or a URL that all nodes share.")] = None,
    output: Annotated[
        str | None, Option("--output", "-o", help="A path or a URL, whose name chooses the format, or -.")
    ] = None,
    format: Annotated[str | None, Option(help="The input's: jsonl, json, csv, tsv, parquet or text.")] = None,
    encoding: Annotated[str | None, Option(help="The input's, if it is neither UTF-8 nor UTF-16.")] = None,
    take_over: flags.TakeOver = False,
) -> None:
    """Answer each row of a file. The same command resumes."""
    if run_dir is None and output is None:
        raise UsageError("The results need a place: give --run-dir, --output or both.")
    # The driver handles SIGTERM only while it has stages. This covers the time before and after.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(ResumableError.exit_code))

    from rayresume.entrypoints.batch.job import run_batch
    from rayresume.entrypoints.driver import Driver
    from rayresume.entrypoints.settings import parse_settings
    from rayresume.storage.names import public_url

    with contextlib.closing(Driver(model, parse_settings(settings), run_dir)) as driver:
        totals = run_batch(
            driver,
            input,
            options,
            output=output,
            run_dir=run_dir,
            take_over=take_over,
            format=format,
            encoding=encoding,
        )
    summary = f"Done: {totals.rows:,} rows, {totals.failed:,} failed, {totals.tokens:,} tokens."
    if output is None:
        summary += f" The results are in the run directory: rayresume export {shlex.quote(totals.url)} -o results.jsonl"
    elif output != "-":
        summary += f" Wrote {public_url(output)}."
    print(f"rayresume: {summary}", file=sys.stderr)
    if totals.failed:
        raise Exit(SOME_FAILED)
