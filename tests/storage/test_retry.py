"""The retry loop does the same for async callers and blocking ones. Both run on a fake clock here."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from rayresume.errors import StoreError, StoreRefusedError
from rayresume.storage import retry
from rayresume.storage.retry import Retrier


@pytest.fixture
def pauses():
    return []


@pytest.fixture(params=["async", "blocking"])
def run(request, monkeypatch, pauses):
    if request.param == "blocking":
        monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append))
        return Retrier.blocking

    async def on_the_loop(retrier, *call):
        with (
            mock.patch.object(asyncio.get_running_loop(), "time", lambda: sum(pauses)),
            mock.patch.object(asyncio, "sleep", side_effect=pauses.append),
        ):
            return await retrier(*call)

    return lambda *arguments: asyncio.run(on_the_loop(*arguments))


def test_an_outage_is_waited_out(run, pauses, caplog):
    call = mock.Mock(side_effect=[*[StoreError("down")] * 7, "answer"])
    retrier = Retrier(60)
    assert run(retrier, call, "key") == "answer" and call.call_args_list == [mock.call("key")] * 8
    assert pauses == [0.1, 0.2, 0.4, 0.8, 1.6, 2, 2]
    assert retrier.trouble is None and len(caplog.records) == 1


@pytest.mark.parametrize(("seconds", "min_attempts", "attempts"), [(1, 1, 4), (0, 1, 1), (0, 3, 3)])
def test_giving_up_is_resumable(run, seconds, min_attempts, attempts):
    call = mock.Mock(side_effect=StoreError("down"))
    with pytest.raises(StoreError, match=r"Gave up.*down") as raised:
        run(Retrier(seconds, min_attempts=min_attempts), call)
    assert (call.call_count, raised.value.exit_code) == (attempts, 75)


@pytest.mark.parametrize("error", [StoreRefusedError, KeyError])
def test_a_refusal_or_a_bug_is_not_retried(run, error):
    call = mock.Mock(side_effect=error)
    with pytest.raises(error):
        run(Retrier(60, min_attempts=3), call)
    assert call.call_count == 1
