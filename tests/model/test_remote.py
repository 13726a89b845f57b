"""Models on the Hub, on a web server and on S3."""

import pickle
import shutil
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, file_download

from rayresume.errors import ModelError, StoreError
from rayresume.inputs.tokenizer import load_tokenizer
from rayresume.model.loader.files import Files
from rayresume.model.loader.source import open_source
from rayresume.storage import retry, weight_cache
from rayresume.storage.urls import Url
from tests.checkpoints import save, shard_name, truncate, weights
from tests.commands import rayresume
from tests.minio import free_port
from tests.small_tokenizer import save_sentencepiece
from tests.web import COMMIT, Web

KEY = "layers.3.weight"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYRESUME_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(Files, "RETRY_SECONDS", 0)  # which leaves three attempts
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0.001)
    return tmp_path / "cache"


@pytest.fixture
def web(tmp_path):
    with Web(tmp_path / "web") as server:
        yield server


@pytest.fixture
def hub(web, cache, monkeypatch):
    return web.pose_as_the_hub(monkeypatch, cache)


def upload(folder, url, minio):
    for path in filter(Path.is_file, folder.rglob("*")):
        (Url(url, minio.storage_options) / str(path.relative_to(folder))).upload(path)
    return url


def test_a_hub_model_is_pinned_and_only_needed_shards_are_fetched(hub, capfd):
    save(hub.root / "org/model", weights(), per_shard=2)
    source = open_source("org/model")
    assert (source.name, source.digest, hub.bytes_sent(".safetensors")) == ("org/model", COMMIT, 0)
    lazies = pickle.loads(pickle.dumps(source)).tensors()
    assert all(lazy.shape == (64, 256) for lazy in lazies.values())
    assert hub.bytes_sent(".safetensors") < 1000
    assert torch.equal(lazies[KEY][...], weights()[KEY])
    assert {name for name, size in hub.sent if size > 1000} == {shard_name(1)}
    assert capfd.readouterr().err == ""


def test_named_chat_templates_are_fetched_from_any_place(hub, tmp_path, minio, monkeypatch):
    folder = save_sentencepiece(
        save(hub.root / "org/model", weights()), chat_template={"default": "a", "tool_use": "b"}
    )
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()

    def templates(model, **how):
        return load_tokenizer(open_source(model, **how)).transformers.chat_template

    expected = {"default": "a", "tool_use": "b"}
    assert templates(upload(folder, minio.url("named"), minio), storage_options=minio.storage_options) == expected
    assert templates(f"{hub.url}/org/model") == templates("org/model") == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_source("org/model", weights=False).has("additional_chat_templates/tool_use.jinja")


@pytest.mark.parametrize("outage", ["offline", "down", "failing"])
def test_a_cached_hub_model_needs_no_hub(hub, monkeypatch, outage):
    (save(hub.root / "org/model", weights()) / "README.md").write_text("never downloaded")
    online = open_source("org/model")
    online.tensors()[KEY][...]
    if outage == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif outage == "down":
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    else:
        hub.failures = 1000
    shutil.rmtree(hub.root)
    source = open_source("org/model")
    assert (source.digest, source.config().model_type) == (online.digest, "llama")
    assert torch.equal(source.tensors()[KEY][...], weights()[KEY])
    with pytest.raises(
        ModelError if outage == "offline" else StoreError, match=r"org/other is neither .* the Hub can't be reached"
    ):
        open_source("org/other")


@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_outage_is_retried_and_then_resumable(hub, status):
    save(hub.root / "org/model", weights())
    hub.failure_status = status
    source = open_source("org/model")  # This caches the config and no weights, as on a driver's node.
    for call in (lambda: open_source("org/model"), source.tensors):
        hub.failures = 1000
        with pytest.raises(StoreError, match=f"HTTP {status}") as raised:
            call()
        assert raised.value.exit_code == 75 and hub.failures <= 997
        hub.failures = 2
        call()
        assert hub.failures == 0


def test_a_failed_xet_download_is_retried_and_then_resumable(hub, monkeypatch):
    """No Xet server runs here: the plain download raises what a Xet download does."""
    save(hub.root / "org/model", weights())
    lazy = open_source("org/model").tensors()[KEY]
    download = file_download.http_get
    faults = [RuntimeError("Data processing error: CAS service error")] * 5

    def fail_first(*args, **kwargs):
        if faults:
            raise faults.pop()
        return download(*args, **kwargs)

    monkeypatch.setattr(file_download, "http_get", fail_first)
    with pytest.raises(StoreError, match=r"model\.safetensors of org/model .*CAS service") as raised:
        lazy[...]
    assert raised.value.exit_code == 75 and len(faults) == 2
    assert torch.equal(lazy[...], weights()[KEY]) and not faults


