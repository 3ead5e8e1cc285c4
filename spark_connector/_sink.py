"""The writers of `format("rbmq")`. Spark gives them whole rows, so the tasks make the messages."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import types
from pyspark.sql.datasource import (
    DataSourceArrowWriter,
    DataSourceStreamArrowWriter,
    WriterCommitMessage,
)

from spark_connector import _json
from spark_connector._columns import check_columns, check_json_columns
from spark_connector._exactly_once import MicroBatch, Staged, commit, current_batch, stage
from spark_connector._options import WriteOptions
from spark_connector._publishers import Destination, borrow_publisher


@dataclass
class _StagedTask(WriterCommitMessage):
    """Spark commits in a process that knows nothing of the query, so the tasks tell it."""

    batch: MicroBatch
    staged: Staged | None


class _Writer:
    def __init__(self, options: WriteOptions, schema: types.StructType) -> None:
        with_topic = options.topic is None
        check_columns(schema, with_topic=with_topic, header_columns=options.header_columns)
        if "value" not in schema.names:
            check_json_columns(schema)
        self._options, self._names = options, schema.names
        self._destination = Destination(options.address, options.config, None, options.token)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        topic, headers = self._options.topic, self._options.header_columns
        batches = map(self._messages, iterator)
        if self._options.exactly_once:
            task = TaskContext.get()
            assert task is not None
            ids = current_batch(task.getLocalProperty)
            return _StagedTask(
                ids,
                stage(
                    self._destination, ids.query_id, batches, topic=topic, header_columns=headers
                ),
            )
        with borrow_publisher(self._destination) as publisher:
            for batch in batches:
                publisher.publish_arrow(batch, topic=topic, header_columns=headers)
        return WriterCommitMessage()

    def _messages(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        named = list(zip(self._names, rows.columns, strict=True))
        columns = dict(named)
        if "value" not in columns:
            fields = [(name, column) for name, column in named if name != "topic"]
            columns["value"] = _json.objects(fields, rows.num_rows)
        for name in self._options.header_columns:
            if pa.types.is_temporal(columns[name].type):
                columns[name] = _json.iso_times(columns[name])
        return pa.RecordBatch.from_pydict(columns)


class BatchWriter(_Writer, DataSourceArrowWriter):
    pass


class StreamWriter(_Writer, DataSourceStreamArrowWriter):
    def commit(self, messages: list[WriterCommitMessage | None], batchId: int) -> None:
        if tasks := [message for message in messages if isinstance(message, _StagedTask)]:
            batch = tasks[0].batch._replace(batch_id=batchId)
            commit(self._destination, batch, [task.staged for task in tasks])
