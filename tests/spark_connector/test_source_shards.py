"""Reading a sharded log: first with the readers called as Spark calls them, and then on Spark."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql.streaming.datasource import ReadAllAvailable, ReadMaxRows

import rbmq
import spark_connector
from rbmq.broker._logs.keeper import shard_of
from spark_connector._format import SCHEMA, RBMQFormat
from spark_connector._source import share_out
from tests.support.spark_format import forget_commit, run_to_end, serve_events
from tests.support.waiting import WAIT

SHARDS = 3
TOPICS = [
    next(f"e.{n}" for n in range(99) if shard_of(f"e.{n}", SHARDS) == shard)
    for shard in range(SHARDS)
]


class Format(RBMQFormat):
    cores = 2


@pytest.fixture
def events(tmp_path):
    with serve_events(tmp_path) as events:
        events.make_again(shards=SHARDS)
        yield events


@pytest.fixture
def follow():
    readers = []

    def start(options, **more):
        source = Format(options | more)
        readers.append(source.streamReader(source.schema()))
        return readers[-1]

    yield start
    for reader in readers:
        reader.stop()


def add(publisher, *counts):
    """So many messages to each shard."""
    for topic, count in zip(TOPICS, counts, strict=True):
        publisher.publish_many(topic, [b""] * count)
    publisher.flush(WAIT)


def places(*ranges):
    return [(shard, offset) for shard, offsets in enumerate(ranges) for offset in offsets]


def rows(reader, parts):
    found = [row for part in parts for batch in reader.read(part) for row in batch.to_pylist()]
    return [(row["shard"], row["offset"]) for row in found]


def batch_reader(events, **options):
    source = Format(events.options | options)
    return source.reader(source.schema())


def read(events, **options):
    reader = batch_reader(events, **options)
    return rows(reader, reader.partitions())


def advance(reader, start, limit=None):
    """The end of the next batch, as a checkpoint gives it back, and the batch's rows."""
    end = reader.latestOffset(start, ReadMaxRows(limit) if limit else ReadAllAvailable())
    end = json.loads(json.dumps(end))
    return end, rows(reader, reader.partitions(start, end))


def by_shard(*offsets):
    return json.dumps({"events": dict(enumerate(offsets))})


def test_only_a_sharded_log_has_the_column(events):
    assert Format(events.options).schema().names == [*SCHEMA.names, "shard"]
    add(events.publisher, 0, 1, 0)
    without = Format(events.options).reader(SCHEMA)
    (batch,) = without.read(*without.partitions())
    assert batch.schema.names == SCHEMA.names
    events.make_again()
    assert Format(events.options).schema() == SCHEMA


def test_each_shard_that_has_messages_gets_tasks_in_proportion(events):
    assert read(events) == []
    add(events.publisher, 9, 0, 3)
    for least, tasks in [("1", [0, 2]), ("4", [0, 0, 0, 2]), ("99", [0] * 9 + [2] * 3)]:
        reader = batch_reader(events, minPartitions=least)
        parts = reader.partitions()
        assert [part.shard for part in parts] == tasks
        assert rows(reader, parts) == places(range(9), [], range(3))


def test_a_read_starts_and_ends_by_shard_or_at_a_time(events):
    add(events.publisher, 2, 2, 2)
    add(events.publisher, 1, 0, 2)
    bounds = {"startingOffsets": by_shard(1, -1, -2), "endingOffsets": by_shard(-1, -1, 3)}
    assert read(events, **bounds) == places([1, 2], [], [0, 1, 2])
    with rbmq.Subscriber(events.address, ">", log="events", start={0: 2, 1: 2, 2: 2}) as later:
        time = min(later.receive(WAIT).timestamp for _ in range(3)).isoformat()
    assert read(events, startingOffsets=time) == places([2], [], [2, 3])
    assert read(events, endingOffsets=time) == places([0, 1], [0, 1], [0, 1])
    with pytest.raises(rbmq.LogError, match=r"shard 1 of the log 'events': .* 3, past its end, 2"):
        read(events, startingOffsets=by_shard(0, 3, 0))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"startingOffsets": "5"}, 'its own offsets; .* {"events":{"0":23,"1":23,"2":23}}'),
        ({"endingOffsets": by_shard(1, 1)}, "each shard from 0 to 2 .* not the partitions 0, 1$"),
        ({"startingOffsets": by_shard(1, 1, 1, 1)}, "each shard from 0 to 2"),
        (
            {"startingOffsets": by_shard(0, 2, 0), "endingOffsets": by_shard(1, 1, 1)},
            "is 1 in shard 1, which is before",
        ),
    ],
)
def test_offsets_that_do_not_suit_the_shards_are_refused_at_load(events, options, error):
    with pytest.raises(ValueError, match=error):
        Format(events.options | options).schema()


def test_a_stream_and_its_consumer_have_a_place_in_each_shard(events, follow):
    add(events.publisher, 2, 2, 0)
    reader = follow(events.options, consumer="c", startingOffsets=by_shard(1, -1, -2))
    add(events.publisher, 1, 1, 0)
    first, found = advance(reader, reader.initialOffset())
    assert found == places([1, 2], [2], [])
    assert reader.latestOffset(first, ReadAllAvailable()) == first
    consumers = [each["consumers"] for each in events.state()["by_shard"]]
    assert [each["next_offset"] for (each,) in consumers] == [3, 3, 0]

    add(events.publisher, 0, 1, 1)
    restarted = follow(events.options)
    assert rows(restarted, restarted.partitions(restarted.initialOffset(), first)) == found
    assert advance(restarted, first)[1] == places([], [3], [0])


