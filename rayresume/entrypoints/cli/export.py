"""`rayresume export`."""

import sys
from typing import Annotated

from typer import Option

from rayresume.entrypoints.cli import flags


def export(
    run: flags.RunArgument,
    output: Annotated[str, Option("--output", "-o", help="A path or a URL, whose name chooses the format.")] = "-",
    input: Annotated[list[str] | None, Option("--input", "-i", help="Each input file in order, if any moved.")] = None,
    keep_columns: Annotated[
        bool | None, Option("--keep-columns/--no-keep-columns", help="The input's. Default: as the run began.")
    ] = None,
    storage_option: flags.StorageOptions = None,
) -> None:
    """Write the results that a run has so far, in input order."""
    from rayresume.entrypoints.batch.export import export
    from rayresume.storage.store import open_store

    storage = flags.storage_options(storage_option)
    written, total = export(open_store(run, storage), output, input or [], storage, keep_columns)
    print(f"rayresume: Exported {written:,} of {total:,} results.", file=sys.stderr)
