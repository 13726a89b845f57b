"""The stand-in engine of `benchmarks.routing` keeps up with the protocol."""

import asyncio

from benchmarks import emitter
from rayresume.engine.protocol import Assign


def test_it_reports_a_request_from_its_start_to_its_end(monkeypatch):
    monkeypatch.setattr(emitter, "TOKENS_A_SECOND", 10**6)
    engine = emitter.Emitter()
    asyncio.run(engine.send([Assign._make([7, *[None] * (len(Assign._fields) - 1)])]))
    report = asyncio.run(engine.poll())
    assert (report.started, [ending.assignment for ending in report.ended]) == ([(7, 0)], [7])
