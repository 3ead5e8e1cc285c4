"""RBMQ under the harness, used as any program would use it."""

import contextlib
import logging
import math
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat

import rbmq
from rbmq._bench.address import own_broker
from rbmq._bench.processes import Report, collect, worker
from rbmq._bench.system import END, RequestReply, Server
from rocketbufs import Config


@dataclass
class Rbmq(RequestReply):
    """The broker and all clients share one config. Payloads from `in_place_from` are not copied."""

    name: str
    config: Config
    in_place_from: float = math.inf

    @contextlib.contextmanager
    def serve(self, size: int) -> Iterator[Server]:
        with worker("broker", self._broker, self.environment) as broker:
            (address,) = collect([broker])
            yield Server(address, broker.pid)

    def _broker(self, report: Report) -> None:
        # A run ends by killing its clients, which the broker would warn of.
        logging.disable(logging.WARNING)
        with own_broker(self.config) as broker:
            report(self._address_of(broker))
            signal.pause()

    def _address_of(self, broker: rbmq.Broker) -> str:
        return broker.address

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        with rbmq.Publisher(address, config=self.config) as publisher:
            for burst in bursts:
                for _ in repeat(None, burst):
                    publisher.publish("data", payload)
            publisher.publish("data", END)

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        copy = size < self.in_place_from
        with rbmq.Subscriber(address, "data", copy=copy, config=self.config) as subscriber:
            ready()
            count = 0
            for message in subscriber:
                if len(message.data) != size:
                    break
                count += 1
            done(count)

    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        with (
            rbmq.Subscriber(address, "pong", config=self.config) as subscriber,
            rbmq.Publisher(address, config=self.config) as publisher,
        ):
            for _ in laps:
                publisher.publish("ping", payload)
                _echoed = subscriber.receive().data

    def echo(self, address: str, ready: Callable[[], None]) -> None:
        with (
            rbmq.Subscriber(address, "ping", config=self.config) as subscriber,
            rbmq.Publisher(address, config=self.config) as publisher,
        ):
            ready()
            for message in subscriber:
                publisher.publish("pong", message.data)

    def send_pings(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        with rbmq.Publisher(address, config=self.config) as publisher:
            for burst in bursts:
                for _ in repeat(None, burst):
                    publisher.publish("ping", payload)

    def receive_pongs(
        self, address: str, ready: Callable[[], None], arrived: Callable[[], None]
    ) -> None:
        with rbmq.Subscriber(address, "pong", config=self.config) as subscriber:
            ready()
            for message in subscriber:
                _echoed = message.data
                arrived()

    def request(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        with rbmq.Publisher(address, config=self.config) as publisher:
            for _ in laps:
                _reply = publisher.request("ask", payload).data

    def respond(self, address: str, ready: Callable[[], None]) -> None:
        with rbmq.Subscriber(address, "ask", config=self.config) as subscriber:
            ready()
            for message in subscriber:
                message.reply(message.data)
