"""`rayresume run` on large files with stages that cost nothing: `python -m benchmarks.batch_rows`.

The readers, tokenizer, driver, journal and writers are real. Each size runs in two processes: the first gets SIGTERM
near the end, and the second resumes. Time is CPU time, less that of the imports.
"""

import argparse
import json
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow.parquet

from rayresume.driver.settings import parse_settings
from rayresume.entrypoints.batch import job as batch_job
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.entrypoints.batch.spec import InputSpec
from rayresume.storage.local_store import LocalStore
from tests.instant import InstantDriver

NEAR_THE_END = 0.99
OPTIONS = {"max_new_tokens": 2}


def write_input(path: Path, rows: int) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps({"id": f"row-{n}", "prompt": f"Question {n}?"}) + "\n" for n in range(rows))


def write_table(folder: Path, rows: int) -> None:
    """Parquet files of 1,000 rows, with a column of 1 KB that is only kept."""
    folder.mkdir()
    for first in range(0, rows, 1000):
        numbers = range(first, min(rows, first + 1000))
        cells = [{"id": f"row-{n}", "number": n, "notes": f"{n:08}" * 128} for n in numbers]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells), folder / f"part-{first}.parquet")


def input_of(folder: Path) -> InputSpec:
    if (folder / "in.jsonl").exists():
        return InputSpec([str(folder / "in.jsonl")])
    return InputSpec([str(folder / "table")], prompting=Prompting("Question {number}?"), keep_columns=True)


def attempt(model: Path, folder: Path, stop_at: int | None) -> dict[str, Any]:
    """One driver's life."""
    read, marks = [0], {}
    get, admissions = LocalStore.get, batch_job._admissions

    def counted_get(*args: Any) -> bytes:
        read[0] += len(data := get(*args))
        return data

    def interrupted(*args: Any) -> Any:
        marks["read to resume"] = read[0]
        yield from islice(admissions(*args), stop_at)
        if stop_at is not None:
            os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
    with (
        closing(InstantDriver(model, parse_settings({"progress": False}))) as driver,
        mock.patch.object(LocalStore, "get", counted_get),
        mock.patch.object(batch_job, "_admissions", interrupted),
        suppress(SystemExit),
    ):
        driver.start()
        began = time.process_time()
        batch_job.run_batch(driver, input_of(folder), OPTIONS, output=str(folder / "out.jsonl"), run_dir=folder / "run")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return marks | {"seconds": time.process_time() - began, "peak": peak}


def in_new_process(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def make_model(folder: Path) -> Path:
    from tests.tiny import talking_model

    return talking_model(folder, eos_token_id=None)


def measure(model: Path, folder: Path, rows: int, table: bool) -> dict[str, Any]:
    folder.mkdir()
    write_table(folder / "table", rows) if table else write_input(folder / "in.jsonl", rows)
    first = in_new_process(attempt, model, folder, round(rows * NEAR_THE_END))
    if (folder / "out.jsonl").exists():
        raise SystemExit("The first driver was not interrupted.")
    stored = sum(path.stat().st_size for path in (folder / "run").glob("results/*"))
    second = in_new_process(attempt, model, folder, None)
    with (folder / "out.jsonl").open() as output:
        if not all(json.loads(line)["id"] == f"row-{n}" for line, n in zip(output, range(rows), strict=True)):
            raise SystemExit("The output is not one row for each input row, in order.")
    return {
        "rows": rows,
        "peak MB": round(max(first["peak"], second["peak"]) / 1e6),
        "CPU seconds": round(first["seconds"] + second["seconds"], 1),
        "CPU us a row": round((first["seconds"] + second["seconds"]) / rows * 1e6),
        "stored results MB": round(stored / 1e6, 1),
        "read to resume MB": round(second["read to resume"] / 1e6, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--table", action="store_true", help="a folder of Parquet, a template and kept columns")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, figures = in_new_process(make_model, Path(folder, "model")), []
        for number, rows in enumerate(args.rows):
            figures.append(measure(model, Path(folder, str(number)), rows, args.table))
            print(json.dumps(figures[-1]), flush=True)
    ratio = figures[-1]["CPU us a row"] / figures[0]["CPU us a row"]
    print(json.dumps({"time a row, largest over smallest": round(ratio, 2), "target peak MB": 1000}))


if __name__ == "__main__":
    main()
