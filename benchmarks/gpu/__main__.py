"""The whole product on one card, through its public interface: real actors, the journal and default settings.

It writes random checkpoints, so it needs no network. With no card it runs on the CPU, where `--size tiny` suits.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import transformers
import yaml

from benchmarks.gpu import device, faults, features, shared_attention, sharing, throughput, tiles
from benchmarks.gpu.bench import SIZES, Bench
from rayresume.executor.ray.cluster import connection

PARTS: dict[str, Callable[[Bench], None]] = {
    "ceilings": device.report_ceilings,
    "throughput": throughput.report,
    "sharing": sharing.report,
    "shared-attention": shared_attention.report,
    "faults": faults.report,
    "start": faults.report_start,
    "features": features.report,
    "peer": throughput.report_peer,
}
DEFAULT_PARTS = list(PARTS)
PARTS |= {name: partial(throughput.report_precision, name) for name in throughput.PRECISIONS}
PARTS |= {f"tiles-{kind}": partial(tiles.report, kind) for kind in tiles.KINDS}


def run_parts(bench: Bench, names: list[str]) -> list[str]:
    """Returns the names of those that failed."""
    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        began = time.perf_counter()
        try:
            PARTS[name](bench)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            failed.append(name)
        outcome = "FAILED after" if name in failed else "took"
        print(f"\n({name} {outcome} {time.perf_counter() - began:.0f} s)", flush=True)
    return failed


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}. Default: up to peer")
    parser.add_argument("--size", choices=SIZES, default="8b")
    parser.add_argument("--folder", type=Path, help="keep the large checkpoint here, for the next run")
    parser.add_argument(
        "--setting", action="append", default=[], metavar="NAME=VALUE", help="for the large model, such as exact=false"
    )
    arguments = parser.parse_args(argv)
    for name in arguments.parts:
        if name not in PARTS:
            parser.error(f"There is no part {name!r}. Choose from {', '.join(PARTS)}.")
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    pairs = (setting.partition("=") for setting in arguments.setting)
    settings = {name: yaml.safe_load(value) for name, _, value in pairs}
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, RAYRESUME_STORE=f"{scratch}/runs"):
        checkpoint = (arguments.folder or Path(scratch)) / arguments.size
        bench = Bench(SIZES[arguments.size], checkpoint, Path(scratch), settings)
        connection.acquire().result()  # one Ray for all the parts
        try:
            failed = run_parts(bench, arguments.parts or DEFAULT_PARTS)
        finally:
            connection.release().result()
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nEvery part passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
