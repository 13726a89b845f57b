"""What differs between a run's first call and its last never shows in an answer: memory, the day, the Hub's head."""

import json
import re
import shutil
from datetime import datetime, timedelta

import pytest

from rayresume import open_run
from rayresume.driver import call, claimant
from rayresume.journal.format import seal, unseal
from rayresume.journal.reader import read_state, require_run
from rayresume.storage.store import open_store
from tests.commands import interrupted, questions, rayresume, write_rows
from tests.serve.local import Local
from tests.web import COMMIT, Web


@pytest.fixture
def job(tmp_path):
    return ["-i", tmp_path / "in.jsonl", "--run-dir", tmp_path / "run", "--max-new-tokens", 2, "-o", "-"]


def test_a_row_that_outgrows_the_kv_cache_waits_for_the_cache_that_the_message_names(job, llama, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"prompt": "x" * 40, "max_new_tokens": 400}, *[{"prompt": "y"}] * 40])
    stopped = rayresume("run", "-m", llama, *job, "--setting", "kv_cache_bytes=4096")
    assert stopped.code == 75 and "448 tokens" in " ".join(stopped.err.split())
    status = json.loads(rayresume("status", tmp_path / "run", "--json").out)
    assert (status["state"], status["requests"]) == ("interrupted", {"total": 41, "done": 40, "failed": 0})

    needed = int(re.search(r"kv_cache_bytes\s+to\s+(\d+)", stopped.err)[1])
    assert rayresume("run", "-m", llama, *job, "--setting", f"kv_cache_bytes={needed - 1}").code == 75
    resumed = rayresume("run", "-m", llama, *job, "--setting", f"kv_cache_bytes={needed}")
    assert resumed.code == 0 and resumed.out == rayresume("run", "-m", llama, *job[:2], *job[4:]).out


def test_a_chat_template_sees_the_day_on_which_the_run_began(job, llama, tmp_path, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=1)

    model = shutil.copytree(llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }} {{ strftime_now('%Y-%m-%d') }}")
    write_rows(tmp_path / "in.jsonl", [{"messages": [{"role": "user", "content": "Hi"}]}] * 60)
    interrupted(20, "-m", model, *job)
    monkeypatch.setattr(call, "datetime", Tomorrow)
    monkeypatch.setattr(claimant, "datetime", Tomorrow)
    resumed = rayresume("run", "-m", model, *job).rows
    later = rayresume("run", "-m", model, *job[:2], *job[4:]).rows
    assert resumed[0]["token_ids"] and [row["token_ids"] for row in resumed] == [resumed[0]["token_ids"]] * 60
    assert later[0]["token_ids"] != resumed[0]["token_ids"], "the day made no difference"


def test_a_run_keeps_its_hub_commit_unless_revision_names_another(job, llama, tmp_path, monkeypatch):
    shutil.copytree(llama, tmp_path / "web/org/model")
    questions(tmp_path / "in.jsonl", 60)
    with Web(tmp_path / "web") as web:
        web.pose_as_the_hub(monkeypatch, tmp_path / "cache")
        interrupted(20, "-m", "org/model", *job)
        web.commits.append("1" * 40)
        refused = rayresume("run", "-m", "org/model", *job, "--setting", "revision=main")
        assert refused.code == 2 and f"revision='{COMMIT}'" in refused.err
        resumed = rayresume("run", "-m", "org/model", *job)
    assert (resumed.code, len(resumed.rows)) == (0, 60)


def test_an_option_of_a_later_release_is_refused_not_dropped(job, llama, tmp_path):
    questions(tmp_path / "in.jsonl", 60)
    interrupted(20, "-m", llama, *job)
    store = open_store(tmp_path / "run")
    state = read_state(store, require_run(store)["id"])
    options = {"max_new_tokens": 2, "seed": 0, "of_the_future": 1}
    admit = {"type": "admit", "request": state.cursor, "id": "new", "prompt": [1], "options": options, "error": None}
    last = sorted((tmp_path / "run/log").iterdir())[-1]
    entry = unseal(last.read_bytes())
    last.write_bytes(seal(entry.header, [admit, *entry.records])[0])

    refused = rayresume("run", "-m", llama, *job)
    assert refused.code not in (0, 75) and "'of_the_future', from a later release" in refused.err


def test_salvaging_a_server_s_run_does_not_mark_expired_answers_to_be_redone(llama, tmp_path):
    with Local(llama, run_dir=str(tmp_path), keep_seconds=0.01) as server:
        for _ in range(80):  # enough entries for a compaction, which drops what has expired
            assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200
    assert rayresume("salvage", tmp_path).code == 0
    store = open_store(tmp_path)
    state = read_state(store, require_run(store)["id"])
    assert state.cursor == 80 > len(open_run(tmp_path).results()) and not state.redo
