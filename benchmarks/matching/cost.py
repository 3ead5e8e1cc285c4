"""A batch of the service beside `match`, and placement by content beside hashing."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyspark.sql import DataFrame, SparkSession, functions

from benchmarks.matching.rig import Rig, Workload, spark_with_executors
from examples.local_spark import start_spark
from spark_connector import RBMQWriter, match

_WARM_UPS = 4


class Cost(NamedTuple):
    """In seconds."""

    workload: str
    events: int
    matches: int
    served: float
    match_alone: float
    match_and_write: float


class Spread(NamedTuple):
    workload: str
    slices: int
    placement: str
    visits: float
    """How many slices an event is sent to."""
    work: float
    seconds: float


def measure_cost(
    workload: Workload, counts: list[int], repeats: int, say: Callable[[str], None]
) -> Iterator[Cost]:
    with spark_with_executors(2) as spark, contextlib.closing(Rig(spark, workload)) as rig:
        rules = spark.createDataFrame(list(enumerate(workload.rules)), "id long, where string")
        rules.cache().count()
        for count in counts:
            say(f"batches of {count:,} {workload.name}")
            events = spark.createDataFrame(workload.events.slice(0, count)).cache()
            runs = [_time_each(rig, events, rules, count) for _ in range(_WARM_UPS + repeats)]
            matches, *seconds = map(statistics.median, zip(*runs[_WARM_UPS:], strict=True))
            yield Cost(workload.name, count, int(matches), *seconds)


def _time_each(rig: Rig, events: DataFrame, rules: DataFrame, count: int) -> tuple[float, ...]:
    """The number of matches, and then the seconds in the order of `Cost`."""
    served = rig.time(0, count)
    began = time.perf_counter()
    ((found,),) = (
        match(events, rules).agg(functions.sum(functions.size("subscription_ids"))).collect()
    )
    matched = time.perf_counter()
    if (found := found or 0) != served["matches"]:
        sys.exit(f"match found {found:,} matches, and the service {served['matches']:,}")
    topic = functions.concat(functions.lit("matches."), "id").alias("topic")
    rows = match(events, rules).withColumn("id", functions.explode("subscription_ids"))
    writer = RBMQWriter(rig.address, header_columns=events.columns)
    writer.write(rows.select(*events.columns, topic, functions.lit("").alias("value")))
    return found, served["seconds"], matched - began, time.perf_counter() - matched


def measure_spread(
    workload: Workload, slices: int, count: int, repeats: int, say: Callable[[str], None]
) -> Iterator[Spread]:
    say(f"{workload.name} in {slices} slices")
    settings = {"spark.default.parallelism": str(slices)}
    with start_spark("matching", settings=settings) as spark, contextlib.ExitStack() as stack:
        rigs = {name: _rig(stack, spark, workload, name) for name in ("content", "hash")}
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in rigs}
        for repeat in range(_WARM_UPS + repeats):
            for name, rig in rigs.items():
                runs[name].append(rig.time(repeat * count, count))
    if len({tuple(run["matches"] for run in each) for each in runs.values()}) > 1:
        sys.exit("the two placements disagree")
    for name, each in runs.items():
        visits, work, seconds = (
            statistics.median(run[figure] for run in each[_WARM_UPS:])
            for figure in ("visits", "work", "seconds")
        )
        yield Spread(workload.name, slices, name, visits / count, work, seconds)


def _rig(stack: contextlib.ExitStack, spark: SparkSession, workload: Workload, name: str) -> Rig:
    return stack.enter_context(contextlib.closing(Rig(spark, workload, placement=name)))
