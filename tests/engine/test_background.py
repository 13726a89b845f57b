import asyncio
import contextlib
import threading

from rayresume.driver.background import HELPERS, Background


def test_calls_in_turn_keep_to_a_few_threads_and_a_backlog_is_worked_off():
    async def in_turn():
        threads = set()
        for _ in range(HELPERS):
            threads.add(await asyncio.to_thread(threading.get_ident))
            await asyncio.sleep(0.002)
        return threads

    async def at_once():
        barrier = threading.Barrier(HELPERS)
        return await asyncio.gather(*(asyncio.to_thread(barrier.wait, 60) for _ in range(3 * HELPERS)))

    with contextlib.closing(Background()) as background:
        assert len(background.wait(in_turn())) < HELPERS / 2
        assert sorted(background.wait(at_once())) == sorted([*range(HELPERS)] * 3)
