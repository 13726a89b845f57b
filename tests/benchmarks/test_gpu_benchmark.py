"""`python -m benchmarks.gpu`, whole, on models so small that a CPU can stand in for the card."""

import subprocess
import sys

from benchmarks.gpu import __main__ as benchmark

FEATURES = [
    "int8",
    "int4",
    "fp8",
    "fp8 KV",
    "schema",
    "LoRA",
    "drafts",
    "sink window",
    "beams",
    "experts",
    "hybrid",
    "T5",
]


def test_every_part_runs(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.gpu", "--size", "tiny"]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = [line.strip("| ").split(" | ") for line in run.stdout.splitlines() if line.startswith("| ")]
    assert {row[0] for row in rows} >= {*FEATURES, "Two stages", "Two replicas", "Shared attention"}
    faults = sorted((row[0], row[1], row[-1]) for row in rows if row[0] in ("kill -9", "freeze"))
    assert faults == [(fault, spare, "True") for fault in ("freeze", "kill -9") for spare in ("False", "True")]


def test_a_part_that_fails_prints_its_cause_and_the_next_goes_on(monkeypatch, capsys):
    monkeypatch.setitem(benchmark.PARTS, "ceilings", lambda bench: 1 / 0)
    monkeypatch.setitem(benchmark.PARTS, "peer", lambda bench: print("the next part"))
    assert benchmark.run_parts(None, ["ceilings", "peer"]) == ["ceilings"]
    printed = capsys.readouterr().out
    assert printed.index("ZeroDivisionError") < printed.index("the next part")
