"""On an executor: the publishers that a Python worker keeps from one task to the next.

Spark reuses its workers but unpickles the writer anew for each task, so they live in this module.
A worker runs one task at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import rbmq
from rbmq import Config
from rbmq._connector import StagePublisher, Token

# Enough for the writers of one application; each holds a connection and a buffer.
MAX_IDLE = 8
# Seconds that a task waits for a broker that has gone to come back, before it fails.
PATIENCE = 30


class Destination(NamedTuple):
    """What two writers must have in common to share a publisher."""

    address: str
    config: Config
    name: str | None
    token: Token | None = None


_idle: list[tuple[Destination, rbmq.Publisher]] = []


@contextmanager
def borrow_publisher(destination: Destination) -> Iterator[rbmq.Publisher]:
    """Lend a live publisher and flush it afterwards. It is kept only if all went well."""
    publisher = _take_idle(destination) or rbmq.Publisher(
        destination.address,
        config=destination.config,
        name=destination.name,
        token=destination.token,
        give_up_after=PATIENCE,
    )
    try:
        yield publisher
        publisher.flush()
    except BaseException:
        _discard(publisher)
        raise
    _idle.append((destination, publisher))
    if len(_idle) > MAX_IDLE:
        _, least_recent = _idle.pop(0)
        _discard(least_recent)


@contextmanager
def open_stage(destination: Destination, writer: str) -> Iterator[StagePublisher]:
    """A publisher for one attempt of one task. Its stage is on disk once the block has ended."""
    publisher = StagePublisher(
        destination.address,
        writer,
        config=destination.config,
        name=destination.name,
        token=destination.token,
        give_up_after=PATIENCE,
    )
    try:
        yield publisher
        publisher.close()
    except BaseException:
        _discard(publisher)
        raise


def _take_idle(destination: Destination) -> rbmq.Publisher | None:
    for position, (known, publisher) in enumerate(_idle):
        if known == destination:
            del _idle[position]
            # Its broker may have gone, or it may have come to this process through a fork.
            if publisher.connected:
                return publisher
            _discard(publisher)
            break
    return None


def _discard(publisher: rbmq.Publisher) -> None:
    # What is unsent belongs to a failed task, whose own error is the one to report.
    with suppress(rbmq.Error):
        publisher.close(timeout=0)
