"""Lays a run's history out on one axis, in percent of its width.

The axis counts the time that drivers were at work. The pause between two takes a fixed width, however long it was.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from rayresume.core.request import Json
from rayresume.entrypoints.report.words import duration, one_line, span

PAUSE, ALL_PAUSES = 7.0, 28.0  # percent of the axis
BARS = 120  # of throughput, at most
TIME_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 43200, 86400, 604800)


class Box(NamedTuple):
    left: float
    width: float
    kind: str = ""
    label: str = ""
    title: str = ""
    height: float = 100


@dataclass
class Timeline:
    lanes: list[list[Box]] = field(default_factory=list)  # one for each stage, or in a fleet for each replica
    is_fleet: bool = False
    pauses: list[Box] = field(default_factory=list)
    bars: list[Box] = field(default_factory=list)
    ticks: list[Box] = field(default_factory=list)
    top_speed: float = 0  # tokens/s at a bar's full height
    seconds: float = 0
    faults: list[Json] = field(default_factory=list)  # the recoveries, each with its place `at` on the axis


class _Axis:
    def __init__(self, drivers: list[Json]) -> None:
        self._drivers, self.starts = drivers, [0.0]  # the seconds worked before each driver
        for driver in drivers:
            self.starts.append(self.starts[-1] + max(0.001, driver["ended"] - driver["began"]))
        self.seconds = self.starts.pop()
        self.pause = min(PAUSE, ALL_PAUSES / len(drivers))
        self.scale = (100 - self.pause * (len(drivers) - 1)) / self.seconds

    def worked(self, index: int, moment: float) -> float:
        driver = self._drivers[index]
        return self.starts[index] + max(0, min(moment, driver["ended"]) - driver["began"])

    def box(self, index: int, first: float, last: float, kind: str, label: str = "", title: str = "") -> Box:
        left, right = (self.worked(index, moment) * self.scale + index * self.pause for moment in (first, last))
        return Box(left, right - left, kind, label, title)

    def ticks(self) -> list[Box]:
        step = next((step for step in TIME_STEPS if self.seconds / step < 8), TIME_STEPS[-1])
        return [
            Box(
                seconds * self.scale + (bisect_right(self.starts, seconds) - 1) * self.pause, 0, label=duration(seconds)
            )
            for seconds in range(0, math.ceil(self.seconds), step)
        ]


def lay_out(status: Json) -> Timeline:
    """`status` is status.json."""
    drivers, recoveries = status.get("drivers", []), status.get("recoveries", [])
    if not drivers:
        return Timeline()
    axis = _Axis(drivers)
    is_fleet = any(driver.get("replicas", 1) > 1 for driver in drivers)
    labels = [_labels(driver, is_fleet) for driver in drivers]
    lanes: list[list[Box]] = [[] for _ in range(max(map(len, labels)))]
    timeline, speeds = Timeline(lanes, is_fleet, ticks=axis.ticks(), seconds=axis.seconds), []
    for index, driver in enumerate(drivers):
        began, ended = driver["began"], driver["ended"]
        samples = [sample for sample in status.get("samples", []) if began - 0.1 <= sample[0] <= ended + 0.1]
        working = next((before[0] for before, after in pairwise(samples) if after[1] > before[1]), ended)
        for lane, label in zip(lanes, labels[index], strict=False):
            lane.append(axis.box(index, began, working, "starting", label, "Starting, and catching up"))
            lane.append(axis.box(index, working, ended, "working", title=label))
        for one in (one for one in recoveries if began <= one["time"] <= ended):
            one = {"replica": 0, "moved": 0} | one
            label = f"moved {one['moved']:,}" if one["moved"] else f"replayed {one['replayed']:,}"
            then = f"{one['replayed']:,} positions replayed in {duration(one['seconds'])}"
            title = f"{one_line(one['cause'])}: " + (f"{one['moved']:,} requests moved" if one["moved"] else then)
            lane = lanes[min(one["replica"] if is_fleet else one["stage"] or 0, len(lanes) - 1)]  # it may have re-split
            lane.append(axis.box(index, one["time"], one["time"] + one["seconds"], "fault", label, title))
            timeline.faults.append(one | {"at": axis.worked(index, one["time"])})
        for (first, before), (last, after) in pairwise(_thinned(samples, axis.seconds / BARS)):
            speed = max(0, after - before) / max(0.1, last - first)
            speeds.append((axis.box(index, first, last, "bar", title=f"{speed:,.0f} tokens/s"), speed))
        if index:
            away = duration(round(began - drivers[index - 1]["ended"]))
            left = axis.box(index, began, began, "").left - axis.pause
            timeline.pauses.append(Box(left, axis.pause, "pause", away, f"No driver for {away}"))
    timeline.top_speed = _round_up(max((speed for _, speed in speeds), default=0))
    timeline.bars = [box._replace(height=100 * speed / timeline.top_speed) for box, speed in speeds if speed]
    return timeline


def _labels(driver: Json, is_fleet: bool) -> list[str]:
    """Of the lanes that a driver had."""
    if is_fleet:
        return [""] * driver.get("replicas", 1)
    return [f"layers {span(layers)}" for layers in driver["layers"]]


def _thinned(samples: list[list[float]], seconds: float) -> list[list[float]]:
    """Heartbeats and commits each come once a second, so a shorter step shows their beating and not the speed."""
    kept = samples[:1]
    for sample in samples[1:-1]:
        if min(sample[0] - kept[-1][0], samples[-1][0] - sample[0]) >= max(1.9, seconds):
            kept.append(sample)
    return kept + samples[1:][-1:]


def _round_up(value: float) -> float:
    unit = 10 ** math.floor(math.log10(max(value, 2)))
    return next(unit * factor for factor in (1, 2, 3, 4, 6, 8, 10) if unit * factor >= max(value, 2))
