"""`serve_matches`, which checks its arguments before it starts the query."""

import contextlib
import logging
import os
import weakref
from typing import TYPE_CHECKING, Literal

from pyspark.sql import SparkSession

from rbmq import LogError, NotAuthorized
from rbmq._connector import (
    ConfigLike,
    LogOffsets,
    UsageError,
    check_name,
    check_topic,
    lies_within,
    overlap,
    parse_addresses,
    portable,
    resolve_config,
    token_of,
)
from spark_connector import _log_ranges as ranges
from spark_connector._options import ReadOptions
from spark_connector._publishers import Destination
from spark_connector._register import require_data_sources
from spark_connector._serving.policy import Scale
from spark_connector._serving.settings import Settings
from spark_connector._sessions import context_of

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql.streaming.query import StreamingQuery

_log = logging.getLogger("spark_connector")
_AFTER_LOSS = "to start anew from the beginning of both logs, delete the checkpoint"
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
    from spark_connector._serving.query import start_query  # It needs that newer Spark.

    _check_arguments(events, subscriptions, topic, checkpoint := os.fspath(checkpoint), placement)
    scale = _usable(scale, context)
    parse_addresses(address)
    destination = Destination(address, portable(resolve_config(config)), None, token_of(token))
    with ranges.connect(_options_for(destination, events)) as client:
        # A task that starts after the given brokers have gone could learn of no other.
        destination = destination._replace(address=client.addresses)
        logs = [_readable(client, destination, log, topic) for log in (events, subscriptions)]
        _check_kept(client, topic)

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


def _options_for(destination: Destination, log: str) -> ReadOptions:
    address, config, _, token = destination
    return ReadOptions(address, config, token, log, [">"], after_loss=_AFTER_LOSS)


def _readable(client: LogOffsets, destination: Destination, log: str, topic: str) -> ReadOptions:
    options = _options_for(destination, log)
    extent = ranges.extents_of(options, client)[0]
    for own in (f"{topic}.*", f"{topic}-errors.*"):
        if any(overlap(each, own) for each in extent.topics):
            raise LogError(
                f"the log {log!r} keeps topics in {own!r}, so the service would read what it "
                "publishes itself; keep those in another log"
            )
    end = extent.range(extent.next, extent.next)
    try:
        ranges.open_range(options, end, "latest").close()
    except NotAuthorized:  # The user may not read every topic, but must have all of this log's.
        options = options._replace(patterns=list(extent.topics))
        ranges.open_range(options, end, "latest").close()
    return options


def _check_kept(client: LogOffsets, topic: str) -> None:
    with contextlib.suppress(NotAuthorized):  # Then the first commit tells.
        if not any(lies_within(f"{topic}.*", log["topics"]) for log in client.logs()):
            raise LogError(
                f"no log keeps all the topics in '{topic}.*', and matches go only to a log; "
                "see `rbmq log create`"
            )
