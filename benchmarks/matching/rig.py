"""A broker, a Spark and a service on this machine, and the work that they are given."""

import contextlib
import logging
import os
import random
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyspark
from pyspark.sql import SparkSession

import rbmq
from benchmarks.spark_cases import process
from benchmarks.spark_source import serve
from examples.alerts.rules import make_rules, read_flights
from examples.local_spark import start_spark
from spark_connector import serve_matches

_SYMBOLS = 200


class Workload(NamedTuple):
    name: str
    rules: Sequence[str]
    events: pa.Table
    """Each column is a header."""


def flights(rules: int) -> Workload:
    year = read_flights()
    events = pa.Table.from_pandas(year.sample(frac=1, random_state=1), preserve_index=False)
    return Workload("flights", list(make_rules(year, rules)), events.combine_chunks())


def narrowed(workload: Workload) -> Workload:
    """Flights, with a hundredth of the matches, so that the executors are the limit and no disk."""
    rules = (
        f"({rule}) AND tailnum LIKE '__{n % 100:02}%'" for n, rule in enumerate(workload.rules)
    )
    return workload._replace(name="flights, narrowly", rules=list(rules))


def quotes(rules: int) -> Workload:
    """Like StreamHub's: each rule names a symbol and a range of prices, or of volumes too."""
    dice, count = random.Random(2013), 300_000
    texts = []
    for _ in range(rules):
        low = dice.randrange(10_000)
        text = f"symbol = 'S{dice.randrange(_SYMBOLS)}' AND price BETWEEN {low} AND {low + 200}"
        texts.append(text + dice.choice(["", f" AND volume > {dice.randrange(1000)}"]))
    events = {
        "symbol": [f"S{dice.randrange(_SYMBOLS)}" for _ in range(count)],
        "price": [dice.randrange(10_000) for _ in range(count)],
        "volume": [dice.randrange(1000) for _ in range(count)],
    }
    return Workload("quotes", texts, pa.table(events))


def spark_with_executors(count: int) -> SparkSession:
    """Each is a process with one core."""
    os.environ.setdefault("SPARK_HOME", str(Path(pyspark.__file__).parent))
    return start_spark("matching", settings={"spark.master": f"local-cluster[{count},1,2048]"})


class Reports(logging.Handler):
    """The figures that the service logs for each batch, and when it did."""

    def __init__(self) -> None:
        super().__init__()
        self.batches: list[dict[str, Any]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(record.args, Mapping):
            self.batches.append({**record.args, "at": time.monotonic()})


class Rig:
    """The service is running, and has the workload's rules."""

    def __init__(self, spark: SparkSession, workload: Workload, **options: Any) -> None:
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.address = stack.enter_context(process(serve, str(self.folder / "data"))).recv()
            with rbmq.Admin(self.address) as admin:
                for log in ("events", "rules", "matches"):
                    admin.create_log(log, [f"{log}.>"], max_size="2GiB")
            self._publisher = stack.enter_context(rbmq.Publisher(self.address))
            rules = ((f"rules.{id}", rule) for id, rule in enumerate(workload.rules))
            self._publisher.publish_batch(rules)
            self._publisher.flush()

            logger, reports = logging.getLogger("spark_connector"), Reports()
            logger.setLevel(logging.INFO)
            logger.addHandler(reports)
            stack.callback(logger.removeHandler, reports)
            self.batches, self._events = reports.batches, workload.events

            self.query = serve_matches(
                spark,
                self.address,
                events="events",
                subscriptions="rules",
                topic="matches",
                checkpoint=self.folder / "checkpoint",
                **options,
            )
            stack.callback(self.query.stop)
            self.query.processAllAvailable()
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def publish(self, start: int, count: int) -> None:
        events = self._events.slice(start % (len(self._events) - count), count)
        rows = events.append_column("value", pa.repeat(b"", count))
        self._publisher.publish_arrow(rows, topic="events.all", header_columns=events.column_names)
        self._publisher.flush()

    def time(self, start: int, count: int) -> dict[str, float]:
        """From before the events are published until Spark has recorded their last batch."""
        seen, began = len(self.batches), time.perf_counter()
        self.publish(start, count)
        while sum(each["events"] for each in self.batches[seen:]) < count:
            self.query.processAllAvailable()
        seconds, names = time.perf_counter() - began, ("matches", "visits", "work")
        return {"seconds": seconds} | {
            n: sum(each[n] for each in self.batches[seen:]) for n in names
        }
