"""Flights into a log, daily totals for each airport in Spark, and those out to a live subscriber.

It exits with 0 only if the subscriber ends up with the totals that pandas finds in the files.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
from pyspark.sql import DataFrame, SparkSession, functions

import rbmq
import spark_connector
from examples.flights import source
from examples.local_spark import start_spark

END_TOPIC = "daily.end"
# By airport and day in UTC: the flights, those over an hour late, and their miles.
Totals = dict[tuple[str, str], tuple[int, int, int]]


def fill_log(spark: SparkSession, files: Path, address: str, checkpoint: Path) -> None:
    flights = spark.readStream.csv(str(files), source.SCHEMA, header=True)
    source.with_topics(flights).writeStream.format("rbmq").options(
        address=address, exactlyOnce=True, checkpointLocation=str(checkpoint)
    ).trigger(availableNow=True).start().awaitTermination()


def daily_totals(messages: DataFrame) -> DataFrame:
    """The files come in no order of time, so there is no watermark, which would drop late rows."""
    flight = functions.from_json(messages["value"].cast("string"), source.SCHEMA)
    flights, late, miles = source.totals()
    return (
        messages.select(flight.alias("flight"))
        .select("flight.*")
        .groupBy(functions.window("time_hour", "1 day"), "origin")
        .agg(flights.alias("flights"), late.alias("late"), miles.alias("miles"))
        .withColumn("topic", functions.expr("'daily.' || origin"))
    )


def publish_totals(spark: SparkSession, address: str, checkpoint: Path) -> None:
    """Each micro-batch publishes all totals so far, and the subscriber keeps the newest."""
    reader = spark.readStream.format("rbmq").options(
        address=address, log="flights", startingOffsets="earliest", maxOffsetsPerTrigger=100_000
    )
    daily_totals(reader.load()).writeStream.format("rbmq").outputMode("complete").options(
        address=address, checkpointLocation=str(checkpoint)
    ).trigger(availableNow=True).start().awaitTermination()


def listen(subscriber: rbmq.Subscriber) -> Totals:
    totals: Totals = {}
    for message in subscriber:
        if message.topic == END_TOPIC:
            break
        row = json.loads(bytes(message.data))
        day = pd.Timestamp(row["window"]["start"]).tz_convert("UTC").strftime("%F")
        totals[row["origin"], day] = row["flights"], row["late"], row["miles"]
    return totals


def compute_directly(files: Path) -> Totals:
    flights = pd.concat(pd.read_csv(file) for file in files.glob("*.csv"))
    flights["day"] = pd.to_datetime(flights["time_hour"], utc=True).dt.strftime("%F")
    return {
        key: (len(rows), int((rows["dep_delay"] > 60).sum()), int(rows["distance"].sum()))
        for key, rows in flights.groupby(["origin", "day"])
    }


def report(received: Totals, expected: Totals) -> bool:
    for airport in sorted({airport for airport, _ in received}):
        days = [totals for (origin, _), totals in received.items() if origin == airport]
        flights, late, miles = map(sum, zip(*days, strict=True))
        print(f"{airport}: {len(days)} days, {flights:,} flights, {late:,} late, {miles:,} miles")
    if received == expected:
        print(f"All {len(expected):,} daily totals equal those that pandas computes.")
    for key in sorted(received.keys() | expected.keys()):
        if received.get(key) != expected.get(key):
            print(f"{key}: received {received.get(key)}, but expected {expected.get(key)}")
    return received == expected


def run(spark: SparkSession, folder: Path, months: int) -> bool:
    (files := folder / "files").mkdir()
    source.write_files(files)
    for month in range(months + 1, 13):
        (files / f"{month}.csv").unlink()
    spark_connector.register(spark)
    config = rbmq.Config(broker={"data_dir": str(folder / "data")})
    with (
        rbmq.Broker("127.0.0.1:0", config=config) as broker,
        rbmq.Admin(broker.address) as admin,
        ThreadPoolExecutor() as threads,
        rbmq.Subscriber(broker.address, "daily.*") as subscriber,
    ):
        admin.create_log("flights", ["flights.>"])
        received = threads.submit(listen, subscriber)
        fill_log(spark, files, broker.address, folder / "fill")
        print(f"The log has {admin.logs()[0]['next_offset']:,} flights.")
        publish_totals(spark, broker.address, folder / "totals")
        with rbmq.Publisher(broker.address) as publisher:
            publisher.publish(END_TOPIC, b"")
        return report(received.result(), compute_directly(files))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.pipeline", description=__doc__)
    parser.add_argument(
        "--months", type=int, choices=range(1, 13), default=12, metavar="N", help="of 2013 (12)"
    )
    months = parser.parse_args().months
    with tempfile.TemporaryDirectory() as folder, start_spark("pipeline") as spark:
        spark.conf.set("spark.sql.shuffle.partitions", spark.sparkContext.defaultParallelism)
        return 0 if run(spark, Path(folder), months) else 1


if __name__ == "__main__":
    sys.exit(main())
