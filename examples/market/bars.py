"""One-minute price bars, from a log of trades into a log of bars, exactly once."""

import json
from pathlib import Path

from pyspark.sql import Column, DataFrame, SparkSession, functions
from pyspark.sql.streaming.readwriter import DataStreamWriter

import rbmq
from examples.market.gateway import CLOSE_TOPIC
from examples.market.synthetic import TRADES

LOGS = {
    "trades": {"topics": [*(f"xdp.{service}.*" for service in TRADES), CLOSE_TOPIC]},
    "bars": {"topics": ["bars.>"]},
}
FIELDS = ("minute", "open", "high", "low", "close", "volume", "trades")
# Each service is in order, but one can be ahead of another that waits for a lost packet.
_LATENESS = "1 minute"
# A topic, and then the FIELDS. A minute is counted from midnight.
Bar = tuple[str, *tuple[int, ...]]


def _field(offset: int) -> Column:
    """The big-endian 32 bits at that place in the message."""
    digits = functions.hex(functions.substring("value", offset + 1, 4))
    return functions.conv(digits, 16, 10).cast("long")


def bars_of(messages: DataFrame) -> DataFrame:
    trades = messages.select(
        "offset",
        functions.regexp_replace("topic", "^xdp", "bars").alias("topic"),
        functions.timestamp_millis(_field(8)).alias("time"),
        _field(12).alias("price"),
        _field(16).alias("volume"),
    )
    return (
        trades.withWatermark("time", _LATENESS)
        .groupBy(functions.window("time", "1 minute"), "topic")
        .agg(
            functions.min_by("price", "offset").alias("open"),
            functions.max("price").alias("high"),
            functions.min("price").alias("low"),
            functions.max_by("price", "offset").alias("close"),
            functions.sum("volume").alias("volume"),
            functions.count("*").alias("trades"),
        )
        .withColumn("minute", functions.expr("unix_seconds(window.start) div 60"))
        .select("topic", *FIELDS)
    )


def query(spark: SparkSession, checkpoint: Path, **broker: str) -> DataStreamWriter:
    """Ready to start. `broker` has the `address`, and the `config` and `token` if there are any."""
    reader = spark.readStream.format("rbmq").options(**broker)
    messages = reader.options(log="trades", startingOffsets="earliest").load()
    return (
        bars_of(messages)
        .writeStream.format("rbmq")
        .options(**broker, exactlyOnce=True, checkpointLocation=str(checkpoint))
    )


def read_bars(address: str, config: rbmq.Config) -> list[Bar]:
    """All that the log has now."""
    with rbmq.Admin(address, config=config) as admin:
        (count,) = (log["next_offset"] for log in admin.logs() if log["name"] == "bars")
    with rbmq.Subscriber(address, "bars.>", log="bars", start="earliest", config=config) as reader:
        messages = [reader.receive(timeout=30) for _ in range(count)]
    return [(each.topic, *map(json.loads(bytes(each.data)).get, FIELDS)) for each in messages]
