"""The load steps up tenfold and down again, while the service chooses its executors."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks.matching.rig import Rig, Workload, spark_with_executors
from spark_connector import Scale

_STEP = 10
_TICK = 0.1
# The high rate would keep one executor busy for this share of the time.
_HIGH_LOAD = 0.9
_EXECUTORS = 2
_SAMPLE = 30_000


class Steps(NamedTuple):
    max_delay: float | None
    rates: list[tuple[float, float]]
    """From which second on how many events a second were published."""
    batches: list[dict[str, Any]]

    def changes(self) -> list[tuple[float, int]]:
        """When a batch first had another number of executors, and that number."""
        pairs = zip(self.batches, self.batches[1:], strict=False)
        return [(b["at"], b["executors"]) for a, b in pairs if a["executors"] != b["executors"]]


def measure_steps(
    workload: Workload, max_delay: float | None, seconds: float, say: Callable[[str], None]
) -> Steps:
    scale = Scale(1, _EXECUTORS, max_delay)
    with (
        spark_with_executors(_EXECUTORS) as spark,
        contextlib.closing(Rig(spark, workload, scale=scale)) as rig,
    ):
        say("waiting for the service to let its idle executor go")
        while not rig.batches or rig.batches[-1]["executors"] > 1:
            rig.time(0, 10)
            time.sleep(1)
        work = statistics.median(rig.time(0, _SAMPLE)["work"] for _ in range(5))
        high = _HIGH_LOAD * _SAMPLE / work
        time.sleep(10)
        began, seen, sent, due = time.monotonic(), len(rig.batches), 0, 0.0
        rates = []
        for rate, length in [(high / _STEP, seconds / 2), (high, seconds), (high / _STEP, seconds)]:
            say(f"{rate:,.0f} events a second for {length:.0f} s")
            start, before = time.monotonic(), due
            rates.append((start - began, rate))
            while (elapsed := time.monotonic() - start) < length:
                due = before + rate * elapsed
                if count := math.floor(due) - sent:
                    rig.publish(sent, count)
                    sent += count
                time.sleep(_TICK)
        rates.append((time.monotonic() - began, rates[-1][1]))
        rig.query.processAllAvailable()
        batches = [each | {"at": each["at"] - began} for each in rig.batches[seen:]]
    return Steps(max_delay, rates, batches)


def draw(runs: list[Steps], path: Path) -> None:
    figure = Figure((11, 7.5), layout="constrained")
    figure.suptitle("serve_matches through a tenfold step in load", fontweight="bold")
    columns = figure.subplots(4, len(runs), sharex="col", sharey="row", squeeze=False).T
    for run, (rate, load, executors, delay) in zip(runs, columns, strict=True):
        at = [each["at"] for each in run.batches]
        rate.set_title(f"max_delay={run.max_delay:g}" if run.max_delay else "Load within a band")
        rate.step(*zip(*run.rates, strict=True), where="post", color="#000000")
        load.plot(at, [100 * each["load"] for each in run.batches], color="#0072B2")
        executors.step(at, [each["executors"] for each in run.batches], color="#009E73")
        executors.set_yticks(range(_EXECUTORS + 1))
        delay.plot(at, [each["delay"] for each in run.batches], color="#D55E00")
        delay.set_xlabel("Seconds")
        if run.max_delay:
            delay.axhline(run.max_delay, color="#999999", linestyle="--")
        else:
            load.axhspan(30, 70, color="#999999", alpha=0.2)
    labels = ["Events a second", "Load, %", "Executors", "Delay, s"]
    for axes, label in zip(columns[0], labels, strict=True):
        axes.set(ylabel=label, ylim=0)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
