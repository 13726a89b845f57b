import bz2
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import threading
import tracemalloc
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayresume.core.fields import OPTION_NAMES
from rayresume.core.request import Request
from rayresume.entrypoints.batch import json_files
from rayresume.entrypoints.batch.inputs import Input
from rayresume.entrypoints.batch.rows import ENVELOPE
from rayresume.entrypoints.batch.text import MAX_ROW
from rayresume.entrypoints.openai import protocol as openai
from rayresume.errors import StoreError, UsageError
from rayresume.storage.urls import Url
from tests.web import Web

ROWS = [
    {"id": "a", "prompt": 'Say "café", twice;\u2028then\nstop \\', "temperature": 0.5},
    {"id": "b", "prompt": "[{🦙", "max_new_tokens": 1200},
]
REQUESTS = [Request(**row) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "prompt", "temperature", "max_new_tokens")):
    text = io.StringIO()
    cells = [[row["id"], row["prompt"], row.get("temperature"), row.get("max_new_tokens")] for row in ROWS]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *cells])
    return text.getvalue()


def parquet(rows, **options):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), stream, **options)
    return stream.getvalue()


def zipped(data, *names):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name in names or ["rows"]:
            archive.writestr(name, data)
    return stream.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        with Input(tmp_path / name, **options) as source:
            rows = list(source.rows())
            assert [row.index for row in rows] == list(range(source.count))
            assert list(source.rows(1)) == rows[1:]
            assert all((row.request is None) != (row.error is None) for row in rows)
            return rows

    return read


def outcomes(rows):
    return [row.request or row.error for row in rows]


TEXTS = {
    "in.jsonl": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "array.jsonl": json.dumps(ROWS) + "\n",
    "indented.json": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "in.csv": table(),
    "in.tsv": table("\t"),
    "semicolons.csv": table(";").replace("0.5", "0,5"),
    "titled.CSV": "Prompt\nExported today, by me\n\n"
    + table(header=(" ID", "Prompt ", "TEMPERATURE", "Max new tokens")),
    "excel.csv": "sep=;\n" + table(";").replace("1200", "1.2E+03") + ";;;\n",
    "no-suffix-json": JSONL,
    "no-suffix-table": table(),
}
SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "unmarked-utf-16": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank-lines": lambda text: f"\n \n{text}\n\t\n".encode(),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("name", TEXTS)
def test_files_as_people_save_them(read, name):
    for saving, save in SAVINGS.items():
        assert outcomes(read(name, save(TEXTS[name]))) == REQUESTS, saving


def test_every_compression_is_recognised_without_its_name(read):
    codecs = [lambda data, name=name: pyarrow.compress(data, name, asbytes=True) for name in ("zstd", "lz4")]
    for compress in (bytes, gzip.compress, bz2.compress, lzma.compress, zipped, *codecs):
        for data in (JSONL.encode("utf-16"), parquet(ROWS)):
            assert outcomes(read("input", compress(data))) == REQUESTS
    assert outcomes(read("in.csv.gz", gzip.compress(("Title\n" + table()).encode()))) == REQUESTS


def test_text_has_a_prompt_a_line(read):
    rows = read("in.txt", '  One, "two" \r\n\r\n[three]\u2028four'.encode("utf-16"))
    assert [(row.line, row.request) for row in rows] == [
        (1, Request('  One, "two"', 0)),
        (3, Request("[three]\u2028four", 1)),
    ]
    assert outcomes(read("in.txt", '{"prompt": "a"}', format="text")) == [Request('{"prompt": "a"}', 0)]
    assert outcomes(read("in.json", '["a", "b"]')) == [Request("a", 0), Request("b", 1)]


def test_tables_hold_messages_token_ids_and_lists(read, caplog):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?", "name": "bot"}]
    rows = [{"Messages": chat, "id": 7.0, "topic": "x"}, {"prompt": [1, 2], "id": float("nan")}]
    assert outcomes(read("in.parquet", parquet(rows))) == [Request(chat, 7), Request([1, 2], 1)]
    assert "Ignoring the input's columns 'topic'" in caplog.text
    text = 'messages\tstop\tdo_sample\n[{"role": "User", "content": "Hi"}]\t["a", "b"]\tTRUE\n'
    assert outcomes(read("in.tsv", text)) == [Request(chat[:1], 0, stop=["a", "b"], do_sample=True)]
    one_column = 'prompt\nHello, world\n"Quoted, too"\n"Well" she said\n'
    prompts = [row.request.prompt for row in read("in.csv", one_column)]
    assert prompts == ["Hello, world", "Quoted, too", '"Well" she said']


