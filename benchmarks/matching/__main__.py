"""Measure serve_matches: a batch beside match, its two placements, and how it scales."""

import argparse
import functools
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.filters import show
from benchmarks.matching import cost, rig, steps

PARTS = ["cost", "placement", "steps"]
_MAX_DELAY = 1.5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matching", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--subscriptions", type=int, default=100_000)
    parser.add_argument("--events", type=int, nargs="+", default=[1000, 10_000], help="a batch")
    parser.add_argument("--slices", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--repeats", type=int, default=5, help="runs behind each median")
    parser.add_argument("--seconds", type=float, default=60, help="how long a step lasts")
    parser.add_argument("--json", type=Path, help="also write the figures, and a plot beside them")
    options = parser.parse_args()
    if min(options.subscriptions, options.repeats, *options.events, *options.slices) < 1:
        parser.error("--subscriptions, --events, --slices and --repeats are 1 or more")
    say, parts = functools.partial(print, file=sys.stderr), options.part or PARTS
    flights = rig.flights(options.subscriptions)
    narrow = rig.narrowed(flights)
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)

    figures: dict[str, list[Any]] = {}
    if "cost" in parts:
        figures["cost"] = [
            each
            for workload in (flights, narrow)
            for each in cost.measure_cost(workload, options.events, options.repeats, say)
        ]
        _show_costs(figures["cost"])
    if "placement" in parts:
        most = max(options.events)
        figures["placement"] = [
            spread
            for workload, count in [
                (flights, most // 5),
                (rig.quotes(options.subscriptions), 10 * most),
            ]
            for slices in options.slices
            for spread in cost.measure_spread(workload, slices, count, options.repeats, say)
        ]
        _show_spreads(figures["placement"])
    if "steps" in parts:
        figures["steps"] = [
            steps.measure_steps(narrow, most, options.seconds, say) for most in (None, _MAX_DELAY)
        ]
        _show_steps(figures["steps"])
        if options.json:
            steps.draw(figures["steps"], options.json.with_suffix(".png"))
    if options.json:
        document = {part: [each._asdict() for each in rows] for part, rows in figures.items()}
        options.json.write_text(json.dumps(document, indent=2))


def _show_costs(costs: list[cost.Cost]) -> None:
    show(
        [
            "Workload",
            "Events",
            "Matches",
            "Service, s",
            "match, s",
            "Ratio",
            "match and write, s",
            "Ratio",
        ],
        (
            [
                *(name, f"{events:,}", f"{matches:,}", f"{served:.2f}"),
                *(f"{alone:.2f}", f"{served / alone:.2f}", f"{both:.2f}", f"{served / both:.2f}"),
            ]
            for name, events, matches, served, alone, both in costs
        ),
    )


def _show_spreads(spreads: list[cost.Spread]) -> None:
    show(
        [
            "Workload",
            "Slices",
            "Placement",
            "Slices an event visits",
            "CPU in tasks, s",
            "In all, s",
        ],
        (
            [name, str(slices), how, *map("{:.2f}".format, rest)]
            for name, slices, how, *rest in spreads
        ),
    )


def _show_steps(runs: list[steps.Steps]) -> None:
    show(
        ["max_delay", "Events a second", "Executors", "Longest delay, s"],
        (
            [
                str(run.max_delay),
                ", ".join(f"{rate:,.0f} at {at:.0f} s" for at, rate in run.rates[:-1]),
                ", ".join(f"{count} at {at:.0f} s" for at, count in run.changes()),
                f"{max(each['delay'] for each in run.batches):.1f}",
            ]
            for run in runs
        ),
    )


if __name__ == "__main__":
    main()
