"""A run's status for a terminal."""

import time

from rayresume.core.request import Json
from rayresume.entrypoints.report.words import duration, failure_lines, one_line, size, span, table

RECENT = 5  # recoveries shown


def status_text(status: Json) -> str:
    is_fleet = len(status["replicas"]) > 1 or any(one.get("replica") for one in status["recoveries"])
    layout = _replicas(status["replicas"]) if is_fleet else _stages(status["stages"])
    recoveries = [_recovery(one, is_fleet) for one in status["recoveries"][-RECENT:]]
    blocks = [_summary(status), failure_lines(status["failures"]), layout, recoveries]
    return "\n\n".join("\n".join(map(one_line, block)) for block in blocks if block)


def _summary(status: Json) -> list[str]:
    requests, owner, speed, eta = (status[name] for name in ("requests", "owner", "tokens_per_second", "eta_seconds"))
    done, total = requests["done"], requests["total"]
    stopped = status["state"] in ("interrupted", "failed")
    lines = {
        "state": status["state"] + (" (the same command resumes it)" if stopped else ""),
        "error": status["error"] if stopped else None,
        "waiting for": status["waiting_for"],
        "model": status["model"],
        "requests": f"{done:,} of {total:,} ({100 * done // max(1, total)}%), {requests['failed']:,} failed",
        "tokens": f"{status['tokens_committed']:,}" + (f", at {speed:,.0f} tokens/s" if speed else ""),
        "cached": status["tokens_cached"] and f"{status['tokens_cached']:,} prompt tokens",
        "not recorded": status["records_dropped"] and f"{status['records_dropped']:,} positions",
        "ETA": None if eta is None else duration(eta),
        "owner": owner and f"process {owner['pid']} on {owner['host']}, last heard {_ago(status['updated'])}",
        "recoveries": str(len(status["recoveries"])),
    }
    return table([(name, value) for name, value in lines.items() if value])


def _stages(stages: list[Json]) -> list[str]:
    rows: list[tuple[object, ...]] = [("stage", "layers", "weights", "computed", "replayed", "workers")]
    for index, stage in enumerate(stages):
        workers = stage["workers"]
        weights = size(sum(worker["weight_bytes"] for worker in workers)) if workers else "-"
        where = ", ".join(f"pid {worker['pid']} on node {worker['node'][:8]}" for worker in workers) or "none"
        counts = f"{stage['tokens_computed']:,}", f"{stage['tokens_replayed']:,}"
        rows.append((index, span(stage["layers"]), weights, *counts, where))
    return table(rows) if stages else []


def _replicas(replicas: list[Json]) -> list[str]:
    rows: list[tuple[object, ...]] = [("replica", "state", "stages up", "requests done", "nodes")]
    for index, replica in enumerate(replicas):
        up = [stage["workers"][0] for stage in replica["stages"] if stage["workers"]]
        nodes = ", ".join(dict.fromkeys(worker["node"][:8] for worker in up)) or "none"
        rows.append(
            (index, replica["state"], f"{len(up)} of {len(replica['stages'])}", f"{replica['requests_done']:,}", nodes)
        )
    return table(rows)


def _recovery(one: Json, is_fleet: bool) -> str:
    what = "the engine" if one["stage"] is None else f"stage {one['stage']}"
    what += f" of replica {one.get('replica', 0)}" * is_fleet
    then = f"replaced in {duration(one['seconds'])}, replaying {one['replayed']:,} positions"
    then = f"{one['moved']:,} requests moved" if one.get("moved") else then
    return f"{_ago(one['time'])}: {what} was lost ({one_line(one['cause'])}) and {then}"


def _ago(moment: float) -> str:
    return f"{duration(round(time.time() - moment))} ago"
