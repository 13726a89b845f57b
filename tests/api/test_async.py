"""`agenerate` and `astream`, on a real model with its stages in this process."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayresume import RayResumeError, open_run
from tests import in_process
from tests.gate import until
from tests.pipelines import stock_tokens

PROMPTS = [[n + 1, 7, 9] for n in range(40)]


@pytest.fixture
def pipe(llama):
    with in_process.pipeline(llama, max_batch_tokens=256) as pipe:
        yield pipe


def scheduler(pipe):
    return pipe._driver.fleet.replicas[0].engine.scheduler


def hold_until(pipe, count):
    """No step is answered before so many requests are in the engine. Returns the sizes of the steps."""
    last, sizes = pipe._driver.fleet.replicas[0].stages[-1].handle, []
    step, answer = last.step, last.answer

    async def held(ref):
        while max(sizes) < count // 2 and len(scheduler(pipe).running) + len(scheduler(pipe).waiting) < count:
            await asyncio.sleep(0.01)
        return await answer(ref)

    last.step = lambda sent, inputs: sizes.append(len(sent.pieces)) or step(sent, inputs)
    last.answer = lambda ref: asyncio.ensure_future(held(ref))
    return sizes


@pytest.mark.parametrize("callers", ["tasks", "threads"])
def test_many_callers_share_batches_and_get_transformers_tokens(pipe, llama, callers):
    async def streamed(prompt):
        return [token async for chunk in pipe.astream(prompt, max_new_tokens=8) for token in chunk.token_ids]

    async def whole(prompt):
        return (await pipe.agenerate(prompt, max_new_tokens=8))[0].token_ids

    async def main():  # a call that blocked the loop would keep the others from starting, and so never end
        return await asyncio.gather(*((whole, streamed)[n % 2](prompt) for n, prompt in enumerate(PROMPTS)))

    sizes = hold_until(pipe, len(PROMPTS))
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        blocking = lambda prompt: pipe.generate(prompt, max_new_tokens=8)[0].token_ids  # noqa: E731
        tokens = asyncio.run(main()) if callers == "tasks" else list(threads.map(blocking, PROMPTS))
    assert tokens[:4] == stock_tokens(llama, PROMPTS[:4], max_new_tokens=8) and max(sizes) >= len(PROMPTS) // 2


def test_cancelling_stops_the_requests_and_leaves_a_named_run_resumable(pipe, tmp_path, default_store):
    before = set(default_store.rglob("run.json"))

    async def main():
        tasks = [
            asyncio.create_task(pipe.agenerate(PROMPTS[0], where, max_new_tokens=99)) for where in (None, tmp_path)
        ]
        # Once the first is held, the engine starts no other.
        await asyncio.to_thread(until, lambda: len(scheduler(pipe).running) + len(scheduler(pipe).waiting) == 2)
        for task in tasks:
            task.cancel()
        assert all(
            isinstance(each, asyncio.CancelledError) for each in await asyncio.gather(*tasks, return_exceptions=True)
        )

    in_process.holding(pipe, at=20)
    asyncio.run(main())
    assert not (scheduler(pipe).running or scheduler(pipe).waiting)
    assert set(default_store.rglob("run.json")) == before
    assert open_run(tmp_path).status()["state"] == "interrupted"
    until(lambda: "rayresume-call" not in [thread.name for thread in threading.enumerate()])


def test_closing_a_stream_stops_it_and_errors_reach_the_caller(pipe):
    async def main():
        async with contextlib.aclosing(pipe.astream(PROMPTS[0], max_new_tokens=99)) as stream:
            await anext(stream)
        assert not scheduler(pipe).running
        with pytest.raises(RayResumeError, match="top_p"):
            await pipe.agenerate("Hi", top_p=2)
        with pytest.raises(RayResumeError, match='"not"'):
            await anext(pipe.astream("Hi", json_schema={"not": {}}))

    in_process.holding(pipe, at=20)
    asyncio.run(main())
