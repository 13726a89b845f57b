"""`rayresume run`."""

import contextlib
import shlex
import signal
import sys
from typing import Annotated, Any

from typer import Exit, Option

from rayresume.entrypoints.cli import flags
from rayresume.entrypoints.cli.input_flags import InputFlags
from rayresume.errors import ResumableError, UsageError


@flags.grouped(rows=InputFlags, settings=flags.settings, options=flags.options)
def run(
    model: flags.Model,
    rows: InputFlags,
    settings: dict[str, Any],
    options: dict[str, Any],
    run_dir: Annotated[str | None, Option(help="Keep the run here: a path or a URL that all nodes share.")] = None,
    output: Annotated[
        str | None, Option("--output", "-o", help="A path or a URL, whose name chooses the format, or -.")
    ] = None,
    keep_columns: Annotated[bool, Option("--keep-columns", help="Carry the input's columns into the output.")] = False,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Redo the rows that failed, as they are now.")] = False,
    take_over: flags.TakeOver = False,
) -> None:
    """Answer each row of a file. The same command resumes."""
    if run_dir is None and output is None:
        raise UsageError("The results need a place: give --run-dir, --output or both.")
    if retry_failed and run_dir is None:
        raise UsageError("--retry-failed needs the --run-dir of the run whose rows failed.")
    # The driver handles SIGTERM only while it has stages. This covers the time before and after.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(ResumableError.exit_code))

    from rayresume.driver.driver import Driver
    from rayresume.driver.settings import parse_settings
    from rayresume.entrypoints.batch.job import run_batch
    from rayresume.entrypoints.report.words import failure_lines
    from rayresume.storage.names import public_url

    with contextlib.closing(Driver(model, parse_settings(settings), run_dir)) as driver:
        input = rows.spec(driver.source.has_chat_template, keep_columns)
        totals = run_batch(
            driver, input, options, output=output, run_dir=run_dir, take_over=take_over, retry_failed=retry_failed
        )
    summary = f"Done: {totals.rows:,} rows, {totals.failed:,} failed, {totals.tokens:,} tokens."
    if output is None:
        summary += f" The results are in the run directory: rayresume export {shlex.quote(totals.url)} -o results.jsonl"
    elif output != "-":
        summary += f" Wrote {public_url(output)}."
    print(f"rayresume: {summary}", file=sys.stderr)
    if totals.failed:
        lines = failure_lines(totals.failures)
        if run_dir:
            lines.append("Correct them if need be, and add --retry-failed to redo them.")
        print("\n".join(lines), file=sys.stderr)
        raise Exit(flags.SOME_FAILED)
