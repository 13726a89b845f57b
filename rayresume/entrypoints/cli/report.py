import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from rayresume.entrypoints.cli import flags
from rayresume.errors import UsageError


def report(
    run: flags.RunArgument,
    output: Annotated[str, Option("--output", "-o", help="A path, a URL or -.")] = "report.html",
    storage_option: flags.StorageOptions = None,
) -> None:
    """Write a page with a run's timeline: its stages, faults, replays and throughput."""
    from rayresume.entrypoints.report.page import page
    from rayresume.storage.store import open_store
    from rayresume.storage.urls import Url, local_path

    storage = flags.storage_options(storage_option)
    html, target = page(open_store(run, storage)).encode(errors="replace"), Url(output, storage or {})
    if output == "-":
        sys.stdout.buffer.write(html)
        return
    try:
        if path := local_path(output):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(html)
        else:
            with tempfile.NamedTemporaryFile() as scratch:
                Path(scratch.name).write_bytes(html)
                target.upload(Path(scratch.name))
    except OSError as error:
        raise UsageError(f"Can't write {target}: {error.strerror}.") from None
    print(f"Wrote {target}.")
