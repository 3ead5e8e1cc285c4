"""Core NATS through nats-py on uvloop, with callbacks: its iterators make a task per message."""

import asyncio
import importlib.metadata
import ssl
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager
from itertools import repeat

import nats
import uvloop
from nats.aio.client import Client
from nats.aio.msg import Msg

from benchmarks.systems.peer import Encrypting, program_version, run_server, run_tls_server
from rbmq._bench.system import END, RequestReply, Server

# The limits are raised so that a subscriber that falls behind is not cut off.
_SETTINGS = """
listen: "127.0.0.1:{port}"
max_payload: 8MB
max_pending: 8GB
write_deadline: "60s"
"""
# Go chooses the cipher of TLS 1.3 by itself: AES-128-GCM, on a processor with AES instructions.
_TLS_SETTINGS = """
tls {{ cert_file: "{cert}", key_file: "{key}" }}
"""
_UNLIMITED = 0


class Nats(Encrypting, RequestReply):
    """Each program is one coroutine on one connection."""

    name = "nats"

    def version(self) -> str:
        return f"{program_version('nats-server')}, nats-py {importlib.metadata.version('nats-py')}"

    def serve(self, size: int) -> AbstractContextManager[Server]:
        if self.encrypts:
            return run_tls_server("nats-server", _SETTINGS + _TLS_SETTINGS, "--config")
        return run_server("nats-server", _SETTINGS, "--config")

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        uvloop.run(_publish(address, "data", payload, bursts))

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        uvloop.run(_subscribe(address, size, ready, done))

    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        uvloop.run(_ping(address, payload, laps))

    def send_pings(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        uvloop.run(_publish(address, "ping", payload, bursts))

    def receive_pongs(
        self, address: str, ready: Callable[[], None], arrived: Callable[[], None]
    ) -> None:
        uvloop.run(_receive_pongs(address, ready, arrived))

    def echo(self, address: str, ready: Callable[[], None]) -> None:
        uvloop.run(_echo(address, ready))

    def request(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        uvloop.run(_request(address, payload, laps))

    def respond(self, address: str, ready: Callable[[], None]) -> None:
        uvloop.run(_respond(address, ready))


class NatsForFloods(Nats):
    """For native clients, which leave the server as the limit.

    With its usual `max_pending` it slows a publisher sooner, and so keeps less.
    """

    def serve(self, size: int) -> AbstractContextManager[Server]:
        settings = _SETTINGS.replace("8GB", "64MB")
        return run_server("nats-server", settings, "--config")


async def connect(address: str) -> Client:
    place, _, authority = address.partition(" ")
    tls = ssl.create_default_context(cafile=authority) if authority else None
    return await nats.connect(f"nats://{place}", tls=tls, allow_reconnect=False)


async def listen(client: Client, subject: str, callback: Callable[[Msg], Awaitable[None]]) -> None:
    await client.subscribe(
        subject, cb=callback, pending_msgs_limit=_UNLIMITED, pending_bytes_limit=_UNLIMITED
    )
    # A flush can overtake the subscription that is still queued in the client; a second cannot.
    await client.flush()
    await client.flush()


async def _publish(address: str, subject: str, payload: bytes, bursts: Iterable[int]) -> None:
    client = await connect(address)
    for burst in bursts:
        for _ in repeat(None, burst):
            await client.publish(subject, payload)
        # Lets the client's writer task run, so that the subscriber works meanwhile.
        await asyncio.sleep(0)
    await client.publish("data", END)
    await finish(client)


async def finish(client: Client) -> None:
    # A flush can overtake what is still queued in the client; a second cannot.
    await client.flush(timeout=60)
    await client.flush(timeout=60)
    await client.close()


async def _subscribe(
    address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
) -> None:
    ended = asyncio.Event()
    count = 0

    async def on_message(message: Msg) -> None:
        nonlocal count
        if len(message.data) == size:
            count += 1
        else:
            done(count)
            ended.set()

    client = await connect(address)
    await listen(client, "data", on_message)
    ready()
    await ended.wait()
    await client.close()


async def _ping(address: str, payload: bytes, laps: Iterable[None]) -> None:
    ended = asyncio.Event()
    remaining = iter(laps)

    async def next_lap(_: Msg | None = None) -> None:
        if next(remaining, ended) is ended:
            ended.set()
        else:
            await client.publish("ping", payload)

    client = await connect(address)
    await listen(client, "pong", next_lap)
    await next_lap()
    await ended.wait()
    await client.close()


async def _receive_pongs(
    address: str, ready: Callable[[], None], arrived: Callable[[], None]
) -> None:
    async def on_message(_: Msg) -> None:
        arrived()

    await listen(await connect(address), "pong", on_message)
    ready()
    await asyncio.Event().wait()


async def _echo(address: str, ready: Callable[[], None]) -> None:
    async def on_message(message: Msg) -> None:
        await client.publish("pong", message.data)

    client = await connect(address)
    await listen(client, "ping", on_message)
    ready()
    await asyncio.Event().wait()


async def _request(address: str, payload: bytes, laps: Iterable[None]) -> None:
    client = await connect(address)
    for _ in laps:
        _reply = (await client.request("ask", payload, timeout=10)).data
    await client.close()


async def _respond(address: str, ready: Callable[[], None]) -> None:
    async def on_message(message: Msg) -> None:
        await client.publish(message.reply, message.data)

    client = await connect(address)
    await listen(client, "ask", on_message)
    ready()
    await asyncio.Event().wait()
