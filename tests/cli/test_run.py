"""`run` and `export`, on simulated stages. tests/cluster/test_jobs.py has real ones."""

import csv
import gzip
import json
import os
import re
from unittest import mock

import fsspec
import pytest

from rayresume.driver import progress
from rayresume.journal.log import Log
from rayresume.journal.reader import require_run
from rayresume.storage.local_store import LocalStore
from rayresume.storage.store import open_store
from tests.commands import interrupted, questions, rayresume, write_rows
from tests.instant import InstantDriver, follow


def openai_row(number, **body):
    body = {"messages": [{"role": "user", "content": f"Hello again, {number}"}], "max_tokens": 3, **body}
    return {"custom_id": f"c{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}


@pytest.fixture
def job(llama, tmp_path):
    """The arguments of a job whose input is in.jsonl."""
    return ["-m", llama, "-i", tmp_path / "in.jsonl", "--run-dir", tmp_path / "run", "--max-new-tokens", 2]


def test_bad_rows_fail_alone_with_their_lines(job, tmp_path):
    rows = [{"id": "a", "prompt": [5]}, '{"id": "torn", "prompt": "x', "", {"id": "a", "prompt": "again"}]
    rows += [
        {"id": "long", "prompt": "x" * 600},
        {"id": "odd", "prompt": "x", "max_tokens": 1},
        {"id": "z", "prompt": [9]},
    ]
    write_rows(tmp_path / "in.jsonl", rows)
    outcome = rayresume("run", *job, "-o", "-")
    assert outcome.code == 3 and "6 rows, 4 failed" in outcome.err
    assert outcome.err.count("A row failed") == 1 and "goes on: line 2: Not valid JSON" in outcome.err
    assert [row["id"] for row in outcome.rows] == ["a", "torn", "a", "long", "odd", "z"]
    lines = [row["error"] and row["error"].partition(":")[0] for row in outcome.rows]
    assert lines == [None, "line 2", "line 4", "line 5", "line 6", None]
    assert outcome.rows[-1]["token_ids"] == [follow(9), follow(follow(9))]
    assert rayresume("run", *job).code == 3


def test_an_interrupted_job_resumes_to_the_bytes_of_a_clean_one(job, llama, tmp_path):
    write_rows(tmp_path / "in.jsonl", ["{" if n % 25 == 7 else openai_row(n) for n in range(100)])
    output, done = tmp_path / "out.jsonl", [0]
    for stages in (1, 3):
        assert "repeat the same call" in interrupted(40, *job, "-o", output, "--stages", stages).err
        done.append(json.loads(rayresume("status", tmp_path / "run", "--json").out)["requests"]["done"])
    assert 0 < done[1] < done[2] < 100 and not output.exists()

    assert rayresume("run", *job, "-o", output).code == 3
    cached = json.loads(rayresume("status", tmp_path / "run", "--json").out)["tokens_cached"]
    assert cached > 40 * 16 and f"{cached:,} prompt tokens" in rayresume("status", tmp_path / "run").out
    assert f"Prompt tokens cached</dt><dd>{cached:,}" in rayresume("report", tmp_path / "run", "-o", "-").out
    clean = rayresume("run", "-m", llama, "-i", tmp_path / "in.jsonl", "--max-new-tokens", 2, "-o", "-")
    assert output.read_text() == clean.out and len(clean.rows) == 100
    body = clean.rows[0]["response"]["body"]
    assert body["usage"]["completion_tokens"] == 3 and body["choices"][0]["finish_reason"] == "length"


def test_a_damaged_job_is_salvaged_and_goes_on(job, llama, tmp_path):
    questions(tmp_path / "in.jsonl", 60)
    interrupted(40, *job)
    entry = sorted((tmp_path / "run" / "log").iterdir())[-2]
    entry.write_bytes(entry.read_bytes().replace(b"1", b"2", 1))
    refused = rayresume("run", *job)
    assert refused.code == 1 and entry.name in refused.err and "rayresume salvage" in refused.err

    assert "Repeat the original call" in rayresume("salvage", tmp_path / "run").out
    clean = rayresume("run", "-m", llama, "-i", tmp_path / "in.jsonl", "--max-new-tokens", 2, "-o", "-")
    assert rayresume("run", *job, "-o", "-").rows == clean.rows and len(clean.rows) == 60


def test_a_done_job_starts_no_stages(job, tmp_path):
    questions(tmp_path / "in.jsonl", 5)
    assert f"rayresume export {tmp_path / 'run'}" in rayresume("run", *job).err
    with mock.patch.object(InstantDriver, "start", side_effect=AssertionError):
        assert rayresume("run", *job, "-o", tmp_path / "out.csv").code == 0
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["q0", "q1", "q2", "q3", "q4"]


def test_without_a_run_dir_it_resumes_and_leaves_nothing(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYRESUME_STORE", str(tmp_path / "store"))
    job = ["-m", llama, "-i", questions(tmp_path / "in.jsonl", 60), "-o", "-", "--max-new-tokens", 2]
    interrupted(40, *job)
    assert len(list((tmp_path / "store").glob("*/*/run.json"))) == 1
    assert [row["id"] for row in rayresume("run", *job).rows] == [f"q{n}" for n in range(60)]
    assert not list((tmp_path / "store").rglob("*.json*"))


def test_resuming_reads_no_stored_results(job, tmp_path, monkeypatch):
    monkeypatch.setattr(Log, "MAX_ENTRIES", 4)
    questions(tmp_path / "in.jsonl", 200)
    interrupted(190, *job)
    assert len(list((tmp_path / "run/results").iterdir())) > 2
    with mock.patch.object(LocalStore, "get", autospec=True, side_effect=LocalStore.get) as get:
        assert "200 rows" in rayresume("run", *job).err
    assert {call.args[1].partition("/")[0] for call in get.call_args_list} & {"snapshots", "results"} == {"snapshots"}


def test_a_change_is_refused_by_name(job, tmp_path):
    write_rows(tmp_path / "in.jsonl", map(openai_row, range(40)))
    interrupted(20, *job)
    for flag, value, named in (("--seed", 1, "seed"), ("--option", "num_beams=1", "num_beams")):  # the default
        outcome = rayresume("run", *job, flag, value)
        assert outcome.code == 2 and f"Changed: {named}" in outcome.err
    write_rows(tmp_path / "in.jsonl", map(openai_row, range(1, 41)))
    assert "Changed: inputs" in rayresume("run", *job).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-i", "in.jsonl"], "--run-dir"),
        (["-i", "in.jsonl", "-o", "in.jsonl"], "is the input"),
        (["-i", "absent.jsonl", "--run-dir", "run"], "does not exist"),
        (["-i", "in.jsonl", "--run-dir", "run", "--option", "temprature=1"], "temperature"),
        (["-i", "in.jsonl", "--run-dir", "run", "--format", "xml"], "Unknown format"),
    ],
)
def test_bad_usage_is_refused_before_any_work(llama, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    before = questions(tmp_path / "in.jsonl", 2).read_bytes()
    outcome = rayresume("run", "-m", llama, *arguments)
    assert outcome.code == 2 and message in outcome.err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_progress_without_a_terminal_is_plain_lines(job, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "LINE_EVERY", 0)
    questions(tmp_path / "in.jsonl", 5)
    said = rayresume("run", *job).err
    assert re.search(r"^rayresume: \d/5 requests, \d+ tokens", said, re.MULTILINE) and not set(said) & {"\r", "\x1b"}


def test_everything_in_a_bucket_and_no_credentials_in_the_run(llama, minio, tmp_path):
    folder, fs = minio.url("job"), fsspec.filesystem("s3", use_listings_cache=False, **minio.storage_options)
    fs.pipe_file(f"{folder}/in.csv.gz", gzip.compress(b"Prompt;ID\r\nHello;a\r\nBye;b"))
    keys = [f"--storage-option={name}={json.dumps(value)}" for name, value in minio.storage_options.items()]
    places = ["-i", f"{folder}/in.csv.gz", "-o", f"{folder}/out.jsonl.gz", "--run-dir", f"{folder}/run"]
    assert rayresume("run", "-m", llama, *places, "--max-new-tokens", 2, *keys).code == 0
    exported = rayresume("export", f"{folder}/run", *keys)
    assert gzip.decompress(fs.cat_file(f"{folder}/out.jsonl.gz")).decode() == exported.out
    assert [row["id"] for row in exported.rows] == ["a", "b"]
    assert rayresume("report", f"{folder}/run", "-o", f"{folder}/run/report.html", *keys).code == 0
    stored = b"".join(fs.cat_file(key) for key in fs.find(f"{folder}/run"))
    assert b"<h2>Timeline" in stored and minio.secret.encode() not in stored and minio.key.encode() not in stored


def test_export_writes_the_rows_so_far_as_run_will(job, tmp_path):
    write_rows(tmp_path / "in.jsonl", [openai_row(n, max_tokens=1 + n % 7 * 5, logprobs=n == 0) for n in range(60)])
    interrupted(40, *job)
    partial = rayresume("export", tmp_path / "run")
    whole = rayresume("run", *job, "-o", "-").rows
    ids = {row["custom_id"] for row in partial.rows}
    assert 0 < len(ids) < 60 and f"{len(ids)} of 60" in partial.err
    assert partial.rows == [row for row in whole if row["custom_id"] in ids]
    assert partial.rows[0]["response"]["body"]["choices"][0]["logprobs"]["content"][0]["bytes"]


def test_export_when_the_input_has_moved(job, tmp_path):
    original = write_rows(tmp_path / "in.jsonl", map(openai_row, range(3)))
    whole, run = rayresume("run", *job, "-o", "-").out, tmp_path / "run"
    assert "is the input" in rayresume("export", run, "-o", original).err
    moved = original.rename(tmp_path / "moved.jsonl")
    assert rayresume("export", run, "-i", moved).out == whole

    plain = rayresume("export", run)
    assert "give --input" in plain.err and [row["id"] for row in plain.rows] == ["c0", "c1", "c2"]
    os.mkfifo(original)
    assert rayresume("export", run).out == plain.out
    wrong = rayresume("export", run, "-i", questions(tmp_path / "other.jsonl", 3))
    assert wrong.code == 2 and "does not hold the rows" in wrong.err


def test_several_inputs_resume_and_export_as_one(job, llama, tmp_path):
    first, second = questions(tmp_path / "in.jsonl", 30), tmp_path / "more.csv"
    second.write_text("prompt\n" + "Hello\n" * 29 + "x" * 600)
    interrupted(45, *job, "-i", second)
    assert "Changed: inputs" in rayresume("run", *job).err
    assert "is the input" in rayresume("run", *job, "-i", second, "-o", second).err

    resumed = rayresume("run", *job, "-i", second, "-o", "-")
    assert [row["id"] for row in resumed.rows] == [*(f"q{n}" for n in range(30)), *range(30, 60)]
    assert resumed.rows[-1]["error"].startswith("line 31 of input 2: ")
    assert resumed.out == rayresume("run", "-m", llama, "-i", first, "-i", second, *job[-2:], "-o", "-").out
    assert resumed.out == rayresume("export", tmp_path / "run").out
    moved = second.rename(tmp_path / "moved.csv")
    assert resumed.out == rayresume("export", tmp_path / "run", "-i", first, "-i", moved).out
    assert "does not hold the rows" in rayresume("export", tmp_path / "run", "-i", moved, "-i", first).err


def test_one_input_is_recorded_as_the_last_release_recorded_it(job, tmp_path):
    path = questions(tmp_path / "in.jsonl", 3)
    rayresume("run", *job)
    recorded = require_run(open_store(tmp_path / "run"))
    assert recorded["batch"] == {"input": str(path), "format": None, "encoding": None, "options": {"max_new_tokens": 2}}
    assert recorded["identity"]["inputs"] == "7de1d0d95e0c90344d968c54781c0477"
