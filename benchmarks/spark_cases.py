"""What the benchmarks on Spark share: timed cases that take turns, and the command line."""

import argparse
import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from pyspark.sql import SparkSession

from examples.local_spark import start_spark

ROW_SIZE = 100


class Case(NamedTuple):
    rows: int
    run: Callable[[], None]


@contextmanager
def process(target: Callable[..., None], *arguments: str) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=target, args=(theirs, *arguments), daemon=True)
    child.start()
    theirs.close()
    try:
        yield ours
    finally:
        child.terminate()
        child.join()


def check(what: str, counted: object, expected: object) -> None:
    if counted != expected:
        sys.exit(f"{what}: counted {counted}, but expected {expected}")


def interleave(cases: dict[str, Case], repeats: int) -> dict[str, list[float]]:
    """Rows per second. The cases take turns, each round starting with the next; one warms up."""
    names = list(cases)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for repeat in range(repeats + 1):
        print(f"round {repeat} of {repeats}" if repeat else "warming up", file=sys.stderr)
        first = repeat % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            cases[name].run()
            rates[name].append(cases[name].rows / (time.perf_counter() - start))
    return {name: each[1:] for name, each in rates.items()}


def main(
    name: str,
    description: str | None,
    measure: Callable[[SparkSession, int, int], dict[str, Any]],
    report: Callable[[dict[str, Any]], None],
) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--rows", type=int, default=5_000_000, help="in each job (%(default)s)")
    parser.add_argument("--repeats", type=int, default=7, help="of each case (%(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run to this")
    options = parser.parse_args()
    if min(options.rows, options.repeats) < 1:
        parser.error("--rows and --repeats must be at least 1")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json takes a file in a folder that exists, which {options.json} is not")
    with start_spark(name) as spark:
        results = measure(spark, options.rows, options.repeats)
    report(results)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
