"""Stream a year of flights from Spark through RBMQ, and check that every one arrives."""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql.streaming.query import StreamingQuery

import rbmq
from examples.flights import source
from examples.flights.cluster import Cluster
from examples.flights.report import console, show_progress, show_result
from examples.flights.subscriber import END_TOPIC, SUBSCRIPTIONS, TOKEN, Counter
from examples.launch import exit_after, load_config, own_address, parser_for
from examples.local_spark import start_spark, wait_for_streams
from rocketbufs import Config
from spark_connector import RBMQWriter


def start_stream(
    spark: SparkSession, folder: Path, address: str, config: Config, exactly_once: bool = False
) -> StreamingQuery:
    """Publish the folder's files, two in each micro-batch, and stop after the last."""
    reader = spark.readStream.option("maxFilesPerTrigger", 2)
    flights = reader.csv(str(folder), source.SCHEMA, header=True)
    writer = RBMQWriter(
        address,
        header_columns=source.HEADER_COLUMNS,
        exactly_once=exactly_once,
        name="spark",
        config=config,
        token=TOKEN,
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


def run(config: Config) -> bool:
    with ExitStack() as stack:
        # RDMA has no loopback. The broker is the demo's own, so it keeps nothing worth guarding.
        own = config.replace(broker={"anonymous": True, "data_dir": None, "logs": {}})
        broker = stack.enter_context(rbmq.Broker(own_address(config), config=own))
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


def run_on_cluster(config: Config) -> bool:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rbmq-demo-")))
        console.print("Starting etcd and three brokers...")
        cluster = Cluster(home, config, stack)

        console.print("Starting Spark...")
        spark = stack.enter_context(start_spark("flights"))
        (folder := home / "flights").mkdir()
        source.write_files(folder)
        stack.callback(wait_for_streams, spark)
        stack.callback(cluster.kill)

        counters = [
            stack.enter_context(closing(Counter(each, cluster.address, config, from_log=True)))
            for each in SUBSCRIPTIONS
        ]
        console.print(f"The brokers on {cluster.address} have {len(counters)} readers of a log.")

        console.print("Counting the flights in the source...")
        expected = count_in_source(spark, folder, counters)
        flights = max(totals[0] for totals in expected.values())

        console.print("Streaming, exactly once...")
        query = start_stream(spark, folder, cluster.address, config, exactly_once=True)

        def has_ended() -> bool:
            cluster.kill_leader_after(flights * 2 // 5)
            return not query.isActive

        show_progress(expected, until=has_ended)
        query.awaitTermination()  # Raises if the query failed.

        for counter in counters:
            counter.log_is_complete.set()
        show_progress(expected, until=lambda: not any(c.process.is_alive() for c in counters))
        return cluster.show_result(flights) & show_result(expected)


def main() -> bool:
    parser = parser_for("examples.flights", __doc__)
    parser.add_argument(
        "--cluster",
        action="store_true",
        help="stream into a replicated log on three brokers, and kill its leader midway",
    )
    options = parser.parse_args()
    if not options.cluster:
        return run(load_config(options.config))
    if options.config != parser.get_default("config"):
        parser.error("--cluster runs on the default settings; leave --config out")
    return run_on_cluster(Config())


if __name__ == "__main__":
    exit_after(main)
