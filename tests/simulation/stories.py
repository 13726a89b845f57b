"""Helpers for telling one story in the simulation."""

import asyncio

from rayresume.aio import now
from rayresume.core.request import Request


def ask(world, prompts, **options):
    world.admissions = [world.processor.admit(n, Request(p, **options), {}, None, 1) for n, p in enumerate(prompts)]


def tell(world, story):
    return world.loop.run_until_complete(story())


async def until(condition, seconds=3000):
    deadline = now() + seconds
    while not (found := condition()):
        assert now() < deadline, f"waited {seconds} s in vain"
        await asyncio.sleep(0.01)
    return found
