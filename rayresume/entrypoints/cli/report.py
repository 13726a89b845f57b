"""`rayresume report`."""

from typing import Annotated

from typer import Option

from rayresume.entrypoints.cli import flags
from rayresume.errors import UsageError

DOCTYPE = b"<!doctype html>"


def report(
    run: flags.RunArgument,
    output: Annotated[str, Option("--output", "-o", help="A path, a URL or -.")] = "report.html",
    storage_option: flags.StorageOptions = None,
) -> None:
    """Write a page with a run's timeline: its stages, faults, replays and throughput."""
    from rayresume.entrypoints.batch.protected import check_output_of_run
    from rayresume.entrypoints.batch.writing.outputs import OutputFile
    from rayresume.entrypoints.report.page import page
    from rayresume.storage.store import open_store

    storage = flags.storage_options(storage_option)
    store = open_store(run, storage)
    target = OutputFile(output, storage)
    check_output_of_run(output, store, storage)
    target.check()
    # Only an empty file or an earlier report may be replaced. Any other file may be the job's results.
    start = target.first_bytes(len(DOCTYPE)).lower()
    if not DOCTYPE.startswith(start):
        raise UsageError(f"The output {target.name} exists, and is not an earlier report. Give it another name.")
    target.write_bytes(page(store).encode(errors="replace"))
    if output != "-":
        print(f"Wrote {target.name}.")
