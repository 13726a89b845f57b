import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayresume.core.request import Request
from rayresume.core.rules import FIRST_RULES
from rayresume.entrypoints.batch.reading import json_files
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.reading.rows import ENVELOPE
from rayresume.entrypoints.batch.reading.text import MAX_ROW
from rayresume.entrypoints.openai import protocol as openai
from rayresume.errors import StoreError, UsageError
from rayresume.inputs.fields import OPTION_NAMES
from rayresume.storage.urls import Url
from tests.web import Web

ROWS = [
    {"id": "a", "prompt": 'Say "café", twice;\u2028then\nstop \\', "temperature": 0.5},
    {"id": "b", "prompt": "[{🦙", "max_new_tokens": 1200},
]
REQUESTS = [Request(**row) for row in ROWS]
TABLE_ROWS = [{name.replace("temp", "option.temp"): value for name, value in row.items()} for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "prompt", "option.temperature", "max_new_tokens")):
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
    + table(header=(" ID", "Prompt ", "OPTION.TEMPERATURE", "Max new tokens")),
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
        expected = REQUESTS
        if "then\nstop" in TEXTS[name] and saving in ("crlf", "cr"):  # the break inside a quoted cell changes too
            expected = [Request(**ROWS[0] | {"prompt": save(ROWS[0]["prompt"]).decode()}), REQUESTS[1]]
        assert outcomes(read(name, save(TEXTS[name]))) == expected, saving


def test_every_compression_is_recognised_without_its_name(read):
    codecs = [lambda data, name=name: pyarrow.compress(data, name, asbytes=True) for name in ("zstd", "lz4")]
    for compress in (bytes, gzip.compress, bz2.compress, lzma.compress, zipped, *codecs):
        for data in (JSONL.encode("utf-16"), parquet(TABLE_ROWS)):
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
    text = 'messages\toption.stop\tdo_sample\n[{"role": "User", "content": "Hi"}]\t["a", "b"]\tTRUE\n'
    assert outcomes(read("in.tsv", text)) == [Request(chat[:1], 0, stop=["a", "b"], do_sample=True)]
    one_column = 'prompt\nHello, world\n"Quoted, too"\n"Well" she said\n'
    assert prompts(read("in.csv", one_column)) == ["Hello, world", "Quoted, too", '"Well" she said']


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
    text = b'id,prompt,top_k\n1,"stray\n2,fine\n3,a,1,b\n4,ca\0f\n5,a,1.000\n6,"two\nlines"\n7,"open'
    expected = ["line 2: A quoted cell", "fine", "line 4: The row has more cells", "line 5: The row has bytes"]
    expected += ["line 6: Invalid top_k='1.000': the separator", "two\nlines", "line 9: A quoted cell"]
    for row, start in zip(read("in.csv", text), expected, strict=True):
        assert (row.error or row.request.prompt).startswith(start)
    assert read("in.csv", text.replace(b"\0f", b"f\xe9"), encoding="cp1252")[3].request.prompt == "café"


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
        ("in.csv", 'id,question\n1,"Parse:\nid,prompt\n1,x"', "no header with a column named prompt"),
        ("in.csv", "prompt\nfirst\nid,prompt\n1,x", "both line 1 and line 3 could be its header"),
        ("in.csv", "prompt\na\nb\nc\n\nid,prompt\n1,x", "both line 1 and line 6 could be its header"),
        ("in.csv", "ticket_id,subject,body\n1,Hi,Help", "no row has a prompt.*'ticket_id', 'subject', 'body'"),
        ("in.parquet", parquet([{"subject": "Hi", "body": "Help"}]), "no row has a prompt.*'subject', 'body'"),
        ("in.jsonl", '{"subject": "Hi", "body": "Help"}', "no row has a prompt.*'subject', 'body'"),
        ("in.json", '[{"id": 1, "text": "Help"}]', "no row has a prompt.*'id', 'text'"),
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
def test_an_array_is_split_alike_wherever_its_chunks_end(texts, chunk):
    values = [{"prompt": prompt} if len(prompt) % 2 else prompt for prompt in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "CHUNK", chunk)
        records = list(json_files.array_rows(io.StringIO(json.dumps(values, indent=1))))
    assert [json.loads(record.content) for record in records] == values


