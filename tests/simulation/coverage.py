"""Counts what happens inside the product, so that a test can tell that the stories reach it."""

import contextlib
from unittest import mock

from rayresume.core import topology
from rayresume.core.kv_cache.block_pool import BlockPool
from rayresume.engine.fleet.balancing import BalancingRouter
from rayresume.engine.server import EngineServer


@contextlib.contextmanager
def counting(fired):
    take = BlockPool._take
    regroup = topology.regroup
    stage_count = topology.stage_count
    rebalance = BalancingRouter.rebalance
    assign = EngineServer._assign

    def counted_take(pool):
        idle_before = len(pool._idle)
        block = take(pool)
        if len(pool._idle) < idle_before:
            fired["eviction"] += 1
        return block

    def counted_regroup(holdings, parts, most):
        pipelines = regroup(holdings, parts, most)
        for pipeline in pipelines:
            former_replicas = {holdings[index].replica for index in pipeline} - {None}
            if len(former_replicas) > 1:
                fired["regroup"] += 1
        return pipelines

    def counted_stage_count(held, counts, current, overdue):
        count = stage_count(held, counts, current, overdue)
        if count < current:
            fired["re-split"] += 1
        elif count > current:
            fired["spread out"] += 1
        return count

    def counted_rebalance(router):
        for replica, requests in rebalance(router):
            fired["rebalanced"] += 1
            yield replica, requests

    def counted_assign(server, command):
        if command.records:
            fired["moved with records"] += 1
        assign(server, command)

    with (
        mock.patch.object(BlockPool, "_take", counted_take),
        mock.patch.multiple(topology, regroup=counted_regroup, stage_count=counted_stage_count),
        mock.patch.object(BalancingRouter, "rebalance", counted_rebalance),
        mock.patch.object(EngineServer, "_assign", counted_assign),
    ):
        yield
