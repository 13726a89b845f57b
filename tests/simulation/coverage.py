"""Counts what happens inside the product, so that a test can tell that the stories reach it."""

import contextlib
from unittest import mock

from rayresume.core import topology
from rayresume.core.kv_cache.block_pool import BlockPool
from rayresume.engine.fleet.balancing import BalancingRouter
from rayresume.engine.server import EngineServer


@contextlib.contextmanager
def counting(fired):
    take, regroup, stage_count = BlockPool._take, topology.regroup, topology.stage_count
    rebalance, assign = BalancingRouter.rebalance, EngineServer._assign

    def counted_take(pool):
        idle, block = len(pool._idle), take(pool)
        fired["eviction"] += len(pool._idle) < idle
        return block

    def counted_regroup(holdings, parts, most):
        for pipeline in (pipelines := regroup(holdings, parts, most)):
            fired["regroup"] += len({holdings[index].replica for index in pipeline} - {None}) > 1
        return pipelines

    def counted_stage_count(held, counts, current, overdue):
        count = stage_count(held, counts, current, overdue)
        fired["re-split"] += count < current
        fired["spread out"] += count > current
        return count

    def counted_rebalance(router):
        for replica, requests in rebalance(router):
            fired["rebalanced"] += 1
            yield replica, requests

    def counted_assign(server, given):
        fired["moved with records"] += bool(given.records)
        assign(server, given)

    with (
        mock.patch.object(BlockPool, "_take", counted_take),
        mock.patch.multiple(topology, regroup=counted_regroup, stage_count=counted_stage_count),
        mock.patch.object(BalancingRouter, "rebalance", counted_rebalance),
        mock.patch.object(EngineServer, "_assign", counted_assign),
    ):
        yield
