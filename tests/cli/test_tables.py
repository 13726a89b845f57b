"""One command from a table to a table: templates, folders, kept columns, appended rows and retries."""

import contextlib
import csv
import datetime
import decimal
import json
import resource
import shutil
import tracemalloc
import uuid
from itertools import islice
from pathlib import Path
from unittest import mock

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from rayresume import open_run
from rayresume.core.rules import FIRST_RULES
from rayresume.entrypoints.batch.reading.inputs import Input
from rayresume.entrypoints.batch.reading.prompting import Prompting
from rayresume.entrypoints.batch.spec import InputSpec
from rayresume.entrypoints.batch.writing import encoders
from rayresume.entrypoints.batch.writing.columns import OutputColumns
from rayresume.entrypoints.batch.writing.outputs import OutputFile
from rayresume.errors import UsageError
from rayresume.journal.log import Log
from rayresume.storage.urls import Url
from tests.commands import interrupted, questions, rayresume, write_rows
from tests.tiny import tiny_model
from tests.web import Web

TICKETS = [
    {"ticket": 7, "subject": "Café {body}", "body": '{"messages": "a, b"}\nmore', "temperature": "hot"},
    {"ticket": 9, "subject": "=1+1", "body": None, "temperature": "-5"},
]
TEMPLATE = "{{{subject}}}: {body}"
PROMPTS = ['{Café {body}}: {"messages": "a, b"}\nmore', "{=1+1}: "]


def write_csv(path, rows, delimiter=",", title="", header=None):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        file.write(title)
        csv.writer(file, delimiter=delimiter).writerows([header or rows[0], *(row.values() for row in rows)])
    return path


def write_parquet(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path, **options)
    return path


def requests(*locations, template=TEMPLATE, id_column=None, **options):
    with Input(*locations, prompting=Prompting(template, id_column=id_column), **options) as file:
        return [row.request or row.error for row in file.rows()]


@pytest.fixture
def run(llama, tmp_path):
    def run(input, *flags, model=llama):
        return rayresume("run", "-m", model, "-i", input, "--run-dir", tmp_path / "run", "--max-new-tokens", 2, *flags)

    return run


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_csv(folder / "a.csv", TICKETS),
        lambda folder: write_csv(folder / "a.tsv", TICKETS, "\t"),
        lambda folder: write_csv(folder / "a", TICKETS, ";", "Tickets;;;\n\n", ["Ticket", "SUBJECT ", "Body", "x"]),
        lambda folder: write_rows(folder / "a.jsonl", TICKETS),
        lambda folder: write_parquet(folder / "a.parquet", TICKETS),
    ],
)
def test_a_template_reads_every_format_alike_and_takes_no_column_for_an_option(tmp_path, write):
    found = requests(write(tmp_path), id_column="ticket")
    assert [(str(each.id), each.prompt, each.options) for each in found] == [
        ("7", PROMPTS[0], {}),
        ("9", PROMPTS[1], {}),
    ]
    for template in (
        "{subjekt}",
        "{subject} {bodyy}",
        "{subject.__class__}",
        "{subject!r}",
        "{0}",
        '{"a": 1}',
        "{hot}",
    ):
        with pytest.raises(UsageError, match=r"(?i)has no column .*only \['ticket', 'subject ?', 'body'"):
            requests(write(tmp_path), template=template)
    with pytest.raises(UsageError, match="no column 'key'"):
        requests(write(tmp_path), id_column="key")


def test_cells_as_text_and_options_that_say_so(tmp_path):
    row = {"id": "x", "n": 1.5, "list": ["é"], "day": datetime.date(2026, 1, 2), "raw": b"b", "option.seed": 3}
    (request,) = requests(write_parquet(tmp_path / "a.parquet", [row]), template="{n} {list} {day} {raw} {id}")
    assert (request.id, request.prompt, request.options) == ("x", '1.5 ["é"] 2026-01-02 b x', {"seed": 3})
    rows = write_rows(tmp_path / "a.jsonl", [{"a": "1"}, {"a": "1", "b": "2"}])
    assert requests(rows, template="{a}{b}")[0] == "line 1: The row has no field named 'b'."
    rows = write_csv(tmp_path / "b.csv", [{"id": "old", "key": "new", "prompt": "Hi"}])
    assert requests(rows, template=None, id_column="key")[0].id == "new"
    with pytest.raises(UsageError, match="2 columns named 'a'"):
        requests(write_csv(tmp_path / "c.csv", [{1: 1, 2: 2}], header=["a", "a"]), template="{a}")


