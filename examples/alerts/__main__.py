"""Match flights against alert rules on Spark, and publish each alert on its rule's topic.

A subscriber follows a few of the rules. The exit status is 0 only if it gets, for each of them, as
many alerts as Spark's own SQL selects flights.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from pyspark.sql import functions

import rbmq
from examples.alerts.rules import make_rules, read_flights
from examples.local_spark import start_spark
from spark_connector import RBMQWriter, match

FOLLOWED = 20


def count_alerts(subscriber: rbmq.Subscriber) -> Counter[str]:
    counts = Counter[str]()
    for message in subscriber:
        if message.topic == "end":
            break
        counts[message.topic] += 1
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", type=int, default=100_000, help="how many (default: 100000)")
    parser.add_argument("--days", type=int, default=7, help="of January 2013 (default: 7)")
    options = parser.parse_args()

    year = read_flights()
    rules = list(make_rules(year, options.rules))
    followed = {f"alerts.{number}": rule for number, rule in enumerate(rules[:FOLLOWED])}
    chosen = year[(year.month == 1) & (year.day <= options.days)].astype(object)
    schema = ", ".join(
        f"{name} {'long' if year[name].dtype == 'Int64' else 'string'}" for name in year
    )
    with (
        start_spark("alerts") as spark,
        ThreadPoolExecutor() as threads,
        rbmq.Broker("127.0.0.1:0") as broker,
        rbmq.Subscriber(broker.address, "end", *followed) as subscriber,
    ):
        counting = threads.submit(count_alerts, subscriber)
        flights = spark.createDataFrame(chosen.where(chosen.notna(), None).values.tolist(), schema)
        subscriptions = spark.createDataFrame(list(enumerate(rules)), "id long, where string")

        alerts = match(flights, subscriptions).select(
            *flights.columns, functions.explode("subscription_ids").alias("rule")
        )
        RBMQWriter(broker.address).write(
            alerts.withColumn("topic", functions.concat(functions.lit("alerts."), "rule"))
        )

        published = broker.stats()["messages_in"]
        with rbmq.Publisher(broker.address) as publisher:
            publisher.publish("end", b"")
        received = counting.result()
        sums = [functions.count_if(functions.expr(rule)) for rule in followed.values()]
        (expected,) = flights.agg(*sums).collect()

    print(f"{len(chosen):,} flights and {len(rules):,} rules gave {published:,} alerts")
    print("received  expected  rule")
    for (topic, rule), count in zip(followed.items(), expected, strict=True):
        print(f"{received[topic]:8}  {count:8}  {rule}")
    return int([received[topic] for topic in followed] != list(expected))


if __name__ == "__main__":
    sys.exit(main())
