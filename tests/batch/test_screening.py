"""Inputs that would be misread are refused whole."""

import csv
import gzip
import io
import json
import random
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayresume.entrypoints.batch.reading.formats import HEAD
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.errors import UsageError
from tests.commands import write_rows

FORMATS = ["csv", "tsv", "parquet", "jsonl", "json"]


def saved(folder, format, row):
    path = folder / f"in.{format}"
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), path)
    elif format in ("csv", "tsv"):
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="," if format == "csv" else "\t").writerows([row, row.values()])
    else:
        path.write_text(json.dumps([row] if format == "json" else row))
    return path


def options(path, **how):
    with Input(path, **how) as file:
        return [row.error or row.request.options for row in file.rows()]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", 1.5), ("seed", 3), ("stop", "Elm"), ("adapter", "USB"), ("max_length", 9), ("min_length", 2)],
)
def test_an_everyday_name_is_refused_and_both_ways_out_work(tmp_path, format, name, value):
    row = {"prompt": "Hi", "city": "Rome"}
    bare = saved(tmp_path, format, row | {name: value})
    with pytest.raises(UsageError, match=f"name it option.{name}.*name it input_{name}, or give --template"):
        options(bare)
    assert options(bare, prompting=Prompting("{prompt}")) == [{}]
    assert options(saved(tmp_path, format, row | {f"input_{name}": value})) == [{}]
    assert options(saved(tmp_path, format, row | {f"option.{name}": value})) == [{name: value}]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [21.5, "21.5", -3])
def test_the_weather_is_never_a_sampling_temperature(tmp_path, format, value):
    with pytest.raises(UsageError, match="may be an option or data"):
        options(saved(tmp_path, format, {"prompt": "Rome", "temperature": value}))


def test_a_json_row_with_only_our_keys_is_a_request(tmp_path):
    own = {"temperature": 0.7, "seed": 1, "stop": "\n", "choice": ["a"]}
    path = write_rows(tmp_path / "in.jsonl", [{"key": "a", "prompt": "Hi", **own}])
    assert options(path, prompting=Prompting(id_column="key")) == [own]
    with pytest.raises(UsageError, match="line 1 has data such as 'key', so its key 'choice'"):
        options(path)
    write_rows(path, [{"prompt": "Hi", "seed": 1, "option.seed": 2}])
    assert options(path) == ["line 1: The option 'seed' is given twice."]


def binary_files():
    noise = random.Random(0).randbytes(4000)
    array = io.BytesIO()
    np.save(array, np.arange(500))
    return {
        "a.png": b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + b"IHDR" + noise,
        "a.jpg": b"\xff\xd8\xff\xe0\0\x10JFIF\0" + noise,
        "a.pdf": b"%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n",
        "a.ppm": b"P6\n20 20\n255\n" + noise,
        "a.npy": array.getvalue(),
        "a.txt": b"\n" + noise,
        "a.gz": gzip.compress(b"\n" + noise),
    }


@pytest.mark.parametrize("name", binary_files())
@pytest.mark.parametrize("how", [{}, {"format": "text", "encoding": "latin-1"}, {"prompting": Prompting("{a}")}])
def test_a_binary_file_is_never_read_as_text(tmp_path, name, how):
    (tmp_path / name).write_bytes(binary_files()[name])
    with pytest.raises(UsageError, match=f"{name}: it is not text"):
        options(f"{tmp_path}/a.*", **how)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["BMW or Audi?", "MZ is a make", "GIF89a is what?", "\x1b[1mbold\x01\x02\x03"])
def test_text_may_begin_like_a_binary_file(tmp_path, text, encoding):
    (tmp_path / "in.txt").write_text(text, encoding)
    assert options(tmp_path / "in.txt") == [{}]


@pytest.mark.parametrize("rows_before", [1, HEAD // 1000 + 9])
@pytest.mark.parametrize(
    ("name", "header", "layout"),
    [("in.csv", "prompt,note\n", "Hi,%s\n"), ("in.jsonl", "\n", '{"prompt": "%s"}\n'), ("in.txt", "\n", "%s\n")],
)
def test_a_wrong_encoding_is_refused_with_its_line(tmp_path, name, header, layout, rows_before):
    (tmp_path / name).write_text(header + layout % ("x" * 1000) * rows_before + layout % "café", "cp1252")
    with pytest.raises(UsageError, match=f"line {rows_before + 2} has bytes .*--encoding, such as cp1252"):
        options(tmp_path / name)
    assert options(tmp_path / name, encoding="cp1252") == [{}] * (rows_before + 1)


def test_a_wrong_encoding_is_named_where_it_hides_a_column(tmp_path):
    (tmp_path / "in.csv").write_text("Größe\n1\n", "cp1252")
    with pytest.raises(UsageError, match="--encoding"):
        options(tmp_path / "in.csv", prompting=Prompting("{Größe}"))


def test_a_character_may_straddle_the_end_of_the_head(tmp_path):
    (tmp_path / "in.txt").write_text("x" * (HEAD - 2) + "🦙\n", "utf-8")
    assert options(tmp_path / "in.txt") == [{}]


def test_in_a_servers_batch_undecodable_bytes_fail_only_their_row(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(b'{"body": {"prompt": "caf\xe9"}}\n{"body": {"prompt": "a"}}')
    with Input(tmp_path / "in.jsonl", only_openai=True) as file:
        assert [bool(row.error) for row in file.rows()] == [True, False]
