import csv
import gzip
import io
import json
import os
import re
import signal
import subprocess
import sys
import time

import fsspec
import pyarrow.parquet
import pytest
from openai.types.chat import ChatCompletion

from rayresume.core.request import Output, Result, Score, failure
from rayresume.entrypoints.batch.compression import decompressed
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.writing.answers import answer
from rayresume.entrypoints.batch.writing.outputs import OutputFile
from rayresume.errors import StoreError, UsageError

TEXT = 'a,"b"\t\r\né\u2028'
ROWS = [
    {"id": 1, "text": TEXT, "token_ids": [1, 2], "finish_reason": "stop", "error": None},
    {"id": "b", "text": "", "token_ids": [], "finish_reason": "error", "error": "line 2: no", "logprobs": [-0.5]},
]


def answers(path, lines, respond):
    path.write_text("\n".join(lines))
    with Input(path) as source:
        return [
            answer(row, respond(row) if row.request else failure(row.index, row.error), "m") for row in source.rows()
        ]


def test_plain_rows(tmp_path):
    output = Output("hi", [5], "length", [Score(float("-inf"), ((6, -0.5),))])
    results = {"a": Result("a", [1], [output, output]), 1: failure(1, "Too long.")}
    lines = ['{"id": "a", "prompt": "x"}', "", '{"prompt": "x"}', '{"id": "c", "pro']
    good, long, torn = answers(tmp_path / "in.jsonl", lines, lambda row: results[row.id])
    fields = {"text": "hi", "token_ids": [5], "finish_reason": "length"}
    fields |= {"logprobs": [-9999.0], "top_logprobs": [{"6": -0.5}]}
    assert good == {"id": "a", "error": None, **fields, "outputs": [fields, fields]}
    assert long == {"id": 1, "text": "", "token_ids": [], "finish_reason": "error", "error": "line 3: Too long."}
    assert torn["id"] == "c" and torn["error"].startswith("line 4: Not valid JSON")


