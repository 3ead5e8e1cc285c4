"""The writers of `format("rbmq")`. Spark gives them whole rows, so the tasks make the messages."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import types
from pyspark.sql.datasource import (
    DataSourceArrowWriter,
    DataSourceStreamArrowWriter,
    WriterCommitMessage,
)

from rbmq._connector import UsageError
from spark_connector import _json
from spark_connector._checkpoints import planned_in_folder
from spark_connector._columns import (
    CASE_SENSITIVE,
    Layout,
    Names,
    check_json_columns,
    is_true,
    layout_of,
)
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
        self._options, self._schema = options, schema
        self._destination = Destination(options.address, options.config, None, options.token)
        # Only the tasks learn the session's settings. Here, refuse what would fail under either.
        try:
            self._layout(case_sensitive=False)
        except UsageError as by_default:
            try:
                self._layout(case_sensitive=True)
            except UsageError:
                raise by_default from None

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        topic, headers = self._options.topic, self._options.header_columns
        task = TaskContext.get()
        assert task is not None
        layout = self._layout(case_sensitive=is_true(task.getLocalProperty(CASE_SENSITIVE)))
        batches = (self._messages(rows, layout) for rows in iterator)
        if self._options.exactly_once:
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

    def _layout(self, *, case_sensitive: bool) -> Layout:
        layout = layout_of(
            self._schema,
            Names(self._schema, case_sensitive),
            with_topic=self._options.topic is None,
            header_columns=self._options.header_columns,
        )
        check_json_columns(self._schema, layout)
        return layout

    def _messages(self, rows: pa.RecordBatch, layout: Layout) -> pa.RecordBatch:
        columns = {name: rows.column(position) for name, position in layout.sent.items()}
        for name, column in columns.items():
            if pa.types.is_temporal(column.type):
                columns[name] = _json.iso_times(column)
        if layout.json is not None:
            fields = [(self._schema[at].name, rows.column(at)) for at in layout.json]
            columns["value"] = _json.objects(fields, rows.num_rows)
        return pa.RecordBatch.from_pydict(columns)


class BatchWriter(_Writer, DataSourceArrowWriter):
    pass


class StreamWriter(_Writer, DataSourceStreamArrowWriter):
    def commit(self, messages: list[WriterCommitMessage | None], batchId: int) -> None:
        if tasks := [message for message in messages if isinstance(message, _StagedTask)]:
            planned_at = partial(planned_in_folder, self._options.checkpoint, batchId)
            batch = tasks[0].batch._replace(batch_id=batchId, planned_at=planned_at)
            commit(self._destination, batch, [task.staged for task in tasks])