def test_the_prompt_goes_through_the_chat_template_unless_told_not_to(llama, run, tmp_path):
    tokenizer, table = AutoTokenizer.from_pretrained(llama), write_csv(tmp_path / "a.csv", TICKETS)
    (tmp_path / "rules.txt").write_bytes("Say {this}.\r\n".encode("utf-16"))
    (tmp_path / "template.txt").write_text("{subject}\n!\n")

    def prompt(input, *flags):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        assert run(input, *flags).code == 0
        return open_run(tmp_path / "run").results()[-1].prompt_token_ids

    def chat(*texts):
        messages = [
            {"role": role, "content": text} for role, text in zip(["system", "user"][-len(texts) :], texts, strict=True)
        ]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    assert prompt(table, "--template", r"{subject}\n!") == chat("=1+1\n!")
    assert prompt(table, "--template-file", tmp_path / "template.txt", "--no-chat") == tokenizer.encode("=1+1\n!")
    assert prompt(table, "--template", "{subject}", "--system-file", tmp_path / "rules.txt") == chat(
        "Say {this}.", "=1+1"
    )
    assert (
        "Changed: template (it was {subject}, now {body})"
        in run(table, "--template", "{body}", "--system", "Say {this}.").err
    )
    user = [{"role": "user", "content": "Hi"}]
    for row in ({"prompt": "Hi"}, {"messages": user}, {"custom_id": "a", "body": {"messages": user}}):
        assert prompt(write_rows(tmp_path / "a.jsonl", [row]), "--system", "Rules") == chat("Rules", "Hi")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--template", "{subject"], "lone { at character 1"),
        (["--template", "subject"], "names no column"),
        (["--template", "{body}", "--template-file", "a"], "not both"),
        (["--template", "{body}", "--system", "a", "--no-chat"], "needs a chat"),
        (["--system-file", "missing"], "--system-file takes a file"),
        ([], "--template"),
    ],
)
def test_bad_flags_are_refused_before_any_work(run, tmp_path, flags, cause):
    outcome = run(write_csv(tmp_path / "a.csv", TICKETS[1:]), *flags)
    assert (outcome.code, cause in outcome.err, (tmp_path / "run").exists()) == (2, True, False)


def test_a_model_with_no_chat_template_takes_no_system_message(run, tmp_path):
    outcome = run(questions(tmp_path / "a.jsonl", 1), "--system", "a", model=tiny_model(tmp_path / "m", "gpt2"))
    assert outcome.code == 2 and "no chat template" in outcome.err


@pytest.fixture
def folder(tmp_path):
    """As Spark or Hive would leave it."""
    names = ["day=9/lang=e%20n/part-2", "day=9/lang=e%20n/part-10", "day=10/lang=__HIVE_DEFAULT_PARTITION__/part-0"]
    for name in [*names, "_temporary/part-0"]:
        write_parquet(tmp_path / f"web/datasets/org/name/{name}.parquet", [{"text": name.rpartition("/")[2]}])
    root = tmp_path / "web/datasets/org/name"
    write_parquet(root / "day=9/lang=de/part-0.parquet", pa.table({"text": pa.array([], pa.string())}))
    for name in ("_SUCCESS", "README.md", "day=9/.part-2.parquet.crc"):
        (root / name).write_text("x")
    return root


def partitioned(location, **options):
    return [request.prompt for request in requests(location, template="{day} {lang} {text}", **options)]


PARTS = ["9 e n part-2", "9 e n part-10", "10  part-0"]


