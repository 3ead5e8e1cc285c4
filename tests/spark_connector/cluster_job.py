"""The job that test_cluster.py submits: flights into a log, with places at which it stops.

At each place it makes a file, and goes on when the test has made another. It stops there only once.
"""

import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import SparkSession

from spark_connector import RBMQWriter, _writer
from spark_connector._exactly_once import commit, stage

folder, address = Path(sys.argv[1]), sys.argv[2]


def stop_at(place):
    if not (folder / place).exists():
        (folder / place).touch()
        while not (folder / f"{place}, go on").exists():
            time.sleep(0.01)


def other_rows(batches):
    for batch in batches:
        value, topic = batch.slice(len(batch) // 2).columns
        yield pa.RecordBatch.from_pydict({"value": pc.utf8_reverse(value), "topic": topic})


def interrupted(batches):
    for batch in batches:
        yield batch
        stop_at("amid a task")


def stage_with_faults(destination, query_id, batches, **options):
    task = TaskContext.get()
    if (task.getLocalProperty("streaming.sql.batchId"), task.partitionId()) == ("0", 0):
        if task.attemptNumber() == 0:
            staged = stage(destination, query_id, other_rows(batches), **options)
            (folder / "staged in vain").write_text(str(staged.messages))
            raise RuntimeError("this task fails after it has staged")
        batches = interrupted(batches)
    return stage(destination, query_id, batches, **options)


def commit_with_stops(destination, batch, results):
    stop_at(f"before commit {batch.batch_id}")
    commit(destination, batch, results)
    stop_at(f"after commit {batch.batch_id}")


_writer.stage, _writer.commit = stage_with_faults, commit_with_stops

spark = SparkSession.builder.getOrCreate()
lines = spark.readStream.option("maxFilesPerTrigger", 4).text(str(folder / "in"))
flights = lines.where("value NOT LIKE 'time_hour%'").selectExpr(
    "value", "concat('flights.', split(value, ',')[3]) AS topic"
)
(
    flights.writeStream.foreachBatch(RBMQWriter(address, exactly_once=True))
    .option("checkpointLocation", str(folder / "checkpoint"))
    .trigger(availableNow=True)
    .start()
    .awaitTermination()
)
spark.stop()
