"""What must be true of a run's figures on any machine, and is not if a unit or a term is wrong."""

import os
import time

import pytest

from rbmq._bench.runs import run_interleaved

CORES = os.cpu_count()
# No exchange between processes is quicker than this, and no call in Python.
QUICKEST_HOP, QUICKEST_CALL = 1e-6, 1e-9
SECONDS_IN = {"_us": 1e-6, "_ms": 1e-3, "_ms_without": 1e-3, "_us_per_chunk": 1e-6}
RANKED = ("round_trip_p", "latency_p")
SHARES = {
    "share_of_without": ("messages_per_second", "messages_per_second_without"),
    "share_of_delay": ("delay_ms", "delay_ms_without"),
    "times_small": ("large_microseconds", "small_microseconds"),
    "share_of_plain": ("megabytes_per_second", "plain_megabytes_per_second"),
}


def checked_runs(systems, cells, seconds):
    """Runs each cell once on each system that it suits, and checks the figures of each run."""
    starts = []
    runs = run_interleaved(systems, cells, 1, seconds, lambda _: starts.append(time.monotonic()))
    sizes = {cell.name: getattr(cell, "size", None) for cell in cells}
    for run, start, end in zip(runs, starts, [*starts[1:], time.monotonic()], strict=True):
        check_figures(run.figures, end - start, sizes[run.cell])
    return runs


def check_figures(figures, took, size=None):
    """`took` is the seconds of the whole run, which holds every span that the cell timed."""
    assert figures
    for name, value in figures.items():
        for ending, unit in SECONDS_IN.items():
            if name.endswith(ending):
                assert QUICKEST_HOP <= value * unit <= took, name
        if name.startswith("messages_per_second"):
            assert 1 / took <= value <= 1 / QUICKEST_CALL, name
        if name.endswith("cpu_seconds_per_million"):
            assert QUICKEST_CALL / 100 <= value / 1e6 <= CORES * took, name
        if name.endswith("cpu_percent"):
            assert 0 <= value <= 100 * CORES, name
    percentiles = [value for name, value in figures.items() if name.startswith(RANKED)]
    assert percentiles == sorted(percentiles)
    for name, (part, whole) in SHARES.items():
        if name in figures:
            assert figures[name] == pytest.approx(figures[part] / figures[whole]), name
    if {"messages_per_second", "megabytes_per_second"} <= figures.keys():
        rate = figures["messages_per_second"]
        assert figures["megabytes_per_second"] == pytest.approx(rate * size / 1e6)