def test_the_digest_follows_the_rows_and_a_changed_file_is_noticed(tmp_path):
    def digest(data, format=None):
        (tmp_path / "in.jsonl").write_bytes(data)
        with Input(tmp_path / "in.jsonl", format=format) as source:
            return source.digest

    assert digest(JSONL.encode()) == digest(gzip.compress(JSONL.encode("utf-16")))
    assert digest(JSONL.encode()) != digest(JSONL.replace("1200", "1201").encode())
    assert digest(b"prompt,top_k\na,1", "csv") != digest(b"prompt,top_p\na,1", "csv")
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
    code = "import sys, rayresume.entrypoints.batch.reading.inputs, rayresume.entrypoints.batch.writing.outputs; "
    code += "assert not {'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_mark_may_start_with_any_letter(read, encoding):
    assert outcomes(read("in.txt", "Привет\nb\n".encode(encoding))) == [Request("Привет", 0), Request("b", 1)]


@pytest.mark.parametrize("prompt", ["Привет" * 9, "二三四" * 9])
def test_utf_16_that_shows_no_byte_order_needs_its_encoding(read, prompt):
    data = f"{prompt}\nb\n".encode("utf-16-le")
    with pytest.raises(UsageError, match="give its --encoding, such as utf-16-le"):
        read("in.txt", data)
    assert outcomes(read("in.txt", data, encoding="utf-16-le")) == [Request(prompt, 0), Request("b", 1)]
    assert outcomes(read("in.txt", "Привет".encode("utf-16-le"), encoding="utf-16")) == [Request("Привет", 0)]


def test_a_byte_order_mark_overrules_the_given_encoding(read):
    for saved, named in (("utf-8-sig", "cp1252"), ("utf-16", "utf-8"), ("utf-16-be", "utf-16")):
        assert outcomes(read("in.jsonl", JSONL.encode(saved), encoding=named)) == REQUESTS


# Each digest is what release 0.1.0 computed. A run that it began resumes only while these stay the same.
RELEASED_DIGESTS = [
    ("in.jsonl", JSONL.encode() + b'{"id": "torn\r\n{"prompt": "caf\xe9"},\r\n', "a57c73390da85cdbfa79b87395325c22"),
    ("in.json", TEXTS["array.json"].replace("\n", "\r\n").encode("utf-16"), "6f3d98f1ec1a62cd23d6143cad052f33"),
    ("in.csv", TEXTS["titled.CSV"].replace("OPTION.", "").encode(), "e6c5fbe1b0d6eee516db52fce56c6364"),
    (
        "in.csv",
        b'ID;prompt;x\r\n1;"a\nb";\r\n;;\r\nID;prompt;x\r\n2;"stray\r\n3;caf\xe9\r\n',
        "c4d33acb0f7c501d3368e8dd982319f6",
    ),
    ("in.csv", b'prompt\r\nHello, world\r\n\r\n"Well" she said\r\n', "2d2a9a65a6c11f8a764a2dddeb37fb6d"),
    ("in.tsv", TEXTS["in.tsv"].replace("option.", "").encode(), "e6c5fbe1b0d6eee516db52fce56c6364"),
    ("in.txt", b"one \r\n\r\ntwo", "282b9819e20872e9486a8d9486073b59"),
    ("in.parquet", parquet(ROWS), "cd1d139269456abbc351a83b574c289e"),
]


def test_digests_are_those_of_the_last_release(tmp_path):
    for name, data, digest in RELEASED_DIGESTS:
        (tmp_path / name).write_bytes(data)
        with Input(tmp_path / name, rules=FIRST_RULES) as source:
            assert source.digest == digest, data


def prompts(rows):
    return [row.error or row.request.prompt for row in rows]


def test_line_breaks_inside_a_quoted_cell_are_kept(read):
    rows = read("in.csv", 'id,prompt\r\n1,"a\r\nb\rc\nd"\r\n2,e\r\n')
    assert prompts(rows) == ["a\r\nb\rc\nd", "e"] and [row.line for row in rows] == [2, 6]


@pytest.mark.parametrize("last", ["z", '"z"'])
def test_a_stray_quote_is_one_error_row_however_much_follows(read, last):
    cell = "x" * 100_000
    count = MAX_ROW // len(cell) + 10
    text = 'id,prompt\na,"stray\n' + "".join(f"{number},{cell}\n" for number in range(count)) + f"z,{last}\n"
    first, *rest = rows = read("in.csv", text)
    assert first.error.startswith("line 2: A quoted cell does not close") and prompts(rest) == [cell] * count + ["z"]
    assert [row.line for row in rows] == list(range(2, count + 4))


