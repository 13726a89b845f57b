"""A server's run directory that an earlier release wrote. tests/fixtures/server-1/make.py says what it holds."""

import json
import shutil
from pathlib import Path

from tests.gate import until
from tests.serve.local import Local
from tests.serve.test_batches import ended, lines, texts

FIXTURE = Path(__file__).parents[1] / "fixtures/server-1"


def test_files_and_batches_of_the_last_release_are_served_and_finished(tmp_path):
    run_dir = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    listed = json.loads((FIXTURE / "listed.json").read_text())
    with Local(FIXTURE / "model", steps=0, run_dir=str(run_dir)) as server:
        assert server.ask("/v1/files").json == listed["files"]
        for file in listed["files"]["data"]:
            stored = FIXTURE / "run/files" / f"{file['id']}.jsonl"
            assert server.openai.files.content(file["id"]).content == stored.read_bytes()

        interrupted, finished = server.openai.batches.list()
        assert server.ask(f"/v1/batches/{finished.id}").json == listed["batches"]["data"][1]
        assert [row["custom_id"] for row in lines(server, finished.error_file_id)] == ["bad"]

        # No step has run yet, so these two rows come from the stored run.
        until(lambda: server.openai.batches.retrieve(interrupted.id).request_counts.completed == 2)
        server.steps = 1000
        interrupted = ended(server, interrupted)
        assert interrupted.status == "completed"
        assert texts(server, interrupted) == [server.expected(f"Hi {n}", 20) for n in range(6)]
