"""A batch that reaches a log whole and once: each task stages its rows, and the driver commits.

The broker knows a writer by its query's id and by `Destination.name`.
"""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from rbmq import LogError
from rbmq._connector import Committer, Staged, UsageError, id_of
from spark_connector._publishers import PATIENCE, Destination, open_stage

__all__ = ["MicroBatch", "Staged", "commit", "current_batch", "stage"]

_log = logging.getLogger("spark_connector")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# The run and the batch that each writer of this process handled last. The broker cannot tell two
# writers of one name apart in a replayed batch, because it takes each for the replay.
_handled: dict[tuple[str, str], tuple[str, int]] = {}


class MicroBatch(NamedTuple):
    """The query's id lasts as long as its checkpoint. Each start of the query is a new run."""

    query_id: str
    run_id: str
    batch_id: int
    planned_at: Callable[[], int | None] | None = None
    """On the driver: when Spark first planned it, by the checkpoint. None if that is unreadable."""


def current_batch(local_property: Callable[[str], str | None]) -> MicroBatch:
    """Takes `getLocalProperty`, of the SparkContext on the stream's thread or of a TaskContext."""
    query_id = local_property("sql.streaming.queryId")
    batch_id = local_property("streaming.sql.batchId")
    if query_id is None or batch_id is None:
        raise UsageError(
            "exactly once needs the ids of a streaming query, and this thread runs none; use "
            "df.writeStream.foreachBatch(writer).start(), or leave exactly_once out"
        )
    # StreamExecution makes the run's id the job group, by which it cancels the run's jobs.
    run_id = local_property("spark.jobGroup.id")
    if run_id is None or not _UUID.fullmatch(run_id):
        raise UsageError(
            "exactly once tells a query's runs apart by Spark's job group, which has been changed "
            f"to {run_id!r}; use setJobDescription in place of setJobGroup"
        )
    return MicroBatch(query_id, run_id, int(batch_id))


def stage(
    destination: Destination,
    query_id: str,
    batches: Iterable[pa.RecordBatch],
    *,
    topic: str | None,
    header_columns: Sequence[str],
) -> Staged | None:
    """In a task: publish to a new stage, as `publish_arrow` does. None if there are no rows."""
    filled = (batch for batch in batches if batch.num_rows)
    if (first := next(filled, None)) is None:
        return None
    messages = 0
    with open_stage(destination, id_of(query_id, destination.name)) as publisher:
        for batch in itertools.chain([first], filled):
            publisher.publish_arrow(batch, topic=topic, header_columns=header_columns)
            messages += batch.num_rows
    return Staged(publisher.stage, messages, topic or first["topic"][0].cast(pa.string()).as_py())


def commit(destination: Destination, batch: MicroBatch, results: Iterable[Staged | None]) -> None:
    """On the driver: append what the tasks have staged, unless an earlier run has done so."""
    writer = id_of(batch.query_id, destination.name)
    if _handled.get((destination.address, writer)) == (batch.run_id, batch.batch_id):
        raise LogError(
            f"batch {batch.batch_id} has been committed in this run already; "
            "give each writer in one query a name of its own"
        )
    if stages := [each for each in results if each is not None]:
        with Committer(
            destination.address, PATIENCE, config=destination.config, token=destination.token
        ) as committer:
            appended = committer.commit(
                writer, id_of(batch.run_id), batch.batch_id, stages, batch.planned_at
            )
        if not appended:
            _log.warning(
                "left out the %s rows of batch %d of query %s: an earlier run committed that batch",
                f"{sum(each.messages for each in stages):,}",
                batch.batch_id,
                batch.query_id,
            )
    _handled[destination.address, writer] = batch.run_id, batch.batch_id
