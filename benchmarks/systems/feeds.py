"""Messages on many topics, through each system that routes by topic with wildcards."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import uvloop
from nats.aio.msg import Msg

import rbmq
from benchmarks.systems import nats, redis
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import END, System

# The topics and payloads that are due together.
Burst: TypeAlias = Sequence[tuple[str, bytes]]

_END_TOPIC = "xdp.end"


def carries_feed(system: System) -> bool:
    return type(system) in (Rbmq, redis.Redis, nats.Nats)


def publish_feed(system: System, address: str, bursts: Iterable[Burst]) -> None:
    """Connect; publish each burst in one send; publish END; flush."""
    if isinstance(system, Rbmq):
        with rbmq.Publisher(address, config=system.config) as publisher:
            for burst in bursts:
                publisher.publish_batch(burst)
            publisher.publish(_END_TOPIC, END)
    elif isinstance(system, redis.Redis):
        client = redis.connect(address)
        pipeline = client.pipeline(transaction=False)
        for burst in bursts:
            for topic, payload in burst:
                pipeline.publish(topic, payload)
            pipeline.execute()
        client.publish(_END_TOPIC, END)
    else:
        uvloop.run(_publish_to_nats(address, bursts))


def follow_feed(system: System, address: str, ready: Callable[[], None]) -> list[float]:
    """Call `ready` once live, and return when each message before END arrived."""
    times: list[float] = []
    now = time.monotonic
    if isinstance(system, Rbmq):
        with rbmq.Subscriber(address, "xdp.>", config=system.config) as subscriber:
            ready()
            for message in subscriber:
                if not message.data:
                    break
                times.append(now())
    elif isinstance(system, redis.Redis):
        connection = redis.subscriber_of(address, b"xdp.*", "PSUBSCRIBE")
        ready()
        while connection.read_response()[3]:
            times.append(now())
    else:
        uvloop.run(_follow_nats(address, ready, times))
    return times


async def _publish_to_nats(address: str, bursts: Iterable[Burst]) -> None:
    client = await nats.connect(address)
    for burst in bursts:
        for topic, payload in burst:
            await client.publish(topic, payload)
        # Lets the client's writer task send them, before the wait for the next burst.
        await asyncio.sleep(0)
    await client.publish(_END_TOPIC, END)
    await nats.finish(client)


async def _follow_nats(address: str, ready: Callable[[], None], times: list[float]) -> None:
    ended, now = asyncio.Event(), time.monotonic

    async def on_message(message: Msg) -> None:
        if message.data:
            times.append(now())
        else:
            ended.set()

    client = await nats.connect(address)
    await nats.listen(client, "xdp.>", on_message)
    ready()
    await ended.wait()
    await client.close()
