"""Whether the broker has the logs that the service needs, and how its user may read them."""

import contextlib
from collections.abc import Sequence

from rbmq import LogError, NotAuthorized
from rbmq._connector import LogOffsets, lies_within, overlap
from spark_connector import _log_ranges as ranges
from spark_connector._options import ReadOptions
from spark_connector._publishers import Destination

_AFTER_LOSS = "to start anew from the beginning of both logs, delete the checkpoint"


def check_logs(
    destination: Destination, names: Sequence[str], topic: str
) -> tuple[Destination, list[ReadOptions]]:
    """Returns the destination with all its cluster's brokers, and the options for each log."""
    with ranges.connect(_options_for(destination, names[0])) as client:
        # A task that starts after the given brokers have gone could learn of no other.
        destination = destination._replace(address=client.addresses)
        logs = [_readable(client, destination, name, topic) for name in names]
        _check_kept(client, topic)
    return destination, logs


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