def test_many_stray_quotes_take_linear_work(read):
    with mock.patch.object(csv, "reader", wraps=csv.reader) as reader:
        rows = read("in.csv", "id,prompt\n" + 'a","b\n' * 300)  # each line closes a quote and opens another
    assert len(rows) == 300 and all(row.error for row in rows) and reader.call_count < 10 * 300


def test_an_overlong_quoted_cell_is_never_split_into_rows(read):
    with pytest.raises(UsageError, match="quoted cell on line 2 runs on for over"):
        read("in.csv", 'prompt\n"' + ("x" * 2**20 + "\n") * 9 + '"\nb')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('prompt\nfirst\nsecond\n"Parse this:\nid,prompt\n1,x"\nlast\n', 4),
        ('prompt\n"Parse this:\n\nid,prompt\n' + "1,x\n" * 70_000 + '"\nlast\n', 2),
        ("prompt\nfirst\nid;prompt\n1;x\n", 3),
        ("prompt\n;\nid;prompt\n1;x\n", 3),
        ('"note","prompt"\n"","a;"\n"\n\nid,prompt","b"\n', 2),
        ("topic,prompt\na,first\nid,prompt\n", 2),
        ('"My\nnotes",prompt,"More\nnotes"\na,first,b\n', 1),
    ],
    ids=range(7),
)
def test_no_row_of_a_valid_table_is_taken_for_its_header(read, text, expected):
    rows = prompts(read("in.csv", text))
    assert len(rows) == expected and rows == [row["prompt"] for row in csv.DictReader(io.StringIO(text))]


@pytest.mark.parametrize("title", ["Prompt\n", "Prompt,,,\n", '"My prompts\n', "Column,prompt\n\n", '"A\nprompt"\n'])
def test_a_title_is_skipped_with_a_warning(read, caplog, title):
    assert outcomes(read("in.csv", title + table())) == REQUESTS
    assert f"Taking line {title.count(chr(10)) + 1} for the input's header" in caplog.text


def test_a_first_row_that_could_be_the_header_gets_a_warning(read, caplog):
    assert prompts(read("in.csv", "Prompt\nid;prompt\n1;a\n")) == ["id;prompt", "1;a"]
    assert "Reading line 2 of the input as a prompt" in caplog.text


def test_a_cell_that_reads_like_the_header_is_a_row(read, caplog):
    assert prompts(read("in.csv", "prompt\na\nprompt\nb\n")) == ["a", "prompt", "b"]
    assert prompts(read("in.csv", "id,prompt\n1,prompt\n")) == ["prompt"] and not caplog.text
    assert prompts(read("in.csv", "id,prompt\n1,a\n\ufeffid,prompt\n2,b\n")) == ["a", "b"]
    assert caplog.text.count("Skipping line 3 of the input") == 1


@pytest.mark.parametrize("name", ["in.csv", "in.tsv"])
@pytest.mark.parametrize("empty", ['""', '" "'])
def test_an_empty_quoted_cell_is_an_error_row_and_later_ids_stay(read, name, empty):
    rows = read(name, f"prompt\na\n{empty}\n\nb\n")
    assert outcomes(rows) == [Request("a", 0), "line 3: The row's only cell is empty.", Request("b", 2)]
    assert [row.id for row in rows] == [0, 1, 2]


def test_rows_of_a_tsv_with_no_quoting_never_merge_silently(read, caplog):
    text = 'id\tprompt\n1\t"Hello\n2\tplain\n3\tsize 5"\n'
    for ambiguous in (text, 'prompt\tnote\n"Hello\tsize 5"\n'):
        with pytest.raises(UsageError, match=r"quote on line 2 may open a cell.*give the format csv"):
            read("in.tsv", ambiguous)
    assert prompts(read("in.tsv", text, format="csv")) == ["Hello\n2\tplain\n3\tsize 5"]
    assert prompts(read("in.tsv", text.replace('5"', "5"))) == ['"Hello', "plain", "size 5"]
    assert prompts(read("in.tsv", 'id\tprompt\n1\t"def f():\n\tpass"\n')) == ["def f():\n\tpass"]
    caplog.clear()
    assert prompts(read("in.tsv", 'prompt\n"Hello\nplain\nsize 5"\n')) == ["Hello\nplain\nsize 5"]
    assert caplog.text.count("quoted text on line 2 and the lines after it as one prompt") == 1


