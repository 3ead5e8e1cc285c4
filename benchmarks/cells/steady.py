"""A flood in two halves, of which the first lets windows and buffers settle."""

import contextlib
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import ClassVar, NamedTuple

import rbmq
from rbmq._bench.cells import SECONDS_TO_DRAIN, bursts_for, check_count
from rbmq._bench.processes import Report, collect, worker
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import END


class Tally(NamedTuple):
    """The messages of one half, and the seconds that they were under way in all, if stamped."""

    messages: int
    delays: float = 0.0


class Half(NamedTuple):
    """What the subscriber saw: messages a second, and their mean delay in seconds."""

    rate: float
    delay: float


@dataclass(frozen=True)
class SteadyFlood:
    """END follows each half, which is timed from the END before it, as the subscriber gets them.

    So the second half counts neither the filling of the path nor its draining.
    """

    system: Rbmq
    size: int
    # Bursts have as many messages as they would at this size. None stands for `size`.
    burst_as_for: ClassVar[int | None] = None
    # The first half goes on until it has carried this much, however long that takes.
    warm_up_bytes: ClassVar[int] = 0

    def run(self, seconds: float) -> tuple[Half, Half]:
        environment = self.system.environment
        with self.system.serve(self.size) as server, contextlib.ExitStack() as stack:
            receive = partial(self._receive, server.address)
            subscriber = stack.enter_context(worker("subscriber", receive, environment))
            collect([subscriber])
            send = partial(self._send, server.address, seconds)
            publisher = stack.enter_context(worker("publisher", send, environment))
            (start, sent), halves = collect([publisher, subscriber], seconds + SECONDS_TO_DRAIN)
        seen = []
        for count, (tally, end) in zip(sent, halves, strict=True):
            check_count(tally.messages, count)
            seen.append(Half(count / (end - start), tally.delays / count))
            start = end
        return seen[0], seen[1]

    def sender(self, publisher: rbmq.Publisher, address: str) -> Callable[[int], None]:
        """A function that publishes so many messages."""
        payload = random.randbytes(self.size)

        def send(count: int) -> None:
            for _ in repeat(None, count):
                publisher.publish("data", payload)

        return send

    def taker(self, subscriber: rbmq.Subscriber, address: str) -> Callable[[], Tally]:
        """A function that receives up to the next payload of another size."""

        def take() -> Tally:
            size, count = self.size, 0
            for message in subscriber:
                if len(message.data) != size:
                    break
                count += 1
            return Tally(count)

        return take

    def _send(self, address: str, seconds: float, report: Report) -> None:
        logging.disable(logging.WARNING)  # It may say that it is held back.
        with rbmq.Publisher(address, config=self.system.config) as publisher:
            send = self.sender(publisher, address)
            start, sent = time.monotonic(), [0, 0]
            for half in range(2):
                for burst in bursts_for(self.burst_as_for or self.size, seconds / 2):
                    send(burst)
                    sent[half] += burst
                if not half and (owed := self.warm_up_bytes // self.size - sent[half]) > 0:
                    send(owed)
                    sent[half] += owed
                publisher.publish("data", END)
        report((start, sent))

    def _receive(self, address: str, report: Report) -> None:
        copy = self.size < self.system.in_place_from
        with rbmq.Subscriber(address, "data", copy=copy, config=self.system.config) as subscriber:
            take = self.taker(subscriber, address)
            report(None)
            report([(take(), time.monotonic()) for _ in range(2)])
