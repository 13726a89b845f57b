import errno
import multiprocessing
import os
import resource
import secrets
import signal
import stat
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import botocore.session
import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from rayresume.errors import CredentialsError, MissingObjectError, StoreError, StoreRefusedError, UsageError
from rayresume.storage.names import temporary_name
from rayresume.storage.retry import Retrier
from rayresume.storage.store import open_store, redact
from rayresume.storage.urls import Url


class PlainFileSystem(LocalFileSystem):
    """Stands for SFTP and the like: real folders, and nothing atomic but a rename."""

    protocol = "plain"

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).removeprefix("plain://").partition("/")[2].partition("?")[0]


fsspec.register_implementation("plain", PlainFileSystem, clobber=True)


@pytest.fixture(scope="module", autouse=True)
def one_botocore_loader():
    """Each refusal makes a new S3 client, and most of that time goes on reading botocore's own JSON files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(botocore.session, "create_loader", cache(botocore.session.create_loader))
        yield


@pytest.fixture(params=["local", "s3", "memory", "plain"])
def place(request, tmp_path):
    if request.param == "s3":
        minio = request.getfixturevalue("minio")
        return minio.url("a run"), minio.storage_options
    return {
        "local": (tmp_path / "a run", None),
        "memory": (f"memory://{secrets.token_hex(4)}/a run", None),
        "plain": (f"plain://host{tmp_path}/a run", {"single_writer": True}),
    }[request.param]


@pytest.fixture
def store(place):
    return open_store(*place)


def every_call(store):
    return [
        lambda: store.get("a"),
        lambda: store.get("a", 1, 2),
        lambda: store.put("a", b"new"),
        lambda: store.create("b", b"new"),
        lambda: store.list(),
        lambda: store.delete(["c"]),
        store.probe,
    ]


def assert_all_fail(store, kind, hidden=()):
    for call in every_call(store):
        with pytest.raises(StoreError) as caught:
            call()
        assert type(caught.value) is kind
        assert store.url in str(caught.value)
        shown = "".join(traceback.format_exception(caught.value)) + repr(caught.value.__context__) + repr(store)
        assert not [secret for secret in hidden if secret in shown]


def test_reads_and_writes(store):
    store.put("a/b", b"old")
    store.put("a/b", b"0123456789", durable=False)
    store.put("empty", b"")
    assert store.get("a/b") == b"0123456789"
    assert store.get("empty") == store.get("empty", 0, 4) == b""
    for span in [(2, 5), (None, 3), (7, None), (8, 2**40), (10, 12), (50, None), (4, 4), (5, 2), (0, 0)]:
        assert store.get("a/b", *span) == b"0123456789"[slice(*span)]
    for arguments in [("nothing",), ("a",), ("no/folder", 0, 4), ("nothing", 3, 3)]:
        with pytest.raises(MissingObjectError, match=arguments[0]):
            store.get(*arguments)


def test_create_keeps_the_first_and_accepts_a_repeat(store):
    assert store.create("log/0", b"first")
    assert not store.create("log/0", b"second")
    assert store.create("log/0", b"first")
    assert store.get("log/0") == b"first"
    assert store.list() == {"log/0": 5}


def test_list_delete_and_child(store, place):
    assert store.list() == store.list("log") == {}
    other = open_store(store.url, place[1])
    for key in ["log/1", "log/deep/[é]*", "log/deep/é", "logs/3", "top"]:
        other.put(key, b"xy")
    assert store.list("log") == store.list("log/") == {"log/1": 2, "log/deep/[é]*": 2, "log/deep/é": 2}
    child = store.child("log").child("deep")
    assert child.url == store.url + "/log/deep"
    child.delete(iter(["[é]*", "absent"]))
    assert child.list() == open_store(child.url, place[1]).list() == {"é": 2}
    store.delete([])
    assert list(store.list()) == ["log/1", "log/deep/é", "logs/3", "top"]
    store.delete(store.list())
    assert other.list() == {}


@pytest.mark.parametrize("key", ["", "/etc/passwd", "../beside", "a/../../b", "a//b", "a/"])
def test_keys_stay_under_the_root(store, key):
    for call in (store.get, lambda key: store.put(key, b""), lambda key: store.delete([key])):
        with pytest.raises(UsageError, match="valid key"):
            call(key)


@pytest.mark.parametrize("place", ["local", "s3", "memory"], indirect=True)
def test_one_racer_wins_each_create(store):
    racers = 3
    rounds = 15
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(racers)
    wins = fork.Queue()
    store.list()  # The children inherit a connection that they can't use.

    def race(me):
        won = []
        for turn in range(rounds):
            barrier.wait(60)
            if store.create(f"log/{turn}", bytes([me]) * 5000):
                won.append((turn, me))
        wins.put(won)

    worker = threading.Thread if store.url.startswith("memory") else fork.Process
    workers = [worker(target=race, args=(me,)) for me in range(racers)]
    for each in workers:
        each.start()
    winners = sorted(win for _ in workers for win in wins.get(timeout=90))
    for each in workers:
        each.join()
    assert [turn for turn, _ in winners] == list(range(rounds))
    assert all(store.get(f"log/{turn}") == bytes([me]) * 5000 for turn, me in winners)


def test_a_reader_sees_only_whole_objects(store):
    versions = [bytes([n]) * (200_000 + n) for n in range(15)]
    store.put("a", versions[0])
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [store.put("a", version) for version in versions])
        while not writing.done():
            assert store.get("a") in versions
            assert list(store.list()) == ["a"]
        writing.result()


def test_local_objects_are_private(tmp_path):
    store = open_store(tmp_path / "new/run")
    store.put("a/b", b"")
    store.create("c", b"")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"new": 0o700, "run": 0o700, "a": 0o700, "b": 0o600, "c": 0o600}


def test_local_writes_are_synced_unless_told_otherwise(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(stat.S_ISDIR(os.fstat(descriptor).st_mode)))
    store = open_store(tmp_path)
    store.put("cache", b"x", durable=False)
    assert synced == []
    store.put("a", b"x")
    store.create("b", b"x")
    assert synced == [False, True] * 2


def test_pruning_does_not_trip_writers(tmp_path):
    store = open_store(tmp_path / "run")

    def churn(key):
        for _ in range(100):
            store.put(key, b"x", durable=False)
            assert store.get(key) == b"x"
            store.delete([key])

    with ThreadPoolExecutor() as pool:
        list(pool.map(churn, ["a/b/1", "a/b/2", "a/3"]))
    store.delete(["a/3"])
    assert list(tmp_path.iterdir()) == []


def test_a_killed_writer_leaves_nothing_behind(tmp_path):
    store = open_store(tmp_path / "run")
    store.put("kept", b"x")

    def die_writing():
        os.fsync = lambda fd: stat.S_ISREG(os.fstat(fd).st_mode) and os.kill(os.getpid(), signal.SIGKILL)
        store.put("other/torn", b"y")

    writer = multiprocessing.get_context("fork").Process(target=die_writing)
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert any((tmp_path / "run/other").iterdir())
    assert store.list() == {"kept": 1}
    store.delete(["kept"])
    assert list(tmp_path.iterdir()) == []


def test_a_disk_with_no_room_may_be_retried_and_loses_nothing(tmp_path):
    store = open_store(tmp_path)
    store.put("a", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(StoreError) as caught:
            store.put("a", bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert type(caught.value) is StoreError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert_all_fail(open_store(tmp_path / "file"), StoreRefusedError)


def test_create_needs_the_users_word_where_it_is_not_atomic(tmp_path, monkeypatch):
    def no_links(*_):
        raise OSError(errno.ENOTSUP, "no hard links")

    monkeypatch.setattr(Path, "hardlink_to", no_links)
    for url in (tmp_path / "mounted", f"plain://host{tmp_path}/remote"):
        with pytest.raises(StoreRefusedError, match="single_writer"):
            open_store(url).create("a", b"1")
        trusted = open_store(url, single_writer=True)
        assert [trusted.create("a", data) for data in (b"1", b"2", b"1")] == [True, False, True]


def test_opening_a_folder_is_cheap(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_store("run/").url == open_store(f"file://{tmp_path}/run").url == str(tmp_path / "run")
    assert list(tmp_path.iterdir()) == []
    code = "import sys, rayresume.storage.store as s; s.open_store('run').list(); sys.exit('fsspec' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "url", ["", None, 3, "s4://me:hunter2@b", "oci://b/k", "s3://", "s3://me:hun/hunter2@b/k", "simplecache::s3://b"]
)
def test_unusable_locations(url):
    with pytest.raises(UsageError) as caught:
        open_store(url)
    assert "hunter2" not in str(caught.value)


def test_s3_pages_through_long_listings(minio):
    store = open_store(minio.url(), minio.storage_options | {"s3_additional_kwargs": {"MaxKeys": 2}})
    for key in "abcde":
        store.put(key, b"x")
    assert list(store.list()) == list("abcde")
    store.delete([*map(str, range(998)), *"abcd"])
    assert list(store.list()) == ["e"]


def test_a_server_that_is_down_or_frozen_is_never_taken_for_absence(minio):
    store = open_store(minio.url(), minio.storage_options)
    hasty = open_store(store.url, minio.storage_options, timeout=0.1)
    store.put("kept", b"old")
    minio.freeze()
    try:
        assert_all_fail(hasty, StoreError)
        minio.stop()
        assert_all_fail(store, StoreError, [minio.key, minio.secret])
    finally:
        minio.stop()
        minio.start()
    assert store.get("kept") == b"old"


def test_s3_refusals(minio, monkeypatch, tmp_path):
    assert_all_fail(open_store("s3://no-such-bucket/run", minio.storage_options), StoreRefusedError)
    for wrong in ({"secret": "wrong-secret"}, {"key": "wrong-key-id"}, {"sceret": minio.secret}):
        store = open_store(minio.url(), minio.storage_options | wrong)
        assert_all_fail(store, StoreRefusedError, [minio.key, minio.secret, *wrong.values()])
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_all_fail(open_store(minio.url(), {"endpoint_url": minio.endpoint}), CredentialsError)


def test_credentials_that_are_briefly_missing_are_waited_for(minio, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    keys = tmp_path / "keys"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    store = open_store(minio.url(), {"endpoint_url": minio.endpoint})

    def put_and_then_log_in():
        try:
            store.put("a", b"x")
        except CredentialsError:
            keys.write_text(f"[default]\naws_access_key_id={minio.key}\naws_secret_access_key={minio.secret}\n")
            raise

    Retrier(0, min_attempts=2).blocking(put_and_then_log_in)
    assert keys.exists() and store.get("a") == b"x"


def test_s3_credentials_from_the_environment(minio, monkeypatch):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    store = open_store(minio.url())
    store.put("a", b"x")
    assert open_store(store.url, minio.storage_options).get("a") == b"x"
    assert redact(f"signed by {minio.key} with {minio.secret}") == "signed by *** with ***"


def test_runs_share_an_s3_client_until_it_is_refused(minio, monkeypatch, tmp_path):
    def save_keys(secret):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={minio.key}\naws_secret_access_key={secret}\n")

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    options = {"endpoint_url": minio.endpoint}
    save_keys("stale")
    with pytest.raises(StoreRefusedError):
        open_store(minio.url("one"), options).put("a", b"x")

    save_keys(minio.secret)
    open_store(minio.url("one"), options).put("a", b"x")
    save_keys("stale")  # so only a client that was kept can get in
    assert open_store(minio.url("two"), options).list() == {}


@pytest.fixture
def connections(monkeypatch):
    """Every PlainFileSystem that is made."""
    made = []
    original = PlainFileSystem.__init__
    monkeypatch.setattr(PlainFileSystem, "__init__", lambda self, **how: made.append(self) or original(self, **how))
    return made


def test_stores_and_urls_share_a_connection_on_any_protocol(tmp_path, connections):
    login = {"user": str(tmp_path)}
    for name in ("one", "two"):
        store = open_store(f"plain://host{tmp_path}/{name}", login)
        store.put("a", b"x")
        with pytest.raises(MissingObjectError):
            store.get("b")
    assert Url(f"plain://host{tmp_path}/two/a", login).read(0, 1) == b"x"
    assert len(connections) == 1
    open_store(store.url, {"user": f"{tmp_path}, another"}).list()
    assert len(connections) == 2


def test_a_blocking_connection_serves_one_call_at_a_time_and_goes_when_it_breaks(tmp_path, connections, monkeypatch):
    store = open_store(f"plain://host{tmp_path}", {"user": str(tmp_path)})
    together = threading.Barrier(2)
    used = []

    def ls(self, *_, **__):
        used.append(self)
        together.wait(10)
        raise ConnectionResetError

    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(PlainFileSystem, "ls", ls)
        assert [type(call.exception()) for call in [pool.submit(store.list) for _ in range(2)]] == [StoreError] * 2
    assert used[0] is not used[1]
    assert store.list() == {} and len(connections) == 3


def test_a_talkative_or_hung_backend(tmp_path, monkeypatch):
    hidden = [secrets.token_hex(8) for _ in range(3)]
    password, signature, token = hidden
    url = f"plain://me:{password}@host{tmp_path}?sig={signature}"
    store = open_store(url, {"headers": {"Authorization": token}}, single_writer=True)
    assert store.url == f"plain://host{tmp_path}"

    def talk(*_, **__):
        raise FileNotFoundError(url) from ConnectionError(url)

    def talk_more(*_, **__):
        raise ConnectionError(f"{url} refused {token} and {password}")

    release = threading.Event()
    hasty = open_store(url, single_writer=True, timeout=0.05)
    for victim, fault in [(store, talk), (store, talk_more), (hasty, lambda *_, **__: release.wait(60))]:
        for method in ("info", "ls", "makedirs", "rm_file"):
            monkeypatch.setattr(PlainFileSystem, method, fault)
        for call in every_call(victim):
            with pytest.raises(StoreError) as caught:
                call()
            assert type(caught.value) is StoreError and caught.value.__context__ is None
            assert not [secret for secret in hidden if secret in str(caught.value)]
    release.set()


def test_a_probe_leaves_nothing_behind(store, tmp_path):
    store.child("not/yet/made").probe()
    assert store.list() == {} and not [path for path in tmp_path.rglob("*") if path.is_file()]
    store.put("a", b"x")
    store.probe()
    assert store.list() == {"a": 1}


def test_a_local_probe_makes_no_folder_and_clears_up_after_killed_writers(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("it synced"))
    store = open_store(tmp_path / "run")
    store.probe()
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / temporary_name()).touch()
    store.probe()
    assert list(tmp_path.iterdir()) == []


def test_a_probe_fails_where_a_write_would(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    (tmp_path / "dangling").symlink_to(tmp_path / "unmounted")
    with pytest.raises(StoreError, match="dangling/run"):
        open_store(tmp_path / "dangling/run").probe()
    monkeypatch.setattr(os, "open", refuse)  # Permissions wouldn't stop root.
    with pytest.raises(StoreRefusedError, match=f"{tmp_path}/run: Read-only"):
        open_store(tmp_path / "run").probe()
