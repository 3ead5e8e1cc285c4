"""`serve_matches`, which checks its arguments before it starts the query."""

import logging
import os
import weakref
from typing import TYPE_CHECKING, Literal

from pyspark.sql import SparkSession

from rbmq._connector import (
    ConfigLike,
    UsageError,
    check_name,
    check_topic,
    parse_addresses,
    portable,
    resolve_config,
    token_of,
)
from spark_connector._publishers import Destination
from spark_connector._register import require_data_sources
from spark_connector._serving.policy import Scale
from spark_connector._serving.settings import Settings
from spark_connector._sessions import context_of

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql.streaming.query import StreamingQuery

_log = logging.getLogger("spark_connector")
_scaling: "weakref.WeakKeyDictionary[SparkContext, StreamingQuery]" = weakref.WeakKeyDictionary()


def serve_matches(
    spark: SparkSession,
    address: str,
    *,
    events: str,
    subscriptions: str,
    topic: str,
    checkpoint: str | os.PathLike[str],
    scale: Scale | None = None,
    placement: Literal["content", "hash"] = "content",
    config: ConfigLike = None,
    token: str | None = None,
) -> "StreamingQuery":
    """Starts a query that publishes each event on `topic.id` for every subscription it matches.

    `events` and `subscriptions` name logs. A subscription is a message whose topic ends in its id,
    whose payload is a filter or empty to cancel, and whose headers the filter may name as `:name`.
    An event meets the subscriptions that stood when it was appended, and each match reaches the log
    that keeps its topic exactly once.
    """
    require_data_sources(spark, "serve_matches", "call match")
    if (context := context_of(spark)) is None:
        raise UsageError("serve_matches places tasks on executors, which Spark Connect cannot")
    # These need that newer Spark.
    from spark_connector._serving.logs import check_logs
    from spark_connector._serving.query import start_query

    _check_arguments(events, subscriptions, topic, checkpoint := os.fspath(checkpoint), placement)
    scale = _usable(scale, context)
    parse_addresses(address)
    destination = Destination(address, portable(resolve_config(config)), None, token_of(token))
    destination, logs = check_logs(destination, [events, subscriptions], topic)
    settings = Settings(logs[0], logs[1], destination, topic, placement == "content", scale)
    query = start_query(spark, settings, checkpoint)
    if scale:
        _scaling[context] = query
    return query


def _check_arguments(
    events: str, subscriptions: str, topic: str, checkpoint: str, placement: str
) -> None:
    for name, log in {"events": events, "subscriptions": subscriptions}.items():
        if not isinstance(log, str):
            raise TypeError(f"{name} is the name of a log, not a {type(log).__name__}")
        check_name(log, "a log's name")
    if events == subscriptions:
        raise UsageError(f"events and subscriptions are both {events!r}; give each its own log")
    check_topic(topic)
    if not checkpoint:
        raise UsageError("checkpoint is empty; name a folder that outlives the driver")
    if placement not in ("content", "hash"):
        raise UsageError(f"placement is 'content' or 'hash', not {placement!r}")


def _usable(scale: Scale | None, context: "SparkContext") -> Scale | None:
    if scale is None:
        return None
    if not isinstance(scale, Scale):
        raise TypeError(f"scale is a spark_connector.Scale or None, not {type(scale).__name__}")
    if context._jsc.sc().isLocal():
        _log.warning("scale has no effect, because the master %s has no executors", context.master)
        return None
    if context._jsc.sc().executorAllocationManager().isDefined():
        raise UsageError(
            "scale and spark.dynamicAllocation.enabled would both set the number of executors; "
            "turn one of them off"
        )
    if (rival := _scaling.get(context)) and rival.isActive:
        raise UsageError(
            f"the query {rival.id} scales this application's executors already; "
            "leave scale out, or use another application"
        )
    return scale
