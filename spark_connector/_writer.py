"""The sink: a Spark job whose tasks publish their own partitions."""

import pickle
from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame

from rbmq import LogError
from rbmq._connector import (
    ConfigLike,
    UsageError,
    check_topic,
    parse_addresses,
    portable,
    resolve_config,
    token_of,
)
from spark_connector._batches import map_in_arrow
from spark_connector._checkpoints import planned_in_session
from spark_connector._columns import select_message_columns
from spark_connector._exactly_once import MicroBatch, Staged, commit, current_batch, stage
from spark_connector._publishers import Destination, borrow_publisher
from spark_connector._sessions import context_of


class RBMQWriter:
    """Publishes each row of a DataFrame as one message. Give it to `foreachBatch`, or call `write`.

    The payload is the column `value` (string or binary) or, without one, the row as JSON. The topic
    is `topic`, or else the column of that name. Each of `header_columns` becomes a header. Beside
    `value`, the columns `headers` and `key` give headers too. `name` labels the publishers in the
    broker's statistics. `config` is read here, on the driver, and travels to the tasks with its
    `ca` and with `token`.

    A task that Spark retries publishes its rows again. With `exactly_once`, each micro-batch
    reaches the log that keeps its topics whole and once, and `name` tells the writers of one query
    apart.
    """

    def __init__(
        self,
        address: str,
        topic: str | None = None,
        *,
        header_columns: Iterable[str] = (),
        exactly_once: bool = False,
        name: str | None = None,
        config: ConfigLike = None,
        token: str | None = None,
    ) -> None:
        if isinstance(header_columns, str):
            header_columns = [header_columns]
        self._header_columns = tuple(header_columns)
        for column in self._header_columns:
            if not isinstance(column, str):
                raise TypeError(f"header_columns holds names, not {type(column).__name__} objects")
        if not isinstance(topic, str | None):
            raise TypeError(
                f"topic is a str, not {type(topic).__name__}; "
                "for a topic per row, leave it out and add a column named 'topic'"
            )
        if not isinstance(exactly_once, bool):
            raise TypeError(f"exactly_once is True or False, not {exactly_once!r}")
        if not isinstance(name, str | None):
            raise TypeError(f"name is a str, not {type(name).__name__}")
        # A mistake shows here, and not in the log of an executor once the stream has data.
        parse_addresses(address)
        if topic is not None:
            check_topic(topic)
        self._topic, self._exactly_once = topic, exactly_once
        self._destination = Destination(
            address, portable(resolve_config(config)), name, token_of(token)
        )

    def __call__(self, df: DataFrame, batch_id: int) -> None:
        """Publish one micro-batch of a streaming query."""
        self.write(df)

    def write(self, df: DataFrame) -> None:
        """Publish every row, and return once the broker has routed them all."""
        if df.isStreaming:
            raise UsageError(
                "write takes a plain DataFrame; for a stream, "
                "use df.writeStream.foreachBatch(writer).start()"
            )
        columns, names = select_message_columns(
            df, with_topic=self._topic is None, header_columns=self._header_columns
        )
        if self._exactly_once:
            self._stage_and_commit(columns, names, _batch_of(df))
        else:
            self._publish(columns, names)

    def _publish(self, columns: DataFrame, names: list[str]) -> None:
        def publish_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            with borrow_publisher(self._destination) as publisher:
                for batch in _named(batches, names):
                    publisher.publish_arrow(
                        batch, topic=self._topic, header_columns=self._header_columns
                    )
            yield from ()

        # The tasks yield no rows; the noop format is only the action that makes Spark run them.
        job = map_in_arrow(columns, publish_partition, "unused boolean")
        job.write.format("noop").mode("append").save()

    def _stage_and_commit(self, columns: DataFrame, names: list[str], batch: MicroBatch) -> None:
        query_id = batch.query_id  # The batch holds the session, which cannot go to a task.

        def stage_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            outcome: Staged | LogError | None
            try:
                outcome = stage(
                    self._destination,
                    query_id,
                    _named(batches, names),
                    topic=self._topic,
                    header_columns=self._header_columns,
                )
            except LogError as refusal:
                # Raised here, it would reach the driver as text, after retries that stage more.
                outcome = refusal
            yield pa.RecordBatch.from_pydict({"outcome": [pickle.dumps(outcome)]})

        # A replayed batch runs too, because a stateful query saves its state as its rows are read.
        # Spark returns the rows of just one attempt of each task.
        rows = map_in_arrow(columns, stage_partition, "outcome binary").collect()
        outcomes = [pickle.loads(row.outcome) for row in rows]
        for outcome in outcomes:
            if isinstance(outcome, LogError):
                raise outcome
        commit(self._destination, batch, outcomes)


def _named(batches: Iterable[pa.RecordBatch], names: list[str]) -> Iterator[pa.RecordBatch]:
    return (pa.RecordBatch.from_arrays(batch.columns, names=names) for batch in batches)


def _batch_of(df: DataFrame) -> MicroBatch:
    if (context := context_of(df.sparkSession)) is None:
        raise UsageError(
            "Spark Connect does not tell foreachBatch which query it serves; for exactly once, "
            'use writeStream.format("rbmq").option("exactlyOnce", True)'
        )
    batch = current_batch(context.getLocalProperty)
    return batch._replace(
        planned_at=partial(planned_in_session, df.sparkSession, batch.query_id, batch.batch_id)
    )
