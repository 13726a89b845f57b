import os
import signal

import pytest
from hypothesis import settings

from tests.minio import Minio, find_minio

# Nothing that a test starts may leave loopback.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "MINIO_UPDATE": "off",
    "NO_GCE_CHECK": "true",  # On a Google machine, even an anonymous gcsfs would ask the metadata server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}

# Tiny models gain nothing from threads, and torch's would wait for each other whenever the cores are busy.
os.environ["OMP_NUM_THREADS"] = "1"

# A shell ignores SIGINT in what it runs in the background, and so would the drivers that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """With `-m gpu`, don't even import the other tests: a bare GPU machine has no Ray."""
    if config.option.markexpr == "gpu" and collection_path.name == "structured":  # its conftest.py needs Ray
        return True
    is_test = collection_path.name.startswith("test_") and collection_path.parent.name != "gpu"
    return (config.option.markexpr == "gpu" and is_test and "mark.gpu" not in collection_path.read_text()) or None


@pytest.fixture(scope="session")
def minio():
    """One S3 server for all tests. Whoever stops or freezes it brings it back."""
    if find_minio() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no minio in .tools/bin or on PATH")
    with Minio() as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def shared_store(tmp_path_factory):
    """Where unnamed runs and cached weights go, in place of the user's cache."""
    os.environ["RAYRESUME_STORE"] = str(tmp_path_factory.mktemp("runs"))
    os.environ["RAYRESUME_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture
def default_store(tmp_path_factory, monkeypatch):
    """The same for one test, which then sees no run that another has left."""
    folder = tmp_path_factory.mktemp("runs")
    monkeypatch.setenv("RAYRESUME_STORE", str(folder))
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama with a byte tokenizer and a chat template. It has no EOS."""
    from tests.tiny import talking_model

    return talking_model(tmp_path_factory.mktemp("llama"), eos_token_id=None)


@pytest.fixture
def steady_depth(monkeypatch):
    """No trials, whose outcome depends on the clock."""
    monkeypatch.setattr("rayresume.worker.spec_decode.backoff.DraftDepth._advance", lambda *_: None)
