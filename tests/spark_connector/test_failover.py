"""An exactly-once query on a cluster of brokers, which die under it."""

import os

import pytest

from spark_connector import RBMQWriter
from tests.support.logs import LogClients
from tests.support.waiting import WAIT, until

pytestmark = [pytest.mark.slow, pytest.mark.tcp_only]

# Spark passes rows from one step to the next in parts of 10,000, and holds back the last of them.
ROWS, PARTITIONS, PARTS_BEFORE_THE_PAUSE = 100_000, 2, 4


@pytest.mark.timeout(20 * WAIT)
def test_a_query_goes_on_and_writes_each_row_once_as_each_broker_dies_under_its_tasks(
    spark, make_cluster, own, tmp_path
):
    cluster = make_cluster()
    mq = LogClients(cluster.address, cluster.config, own)
    mq.admin().create_log("t", ["t.>"], shards=4)
    (source := tmp_path / "in").mkdir()
    for batch in range(len(cluster.brokers)):
        (source / str(batch)).write_text("\n".join(str(batch * ROWS + n) for n in range(ROWS)))
        os.utime(source / str(batch), (batch + 1, batch + 1))  # Spark takes the oldest first.

    def pause_midway(parts):
        import time  # This function travels to the tasks without its module.

        for count, part in enumerate(parts):
            batch = int(part["value"][0].as_py()) // ROWS
            while count == PARTS_BEFORE_THE_PAUSE and not (tmp_path / f"killed {batch}").exists():
                time.sleep(0.01)
            yield part

    def is_staging():
        for broker in cluster.brokers:
            with broker.admin() as admin:
                if any(each["messages"] for each in admin.stats()["publishers"]):
                    return True
        return False

    rows = spark.readStream.option("maxFilesPerTrigger", 1).text(str(source))
    rows = rows.repartition(PARTITIONS).selectExpr("value", "concat('t.', int(value) % 50) topic")
    writer = RBMQWriter(cluster.address, exactly_once=True, config=cluster.config)

    def write(df, batch):
        until((tmp_path / f"begin {batch}").exists, 4 * WAIT)
        writer(df.mapInArrow(pause_midway, df.schema), batch)

    stream = rows.writeStream.foreachBatch(write).trigger(availableNow=True)
    query = stream.option("checkpointLocation", str(tmp_path / "checkpoint")).start()
    try:
        for batch, broker in enumerate(cluster.brokers):
            (tmp_path / f"begin {batch}").touch()
            until(lambda: not query.isActive or is_staging(), 4 * WAIT)
            assert query.exception() is None
            cluster.await_in_sync()
            broker.kill()
            (tmp_path / f"killed {batch}").touch()
            until(lambda n=batch: len(query.recentProgress) > n or not query.isActive, 4 * WAIT)
            broker.start()
        assert query.awaitTermination(4 * WAIT)
    finally:
        query.stop()
    count = len(cluster.brokers) * ROWS
    assert mq.entry()["next_offset"] == count
    reader = mq.reader()
    assert sorted(int(reader.receive(WAIT).data) for _ in range(count)) == list(range(count))
