"""Measure the index of filters beside a scan, and what one filter costs a subscriber."""

import argparse
import ctypes
import functools
import itertools
import json
import multiprocessing
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from rich.console import Console
from rich.table import Table

from benchmarks.systems.rbmq_filtered import FilteredRbmq
from examples.alerts.rules import make_rules, read_flights
from rbmq._bench.cells import Throughput
from rbmq._bench.runs import medians, run_interleaved
from rbmq._connector import Matcher, compile_filter, events_of
from rocketbufs import Config

# A scan makes about this many tries in a run, and the index is timed on the same events.
_TRIES = 30_000_000
_PAGE = 4096


class Matching(NamedTuple):
    subscriptions: int
    matched_share: float
    index_us: float
    scan_us: float
    mebibytes: float


@functools.cache
def compiled(rule: str) -> bytes:
    return pickle.dumps(compile_filter(rule))


def resident_mebibytes() -> float:
    # Memory that was freed but kept would otherwise hold the index at no apparent cost.
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * _PAGE / 2**20


def time_both(matcher: Matcher, flights: pa.RecordBatch, repeats: int, held: float) -> Matching:
    """Each repeat has other flights, so that neither way finds its entries in the cache."""
    count = max(20, min(flights.num_rows // repeats, _TRIES // len(matcher)))
    seconds: dict[bool, list[float]] = {False: [], True: []}
    matches = 0
    for repeat in range(repeats):
        part = flights[repeat * count : (repeat + 1) * count]
        events = events_of(count, dict(zip(part.schema.names, part.columns, strict=True)))
        found = {}
        for scan, times in seconds.items():
            start = time.perf_counter()
            offsets, numbers = matcher.match_rows(events, 0, sys.maxsize, scan=scan)
            times.append((time.perf_counter() - start) / count)
            found[scan] = offsets, sorted(memoryview(numbers).cast("q"))
        if found[False] != found[True]:
            sys.exit("the index and the scan disagree")
        matches += len(found[True][1])
    index, scan_time = (statistics.median(seconds[scan]) * 1e6 for scan in (False, True))
    return Matching(len(matcher), matches / repeats / count / len(matcher), index, scan_time, held)


def measure_matching(most: int, repeats: int, say: Callable[[str], None]) -> Iterator[Matching]:
    year = read_flights()
    flights = pa.Table.from_pandas(year.sample(frac=1, random_state=1)).combine_chunks()
    say(f"compiling {most:,} subscriptions")
    with multiprocessing.get_context("spawn").Pool() as pool:
        filters = iter(pool.map(compiled, list(make_rules(year, most)), chunksize=1000))
    matcher, held = Matcher(), 0.0
    for size in sorted({min(most, 10**power) for power in range(3, 7)} | {most}):
        say(f"matching against {size:,}")
        before = resident_mebibytes()
        for each in itertools.islice(filters, size - len(matcher)):
            matcher.add(pickle.loads(each))
        held += resident_mebibytes() - before
        yield time_both(matcher, flights.to_batches()[0], repeats, held)


def measure_delivery(repeats: int, seconds: float, say: Callable[[str], None]) -> dict[str, float]:
    systems = [
        FilteredRbmq("no filter", Config()),
        FilteredRbmq("a filter that all pass", Config(), where="delay > -60"),
        FilteredRbmq(
            "a filter that every second one passes", Config(), where="delay > 60", one_in=2
        ),
    ]
    runs = run_interleaved(systems, [Throughput(32)], repeats, seconds, say)
    return {
        system.name: medians(run for run in runs if run.system == system.name)[
            "messages_per_second"
        ]
        for system in systems
    }


def show(headings: list[str], rows: Iterable[list[str]]) -> None:
    table = Table(*headings, box=None)
    for row in rows:
        table.add_row(*row)
    Console(width=120).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subscriptions", type=int, default=1_000_000, help="the most")
    parser.add_argument("--repeats", type=int, default=5, help="runs behind each median")
    parser.add_argument("--seconds", type=float, default=1, help="how long a flood lasts")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if min(options.subscriptions, options.repeats) < 1:
        parser.error("--subscriptions and --repeats are 1 or more")
    say = functools.partial(print, file=sys.stderr)
    rates = measure_delivery(options.repeats, options.seconds, say)
    matching = list(measure_matching(options.subscriptions, options.repeats, say))

    show(
        ["Subscriptions", "Match an event", "Index, µs", "Scan, µs", "Scan / index", "MiB"],
        (
            [
                f"{n:,}",
                f"{share:.2%}",
                f"{index:.2f}",
                f"{scan:,.1f}",
                f"{scan / index:.0f}",
                f"{mib:.0f}",
            ]
            for n, share, index, scan, mib in matching
        ),
    )
    show(
        ["32 B and two headers", "Published/s", "Of the rate with no filter"],
        (
            [name, f"{rate:,.0f}", f"{rate / rates['no filter']:.0%}"]
            for name, rate in rates.items()
        ),
    )
    if options.json:
        figures = {"matching": [each._asdict() for each in matching], "messages_per_second": rates}
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
