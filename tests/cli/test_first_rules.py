"""Jobs that began under the first rules resume with the same command, and keep their meaning.

The release before those rules changed wrote the fixtures. They are never rewritten.
"""

import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest

from rayresume import open_run
from rayresume.core.rules import FIRST_RULES, edition
from rayresume.journal.reader import read_state, require_run
from rayresume.storage.store import open_store
from tests.commands import interrupted, rayresume, real_stages

FIXTURES = Path(__file__).parents[1] / "fixtures/jobs-rules-1"
SCHEMA_JOB = ["-i", "tickets.csv", "--template", "About {subject}", "--id-column", "ticket"]
SCHEMA_JOB += ["--json-schema", "schema.json", "--max-new-tokens", 40]


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    monkeypatch.setenv("RAYRESUME_STORE", str(tmp_path / "store"))


def run(*flags):
    with real_stages():
        return rayresume("run", "-m", "model", "-o", "-", *flags)


def resumed(name, *flags):
    """The rows of the finished job, after checking that they begin with every token that was committed."""
    store = open_store(name)
    state = read_state(store, require_run(store)["id"])
    begun = {number: live.sequences[0]["ids"] for number, live in state.live.items() if live.tokens}
    assert state.done and begun and state.cursor < 36
    finished = rayresume("export", name).rows

    outcome = run(*flags, "--run-dir", name)
    assert outcome.code == 0 and "36 rows, 0 failed" in outcome.err
    assert outcome.rows[: state.done] == finished
    for number, ids in begun.items():
        assert outcome.rows[number]["token_ids"][: len(ids)] == ids
    assert rayresume("export", name).rows == outcome.rows
    return outcome.rows


def test_a_job_under_a_schema_resumes_and_counts_no_cut_output_as_failed():
    rows = resumed("schema", *SCHEMA_JOB)
    assert [row["parsed"] is None for row in rows] == [number % 3 == 1 for number in range(36)]
    new = run(*SCHEMA_JOB)
    assert new.code == 3 and "12 failed" in new.err
    assert [row["text"] for row in new.rows] == [row["text"] for row in rows]


def test_a_job_with_a_bare_column_resumes_and_takes_it_for_the_option():
    rows = resumed("bare-column", "-i", "weather.csv", "--temperature", 0)
    refused = run("-i", "weather.csv", "--temperature", 0, "--run-dir", "new")
    assert refused.code == 2 and "option.temperature" in refused.err and not Path("new").exists()

    Path("renamed.csv").write_text(Path("weather.csv").read_text().replace("temperature", "option.temperature"))
    seed = require_run(open_store("bare-column"))["seed"]
    assert run("-i", "renamed.csv", "--temperature", 0, "--seed", seed).rows[24:] == rows[24:]


@pytest.mark.parametrize("source", ["rows.csv", "pipe"])
def test_an_unnamed_job_with_an_input_that_is_now_refused_resumes(tmp_path, source):
    table = Path("weather.csv").read_bytes() + b"caf\xe9,1,1\n"
    os.mkfifo("pipe")

    def job(data=table):
        if source == "pipe":
            threading.Thread(target=Path(source).write_bytes, args=[data], daemon=True).start()
        else:
            Path(source).write_bytes(data)
        return ["-m", "model", "-i", source, "-o", "-"]

    with (
        mock.patch("rayresume.journal.ownership.CURRENT_RULES", FIRST_RULES),
        mock.patch("rayresume.entrypoints.batch.reading.inputs.edition", lambda _: edition(FIRST_RULES)),
    ):
        interrupted(24, *job())
    (folder,) = (tmp_path / "store").glob("*/*")
    assert open_run(folder).results()

    assert rayresume("run", *job(table + b"More,1,1\n")).code == 2
    assert "37 rows, 1 failed" in rayresume("run", *job()).err
    assert not (folder / "run.json").exists()
    assert "--encoding" in rayresume("run", *job()).err
