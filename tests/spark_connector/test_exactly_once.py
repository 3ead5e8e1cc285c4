"""What `exactly_once` promises when queries restart, share a log or lose their checkpoints."""

import itertools
import os
import shutil

import pytest
from pyspark.errors import StreamingQueryException

import rbmq
from spark_connector import RBMQWriter
from tests.support.waiting import WAIT


@pytest.fixture
def broker(tmp_path):
    path = tmp_path / "broker.toml"
    path.write_text(
        '[broker]\ndata_dir = "data"\nlogs.main.topics = ["t.>"]\nlogs.other.topics = ["u.>"]'
    )
    with rbmq.Broker("127.0.0.1:0", config=path) as broker:
        yield broker


@pytest.fixture
def logged(broker):
    def read(log="main"):
        with rbmq.Admin(broker.address) as admin:
            (count,) = (each["next_offset"] for each in admin.logs() if each["name"] == log)
        with rbmq.Subscriber(broker.address, ">", log=log, start="earliest") as reader:
            return [reader.receive(WAIT).data.decode() for _ in range(count)]

    return read


class Query:
    """Reads the lines of a folder, one file in each batch."""

    def __init__(self, spark, folder):
        self.checkpoint, self._input = folder / "checkpoint", folder / "in"
        self._input.mkdir(parents=True)
        self._numbers = itertools.count(1)
        self.rows = spark.readStream.option("maxFilesPerTrigger", 1).text(str(self._input))

    def add(self, *batches):
        for lines, number in zip(batches, self._numbers, strict=False):
            path = self._input / str(number)
            path.write_text("\n".join(lines.split()))
            os.utime(path, (number, number))  # Spark takes the oldest first.
        return self

    def run(self, *sinks):
        """Until it has read all. It raises what a sink raised, which Spark makes into text."""
        raised = []

        def write(df, batch_id):
            try:
                for sink in sinks:
                    sink(df, batch_id)
            except Exception as error:
                raised.append(error)
                raise

        stream = self.rows.writeStream.outputMode("update").foreachBatch(write)
        stream = stream.option("checkpointLocation", str(self.checkpoint))
        query = stream.trigger(availableNow=True).start()
        try:
            assert query.awaitTermination(4 * WAIT)
        except StreamingQueryException as error:
            raise (raised[0] if raised else error) from None
        finally:
            query.stop()


@pytest.fixture
def query(spark, tmp_path):
    return Query(spark, tmp_path / "query")


@pytest.fixture
def writer(broker):
    def make(topic="t.a", **options):
        return RBMQWriter(broker.address, topic, exactly_once=True, **options)

    return make


class Crash(Exception):
    pass


def crash(df, batch_id):
    raise Crash


def test_a_stateful_query_goes_on_after_a_replay_which_nobody_sees(
    query, writer, logged, arrived, caplog
):
    counts = query.add("a b a", "a").rows.groupBy("value").count()
    query.rows = counts.selectExpr("concat(value, count) AS value", "count")
    with pytest.raises(Crash):
        query.run(writer(header_columns="count"), crash)
    assert sorted((m.data, m.headers["count"]) for m in arrived()) == [(b"a2", 2), (b"b1", 1)]
    assert "left out" not in caplog.text
    query.run(writer(header_columns="count"))
    assert [m.data for m in arrived()] == [b"a3"]
    assert sorted(logged()) == ["a2", "a3", "b1"]
    assert "left out the 2 rows of batch 0" in caplog.text


def test_empty_batches_and_partitions_add_nothing(query, writer, logged):
    query.rows = query.add("none", "a", "none", "b").rows.where("value != 'none'").repartition(2)
    query.run(writer())
    assert logged() == ["a", "b"]


def test_lost_offsets_are_an_error_and_a_deleted_checkpoint_starts_anew(query, writer, logged):
    query.add("a", "b").run(writer())
    for name in ("offsets", "commits"):
        shutil.rmtree(query.checkpoint / name)
    with pytest.raises(rbmq.LogError, match=r"batch 0 is older than batch 1.*checkpoint"):
        query.run(writer())
    assert logged() == ["a", "b"]
    shutil.rmtree(query.checkpoint)
    query.run(writer())
    assert logged() == ["a", "b", "a", "b"]