def test_folders_globs_and_partitions_come_in_a_fixed_order(folder, minio, caplog):
    assert partitioned(folder) == partitioned(f"{folder}/*/*/part-*.parquet") == PARTS
    assert partitioned(f"{folder}/**/part-[12]*") == PARTS[:2] and "and not README.md" in caplog.text
    url, bucket = minio.url("tables"), fsspec.filesystem("s3", **minio.storage_options)
    bucket.put(str(folder), url, recursive=True)
    for location in (url, f"{url}/", f"{url}/day=*/**/*.parquet"):
        assert partitioned(location, storage_options=minio.storage_options) == PARTS
    for location in (f"{folder}/*.csv", f"{url}/*.csv", f"{url}/none"):
        with pytest.raises(UsageError, match="does not exist"):
            partitioned(location, storage_options=minio.storage_options)
    (folder / "notes.csv").write_text("a")
    with pytest.raises(UsageError, match="holds csv and parquet files"):
        partitioned(folder)
    assert partitioned(folder, format="parquet") == PARTS


def test_a_hugging_face_dataset(folder, tmp_path, monkeypatch):
    write_csv(folder / "_tickets.csv", TICKETS)
    with Web(tmp_path / "web") as web:
        web.pose_as_the_hub(monkeypatch, tmp_path / "cache")
        for location in ("hf://datasets/org/name", "hf://datasets/org/name/**/*.parquet"):
            assert partitioned(location) == PARTS
        assert len(requests("hf://datasets/org/name/day=9/lang=e%20n/part-2.parquet", template="{text}")) == 1
        assert [each.prompt for each in requests("hf://datasets/org/name/_tickets.csv")] == PROMPTS


def test_remote_parquet_is_read_by_column_and_a_change_is_noticed(tmp_path, minio):
    table = pa.table({"image": [bytes([n]) * 50_000 for n in range(200)], "text": list(map(str, range(200)))})
    path = write_parquet(tmp_path / "a.parquet", table, compression="none", row_group_size=50)
    (url := Url(minio.url("tables/wide.parquet"), minio.storage_options)).upload(path)
    with (
        mock.patch.object(Url, "read", autospec=True, side_effect=Url.read) as read,
        mock.patch.object(Url, "download", side_effect=AssertionError),
        Input(url.text, storage_options=url.options, prompting=Prompting("{text}")) as file,
    ):
        assert [row.request.prompt for row in file.rows()] == table["text"].to_pylist()
        assert sum(call.args[2] - call.args[1] for call in read.call_args_list) < path.stat().st_size / 20
        url.upload(write_parquet(path, table[::-1], compression="none", row_group_size=50))
        with pytest.raises(UsageError, match="changed while"):
            list(file.rows())


KINDS = pa.table(
    {
        "id": pa.array([5, 6], pa.int32()),
        "text": ["theirs", None],
        "input_text": pa.array(["taken", "too"], pa.large_string()),
        "Error": pa.array([float("inf"), None], pa.float32()),
        "at": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Rome")),
        "price": pa.array([decimal.Decimal("-1.50"), None], pa.decimal128(5, 2)),
        "tags": pa.array([[("a", [1, None])], []], pa.map_(pa.string(), pa.list_(pa.int8()))),
        "who": pa.array([{"day": datetime.date(2026, 1, 2), "raw": b"\xff"}, None]),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "none": pa.nulls(2),
    }
)


def test_kept_columns_keep_their_types_and_lose_nothing_to_a_clash(run, tmp_path):
    given = pq.read_table(write_parquet(tmp_path / "in/lang=en/a.parquet", KINDS), partitioning=None)
    assert run(tmp_path / "in", "--template", "{kind}", "--keep-columns", "-o", tmp_path / "out.parquet").code == 0
    out, names = pq.read_table(tmp_path / "out.parquet"), {"text": "input_input_text", "Error": "input_Error"}
    for name in given.column_names:
        assert out[names.get(name, name)].equals(given[name]), name
    assert (out["lang"].to_pylist(), out["error"].null_count, len(out["text"][0].as_py())) == (["en", "en"], 2, 2)

    first = rayresume("export", tmp_path / "run").rows[0]
    assert (first["id"], first["price"], first["who"]) == (5, "-1.50", {"day": "2026-01-02", "raw": "/w=="})
    assert ".123456789" in first["at"] and "input_id" not in first
    assert "lang" not in rayresume("export", tmp_path / "run", "--no-keep-columns").rows[0]
    rayresume("export", tmp_path / "run", "-o", tmp_path / "out.csv")
    assert next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))["price"] == "-1.50"


