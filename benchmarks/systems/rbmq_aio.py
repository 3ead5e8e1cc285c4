"""RBMQ through `rbmq.aio`, on uvloop as nats-py is."""

from collections.abc import Callable, Iterable
from itertools import repeat

import uvloop

from rbmq import aio
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import END


class RbmqAio(Rbmq):
    """The same broker; each program is one coroutine."""

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        uvloop.run(self._publish(address, payload, bursts))

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        uvloop.run(self._subscribe(address, size, ready, done))

    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        uvloop.run(self._ping(address, payload, laps))

    def echo(self, address: str, ready: Callable[[], None]) -> None:
        uvloop.run(self._echo(address, ready))

    def request(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        uvloop.run(self._request(address, payload, laps))

    def respond(self, address: str, ready: Callable[[], None]) -> None:
        uvloop.run(self._respond(address, ready))

    async def _publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        async with aio.Publisher(address, config=self.config) as publisher:
            for burst in bursts:
                for _ in repeat(None, burst):
                    await publisher.publish("data", payload)
            await publisher.publish("data", END)

    async def _subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        copy = size < self.in_place_from
        async with aio.Subscriber(address, "data", copy=copy, config=self.config) as subscriber:
            ready()
            count = 0
            async for message in subscriber:
                if len(message.data) != size:
                    break
                count += 1
            done(count)

    async def _ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        async with (
            aio.Subscriber(address, "pong", config=self.config) as subscriber,
            aio.Publisher(address, config=self.config) as publisher,
        ):
            for _ in laps:
                await publisher.publish("ping", payload)
                _echoed = (await subscriber.receive()).data

    async def _echo(self, address: str, ready: Callable[[], None]) -> None:
        async with (
            aio.Subscriber(address, "ping", config=self.config) as subscriber,
            aio.Publisher(address, config=self.config) as publisher,
        ):
            ready()
            async for message in subscriber:
                await publisher.publish("pong", message.data)

    async def _request(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        async with aio.Publisher(address, config=self.config) as publisher:
            for _ in laps:
                _reply = (await publisher.request("ask", payload)).data

    async def _respond(self, address: str, ready: Callable[[], None]) -> None:
        async with aio.Subscriber(address, "ask", config=self.config) as subscriber:
            ready()
            async for message in subscriber:
                message.reply(message.data)