def test_offsets_lost_after_just_one_batch_are_an_error_until_the_writer_is_renamed(
    query, writer, logged
):
    query.add("a").run(writer())
    for name in ("offsets", "commits", "sources"):
        shutil.rmtree(query.checkpoint / name)
    query.rows = query.rows.selectExpr("explode(array('x', 'y', 'z')) AS value")
    for _ in ("the run that plans the batch", "a replay of it"):
        with pytest.raises(rbmq.LogError, match=r"batch 0 was planned after.*lost its offsets"):
            query.run(writer())
        assert logged() == ["a"]
    query.run(writer(name="anew"))
    assert logged() == ["a", "x", "y", "z"]


def test_a_replay_with_other_rows_is_still_a_replay(query, writer, logged):
    query.add("a")
    with pytest.raises(Crash):
        query.run(writer(), crash)
    query.rows = query.rows.selectExpr("explode(array('x', 'y', 'z')) AS value")
    query.run(writer())
    assert logged() == ["a"]


def test_two_queries_may_share_a_writer_and_a_log(spark, tmp_path, query, writer, logged):
    shared, inner = writer(), Query(spark, tmp_path / "inner").add("b")
    # The second runs while the first is amid its batch of the same number.
    query.add("a").run(lambda df, batch_id: inner.run(shared), shared)
    assert logged() == ["b", "a"]


def test_two_writers_in_one_query_fail_in_each_run_until_they_have_two_names(query, writer, logged):
    query.add("a")
    for _ in ("the first run", "a replay"):
        with pytest.raises(rbmq.LogError, match=r"batch 0 .* a name of its own"):
            query.run(writer(), writer("t.b"))
        assert logged() == ["a"]
    query.add("b").run(writer(), writer("t.b", name="second"))
    assert logged() == ["a", "a", "b", "b"]


def test_a_batch_that_no_one_log_keeps_fails_whole_and_can_be_run_again(
    query, writer, logged, arrived
):
    def to(*topics):
        def sink(df, batch_id):
            rows = df.selectExpr("value", f"explode(array{topics}) AS topic")
            writer(None).write(rows.withColumn("topic", rows.topic.cast("binary")))

        return sink

    query.add("a")
    for topics in [("v.a", "t.a"), ("t.a", "v.a"), ("t.a", "u.a")]:
        with pytest.raises(rbmq.LogError, match=r"[uv]\.a"):
            query.run(to(*topics))
    assert logged() == logged("other") == arrived() == []
    query.run(to("t.a", "t.b"))
    assert logged() == ["a", "a"]


def test_a_broker_that_refuses_a_task_raises_log_error_on_the_driver(query):
    with rbmq.Broker("127.0.0.1:0") as diskless, pytest.raises(rbmq.LogError, match="data_dir"):
        query.add("a").run(RBMQWriter(diskless.address, "t.a", exactly_once=True))


def test_a_batch_beyond_max_staged_raises_log_error_on_the_driver(query, tmp_path):
    path = tmp_path / "small.toml"
    path.write_text('[broker]\ndata_dir = "small"\nmax_staged = "4KiB"\nlogs.t.topics = ["t"]')
    with rbmq.Broker("127.0.0.1:0", config=path) as small:
        writer = RBMQWriter(small.address, "t", exactly_once=True)
        with pytest.raises(rbmq.LogError, match="max_staged"):
            query.add("row " * 10_000).run(writer)


def test_a_changed_job_group_is_refused(query, writer, logged):
    def regroup(df, batch_id):
        df.sparkSession.sparkContext.setJobGroup("mine", "a description")

    with pytest.raises(ValueError, match=r"job group.*'mine'.*setJobDescription"):
        query.add("a").run(regroup, writer())
    assert logged() == []


def test_outside_a_streaming_query_it_is_refused(spark, writer):
    df = spark.sql("SELECT 'a' AS value")
    with pytest.raises(ValueError, match=r"streaming query.*foreachBatch"):
        writer().write(df)
    with pytest.raises(ValueError, match=r"streaming query.*foreachBatch"):
        writer()(df, 0)
