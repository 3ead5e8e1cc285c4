"""What the writer promises about delivery, on real Spark."""

import sys

import pytest
from pyspark.errors import PythonException, StreamingQueryException

import rbmq
from spark_connector import RBMQWriter
from tests.support.children import say
from tests.support.waiting import WAIT, background, still_waits, until


def numbers(spark, count, *, partitions=1, width=10):
    rows = spark.range(0, count, 1, partitions)
    return rows.selectExpr(f"lpad(CAST(id AS string), {width}, '0') AS value")


def test_every_row_is_routed_once_and_in_its_partitions_order_when_write_returns(
    spark, broker, arrived
):
    RBMQWriter(broker.address, "t").write(numbers(spark, 45_000, partitions=3))
    assert broker.stats()["messages_in"] == 45_000
    received = [int(m.data) for m in arrived()]
    assert sorted(received, key=lambda n: n // 15_000) == list(range(45_000))


def test_an_empty_dataframe_publishes_nothing(spark, broker, arrived):
    RBMQWriter(broker.address, "t").write(numbers(spark, 4, partitions=2).where("value = 'none'"))
    assert arrived() == []


def test_a_stateful_stream_publishes_each_micro_batch(spark, broker, arrived, tmp_path):
    (tmp_path / "in").mkdir()
    for name in "12":
        (tmp_path / "in" / name).write_text("a\nb\na\n")
    lines = spark.readStream.option("maxFilesPerTrigger", 1).text(str(tmp_path / "in"))
    query = (
        lines.groupBy("value")
        .count()
        .writeStream.outputMode("update")
        .foreachBatch(RBMQWriter(broker.address, "t", header_columns="count"))
        .option("checkpointLocation", str(tmp_path / "checkpoint"))
        .trigger(availableNow=True)
        .start()
    )
    assert query.awaitTermination(4 * WAIT)
    updates = [(m.data, m.headers["count"]) for m in arrived()]
    assert sorted(updates, key=lambda u: u[0]) == [(b"a", 2), (b"a", 4), (b"b", 1), (b"b", 2)]


def test_a_failed_batch_ends_the_query_with_its_cause(spark, broker, tmp_path):
    (tmp_path / "rows").write_text("row")
    stream = spark.readStream.text(str(tmp_path)).selectExpr("value", "'a..b' AS topic")
    query = stream.writeStream.foreachBatch(RBMQWriter(broker.address)).start()
    with pytest.raises(StreamingQueryException, match=r"InvalidTopic: .*a\.\.b"):
        query.awaitTermination(4 * WAIT)


def test_a_stalled_subscriber_holds_the_job_back_and_loses_nothing(spark, broker):
    count = 40_000
    writer = RBMQWriter(broker.address, "t", name="etl")
    with rbmq.Subscriber(broker.address, "t", name="stalled") as subscriber:
        job = background(writer.write, numbers(spark, count, width=1000))
        until(lambda: any(p["held_by"] == "stalled" for p in broker.stats()["publishers"]))
        assert still_waits(job)
        assert [int(subscriber.receive(WAIT).data) for _ in range(count)] == list(range(count))
        job.result(WAIT)


def test_workers_keep_their_connections_from_task_to_task(spark, broker):
    tasks = 8
    for _ in range(2):
        writer = RBMQWriter(broker.address, "t", name="etl")
        writer.write(numbers(spark, tasks // 2, partitions=tasks // 2))
    publishers = broker.stats()["publishers"]
    assert {p["name"] for p in publishers} == {"etl"}
    assert sum(p["messages"] for p in publishers) == tasks
    assert len(publishers) < tasks


def test_a_restarted_broker_is_found_again(spark, listen):
    df = numbers(spark, 4, partitions=4)
    with rbmq.Broker(listen) as first:
        writer = RBMQWriter(first.address, "t")
        writer.write(df)
        address = first.address
    with rbmq.Broker(address) as second:
        writer.write(df)
        assert second.stats()["messages_in"] == 4


@pytest.mark.slow
def test_a_broker_that_stays_missing_fails_the_job(spark, listen):
    df = numbers(spark, 1, partitions=1)
    with rbmq.Broker(listen) as gone:
        writer = RBMQWriter(gone.address, "t")
        writer.write(df)
    with pytest.raises(PythonException, match=f"ConnectionLost: .*{gone.address}"):
        writer.write(df)


def test_the_config_is_read_on_the_driver_and_travels_with_the_task(spark, tmp_path):
    path = tmp_path / "shm.toml"
    path.write_text('transport = "shm"')
    with rbmq.Broker("127.0.0.1:0", config=path) as broker:
        writer = RBMQWriter(broker.address, "t", config=path)
        path.unlink()
        writer.write(numbers(spark, 1))
        assert broker.stats()["messages_in"] == 1


def test_a_row_may_be_larger_than_the_buffer_but_not_than_max_message_size(spark, tmp_path):
    path = tmp_path / "small.toml"
    path.write_text('buffer_size = "4KiB"\nbroker.max_message_size = 10_000')
    with (
        rbmq.Broker("127.0.0.1:0", config=path) as broker,
        rbmq.Subscriber(broker.address, "t") as sub,
    ):
        writer = RBMQWriter(broker.address, "t", config=path)
        writer.write(numbers(spark, 1, width=10_000))
        assert sub.receive(timeout=WAIT).data == b"0" * 10_000
        with pytest.raises(PythonException, match=r"MessageTooLarge.*max_message_size"):
            writer.write(numbers(spark, 1, width=10_001))


def test_write_points_a_streaming_dataframe_to_foreachbatch(spark, broker):
    with pytest.raises(ValueError, match="foreachBatch"):
        RBMQWriter(broker.address, "t").write(spark.readStream.format("rate").load())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"address": "localhost:port"}, ValueError, "localhost:port"),
        ({"topic": "a..b"}, rbmq.InvalidTopic, "a..b"),
        ({"topic": 5}, TypeError, "topic is a str"),
        ({"header_columns": [1]}, TypeError, "holds names"),
        ({"exactly_once": "false"}, TypeError, "True or False"),
        ({"name": 1}, TypeError, "name is a str"),
        ({"config": "absent.toml"}, rbmq.ConfigError, "absent.toml"),
    ],
)
def test_a_bad_argument_fails_before_any_job(arguments, error, message):
    with pytest.raises(error, match=message):
        RBMQWriter(**{"address": "127.0.0.1:7420", **arguments})


def import_without_pyspark():
    sys.modules["pyspark"] = None
    try:
        __import__("spark_connector")
    except ImportError as error:
        say(str(error))


@pytest.mark.tcp_only
def test_without_pyspark_the_import_names_the_extra(spawn):
    assert "needs pyspark; install rocketbufs with its 'spark' extra" in (
        spawn(import_without_pyspark).hear()
    )
