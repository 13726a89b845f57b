"""No output replaces what a job reads, or a file of a run."""

import shutil
from pathlib import Path

import fsspec
import pytest

from tests.commands import questions, rayresume

JOB = ["-m", "model", "-i", "in", "-i", "more.jsonl", "--max-new-tokens", 1]
JOB += ["--template-file", "template.txt", "--system-file", "system.txt", "--json-schema", "schema.json"]
COMMANDS = {"run": ["run", *JOB, "--run-dir", "run"], "export": ["export", "run"], "report": ["report", "run"]}


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shutil.copytree(llama, "model")
        Path("in").mkdir()
        questions(Path("in/a.jsonl"), 1)
        Path("more.jsonl").write_text('{"prompt": "More"}')
        Path("template.txt").write_text("Say {prompt}\r\n", "utf-16")
        Path("system.txt").write_text("Be brief.\n")
        Path("schema.json").write_text('{"type": "object"}\n')
        Path("link.jsonl").symlink_to("in/a.jsonl")
        Path("run-link.json").symlink_to("run/run.json")
        assert "Done" in rayresume(*COMMANDS["run"]).err
        shutil.copytree("run", "other")
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(original, monkeypatch):
    monkeypatch.chdir(original)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "output",
    [
        *("more.jsonl", "in/a.jsonl", "link.jsonl", "template.txt", "system.txt", "schema.json", "model/config.json"),
        *("run/run.json", "run/status.json", "run/log/000000000000.jsonl", "run/log/000000000099.jsonl"),
        *("run-link.json", "other/run.json"),
    ],
)
def test_an_output_is_refused_and_nothing_changes(command, output):
    before = files()
    outcome = rayresume(*COMMANDS[command], "-o", output)
    assert outcome.code == 2 and "The output" in outcome.err
    assert files() == before


def test_an_earlier_output_is_replaced_and_may_lie_in_the_run_directory():
    for _ in range(2):
        assert "Wrote" in rayresume(*COMMANDS["run"], "-o", "run/out.jsonl").err
        assert rayresume("export", "run", "-o", "model/out.json").code == 0
        assert rayresume("report", "run", "-o", "run/report.html").code == 0
    assert "not an earlier report" in rayresume("report", "run", "-o", "run/out.jsonl").err


def test_a_new_run_keeps_clear_of_its_own_files(tmp_path):
    outcome = rayresume("run", *JOB, "--run-dir", tmp_path / "new", "-o", tmp_path / "new/run.json")
    assert outcome.code == 2 and not (tmp_path / "new").exists()
    before = questions(tmp_path / "status.json", 1).read_text()
    outcome = rayresume("run", "-m", "model", "-i", tmp_path / "status.json", "--run-dir", tmp_path)
    assert outcome.code == 2 and (tmp_path / "status.json").read_text() == before


def test_remote_files_are_protected_too():
    remote = fsspec.filesystem("memory")
    remote.pipe_file("/protected/in/a.txt", b'{"prompt": "Hi"}')
    job = ["run", "-m", "model", "-i", "memory://protected/in", "--format", "jsonl", "--max-new-tokens", 1]
    run = "memory://protected/run"
    single = ["--storage-option", "single_writer=true"]
    assert rayresume(*job, "--run-dir", run, *single).code == 0
    before = remote.cat(remote.find("/protected"))
    for command in ([*job, "--run-dir", run], ["export", run], ["report", run]):
        for output in ("memory://protected/in/a.txt", f"{run}/run.json"):
            assert "The output" in rayresume(*command, "-o", output, *single).err
    assert remote.cat(remote.find("/protected")) == before