def test_json_keys_are_columns_and_files_may_differ(run, tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "n": 1, "text": "=x"}, "{", {"prompt": "b", "more": [1]}])
    table = write_csv(tmp_path / "b.csv", [{"prompt": "c", "n": "-2", "": "lost?", "text": "y"}])
    outcome = run(rows, "-i", table, "-o", "-")
    assert "Ignoring the input's columns 'n', 'text', 'more'" in outcome.err and "n" not in outcome.rows[0]
    run(rows, "-i", table, "--keep-columns", "-o", tmp_path / "out.csv")
    out = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    cells = [[row[name] for name in ("prompt", "n", "input_text", "more", "column_3")] for row in out]
    assert cells == [["a", "1", "'=x", "", ""], [""] * 5, ["b", "", "", "[1]", ""], ["c", "-2", "y", "", "lost?"]]
    assert "is inside the input" in run(f"{tmp_path}/*.csv", "-o", tmp_path / "out.csv").err


def kept(source, target, **prompting):
    """The kept columns alone, without a run."""
    with Input(source, prompting=Prompting("{q}", **prompting), keep_columns=True) as file:
        columns = OutputColumns(kept=file.columns, ids=file.id_columns)
        pairs = zip(file.rows(), file.cells(), strict=True)
        OutputFile(target).write((columns.with_cells({"id": row.id}, cells) for row, cells in pairs), columns)
    if target.suffix == ".parquet":
        return pq.read_table(target)
    return list(map(json.loads, target.read_text().splitlines()))


def test_cells_that_python_cannot_hold_are_kept_and_shown(tmp_path):
    instant, key = pa.timestamp("ns"), uuid.UUID(int=5)
    cases = {
        "wait": (1001, pa.duration("ns"), "1001 ns"),
        "whole": (10**9, pa.duration("ns"), "0:00:01"),
        "time": (1, pa.time64("ns"), "00:00:00.000000001"),
        "far": (3_000_000, pa.date32(), "10183-09-21"),
        "farther": (253_402_300_800 * 10**6, pa.timestamp("us", "UTC"), "10000-01-01T00:00:00.000000Z"),
        "list": ([1, None], pa.list_(instant), ["1970-01-01 00:00:00.000000001", None]),
        "map": ([("a", 1)], pa.map_(pa.string(), pa.duration("ns")), [["a", "1 ns"]]),
        "struct": ({"a": [0.1]}, pa.struct({"a": pa.large_list(pa.float32())}), {"a": [0.1]}),
        "short": (0.1, pa.float32(), 0.1),
        "key": (key.bytes, pa.uuid(), str(key)),
    }
    columns = {name: pa.array([None, value, None], type) for name, (value, type, _) in cases.items()}
    given = pq.read_table(source := write_parquet(tmp_path / "a.parquet", pa.table({"q": list("abc"), **columns})))
    assert kept(source, tmp_path / "out.parquet").drop_columns("id").equals(given)
    assert kept(source, tmp_path / "out.jsonl")[1] == {"id": 1, "q": "b"} | {name: cases[name][2] for name in cases}
    assert requests(source, template="{short} {far} {wait} {map}")[1].prompt == '0.1 10183-09-21 1001 ns {"a": "1 ns"}'


