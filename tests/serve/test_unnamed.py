"""The files and batches of a server that has no run directory."""

import hashlib
from unittest import mock

import pytest

from rayresume import open_run
from rayresume.driver import call
from tests.commands import rayresume
from tests.gate import until
from tests.serve.local import Local
from tests.serve.test_batches import ended, rows, submit, texts


@pytest.fixture(autouse=True)
def no_key_and_quick_heartbeats(monkeypatch):
    monkeypatch.delenv("RAYRESUME_API_KEY", raising=False)
    monkeypatch.setattr("rayresume.journal.ownership.HEARTBEAT", 0.1)
    monkeypatch.setattr("rayresume.driver.run.HEARTBEAT", 0.1)


def upload(server, name):
    return server.openai.files.create(file=(name, b"content"), purpose="batch")


def names(server):
    return [file.filename for file in server.openai.files.list()]


def crashing():
    """A server that stops within this leaves its run behind, as a killed one does."""
    return mock.patch.object(call, "remove")


def test_files_and_batches_outlive_a_stop_and_a_cleaning(llama):
    with Local(llama, steps=20) as server:
        finished = ended(server, submit(server, rows(2)))
        interrupted = submit(server, rows(2, max_tokens=50))
        until(lambda: server.steps <= 0)
    assert rayresume("clean", "--uncollected").code == 0
    with Local(llama) as server:
        assert texts(server, finished) == [server.expected(f"Hi {n}", 5) for n in range(2)]
        assert texts(server, ended(server, interrupted)) == [server.expected(f"Hi {n}", 50) for n in range(2)]


def test_only_the_same_key_gets_what_a_crashed_server_had(llama, store):
    with crashing(), Local(llama, api_key="open sesame") as crashed:
        upload(crashed, "private")
    assert open_run(crashed.manager.url).status()["state"] == "interrupted"
    for key in (None, "another"):
        with Local(llama, api_key=key) as server:
            assert names(server) == [] and server.manager.url != crashed.manager.url

    stored = b"".join(bytes(path) + path.read_bytes() for path in store.rglob("*") if path.is_file())
    assert b"open sesame" not in stored
    assert hashlib.sha256(b"open sesame").hexdigest()[:16].encode() not in stored

    with Local(llama, api_key="open sesame") as server:
        assert names(server) == ["private"] and server.manager.url == crashed.manager.url


def test_a_key_hashes_differently_in_each_store(llama, tmp_path, monkeypatch):
    identities = set()
    for name in "ab":
        monkeypatch.setenv("RAYRESUME_STORE", str(tmp_path / name))
        with Local(llama, api_key="k") as server:
            identities.add(server.manager._call.run.fields["identity"]["access"])
    assert len(identities) == 2


def test_two_servers_at_once_keep_their_files_apart(llama):
    with Local(llama) as first:
        upload(first, "first")
        with crashing(), Local(llama) as second:
            assert names(second) == []
            upload(second, "second")
    with Local(llama) as after_the_crash, Local(llama) as another:
        assert (names(after_the_crash), names(another)) == (["second"], ["first"])


def test_the_files_open_under_a_new_key_as_a_run_directory(llama):
    with Local(llama, api_key="old") as server:
        upload(server, "kept")
    with Local(llama, api_key="new", run_dir=server.manager.files_url) as named, Local(llama, api_key="old") as old:
        assert (names(named), names(old)) == (["kept"], [])