@pytest.mark.parametrize("id", ["[a]-1", "{4F2A}", "[1]", "NaN", "007"])
def test_an_id_or_a_name_in_a_table_is_never_parsed(read, id):
    for column in ("id", "custom_id"):
        csv_file = read("in.csv", f"{column},prompt,option.adapter\n{id},a,[v2]\n")
        parquet_file = read("in.parquet", parquet([{column: id, "prompt": "a", "option.adapter": "[v2]"}]))
        assert outcomes(csv_file) == outcomes(parquet_file) == [Request("a", id, adapter="[v2]")]
    (row,) = read("in.parquet", parquet([{"custom_id": id, "body": '{"prompt": "a"}'}]))
    assert (row.id, row.error) == (id, None)


@pytest.mark.parametrize("column", ["option.stop", "stop_strings", "option.adapter", "top_k", "messages"])
def test_a_missing_value_leaves_any_column_unset(read, column):
    cells = ["NaN", "n/a", " N/A ", "#N/A", ""]
    rows = read("in.csv", f"prompt,{column}\n" + "".join(f"a,{cell}\n" for cell in cells))
    assert outcomes(rows) == [Request("a", index) for index in range(len(cells))]


def test_other_stop_cells_are_stop_strings(read):
    *rows, python_list = read("in.tsv", """prompt\toption.stop\na\t-\na\tNone\na\t[END]\na\t[ "NaN" ]\na\t['x']\n""")
    assert outcomes(rows) == [Request("a", id, stop=stop) for id, stop in enumerate(["-", "None", "[END]", ["NaN"]])]
    assert "Not valid JSON" in python_list.error


def test_several_files_are_one_input(tmp_path):
    files = {"a.jsonl": '{"prompt": "a"}\n{"id": "x", "prompt": "b"}', "b.csv": "id,prompt\nx,c\n,d", "c.txt": "e"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with Input(*(tmp_path / name for name in files)) as source:
        rows = list(source.rows())
        assert source.count == 5 and all(list(source.rows(start)) == rows[start:] for start in range(6))
    repeated = "line 2 of input 2: The id 'x' is already the id of line 2 of input 1."
    assert outcomes(rows) == [Request("a", 0), Request("b", "x"), repeated, Request("d", 3), Request("e", 4)]


def test_the_digest_of_several_files_follows_their_order_and_their_bounds(tmp_path):
    def digest(*texts):
        for number, text in enumerate(texts):
            (tmp_path / f"{number}.txt").write_text(text)
        with Input(*(tmp_path / f"{number}.txt" for number in range(len(texts)))) as source:
            return source.digest

    inputs = [["a"], ["b"], ["a", "b"], ["b", "a"], ["a\nb"], ["a\ntextb"], ["a\nb", "c"], ["a", "b\nc"]]
    assert len({digest(*texts) for texts in inputs}) == len(inputs)


def test_a_body_column_of_requests_is_read(read):
    bad, good = read("in.csv", 'custom_id,body\na,Help\nb,"{""prompt"": ""Hi""}"\n')
    assert "body must be a JSON object" in bad.error and (good.id, good.request.prompt) == ("b", "Hi")


CELL_PARTS = ["a", "é", "prompt", "id", "id,prompt", "id;prompt", "[", "NaN", "\n", "\n\n", "\r\n", "\r"]
CELL_PARTS += [*'",;|\t \\\x1f\u2028']


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_valid_table_reads_as_the_csv_module_reads_it(read, delimiter):
    draw = random.Random(delimiter)
    for _ in range(150):
        names = draw.choice([["prompt"], ["prompt", "note"], ["note", "prompt"], ["", "prompt", "my\nnote"]])
        cells = [["".join(draw.choices(CELL_PARTS, k=draw.randint(0, 4))) for _ in names] for _ in range(5)]
        cells = [row for row in cells if "".join(row).strip() and (row != names or len(row) == 1)]
        dialect = {"delimiter": delimiter if len(names) > 1 else ","}
        text = io.StringIO(newline="")
        quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, quoting=quoting, **dialect).writerows([names, *cells, ["last"] * len(names)])
        text.seek(0)
        expected = [row["prompt"] if row["prompt"].strip() else None for row in csv.DictReader(text, **dialect)]
        rows = read("in.csv", text.getvalue(), format="csv")
        assert [row.request and row.request.prompt for row in rows] == expected, text.getvalue()