BAD_JSON = {
    '{"id": "x", "prompt": "torn': "Not valid JSON: Unterminated string",
    '{"prompt": "a"}{"prompt": "b"}': "Not valid JSON: Extra data",
    "[1, 2]": "must be a JSON object",
    '{"id": "a", "prompt": "again"}': "The id 'a' is already the id of line 1",
    '{"id": true, "prompt": "a"}': "Invalid id=True",
    '{"id": "\\ud800", "prompt": "a"}': "Invalid id",
    '{"prompt": "a", "prompt": "b"}': "'prompt' is given twice",
    '{"prompt": "a", "max_tokens": 1}': "Unsupported field 'max_tokens'. Did you mean 'max_new_tokens'",
    '{"Prompt": "a"}': "Did you mean 'prompt'",
    '{"prompt": "a", "logits_processor": []}': "Unsupported field",
    '{"prompt": "a", "top_p": 2}': "Invalid top_p=2",
    '{"prompt": "a", "top_k": ' + "9" * 5000 + "}": "too many digits",
    '{"prompt": ["a", 1]}': "expected text or token ids",
    '{"prompt": "a", "messages": []}': "both a prompt and messages",
    '{"id": "x"}': "no prompt or messages",
    '{"prompt": ' + "[" * 32 + "]" * 32 + "}": "nested deeper than the limit of 32",
    '{"prompt": ' + "[" * 100_000: "nested deeper",
    '{"custom_id": "x", "url": "/v1/embeddings", "body": {}}': "Invalid url='/v1/embeddings'",
    '{"custom_id": "x", "method": "GET", "body": {}}': "Invalid method='GET'",
    '{"custom_id": "x", "body": {"prompt": ["a", "b"]}}': "several prompts",
    '{"custom_id": "x"}': "body must be a JSON object",
}


def test_a_bad_json_row_fails_alone(read):
    first, last = JSONL.split("\n")[:2]
    for bad, message in BAD_JSON.items():
        before, row, after = read("in.jsonl", f"{first}\n\n{bad}\n{last}\n")
        assert [before.request, after.request] == REQUESTS
        assert row.line == 3 and row.error.startswith("line 3: ") and message in row.error
        assert outcomes(read("in.jsonl", f"{bad}\n{last}"))[1] == REQUESTS[1]


VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2.0, 1e999, 10**400, "", "1", "user", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "1"]), inner),
    max_leaves=4,
)


