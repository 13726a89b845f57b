"""What becomes of a failure: the replica asks Serve for a restart, and the command decides whether to wait for it."""

import asyncio
import logging
import pickle
from unittest import mock

import pytest

from rayresume.errors import RayResumeError
from rayresume.serve import deployment, launch
from rayresume.serve.config import configure
from rayresume.serve.deployment import ReplicaStatus, ServerReplica

FAILED = RayResumeError("The store is gone.")
LOADING, READY = ReplicaStatus(False, None, None, False, []), ReplicaStatus(True, "run", None, False, [])


@pytest.fixture
def replica(monkeypatch):
    """Outside Serve, and not yet initialized."""
    monkeypatch.setattr(deployment, "UNHEALTHY_DELAY", 0)
    monkeypatch.setattr(deployment, "ray_private", mock.Mock())
    monkeypatch.setattr(deployment.ray_private, "serve_host", lambda: "127.0.0.1")
    monkeypatch.setattr(deployment, "log", logging.getLogger("replica"))
    return ServerReplica.__new__(type("Served", (ServerReplica,), {"__del__": lambda _: None}))


def test_a_replica_that_fails_says_why_and_is_unhealthy(tmp_path, replica):
    async def fail():
        await replica.__init__(configure(model=str(tmp_path)))
        await replica.check_health()
        await replica.stop()
        await asyncio.sleep(0.01)
        with pytest.raises(RuntimeError, match=r"config\.json"):
            await replica.check_health()
        return pickle.loads(pickle.dumps(await replica.status()))

    status = asyncio.run(fail())
    assert (status.ready, status.taken_over, status.error.exit_code) == (False, False, 2)


@pytest.mark.parametrize(
    ("statuses", "ending", "announced"),
    [
        ([LOADING, LOADING._replace(error=FAILED)], RayResumeError, []),
        ([READY, LOADING._replace(error=FAILED), None, LOADING, READY], KeyboardInterrupt, ["run"]),
        ([READY, LOADING._replace(error=FAILED, taken_over=True)], RayResumeError, ["run"]),
    ],
)
def test_the_command_outlives_failures_once_it_has_served(statuses, ending, announced):
    said, ask = [], mock.Mock(side_effect=[*statuses, KeyboardInterrupt])
    with mock.patch.multiple(launch, time=mock.Mock(), _call_replica=ask), pytest.raises(ending):
        launch._watch(mock.Mock(), said.append)
    assert [status.url for status in said] == announced


@pytest.mark.parametrize(
    ("head_key", "required", "outcome"),
    [("sesame", True, 401), ("sesame", False, 401), (None, False, 200), (None, True, None)],
)
def test_a_serve_config_built_on_a_node_without_the_key(tmp_path, monkeypatch, replica, head_key, required, outcome):
    monkeypatch.delenv("RAYRESUME_API_KEY", raising=False)
    with mock.patch.object(deployment, "serve") as serve:
        deployment.build({"model": str(tmp_path), "require_api_key": required})
    arguments = pickle.loads(pickle.dumps(serve.deployment().bind.call_args.args))
    if head_key:
        monkeypatch.setenv("RAYRESUME_API_KEY", head_key)

    async def status_without_a_key():
        await replica.__init__(*arguments)
        await replica.stop()
        scope, send = {"type": "http", "method": "GET", "path": "/v1/models", "headers": []}, mock.AsyncMock()
        (messages := asyncio.Queue()).put_nowait({"type": "http.request"})
        await replica.__serve_build_asgi_app__()(scope, messages.get, send)
        return send.call_args_list[0].args[0]["status"]

    if outcome is None:
        with pytest.raises(RayResumeError, match="on the head node"):
            asyncio.run(status_without_a_key())
    else:
        assert asyncio.run(status_without_a_key()) == outcome


def test_a_replica_with_no_key_refuses_a_public_proxy(tmp_path, monkeypatch, replica):
    monkeypatch.delenv("RAYRESUME_API_KEY", raising=False)
    monkeypatch.setattr(deployment.ray_private, "serve_host", lambda: "0.0.0.0")
    with pytest.raises(RayResumeError, match="allow_no_key"):
        asyncio.run(replica.__init__(configure(model=str(tmp_path)), from_serve_config=True))
