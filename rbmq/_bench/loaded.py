"""RBMQ under the harness with several publishers, a log, or filters."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice, repeat
from pathlib import Path

import rbmq
from rbmq._bench.disk import scratch
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.samples import sample_events, sample_filters
from rbmq._bench.system import END, Server

# The least at which a log's files still have their usual size.
LOG_SIZE = 512 << 20


@dataclass(kw_only=True)
class LoadedRbmq(Rbmq):
    """With `disk`, a log in a temporary folder there stores the flood.

    With `accounts`, the messages have headers, and each subscriber has `matches` sample filters for
    each account. So every message passes `matches` filters of every subscriber.
    """

    publishers: int = 1
    disk: Path | None = None
    accounts: int = 0
    matches: int = 1

    @contextlib.contextmanager
    def serve(self, size: int) -> Iterator[Server]:
        with contextlib.ExitStack() as stack:
            config = self.config
            if self.disk:
                folder = stack.enter_context(scratch(self.disk))
                logs = {"data": {"topics": "data", "max_size": LOG_SIZE}}
                config = config.replace(broker={"data_dir": folder, "logs": logs})
            yield stack.enter_context(Rbmq.serve(replace(self, config=config), size))

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        events = cycle(sample_events(self.accounts)) if self.accounts else repeat(None)
        with rbmq.Publisher(address, config=self.config) as publisher:
            for burst in bursts:
                for headers in islice(events, burst):
                    publisher.publish("data", payload, headers)
            publisher.publish("data", END, next(events))

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        # With the process's id in them, no two subscribers have a filter in common.
        filters = sample_filters(self.accounts, self.matches, os.getpid() * self.matches)
        with rbmq.Subscriber(address, config=self.config) as subscriber:
            for where in filters:
                subscriber.subscribe("data", where=where)
            if not filters:
                subscriber.subscribe("data")
            ready()
            count = 0
            for _ in range(self.publishers):
                for message in subscriber:
                    if len(message.data) != size:
                        break
                    count += 1
            done(count)
