"""Helpers for telling one story in the simulation."""

import asyncio

from rayresume.aio import now
from rayresume.core.request import Request


def ask(world, prompts, **options):
    """Make these prompts the world's workload."""
    requests = [Request(prompt, **options) for prompt in prompts]
    world.admissions = [world.processor.admit(number, request, {}, None, 1) for number, request in enumerate(requests)]


def tell(world, story):
    return world.loop.run_until_complete(story())


async def until(condition, seconds=3000):
    """Wait until `condition` returns something true, and return that."""
    deadline = now() + seconds
    while True:
        value = condition()
        if value:
            return value
        assert now() < deadline, f"waited {seconds} s in vain"
        await asyncio.sleep(0.01)
