"""What becomes of a failure: the replica asks Serve for a restart, and the command decides whether to wait for it."""

import asyncio
import logging
import pickle
from unittest import mock

import pytest

from rayresume.entrypoints.server import deployment, launch
from rayresume.entrypoints.server.config import configure
from rayresume.entrypoints.server.deployment import ReplicaStatus, ServerReplica
from rayresume.errors import RayResumeError

FAILED = RayResumeError("The store is gone.")
LOADING, READY = ReplicaStatus(False, None, None, False, []), ReplicaStatus(True, "run", None, False, [])


def test_a_replica_that_fails_says_why_and_is_unhealthy(tmp_path, monkeypatch):
    monkeypatch.setattr(deployment, "UNHEALTHY_DELAY", 0)
    monkeypatch.setattr(deployment, "ray_private", mock.Mock())
    monkeypatch.setattr(deployment, "log", logging.getLogger("replica"))

    async def fail():
        replica = ServerReplica.__new__(type("Served", (ServerReplica,), {"__del__": lambda _: None}))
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
    assert said == announced
