"""`rayresume status`."""

import json
import logging
import sys
import time
from typing import Annotated

from typer import Option

from rayresume.entrypoints.cli import flags
from rayresume.errors import StoreError, StoreRefusedError

CLEAR = "\x1b[H\x1b[J"  # It clears a terminal's screen.
OUTAGE = 120.0  # seconds for which --watch goes on while the store does not answer


def status(
    run: flags.RunArgument,
    as_json: Annotated[bool, Option("--json", help="One JSON object; with --watch, one a line.")] = False,
    watch: Annotated[bool, Option("--watch", help="Go on for as long as the run does.")] = False,
    interval: Annotated[float, Option(min=0.05, max=86400, help="Seconds between the looks of --watch.")] = 2.0,
    storage_option: flags.StorageOptions = None,
) -> None:
    """Show a run's progress, from its directory alone."""
    from rayresume.driver.progress import describe
    from rayresume.entrypoints.report.status import status_text
    from rayresume.entrypoints.report.words import one_line
    from rayresume.journal.view import open_run

    view = open_run(run, storage_options=flags.storage_options(storage_option))
    latest = view.status()
    answered_at = time.monotonic()
    while True:
        if as_json:
            print(json.dumps(latest, indent=None if watch else 2), flush=True)
        elif not watch:
            print(status_text(latest), flush=True)
        elif sys.stdout.isatty():
            print(CLEAR + status_text(latest), flush=True)
        else:
            print(one_line(f"{latest['state']}: {describe(latest)}"), flush=True)
        if not watch or latest["state"] != "running":
            return
        time.sleep(interval)
        try:
            latest = view.status()
            answered_at = time.monotonic()
        except StoreError as error:
            if isinstance(error, StoreRefusedError) or time.monotonic() - answered_at > OUTAGE:
                raise
            logging.getLogger("rayresume").warning("%s", error)
