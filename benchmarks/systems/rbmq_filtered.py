"""RBMQ with headers on every message, and a subscriber that may filter by them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat

import rbmq
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import END

_LATE: dict[str, str | int] = {"carrier": "UA", "delay": 75}
_ON_TIME: dict[str, str | int] = {"carrier": "B6", "delay": -3}


@dataclass
class FilteredRbmq(Rbmq):
    """Late flights and punctual ones alternate, and `where` passes one message in `one_in`."""

    where: str | None = None
    one_in: int = 1

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        with rbmq.Publisher(address, config=self.config) as publisher:
            for burst in bursts:
                for _ in repeat(None, burst // 2):
                    publisher.publish("data", payload, _LATE)
                    publisher.publish("data", payload, _ON_TIME)
            publisher.publish("data", END, _LATE)

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        with rbmq.Subscriber(address, "data", where=self.where, config=self.config) as subscriber:
            ready()
            count = 0
            for message in subscriber:
                if len(message.data) != size:
                    break
                count += 1
            done(count * self.one_in)