def test_files_that_disagree_share_a_type_only_if_it_holds_every_value(tmp_path):
    def categories(prefix):
        return pa.array([f"{prefix}{n}" for n in range(100)], pa.dictionary(pa.int8(), pa.string()))

    def times(count, unit):
        return pa.array([count] * 100, pa.timestamp(unit))

    first = {"kind": categories("a"), "n": pa.array([2**63 + 5] * 100, pa.uint64()), "near": times(1, "ns")}
    second = {"kind": categories("b"), "n": [-1] * 100, "near": times(1, "us")}
    for name, columns in (("1", first | {"far": times(1, "ns")}), ("2", second | {"far": times(2**55, "us")})):
        write_parquet(tmp_path / f"in/{name}.parquet", pa.table({"q": ["a"] * 100, **columns}))
    out = kept(tmp_path / "in", tmp_path / "out.parquet")
    assert out["kind"].to_pylist() == categories("a").to_pylist() + categories("b").to_pylist()
    assert pa.types.is_dictionary(out["kind"].type) and out["n"].unique().to_pylist() == [str(2**63 + 5), "-1"]
    assert out["near"].cast("int64").unique().to_pylist() == [1, 1000] and out["far"][100].as_py().startswith("3111-")

    rows = write_rows(tmp_path / "a.jsonl", [{"q": "a", "n": 2**53 + 1, "m": 1}, {"q": "b", "n": 1.5, "m": 1.5}])
    out = kept(rows, tmp_path / "out.parquet")
    assert (out["n"].to_pylist(), out["m"].to_pylist()) == (["9007199254740993", "1.5"], [1.0, 1.5])


def test_a_cell_that_cannot_be_kept_is_refused_before_any_work(tmp_path):
    table = write_parquet(tmp_path / "a.parquet", pa.table({"q": ["a"], "bad": pa.array([b"\xff"]).view(pa.string())}))
    assert requests(table, template="{q}")[0].prompt == "a"
    with pytest.raises(UsageError, match="damaged"):
        requests(table, template="{q}", keep_columns=True)


@pytest.mark.parametrize(
    ("text", "id_column", "expected"),
    [
        ("id,ticket,q\n5,7,a\n8,8,c", "ticket", ["5", "8"]),
        ("id,ticket,q\n8,8,c", "ticket", ["8"]),
        ("id,q\n5,a\n,c", None, ["5", ""]),
        ("id,q\n5,a\n8,c", "ID", [None, None]),
    ],
)
def test_a_column_named_id_is_kept_whole_or_is_the_id(tmp_path, text, id_column, expected):
    (table := tmp_path / "a.csv").write_text(text)
    assert [row.get("input_id") for row in kept(table, tmp_path / "out.jsonl", id_column=id_column)] == expected


def test_the_last_columns_may_have_no_names(tmp_path):
    (table := tmp_path / "a.csv").write_text("n,q,,\n1,a,note,\n2,b,,\n3,Hello, world,\n4,c,d,,\n")
    assert ["more cells" in str(each) for each in requests(table, template="{q}")] == [False, False, True, True]
    assert kept(table, tmp_path / "out.jsonl")[0] == {"id": 0, "n": "1", "q": "a", "column_3": "note"}


def test_a_title_may_be_as_wide_as_the_table(tmp_path):
    for gap, template, prompt in (
        ("\n", "{subject}{body}", "ab"),
        (",\n", "{body}", "b"),
        ("", "{body}{subject}", "ba"),
    ):
        (table := tmp_path / "a.csv").write_text(f"Exported,2024-01-01\n{gap}subject,body\na,b\n")
        assert [each.prompt for each in requests(table, template=template)] == [prompt]
    table.write_text("subject,body\n\na,b\n\nc,hot\n\ne,f\n")
    with pytest.raises(UsageError, match="no column 'hot'"):
        requests(table, template="{hot}")


