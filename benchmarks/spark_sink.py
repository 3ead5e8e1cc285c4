"""Measure the Spark sink beside a mapInArrow that does nothing, and beside a Redis writer."""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import pyarrow as pa
import redis
from pyspark.sql import DataFrame, Row, SparkSession
from rich.console import Console
from rich.table import Column, Table

import rbmq
from benchmarks.spark_cases import ROW_SIZE, Case, check, interleave, main, process
from benchmarks.systems.redis import Redis
from spark_connector import RBMQWriter

CEILING = "mapInArrow that does nothing"
AUDIENCES = ALONE, SUBSCRIBED = "no subscriber", "one subscriber"
HEARD, UNHEARD, END = "heard", "unheard", "end"
PIPELINE_ROWS = 1000
# Redis gets this fraction of the rows, with which its job still lasts longer than the others.
REDIS_SHARE = 0.2


def serve(parent: Connection) -> None:
    """The broker's process: answers each request with the number of messages that came in."""
    with rbmq.Broker("127.0.0.1:0") as broker:
        parent.send(broker.address)
        while True:
            parent.recv()
            parent.send(broker.stats()["messages_in"])


def subscribe(parent: Connection, address: str) -> None:
    """The subscriber's process: at each end mark, reports the rows and bytes since the last."""
    with rbmq.Subscriber(address, HEARD, END) as subscriber:
        parent.send("subscribed")
        rows = size = 0
        while True:
            batch = subscriber.receive_arrow()
            rows += batch.num_rows
            size += batch["value"].total_values_length
            if batch["topic"][-1].as_py() == END:
                parent.send((rows - 1, size))
                rows = size = 0


def subscribe_to_redis(parent: Connection, address: str) -> None:
    """The same for Redis. It reads replies off the connection, which is the fastest way."""
    pool = redis.ConnectionPool.from_url(
        redis_url(address), socket_read_size=1 << 20, socket_timeout=None
    )
    connection: Any = pool.make_connection()
    connection.send_command("SUBSCRIBE", HEARD)
    connection.read_response()
    parent.send("subscribed")
    while True:
        rows = size = 0
        while value := connection.read_response()[2]:
            rows += 1
            size += len(value)
        parent.send((rows, size))


def redis_url(address: str) -> str:
    return f"redis://{address}?protocol=2"


def do_nothing(df: DataFrame) -> None:
    def drain(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for _ in batches:
            pass
        yield from ()

    df.mapInArrow(drain, "unused boolean").write.format("noop").mode("append").save()


def write_to_redis(df: DataFrame, url: str, channel: bytes) -> None:
    def publish_partition(rows: Iterable[Row]) -> None:
        with redis.Redis.from_url(url, socket_timeout=None) as client:
            pipeline = client.pipeline(transaction=False)
            for count, (value,) in enumerate(rows, 1):
                pipeline.publish(channel, value)
                if count % PIPELINE_ROWS == 0:
                    pipeline.execute()
            pipeline.execute()

    df.foreachPartition(publish_partition)


def make_rows(spark: SparkSession, count: int) -> DataFrame:
    """Rows that cost Spark little to make leave a sink the least to hide behind."""
    return spark.range(count).selectExpr(
        f"CAST(concat(CAST(id + {10**9} AS string), '{'x' * (ROW_SIZE - 10)}') AS binary) value"
    )


@contextmanager
def rbmq_cases(df: DataFrame, rows: int) -> Iterator[dict[str, Case]]:
    with (
        process(serve) as broker,
        process(subscribe, address := broker.recv()) as subscriber,
        rbmq.Publisher(address) as publisher,
    ):
        subscriber.recv()

        def messages_in() -> int:
            broker.send(None)
            return int(broker.recv())

        def to_the_broker() -> None:
            before = messages_in()
            RBMQWriter(address, UNHEARD).write(df)
            check("rows at the broker", messages_in() - before, rows)

        def to_a_subscriber() -> None:
            RBMQWriter(address, HEARD).write(df)
            publisher.publish(END, b"")
            check("rows and bytes at the subscriber", subscriber.recv(), (rows, rows * ROW_SIZE))

        yield {
            CEILING: Case(rows, lambda: do_nothing(df)),
            f"RBMQWriter, {ALONE}": Case(rows, to_the_broker),
            f"RBMQWriter, {SUBSCRIBED}": Case(rows, to_a_subscriber),
        }


@contextmanager
def redis_cases(df: DataFrame, rows: int) -> Iterator[dict[str, Case]]:
    with (
        Redis().serve(ROW_SIZE) as server,
        process(subscribe_to_redis, server.address) as subscriber,
        redis.Redis.from_url(url := redis_url(server.address)) as client,
    ):
        subscriber.recv()

        def to_the_server() -> None:
            client.config_resetstat()
            write_to_redis(df, url, UNHEARD.encode())
            commands: Any = client.info("commandstats")
            check("rows at Redis", commands["cmdstat_publish"]["calls"], rows)

        def to_a_subscriber() -> None:
            write_to_redis(df, url, HEARD.encode())
            client.publish(HEARD, b"")
            check("rows and bytes from Redis", subscriber.recv(), (rows, rows * ROW_SIZE))

        yield {
            f"Redis, {ALONE}": Case(rows, to_the_server),
            f"Redis, {SUBSCRIBED}": Case(rows, to_a_subscriber),
        }


def measure(spark: SparkSession, rows: int, repeats: int) -> dict[str, Any]:
    fewer = max(1, int(rows * REDIS_SHARE))
    with (
        rbmq_cases(make_rows(spark, rows), rows) as ours,
        redis_cases(make_rows(spark, fewer), fewer) as theirs,
    ):
        cases = ours | theirs
        rates = interleave(cases, repeats)
    medians = {name: statistics.median(each) for name, each in rates.items()}
    return {
        "row_size": ROW_SIZE,
        "rows": {name: case.rows for name, case in cases.items()},
        "rows_per_second": rates,
        "medians": medians,
        "ratios": {
            audience: {
                "to_ceiling": medians[f"RBMQWriter, {audience}"] / medians[CEILING],
                "to_redis": medians[f"RBMQWriter, {audience}"] / medians[f"Redis, {audience}"],
            }
            for audience in AUDIENCES
        },
    }


def report(results: dict[str, Any]) -> None:
    numbers = [Column(title, justify="right") for title in ("rows", "rows/s", "range")]
    table = Table(f"Rows of {ROW_SIZE} bytes", *numbers, box=None)
    for name, rates in results["rows_per_second"].items():
        spread = f"{min(rates):,.0f}-{max(rates):,.0f}"
        table.add_row(
            name, f"{results['rows'][name]:,}", f"{results['medians'][name]:,.0f}", spread
        )
    Console().print(table)
    for audience, ratios in results["ratios"].items():
        print(
            f"With {audience}: {ratios['to_ceiling']:.0%} of a {CEILING}, "
            f"{ratios['to_redis']:.1f} times the Redis writer"
        )


if __name__ == "__main__":
    main("spark_sink", __doc__, measure, report)
