"""Measure the Spark source beside a Python Arrow source that reads nothing."""

import statistics
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrameReader, Observation, SparkSession, functions
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.types import StructType
from rich.console import Console
from rich.table import Column, Table

import rbmq
import spark_connector
from benchmarks.spark_cases import ROW_SIZE, Case, check, interleave, main, process

CEILING = "Arrow source that reads nothing"
# The fastest size for the ceiling, and Spark's own default.
BATCH_ROWS = 10_000
# By the name of the log that has such messages.
KINDS = {"plain": "no headers", "headers": "three headers"}


def serve(parent: Connection, data_dir: str) -> None:
    with rbmq.Broker("127.0.0.1:0", config=rbmq.Config(broker={"data_dir": data_dir})) as broker:
        parent.send(broker.address)
        parent.recv()


def fill(address: str, log: str, rows: int) -> pa.RecordBatch:
    """Make the log, and return its first rows."""
    numbers = range(BATCH_ROWS)
    batch = pa.RecordBatch.from_pydict(
        {
            "value": [b"%0*d" % (ROW_SIZE, number) for number in numbers],
            "carrier": ["UA"] * BATCH_ROWS,
            "delay": list(numbers),
            "hours": [number / 4 for number in numbers],
        }
    )
    header_columns = batch.schema.names[1:] if log == "headers" else []
    with rbmq.Admin(address) as admin, rbmq.Publisher(address) as publisher:
        admin.create_log(log, [log])
        for done in range(0, rows, BATCH_ROWS):
            publisher.publish_arrow(batch[: rows - done], topic=log, header_columns=header_columns)
    first: list[pa.RecordBatch] = []
    with rbmq.Subscriber(address, log, log=log, start="earliest") as subscriber:
        while left := min(rows, BATCH_ROWS) - sum(map(len, first)):
            first.append(subscriber.receive_arrow(left))
    return pa.Table.from_batches(first).combine_chunks().to_batches()[0]


def ceiling(
    spark: SparkSession, name: str, schema: StructType, batch: pa.RecordBatch, rows: int
) -> DataFrameReader:
    """Yields `batch` over and over, in one task for each core."""
    tasks = spark.sparkContext.defaultParallelism

    class Reader(DataSourceReader):
        def partitions(self) -> list[InputPartition]:
            return [InputPartition(len(range(task, rows, tasks))) for task in range(tasks)]

        def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
            for done in range(0, partition.value, len(batch)):
                yield batch[: partition.value - done]

    class Source(DataSource):
        @classmethod
        def name(cls) -> str:
            return name

        def schema(self) -> StructType:
            return schema

        def reader(self, schema: StructType) -> Reader:
            return Reader()

    spark.dataSource.register(Source)
    return spark.read.format(name)


def scan(reader: DataFrameReader, rows: int) -> Case:
    """Planning is timed too. The noop format takes every column of every row."""

    def run() -> None:
        seen = Observation()
        size = functions.sum(functions.length("value")).alias("bytes")
        df = reader.load().observe(seen, functions.count("*").alias("rows"), size)
        df.write.format("noop").mode("append").save()
        check("rows and bytes in Spark", seen.get, {"rows": rows, "bytes": rows * ROW_SIZE})

    return Case(rows, run)


def measure(spark: SparkSession, rows: int, repeats: int) -> dict[str, Any]:
    spark_connector.register(spark)
    with tempfile.TemporaryDirectory() as data_dir, process(serve, data_dir) as broker:
        address, cases = broker.recv(), {}
        for log, kind in KINDS.items():
            batch = fill(address, log, rows)
            ours = spark.read.format("rbmq").options(address=address, log=log)
            theirs = ceiling(spark, f"ceiling_{log}", ours.load().schema, batch, rows)
            cases[f"{CEILING}, {kind}"] = scan(theirs, rows)
            cases[f"rbmq, {kind}"] = scan(ours, rows)
        rates = interleave(cases, repeats)
    medians = {name: statistics.median(each) for name, each in rates.items()}
    return {
        "row_size": ROW_SIZE,
        "rows": rows,
        "rows_per_second": rates,
        "medians": medians,
        "ratios": {k: medians[f"rbmq, {k}"] / medians[f"{CEILING}, {k}"] for k in KINDS.values()},
    }


def report(results: dict[str, Any]) -> None:
    title = f"{results['rows']:,} rows of {ROW_SIZE} bytes"
    table = Table(title, *(Column(each, justify="right") for each in ("rows/s", "range")), box=None)
    for name, rates in results["rows_per_second"].items():
        spread = f"{min(rates):,.0f}-{max(rates):,.0f}"
        table.add_row(name, f"{results['medians'][name]:,.0f}", spread)
    Console().print(table)
    for kind, ratio in results["ratios"].items():
        print(f"With {kind}: {ratio:.0%} of an {CEILING}")


if __name__ == "__main__":
    main("spark_source", __doc__, measure, report)