def test_openai_rows_are_answered_in_kind_and_alike_each_time(tmp_path):
    body = {"model": "gpt", "messages": [{"role": "user", "content": "x"}]}
    lines = [
        json.dumps({"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body}) for id in "aba"
    ]
    arguments = tmp_path / "in.jsonl", [*lines, "{"], lambda row: Result(row.id, [1, 2], [Output("hi", [5], "stop")])
    rows = answers(*arguments)
    assert rows == answers(*arguments)
    assert [row["custom_id"] for row in rows] == ["a", "b", "a", None] and len({row["id"] for row in rows}) == 4
    completion = ChatCompletion.model_validate(rows[0]["response"]["body"], strict=True)
    assert (completion.choices[0].message.content, completion.usage.total_tokens) == ("hi", 3)
    assert (rows[0]["response"]["status_code"], rows[0]["error"]) == (200, None)
    assert [(row["response"], row["error"]["line"]) for row in rows[2:]] == [(None, 3), (None, 4)]


def test_formats(tmp_path):
    for suffix in ("jsonl", "json", "csv", "tsv", "parquet"):
        OutputFile(tmp_path / f"out.{suffix}").write(iter(ROWS))
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == ROWS
    assert json.loads((tmp_path / "out.json").read_text()) == ROWS
    for name, delimiter in (("out.csv", ","), ("out.tsv", "\t")):
        with (tmp_path / name).open(newline="") as file:
            header, first, second = csv.reader(file, delimiter=delimiter)
        assert (header, first, second[-1]) == (list(ROWS[1]), ["1", TEXT, "[1, 2]", "stop", "", ""], "[-0.5]")
    stored = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert stored == [ROWS[0] | {"id": "1", "logprobs": None}, ROWS[1]]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_compressed_output_is_the_same_at_any_time(tmp_path, monkeypatch, name):
    OutputFile(tmp_path / name).write(ROWS)
    for suffix in ("gz", "bz2", "xz", "zip", "zst", "lz4"):
        copies = []
        for now in (1e9, 2e9):
            monkeypatch.setattr(time, "time", lambda now=now: now)
            OutputFile(path := tmp_path / str(now) / f"{name}.{suffix}").write(ROWS)
            copies.append(path.read_bytes())
        plain = decompressed(io.BufferedReader(io.BytesIO(copies[0]))).read()
        assert copies[0] == copies[1] != plain == (tmp_path / name).read_bytes()


def test_a_failed_write_leaves_what_was_there(tmp_path, minio):
    def failing():
        yield from ROWS
        raise KeyboardInterrupt

    options = minio.storage_options
    for url in (str(tmp_path / "out.jsonl.gz"), minio.url("out.jsonl.gz"), "memory://results/out.jsonl.gz"):
        output = OutputFile(url, options)
        output.check()
        output.write(ROWS[:1])
        with pytest.raises(KeyboardInterrupt):
            output.write(failing())
        fs, path = fsspec.url_to_fs(url, **options)
        assert json.loads(gzip.decompress(fs.cat_file(path))) == ROWS[0]
        assert fs.ls(path.rpartition("/")[0], detail=False) == [path]


def test_a_killed_write_shows_nothing_and_the_next_one_tidies_up(tmp_path):
    code = f"""
import os
from rayresume.entrypoints.batch.writing.outputs import OutputFile
rows = ({{"id": n}} if n < 9999 else os.kill(os.getpid(), 9) for n in range(10000))
OutputFile({str(tmp_path / "out.jsonl")!r}).write(rows)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    (leftover,) = tmp_path.iterdir()
    assert leftover.name.startswith(".") and leftover.stat().st_size
    OutputFile(tmp_path / "out.jsonl").write(ROWS)
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"]


def test_links_and_devices_are_written_through(tmp_path, capfd):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    for location in (tmp_path / "link", "-", os.devnull):
        OutputFile(location).write(ROWS)
    assert (tmp_path / "link").is_symlink() and capfd.readouterr().out == (tmp_path / "real").read_text()


def test_a_bad_destination_is_refused_before_the_work(tmp_path, minio):
    (tmp_path / "in.jsonl").write_text("{}")
    for location, message in (("in.jsonl", "is the input"), ("", "is a folder"), ("in.jsonl/out", "Can't write")):
        with pytest.raises(UsageError, match=message):
            OutputFile(tmp_path / location).check(f"file://{tmp_path}/in.jsonl")
    for url, options in (("s3://no-such-bucket/out.jsonl", {}), (minio.url("out.jsonl"), {"secret": "hunter2"})):
        with pytest.raises(StoreError, match=f"Could not write {url}") as raised:
            OutputFile(url, minio.storage_options | options).check()
        assert raised.value.exit_code == 2 and "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_a_spreadsheet_takes_no_text_for_a_formula(tmp_path, name, delimiter):
    risky = ["=1+1", "+A1", "-x", "@SUM(A1)", "\t=1", " =1", "\r=1", "'=1", "'-1", "-", "=-1"]
    risky += ["-1+1", "-1e", "-E1", "-1\n=A1", "-1,=A1", "-2+3+cmd|' /C calc'!A0"]
    safe = ["a=1", "'a", " a", "", "-1", " -1\n", "+1", "-.5", "-0,5", "-1,234.50", "-1e-3", "-5%"]
    rows = [{"id": text, "text": text, "number": -1} for text in risky + safe]
    OutputFile(tmp_path / name).write(rows)
    with (tmp_path / name).open(newline="") as file:
        _, *cells = csv.reader(file, delimiter=delimiter)
    assert cells == [[text, text, "-1"] for text in ["'" + text for text in risky] + safe]
    assert [re.sub(r"^'(?='*\s*[=+@-])", "", row[1]) for row in cells] == risky + safe  # as the docs say

    OutputFile(tmp_path / "out.parquet").write(rows)
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist() == rows