def test_hub_refusals_name_the_model(hub):
    save(hub.root / "gated/model", weights())
    (save(hub.root / "org/empty", weights()) / "model.safetensors").unlink()
    truncate(save(hub.root / "org/cut", weights()) / "model.safetensors", -1)
    with pytest.raises(ModelError, match="org/typo is neither a folder nor a model on the"):
        open_source("org/typo")
    with pytest.raises(ModelError, match=r"gated/model is a gated model.*HF_TOKEN"):
        open_source("gated/model")
    save(hub.root / "forbidden/model", weights())
    with pytest.raises(ModelError, match=r"forbidden/model was refused .*HF_TOKEN"):
        open_source("forbidden/model")
    with pytest.raises(ModelError, match="org/empty has no weights"):
        open_source("org/empty")
    with pytest.raises(ModelError, match="org/cut has no revision 'v2'"):
        open_source("org/cut", revision="v2")
    with pytest.raises(ModelError, match=r"model\.safetensors of org/cut is truncated"):
        open_source("org/cut").tensors()


@pytest.mark.parametrize("name", ["org/a--b", "a" * 300])
def test_a_name_that_the_hub_forbids_is_unknown(hub, name):
    with pytest.raises(ModelError, match="is neither a folder nor a model"):
        open_source(name)


def test_a_url_costs_only_the_bytes_asked_for_and_only_once(web):
    tensors = weights(rows=1500)  # two parts each
    folder = save(web.root / "model", tensors, per_shard=3)
    source = open_source(f"{web.url}/model/")
    assert source.digest == open_source(folder).digest
    assert web.bytes_sent() < tensors[KEY].nbytes / 50

    for index, cost in ((..., tensors[KEY].nbytes), (slice(10, 20), 10 * 1024), (..., 0)):
        web.sent.clear()
        assert torch.equal(pickle.loads(pickle.dumps(source)).tensors()[KEY][index], tensors[KEY][index])
        assert cost <= web.bytes_sent() < cost + 1000


def test_a_damaged_or_unwritable_cache_changes_nothing(web, cache, monkeypatch, caplog):
    save(web.root / "model", weights())
    lazy = open_source(f"{web.url}/model").tensors()[KEY]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: torch.equal(lazy[...], weights()[KEY]), range(8)))
    (part,) = cache.glob("*/[.0-9]*")
    part.write_bytes(bytes(part.stat().st_size))
    assert torch.equal(lazy[...], weights()[KEY])
    monkeypatch.setenv("RAYRESUME_CACHE", str(part))
    assert torch.equal(lazy[...], weights()[KEY])
    assert "not being cached" in caplog.text


def test_a_server_without_ranges_sends_each_file_once(web):
    web.ranges = False
    folder = save(web.root / "model", weights())
    source = open_source(f"{web.url}/model")
    assert source.digest == open_source(folder).digest
    assert torch.equal(source.tensors()[KEY][...], weights()[KEY])
    assert web.bytes_sent(".safetensors") == (folder / "model.safetensors").stat().st_size


def test_a_hiccup_is_retried_and_an_outage_is_resumable(web):
    save(web.root / "model", weights())
    lazies = open_source(f"{web.url}/model").tensors()
    web.failures = 2
    assert torch.equal(lazies[KEY][...], weights()[KEY])
    assert web.failures == 0
    web.failures = 3
    with pytest.raises(StoreError, match=r"model\.safetensors: HTTP 503"):
        lazies["layers.0.weight"][...]


