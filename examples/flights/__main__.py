"""Stream a year of flights from Spark through RBMQ, and check that every one arrives."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql.streaming.query import StreamingQuery

import rbmq
from examples.flights import source
from examples.flights.report import console, show_progress, show_result
from examples.flights.subscriber import END_TOPIC, SUBSCRIPTIONS, TOKEN, Counter
from examples.local_spark import start_spark
from rocketbufs import Config
from spark_connector import RBMQWriter


def start_broker(config: Config) -> rbmq.Broker:
    """On a free loopback port. RDMA has no loopback, so there it listens where the config says."""
    if config.transport == "rdma":
        return rbmq.Broker(config=config)
    return rbmq.Broker(f"{config.transport}://127.0.0.1:0", config=config)


def start_stream(spark: SparkSession, folder: Path, address: str, config: Config) -> StreamingQuery:
    """Publish the folder's files, two in each micro-batch, and stop after the last."""
    reader = spark.readStream.option("maxFilesPerTrigger", 2)
    flights = reader.csv(str(folder), source.SCHEMA, header=True)
    writer = RBMQWriter(
        address, header_columns=source.HEADER_COLUMNS, name="spark", config=config, token=TOKEN
    )
    return (
        source.with_topics(flights)
        .writeStream.foreachBatch(writer)
        .option("checkpointLocation", str(folder / "_checkpoint"))
        .trigger(availableNow=True)
        .start()
    )


def count_in_source(
    spark: SparkSession, folder: Path, counters: list[Counter]
) -> dict[Counter, list[int]]:
    """Have Spark work out, without RBMQ, what each subscriber should end up with."""
    flights = spark.read.csv(str(folder), source.SCHEMA, header=True).cache()
    return {
        c: list(flights.where(c.subscription.same_rows_in_sql).agg(*source.totals()).collect()[0])
        for c in counters
    }


def wait_for_streams(spark: SparkSession) -> None:
    """After Ctrl-C a query ends with the broker; stopped mid-batch, it prints a Java trace."""
    while spark.streams.active:
        time.sleep(0.1)


def run(config: Config) -> bool:
    with ExitStack() as stack:
        broker = stack.enter_context(start_broker(config))
        # A wrong token or certificate shows here, before Spark has taken its time to start.
        rbmq.Subscriber(broker.address, "flights.>", config=config, token=TOKEN).close()

        console.print("Starting Spark...")
        spark = stack.enter_context(start_spark("flights"))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rbmq-demo-")))
        source.write_files(folder)
        stack.callback(wait_for_streams, spark)
        stack.callback(broker.close)

        counters = [
            stack.enter_context(closing(Counter(subscription, broker.address, config)))
            for subscription in SUBSCRIPTIONS
        ]
        console.print(f"A broker on {broker.address} has {len(counters)} subscribers.")

        console.print("Counting the flights in the source...")
        expected = count_in_source(spark, folder, counters)

        console.print("Streaming...")
        query = start_stream(spark, folder, broker.address, config)
        show_progress(expected, until=lambda: not query.isActive)
        query.awaitTermination()  # Raises if the query failed.

        # The broker has routed every flight by now, so this queues up behind the last of them.
        with rbmq.Publisher(broker.address, config=config, token=TOKEN) as publisher:
            publisher.publish(END_TOPIC, b"")
        show_progress(expected, until=lambda: not any(c.process.is_alive() for c in counters))
        return show_result(expected)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.flights", description=__doc__)
    parser.add_argument("--config", metavar="FILE", default=os.environ.get("ROCKETBUFS_CONFIG"))
    path = parser.parse_args().config
    try:
        return 0 if run(Config.load(path) if path else Config()) else 1
    except rbmq.Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