@settings(max_examples=15)
@given(VALUES)
def test_no_value_in_any_field_stops_the_file(tmp_path_factory, value):
    bodies = [{"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}]
    names = sorted({"id", *OPTION_NAMES, *openai.ChatBody.model_fields, *openai.CompletionBody.model_fields, "tools"})
    rows = [body | {name: value} for body in bodies for name in names]
    rows += [{"body": row} for row in rows] + [{"body": bodies[0], name: value} for name in ENVELOPE]
    path = tmp_path_factory.mktemp("values") / "in.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    with Input(path) as source:
        assert sum(bool(row.request) != bool(row.error) for row in source.rows()) == len(rows)


def test_a_bad_row_of_an_array_or_a_table_fails_alone(read):
    rows = read("in.json", '[{"prompt": "a"},\n{"prompt" "]"},\n7, nope,\n{"prompt": "b"},]')
    assert [(row.line, bool(row.error)) for row in rows] == [(1, False), (2, True), (3, True), (3, True), (4, False)]
    text = b'id,prompt,top_k\n1,"stray\n2,fine\n3,a,1,b\n4,caf\xe9\n5,a,1.000\n6,"two\nlines"\n7,"open'
    expected = ["line 2: A quoted cell", "fine", "line 4: The row has more cells", "line 5: The row has bytes"]
    expected += ["line 6: Invalid top_k='1.000': the separator", "two\nlines", "line 9: A quoted cell"]
    for row, start in zip(read("in.csv", text), expected, strict=True):
        assert (row.error or row.request.prompt).startswith(start)
    assert read("in.csv", text, encoding="cp1252")[3].request.prompt == "café"


def test_ids(read):
    rows = read(
        "in.jsonl", '{"prompt": "a"}\n{"id": "x", "pro\n{"pro\n{"id": 2, "prompt": "a"}\n{"id": "0", "prompt": "a"}'
    )
    assert [(row.id, bool(row.error)) for row in rows] == [
        (0, True),
        ("x", True),
        (None, True),
        (2, False),
        ("0", False),
    ]
    assert "its index 0 is already the id of line 5" in rows[0].error


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("in.jsonl", '{"prompt": "%s"}\n{"prompt": "b"}'),
        ("in.json", '[{"prompt": "%s"}, {"prompt": "b"}]'),
        ("in.csv", "prompt\n%s\nb"),
        ("in.txt", "%s\nb"),
        ("in.parquet", None),
    ],
)
def test_an_overlong_row_fails_alone(read, name, layout):
    long = "x" * (MAX_ROW + 1)
    first, second = read(name, layout % long if layout else parquet([{"prompt": long}, {"prompt": "b"}]))
    assert "longer than the limit" in first.error and second.request.prompt == "b"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.jsonl", "\n", "it is empty"),
        ("in.json", "[]", "it has no rows"),
        ("in.json", '[{"prompt": "a"},\n{"prompt": "b,\n{"prompt": "c"}]', "row on line 2 never closes"),
        ("in.json", '[{"prompt": "a"},', "may be cut off"),
        ("in.json", '// notes\n[\n{"prompt": "a"}\n]', "line 1 has '/' outside"),
        ("in.csv", "id,question\n1,a", "no header with a column named prompt.*'id,question'"),
        ("in.csv", "prompt,Prompt\na,b", "two columns named 'prompt'"),
        ("in.csv", "prompt,max_tokens\na,1", "column 'max_tokens' is not an option. Did you mean"),
        ("in.txt", JSONL, "named as text but reads like jsonl"),
        ("in.txt", table("\t"), "named as text but reads like tsv"),
        ("in.txt", b"\x7fELF\2\1\1\0\0\0", "it is not text"),
        ("in.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "damaged or cut off"),
        ("in.jsonl.xz", lzma.compress(JSONL.encode())[:-30], "damaged or cut off"),
        ("in.jsonl.zst", pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)[:-9], "damaged or cut off"),
        ("in.parquet", parquet(ROWS)[:-9], "damaged or cut off"),
        ("in.parquet", parquet([{"text": "a"}]), "no column named prompt"),
        ("in.zip", zipped(b"a", "one", "two"), "zip archive of 2 files"),
        ("in.xlsx", zipped(b"a", "[Content_Types].xml"), "Save it as CSV"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_through_is_refused_with_the_cause(read, name, data, message):
    with pytest.raises(UsageError, match=f"Can't read .*{name}: .*{message}"):
        read(name, data)


@settings(max_examples=40)
@given(st.lists(st.text('\\"[]{}, \na', max_size=9), min_size=1, max_size=5), st.integers(1, 9))
def test_an_array_is_split_alike_wherever_its_chunks_end(prompts, chunk):
    values = [{"prompt": prompt} if len(prompt) % 2 else prompt for prompt in prompts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "CHUNK", chunk)
        records = list(json_files.array_records(io.StringIO(json.dumps(values, indent=1))))
    assert [json.loads(record.content) for record in records] == values


def test_the_digest_follows_the_rows_and_a_changed_file_is_noticed(tmp_path):
    def digest(data, format=None):
        (tmp_path / "in.jsonl").write_bytes(data)
        with Input(tmp_path / "in.jsonl", format=format) as source:
            return source.digest

    assert digest(JSONL.encode()) == digest(gzip.compress(JSONL.encode("utf-16")))
    assert digest(JSONL.encode()) != digest(JSONL.replace("1200", "1201").encode())
    assert digest(b"prompt,top_k\na,1", "csv") != digest(b"prompt,seed\na,1", "csv")
    assert digest(JSONL.encode(), "text") != digest(JSONL.encode())
    with Input(tmp_path / "in.jsonl") as source, pytest.raises(UsageError, match="changed while"):
        (tmp_path / "in.jsonl").write_text(JSONL * 2)
        list(source.rows())


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.csv", "in.parquet"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    rows = [{"id": f"{number:01000}", "prompt": "x" * 15_000} for number in range(1000)]
    lines = {"in.jsonl": map(json.dumps, rows), "in.json": [json.dumps(rows)]}
    lines["in.csv"] = ["id,prompt", *(",".join(row.values()) for row in rows)]
    (tmp_path / name).write_bytes("\n".join(lines[name]).encode() if name in lines else parquet(rows))
    tracemalloc.start()
    try:
        with Input(tmp_path / name) as source:
            assert sum(row.request is not None for row in source.rows()) == len(rows)
        assert tracemalloc.get_traced_memory()[1] < 16e6 / 3
    finally:
        tracemalloc.stop()


def test_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=(JSONL,), daemon=True).start()
    with Input(tmp_path / "pipe") as source:
        assert outcomes(source.rows()) == outcomes(source.rows()) == REQUESTS


def test_urls(tmp_path, minio, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(("Title\n" + table()).encode()))
    bucket = minio.url("in.csv.gz")
    Url(bucket, minio.storage_options).upload(tmp_path / "in.csv.gz")
    with Web(tmp_path) as web:
        for url in (bucket, f"{web.url}/in.csv.gz?signature=hunter2"):
            with Input(url, storage_options=minio.storage_options) as source:
                assert outcomes(source.rows()) == REQUESTS and source.name.endswith("/in.csv.gz")
        for url in (minio.url("no"), f"{web.url}/no?signature=hunter2", tmp_path / "no"):
            with pytest.raises(UsageError, match="/no does not exist"):
                Input(url, storage_options=minio.storage_options)
    with pytest.raises(StoreError, match=f"Could not read {bucket}: Forbidden"):
        Input(bucket, storage_options=minio.storage_options | {"secret": "hunter2"})


def test_batch_files_need_neither_torch_nor_ray():
    code = "import sys, rayresume.entrypoints.batch.inputs, rayresume.entrypoints.batch.outputs; "
    code += "assert not {'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