def test_web_credentials_work_and_stay_hidden(web):
    save(web.root / "model", weights())
    web.query = "signature=hunter2"
    login = web.url.replace("://", "://me:hunter2@")
    source = open_source(f"{login}/model?{web.query}", storage_options={"key": "meant for S3"})
    assert source.name == f"{web.url}/model" and "hunter2" not in repr(source)
    assert torch.equal(source.tensors()[KEY][...], weights()[KEY])
    failures = {
        f"{login}/model?signature=hunter2-expired": (ModelError, "config.json: HTTP 403"),
        f"{login}/nothing?{web.query}": (ModelError, "There is no model at"),
        f"http://me:hunter2@127.0.0.1:{free_port()}/model": (StoreError, "Cannot connect"),
    }
    for url, (kind, message) in failures.items():
        with pytest.raises(kind, match=message) as raised:
            open_source(url)
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_token_in_place_of_a_login_stays_hidden(web):
    save(web.root / "model", weights())
    source = open_source(f"{web.url.replace('://', '://hunter2@')}/model")
    assert source.name == f"{web.url}/model" and "hunter2" not in repr(source)
    closed = f"http://hunter2@127.0.0.1:{free_port()}/model"
    with pytest.raises(StoreError, match="Cannot connect") as raised:
        open_source(closed)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_only_their_owner_can_read_cached_weights(web, cache):
    earlier = cache / ("0" * 32)
    foreign = cache / "notes"
    for folder in (earlier, foreign):
        folder.mkdir(parents=True)
        folder.chmod(0o755)
    save(web.root / "model", weights())
    open_source(f"{web.url}/model").tensors()[KEY][...]
    ours = [path for path in cache.rglob("*") if path != foreign and path.suffix != ".lock"]
    assert len(ours) >= 5  # three folders, the config and a tensor
    assert [path for path in ours if path.stat().st_mode & 0o077] == []
    assert foreign.stat().st_mode & 0o777 == 0o755


def test_s3_serves_a_fresh_node_and_never_stale_bytes(tmp_path, minio, cache):
    folder = save(tmp_path / "model", weights(), per_shard=2, vocab_size=77)
    url = upload(folder, minio.url("model"), minio)
    source = open_source(url, storage_options=minio.storage_options)
    assert source.digest == open_source(folder).digest and minio.secret not in repr(source)

    shutil.rmtree(cache)
    source = pickle.loads(pickle.dumps(source))
    assert source.config().vocab_size == 77
    assert torch.equal(source.tensors()[KEY][...], weights()[KEY])

    upload(save(folder, weights(seed=1), per_shard=2, vocab_size=78), url, minio)
    with pytest.raises(ModelError, match=f"{shard_name(1)} of {url} has changed"):
        source.tensors()[KEY][...]
    retrained = open_source(url, storage_options=minio.storage_options)
    assert retrained.config().vocab_size == 78
    assert torch.equal(retrained.tensors()[KEY][...], weights(seed=1)[KEY])


def test_s3_failures_are_named(tmp_path, minio):
    truncate(save(tmp_path / "model", weights(), per_shard=2) / shard_name(2), -1)
    url = upload(tmp_path / "model", minio.url("model"), minio)
    failures = [
        (url, {}, f"{shard_name(2)} of {url} is truncated"),
        (f"{url}/nothing", {}, "There is no model at"),
        ("s3://no-such-bucket/model", {}, "no-such-bucket/model: .*bucket does not exist"),
        (url, {"secret": "hunter2"}, "signature"),
        (url, {"endpoint_url": f"http://127.0.0.1:{free_port()}"}, "Could not connect"),
    ]
    for location, options, message in failures:
        with pytest.raises(StoreError if "endpoint_url" in options else ModelError, match=message) as raised:
            open_source(location, storage_options=minio.storage_options | options)
        assert "hunter2" not in str(raised.value) and minio.key not in str(raised.value)


def test_the_cache_keeps_to_its_limit_and_drops_what_was_used_longest_ago(web, cache, monkeypatch, tmp_path):
    def fetched(name):
        web.sent.clear()
        for tensor in sources[name].tensors().values():
            tensor[...]
        return sum(size for _, size in web.sent if size == 64 * 256 * 4) // (64 * 256 * 4)

    def hold_tensors(count):
        monkeypatch.setenv(weight_cache.LIMIT, str(count * 64 * 256 * 4 / 2**30))

    sources = {name: open_source(f"{web.url}/{save(web.root / name, weights(ord(name))).name}") for name in "abc"}
    mine = cache / "notes" / "0-1"
    mine.parent.mkdir(parents=True)
    mine.write_text("not the cache's")
    hold_tensors(12.9)
    assert [fetched(name) for name in "abacab"] == [6, 6, 0, 6, 0, 6]
    assert 0 < weight_cache.size() <= weight_cache.limit()

    assert "holds 768." in rayresume("clean", tmp_path / "runs", "--weights", "--dry-run").out
    assert "Freed 768." in rayresume("clean", tmp_path / "runs", "--weights").out and mine.exists()
    hold_tensors(4.5)
    assert [fetched(name) for name in "aa"] == [6, 2]  # a model that doesn't fit keeps what does
    monkeypatch.setenv(weight_cache.LIMIT, "5GB")
    assert "number of GiB" in rayresume("clean").err
