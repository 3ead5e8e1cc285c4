"""RabbitMQ's programs for the round trip under load."""

from collections.abc import Callable, Iterable
from itertools import repeat

from benchmarks.systems.rabbitmq import RabbitMq, _connect, _exchange, _queue


class RabbitMqOpenLoop(RabbitMq):
    """The same server, exchanges and echo."""

    def send_pings(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        with _connect(address) as connection:
            channel = connection.channel()
            exchange = _exchange(channel, address, "ping")
            for burst in bursts:
                for _ in repeat(None, burst):
                    channel.basic_publish(exchange, "", payload)

    def receive_pongs(
        self, address: str, ready: Callable[[], None], arrived: Callable[[], None]
    ) -> None:
        channel = _connect(address).channel()
        channel.basic_consume(_queue(channel, address, "pong"), lambda *_: arrived(), auto_ack=True)
        ready()
        channel.start_consuming()