def test_the_limit_is_shared_and_available_now_stops_in_each_shard(events, follow):
    add(events.publisher, 41, 21, 1)
    reader = follow(events.options, startingOffsets="earliest")
    reader.prepareForTriggerAvailableNow()
    add(events.publisher, 5, 5, 5)
    end, found = advance(reader, reader.initialOffset(), limit=9)
    assert Counter(shard for shard, _ in found) == {0: 5, 1: 3, 2: 1}
    assert sorted(found + advance(reader, end, 99)[1]) == places(range(41), range(21), [0])


@given(st.integers(1, 300), st.lists(st.integers(0, 100), min_size=1), st.integers(0, 1 << 62))
def test_the_shares_use_the_limit_and_leave_no_shard_out(limit, backlogs, turn):
    shares = share_out(limit, backlogs, turn)
    assert sum(shares) == min(limit, sum(backlogs))
    assert all(0 <= share <= backlog for share, backlog in zip(shares, backlogs, strict=True))
    assert sum(map(bool, shares)) == min(limit, sum(map(bool, backlogs)))


def test_shards_take_turns_under_a_limit_of_one(events, follow):
    add(events.publisher, 50, 2, 2)
    reader = follow(events.options, startingOffsets="earliest")
    end, found = reader.initialOffset(), []
    for _ in range(3):
        end, more = advance(reader, end, limit=1)
        found += more
    assert sorted(found) == places([0], [0], [0])


@pytest.mark.parametrize("shards", [1, 5])
def test_a_log_that_is_made_again_with_other_shards_is_data_loss(events, follow, shards):
    add(events.publisher, 1, 1, 1)
    options = events.options | {"startingOffsets": "earliest"}
    strict, lenient = follow(options), follow(options, failOnDataLoss="false", consumer="c")
    start = lenient.initialOffset()
    end, _ = advance(lenient, start)
    planned = lenient.partitions(start, end)
    events.make_again(shards=shards)
    for number in range(20):
        events.add([number], f"e.{number}")
    with pytest.raises(rbmq.LogError, match="made again"):
        advance(strict, end)
    with pytest.raises(rbmq.LogError, match="made again"):
        rows(strict, planned[-1:])
    assert rows(lenient, planned) == rows(lenient, lenient.partitions(start, end)) == []
    found = advance(lenient, end)[1]
    assert (len(set(found)), {shard for shard, _ in found}) == (20, set(range(shards)))


def test_any_of_several_addresses_will_do(events):
    add(events.publisher, 1, 0, 0)
    with rbmq.Broker("127.0.0.1:0") as gone:
        address = f"{gone.address}, {events.address}"
    assert read(events, address=address) == [(0, 0)]


@pytest.mark.slow
def test_spark_reads_the_shards_and_replays_and_resumes_a_stream(spark, events, tmp_path):
    spark_connector.register(spark)
    add(events.publisher, 3, 0, 2)
    df = spark.read.format("rbmq").load(**events.options)
    found = df.selectExpr("shard", "offset", "spark_partition_id()").collect()
    assert list(map(tuple, found)) == [(0, 0, 0), (0, 1, 0), (0, 2, 0), (2, 0, 1), (2, 1, 1)]

    def batches():
        seen = []
        options = {"startingOffsets": "earliest", "maxOffsetsPerTrigger": 3}
        df = spark.readStream.format("rbmq").load(**events.options, **options)
        writer = df.writeStream.foreachBatch(
            lambda df, _: seen.append([(row.shard, row.offset) for row in df.collect()])
        )
        run_to_end(writer, tmp_path / "query")
        return seen

    first, second = batches()
    assert (len(first), sorted(first + second)) == (3, places(range(3), [], range(2)))
    forget_commit(tmp_path / "query", 1)
    add(events.publisher, 0, 1, 1)
    assert batches() == [second, places([], [0], [2])]


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster()
    cluster.admin().create_log("events", ["e.>"], shards=SHARDS)
    cluster.await_in_sync()
    return cluster


@pytest.mark.slow
@pytest.mark.tcp_only
def test_a_failover_fails_no_task_though_its_broker_was_the_only_one_given(cluster, follow):
    publisher, leader = cluster.publisher(), cluster.leader_of("events")
    add(publisher, 4, 1, 1)
    options = {"address": leader.address, "log": "events", "startingOffsets": "earliest"}
    reader = follow(options, consumer="c")
    start = reader.initialOffset()
    end = reader.latestOffset(start, ReadAllAvailable())
    planned = reader.partitions(start, end)
    leader.kill()
    assert rows(reader, planned) == places(range(4), [0], [0])
    add(publisher, 1, 1, 0)
    assert advance(reader, end)[1] == places([4], [1], [])
    (log,) = cluster.admin().logs()
    assert log["consumers"] == [{"name": "c", "next_offset": 6, "lag": 2}]


@pytest.mark.slow
@pytest.mark.tcp_only
def test_a_query_on_spark_reads_each_row_once_across_a_failover(spark, cluster, tmp_path):
    spark_connector.register(spark)
    add(cluster.publisher(), 30, 30, 30)
    seen = []

    def collect(df, batch_id):
        if batch_id == 1:  # It has been planned, and none of its tasks has run.
            cluster.leader_of("events").kill()
        seen.extend((row.shard, row.offset) for row in df.collect())

    options = {"startingOffsets": "earliest", "maxOffsetsPerTrigger": 30, "consumer": "c"}
    df = spark.readStream.format("rbmq").load(address=cluster.address, log="events", **options)
    run_to_end(df.writeStream.foreachBatch(collect), tmp_path / "query")
    assert sorted(seen) == places(*[range(30)] * SHARDS)
    assert sum(broker.is_running for broker in cluster.brokers) == 2