def test_a_column_may_be_an_option_and_be_named_by_a_flag(tmp_path, caplog):
    rows = [{"q": "a", "option.seed": seed, "option.zzzzzzzz": 1} for seed in (3, None)]
    for table in (write_csv(tmp_path / "a.csv", rows), write_rows(tmp_path / "a.jsonl", rows)):
        found = [(each.prompt, str(each.options.get("seed"))) for each in requests(table, template="n{option.seed}{q}")]
        assert found == [("n3a", "3"), ("na", "None")]
    assert caplog.text.count("'option.zzzzzzzz' are not options") == 2
    (request,) = requests(write_csv(tmp_path / "b.csv", [{"prompt": "Hi"}]), template=None, id_column="prompt")
    assert (request.id, request.prompt) == ("Hi", "Hi")

    rows = [{"q": "a", "option.temprature": 1}]
    assert "'option.temperature'" in requests(write_rows(tmp_path / "c.jsonl", rows), template="{q}")[0]
    with pytest.raises(UsageError, match=r"Did you mean .option\.temperature"):
        requests(write_csv(tmp_path / "c.csv", rows), template="{q}")
    assert requests(tmp_path / "c.csv", template="{option.temprature}")[0].prompt == "1"


def test_a_row_that_adds_nothing_to_the_template_fails(tmp_path):
    (table := tmp_path / "a.csv").write_text("id,q,r,n\n1,a,,2\nTotal, ,,2\n")
    first, total = requests(table, template="Say {q} {r}")
    assert (first.prompt, total) == ("Say a ", "line 3: Every cell that the template names is empty.")
    assert requests(table, template="Say {q}{r}", rules=FIRST_RULES)[1].prompt == "Say  "


def test_unusual_ids(tmp_path):
    def first(id):
        return requests(write_parquet(tmp_path / "a.parquet", [{"id": id, "q": "a"}]), template="{q}")[0]

    assert (first("nan").id, first(float("nan")).id) == ("nan", 0)
    assert "The column 'id' has bytes" in first(b"\xff")


@pytest.mark.parametrize(
    ("given", "format", "output", "run_dir", "is_refused"),
    [
        ("in", None, "in/out.parquet", None, True),
        ("in/", "csv", "in/more/out.csv.gz", None, True),
        ("in/**/*.csv", None, "link/out.csv", None, True),
        ("in", None, None, "in/run", True),
        ("in/**/*.jsonl", None, None, "in", True),
        ("s3://bucket/in", None, None, "s3://bucket/in/run/", True),
        ("in", "csv", "in/out.parquet", "in/run", False),
        ("in", None, "in/_out.csv", "in/_runs/a", False),
        ("in/*.csv", None, "in/more/out.csv", "in/run", False),
        ("in", None, "in2/out.csv", ".", False),
        (".", None, "-", None, False),
    ],
)
def test_nothing_is_written_where_it_would_be_read(tmp_path, monkeypatch, given, format, output, run_dir, is_refused):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Path("link").symlink_to("in")
    with pytest.raises(UsageError, match="is inside the input") if is_refused else contextlib.nullcontext():
        InputSpec([given], format).check_apart(output, run_dir)


def test_the_commands_refuse_to_write_into_the_input(run, tmp_path):
    (folder := tmp_path / "in").mkdir()
    questions(folder / "a.jsonl", 1)
    assert "The run directory" in run(tmp_path).err and "The output" in run(folder, "-o", folder / "b.jsonl").err
    assert not (tmp_path / "run").exists() and run(folder).code == 0
    assert "is inside the input" in rayresume("export", tmp_path / "run", "-o", folder / "b.jsonl").err


def test_memory_and_open_files_stay_flat_at_ten_times_the_rows_and_files(tmp_path):
    def peak(files):
        for n in range(files):
            write_parquet(tmp_path / f"{files}/{n}.parquet", [{"prompt": "a", "wide": f"{n}" * 10_000}] * 10)
        tracemalloc.start()
        with Input(tmp_path / str(files), keep_columns=True) as file:
            columns = OutputColumns(kept=file.columns)
            rows = (
                columns.with_cells({"id": row.id}, cells) for row, cells in zip(file.rows(), file.cells(), strict=True)
            )
            OutputFile(tmp_path / "out.parquet").write(rows, columns)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert pq.read_metadata(tmp_path / "out.parquet").num_rows == 10 * files
        return most

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 150, limits[1]))
    try:
        with mock.patch.object(encoders, "GROUP_BYTES", 1 << 20):
            small, large = peak(20), peak(200)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert large - small < 2 << 20  # of 50 MB of cells


