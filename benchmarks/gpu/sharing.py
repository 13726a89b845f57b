"""Two stages, and two replicas, that share the card. Against one stage, they show what the pipeline costs."""

import os
import time
from unittest import mock

import rayresume
from benchmarks.gpu.bench import Bench, print_header, print_row

NOWHERE = "memory://runs"  # no stage can see it, so none records, and commits stay in the driver's memory
REPLICAS_WITHIN = 300  # seconds


def report(bench: Bench) -> None:
    workload = bench.size.workloads[0]
    speeds = {"One stage": bench.one_stage_speed(workload)}
    with bench.pipeline(share=0.5, stages=2) as pipe:
        bench.warm_up(pipe, [workload])
        speeds["Two stages"] = bench.speed(pipe, workload)
        dropped = pipe.stats().records_dropped
        with mock.patch.dict(os.environ, RAYRESUME_STORE=NOWHERE):
            speeds["Two stages, no journal"] = bench.speed(pipe, workload)
    with bench.pipeline(share=0.5, stages=1, replicas=2) as pipe:
        _wait_for_replicas(pipe)
        bench.warm_up(pipe, [workload])
        speeds["Two replicas"] = bench.speed(pipe, workload)
        done = [replica.requests_done for replica in pipe.stats().replicas]
        assert all(done), f"The replicas finished {done} requests."

    print_header(f"{workload.rows:,} rows of {workload}", "Tokens/s", "Against one stage")
    for layout, speed in speeds.items():
        print_row(layout, f"{speed:,.0f}", f"{speed / speeds['One stage']:.2f}")
    cost = 1 - speeds["Two stages"] / speeds["Two stages, no journal"]
    print(f"\nThe journal costs {cost:.1%}, and dropped {dropped:,} positions.")


def _wait_for_replicas(pipe: rayresume.Pipeline) -> None:
    """A pipeline is returned as soon as its first replica is up."""
    deadline = time.monotonic() + REPLICAS_WITHIN
    while any(replica.state != "running" for replica in pipe.stats().replicas):
        assert time.monotonic() < deadline, pipe.stats().replicas
        time.sleep(0.1)
