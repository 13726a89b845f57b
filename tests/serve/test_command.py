"""What `rayresume serve` and a Serve config refuse before anything starts."""

import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

from rayresume.errors import RayResumeError
from rayresume.serve import deployment, launch
from rayresume.serve.config import configure, options_of
from tests.commands import rayresume


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch):
    monkeypatch.delenv("RAYRESUME_API_KEY", raising=False)
    with mock.patch.dict("os.environ"), mock.patch.object(launch, "connection") as connection:
        connection.acquire.side_effect = RayResumeError("Ray would start here.")
        yield


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--max-sequences", "0"], "max_sequences"),
        (["--name", "a/b"], "name"),
        (["--api-key", ""], "api_key"),
        (["--top-p", "2"], "top_p"),
        (["--setting", "stagse=2"], "stages"),
    ],
)
def test_a_bad_flag(llama, flags, named):
    outcome = rayresume("serve", "--model", llama, *flags)
    assert outcome.code == 2
    assert named in outcome.err


def test_a_port_in_use_even_by_another_serve(llama):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        outcome = rayresume("serve", "--model", llama, "--port", taken.getsockname()[1])
    assert outcome.code == 2
    assert "in use" in outcome.err


def test_without_the_extra(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.serve", None)
    outcome = rayresume("serve", "--model", llama)
    assert outcome.code == 2
    assert "ray[serve]" in outcome.err


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ([], False),
        (["--host", "0.0.0.0"], True),
        (["--host", "0.0.0.0", "--api-key", "k"], False),
        (["--host", "0.0.0.0", "--allow-no-key"], False),
    ],
)
def test_a_public_host_without_a_key_is_refused(llama, monkeypatch, flags, refused):
    monkeypatch.setattr(launch, "_check_free", lambda *_: None)  # Nothing listens, and Ray never starts.
    outcome = rayresume("serve", "--model", llama, *flags)
    assert ("no API key" in outcome.err and outcome.code == 2) == refused
    assert ("Ray would start here" in outcome.err) != refused


@pytest.mark.parametrize(("host", "refused"), [("127.0.0.1", False), ("0.0.0.0", True)])
def test_a_serve_that_already_runs_on_a_public_host_is_refused_too(llama, host, refused):
    running = mock.Mock()
    running.run.side_effect = RayResumeError("It would deploy here.")
    stand_ins = {"serve": running, "connection": mock.Mock(), "_check_free": mock.Mock(), "serve_host": lambda: host}
    with mock.patch.multiple(launch, **stand_ins):
        outcome = rayresume("serve", "--model", llama)
    assert ("no API key" in outcome.err) == refused
    assert running.run.called == running.delete.called != refused  # A refusal leaves another server's app alone.


@pytest.mark.parametrize("url", ["https://host/org/model?sig=SE/CRET", "https://SECRET@host/model/", "s3://b/model"])
def test_a_model_s_name_holds_no_credentials(url):
    config = configure(model=url, run_dir="ftp://me:SECRET@host/run")
    assert config.names == ["model"] and "CRET" not in repr(config)


def test_names():
    config = configure(model="org/model/", settings={"adapters": {"pirate": "org/lora"}})
    assert config.names == ["model", "pirate"]
    assert [options_of(config, name) for name in config.names] == [{}, {"adapter": "pirate"}]
    with pytest.raises(RayResumeError, match="not served"):
        options_of(config, "org/lora")


def test_the_serve_config_builds():
    config = ServeDeploySchema(**yaml.safe_load(Path(__file__).parents[2].joinpath("cluster/serve.yaml").read_text()))
    (app,) = config.applications
    assert app.import_path == "rayresume.serve.deployment:build"
    assert app.args["require_api_key"]
    assert isinstance(deployment.build(app.args), serve.Application)