def admitted(call):
    """What a command returns, and the rows that it took."""
    with mock.patch.object(Log, "commit", autospec=True, side_effect=Log.commit) as commit:
        outcome = call()
    return outcome, [
        each["request"] for one in commit.call_args_list for each in one.args[1] if each["type"] == "admit"
    ]


def test_a_sample_and_appended_rows_continue_the_run(llama, run, tmp_path):
    (tmp_path / "in").mkdir()
    rows = questions(tmp_path / "in/part-9.jsonl", 6)
    assert admitted(lambda: run(tmp_path / "in", "--limit", 2))[1] == [0, 1]
    assert len(rayresume("export", tmp_path / "run").rows) == 2
    assert admitted(lambda: run(tmp_path / "in"))[1] == [2, 3, 4, 5]
    questions(rows, 7)
    write_rows(tmp_path / "in/part-10.jsonl", [{"id": "last", "prompt": "Bye"}])
    assert rayresume("export", tmp_path / "run").err == "rayresume: Exported 6 of 6 results.\n"
    outcome, taken = admitted(lambda: run(tmp_path / "in", "-o", "-"))
    clean = rayresume("run", "-m", llama, "-i", tmp_path / "in", "--max-new-tokens", 2, "-o", "-")
    assert (taken, outcome.out) == ([6, 7], clean.out) and len(clean.rows) == 8
    assert open_run(tmp_path / "run").status()["requests"] == {"total": 8, "done": 8, "failed": 0}

    assert "The first that is missing had the id 'q3'" in run(tmp_path / "in", "--limit", 3).err
    rows.write_text(rows.read_text().replace("Question 4", "Question four"))
    for flags in ([], ["--retry-failed"]):
        outcome = run(tmp_path / "in", *flags)
        assert outcome.code == 2 and "the row with the id 'q4', on line 5 of part-9.jsonl, is not" in outcome.err


def test_a_refusal_names_the_row_that_was_touched(run, tmp_path):
    first, torn, last = {"prompt": "a"}, ['{"prompt": "line', 'break"}'], {"id": "c", "prompt": "c"}
    run(rows := write_rows(tmp_path / "a.jsonl", [first, *torn, last]))
    for now, cause in [
        ([first, *torn, last, {"id": 0, "prompt": "d"}], "line 5 has the id 0, which the run has given to the row on"),
        ([first, {"prompt": "line\nbreak"}, last], "the id 'c', now on line 3, has moved"),
        ([first, *torn, {"prompt": "new"}, last], "the id 'c', now on line 5, has moved"),
    ]:
        assert cause in run(write_rows(rows, now), "--retry-failed").err


def test_a_new_partition_changes_no_earlier_id(run, tmp_path):
    for key, ids in (("1", [1]), ("x", [1, "x"])):
        write_parquet(tmp_path / f"in/k={key}/a.parquet", [{"prompt": "a"}])
        assert [row["id"] for row in run(tmp_path / "in", "--id-column", "k", "-o", "-").rows] == ids


def test_a_salvage_after_rows_were_corrected_and_added(run, tmp_path):
    (table := tmp_path / "a.csv").write_text("id,prompt\n1,a\n1,b\n")
    run(table)
    table.write_text("id,prompt\n1,a\n2,b\n3,c\n")
    clean = run(table, "--retry-failed", "-o", "-").out
    shutil.copytree(tmp_path / "run", tmp_path / "sound")
    for folder, exported in (("snapshots", 3), ("results", 1)):
        shutil.rmtree(tmp_path / "run")
        shutil.copytree(tmp_path / "sound", tmp_path / "run")
        max((tmp_path / "run" / folder).iterdir()).write_text("damaged")
        rayresume("salvage", tmp_path / "run")
        assert rayresume("export", tmp_path / "run").err == f"rayresume: Exported {exported} of 3 results.\n"
        assert run(table, "-o", "-").out == clean


def test_a_run_of_the_first_release_takes_appended_rows_and_no_other_change(run, tmp_path):
    with mock.patch("rayresume.driver.tracker._source", lambda _: {}):
        run(rows := questions(tmp_path / "a.jsonl", 3))
    assert admitted(lambda: run(questions(rows, 5)))[1] == [3, 4]
    rows.write_text(rows.read_text().replace("Question 1", "Question one"))
    assert "Changed: inputs" in run(rows).err


def test_failures_are_grouped_and_only_they_are_retried(llama, run, tmp_path, monkeypatch):
    monkeypatch.setattr(Log, "MAX_ENTRIES", 2)
    good = [{"id": f"q{n}", "prompt": f"Question {n}"} for n in range(90)]
    long = {n: good[n] | {"prompt": "x" * (600 + n)} for n in range(1, 90, 2)}
    bad = long | {4: "{", 8: good[8] | {"top_p": 7}, 10: good[10] | {"top_p": "x9"}}
    rows = write_rows(tmp_path / "a.jsonl", (bad.get(n, row) for n, row in enumerate(good)))
    outcome = run(rows)
    failures = json.loads(rayresume("status", tmp_path / "run", "--json").out)["failures"]
    assert [(each["count"], each["line"]) for each in failures] == [(45, 2), (1, 5), (1, 9), (1, 11)]
    for text in (outcome.err, rayresume("status", tmp_path / "run").out):
        assert "45      line 2    The prompt is too long: 601 tokens" in text

    write_rows(rows, (bad[8] if n == 8 else row for n, row in enumerate(good)))
    assert "'q1', on line 2, failed and has been changed. Pass --retry-failed" in run(rows).err
    job = ["-m", llama, "-i", rows, "--run-dir", tmp_path / "run", "--max-new-tokens", 2]
    _, first = admitted(lambda: interrupted(30, *job, "--retry-failed"))
    assert not any(result.error and result.id != "q8" for result in open_run(tmp_path / "run").results())
    outcome, second = admitted(lambda: run(rows, "-o", "-"))
    assert first + second == sorted(bad) and second
    clean = rayresume("run", *job[:4], "--max-new-tokens", 2, "-o", "-")
    assert outcome.out == clean.out and "90 rows, 1 failed" in outcome.err

    assert admitted(lambda: run(write_rows(rows, good), "--retry-failed"))[1] == [8]
    max((tmp_path / "run/snapshots").iterdir()).write_text("damaged")
    assert rayresume("salvage", tmp_path / "run").code == 0
    outcome, taken = admitted(lambda: run(rows, "-o", "-"))
    assert (outcome.code, taken, [row["id"] for row in outcome.rows]) == (0, [], [row["id"] for row in good])
    assert "needs the --run-dir" in rayresume("run", *job[:4], "-o", "-", "--retry-failed").err


def test_plan_shows_the_first_prompt_and_the_rows_that_are_too_long(llama, tmp_path):
    table = write_csv(tmp_path / "a.csv", [{"body": "x" * size} for size in (3, 600, 5, 700, 4)])
    plan = ["plan", "-m", llama, "-i", table, "--template", "{body}", "--system", "Be\x1b", "--max-new-tokens", 7]
    made, first = json.loads(rayresume(*plan, "--json").out)["input"], "system: Be\x1b\nuser: xxx\nassistant:"
    frame = len(first) - 3
    assert (made["first_prompt"], made["rows"], made["most_new_tokens"]) == (first, 5, 21)
    assert list(made["prompt_tokens"].values()) == [5 * frame + 1312, frame + 3, frame + 5, frame + 700]
    lines = iter(rayresume(*plan).out.partition("The first prompt:\n")[2].splitlines())
    assert list(islice(lines, 2)) == ["  system: Be?", "  user: xxx"]
    assert list(lines)[-3:] == [
        "  2 too long for 512 tokens",
        f"    line 3: {frame + 600} tokens",
        f"    line 5: {frame + 700} tokens",
    ]
