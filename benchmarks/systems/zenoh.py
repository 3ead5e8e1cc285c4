"""Zenoh through a router over TCP. The router is the library's own, opened in a Python process."""

import contextlib
import importlib.metadata
import json
import signal
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import TypeAlias

import zenoh
from zenoh.handlers import Handler

from benchmarks.systems.peer import Encrypting, certificates, free_port, keep_open
from rbmq._bench.processes import Report, collect, worker
from rbmq._bench.system import END, Server

_Subscriber: TypeAlias = "zenoh.Subscriber[Handler[zenoh.Sample]]"

_SETTINGS = {
    # Scouting would reach beyond loopback.
    "scouting/multicast/enabled": False,
    "scouting/gossip/enabled": False,
    # Payloads from 3 KiB would otherwise leave TCP for shared memory.
    "transport/shared_memory/enabled": False,
    # The most that it allows. From 32 KiB up, this is half as fast again as the default of 2.
    "transport/link/tx/queue/size/data": 16,
}
_POLL = 0.001


class Zenoh(Encrypting):
    """Subscribers iterate over a channel: with small messages, callbacks are far slower."""

    name = "zenoh"
    # Its publishers discard what nobody subscribes to.
    takes_unheard = False
    encryption = "TLS 1.3 with AES-256-GCM, since it has no setting for the cipher"

    def version(self) -> str:
        return f"eclipse-zenoh {importlib.metadata.version('eclipse-zenoh')}"

    @contextlib.contextmanager
    def serve(self, size: int) -> Iterator[Server]:
        route = partial(_route, certificates() if self.encrypts else {})
        with worker("broker", route, self.environment) as broker:
            (address,) = collect([broker])
            yield Server(address, broker.pid)

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        publisher = _publisher(keep_open(_client(address)), "data")
        _await_subscriber(publisher)
        # Bytes would be copied into one of these at each call.
        shared = zenoh.ZBytes(payload)
        for burst in bursts:
            for _ in repeat(None, burst):
                publisher.put(shared)
        publisher.put(END)

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        subscriber = _subscriber(keep_open(_client(address)), address, "data")
        ready()
        count = 0
        for sample in subscriber:
            if len(sample.payload) != size:
                break
            count += 1
        done(count)

    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        session = keep_open(_client(address))
        subscriber = _subscriber(session, address, "pong")
        publisher = _publisher(session, "ping", express=True)
        _await_subscriber(publisher)
        for _ in laps:
            publisher.put(payload)
            _echoed = subscriber.recv().payload

    def echo(self, address: str, ready: Callable[[], None]) -> None:
        session = keep_open(_client(address))
        subscriber = _subscriber(session, address, "ping")
        publisher = _publisher(session, "pong", express=True)
        ready()
        _await_subscriber(publisher)
        for sample in subscriber:
            publisher.put(sample.payload)


def _open(settings: Mapping[str, object]) -> zenoh.Session:
    config = zenoh.Config()
    for key, value in {**_SETTINGS, **settings}.items():
        config.insert_json5(key, json.dumps(value))
    return zenoh.open(config)


def _route(files: Mapping[str, str], report: Report) -> None:
    locator = f"{'tls' if files else 'tcp'}/127.0.0.1:{free_port()}"
    tls = {"listen_certificate": files.get("cert"), "listen_private_key": files.get("key")}
    with _open({"mode": "router", "listen/endpoints": [locator], "transport/link/tls": tls}):
        report(f"{locator} {files['ca']}" if files else locator)
        signal.pause()


def _client(address: str) -> zenoh.Session:
    locator, _, authority = address.partition(" ")
    tls = {"root_ca_certificate": authority or None}
    return _open({"mode": "client", "connect/endpoints": [locator], "transport/link/tls": tls})


def _publisher(session: zenoh.Session, key: str, express: bool = False) -> zenoh.Publisher:
    block = zenoh.CongestionControl.BLOCK
    return session.declare_publisher(key, congestion_control=block, express=express)


def _await_subscriber(publisher: zenoh.Publisher) -> None:
    # Its stubs wrongly call the status a bool.
    while not publisher.matching_status.matching:  # type: ignore[attr-defined]
        time.sleep(_POLL)


def _subscriber(session: zenoh.Session, address: str, key: str) -> _Subscriber:
    """Subscribe, and wait until the router knows it, which Zenoh does not acknowledge."""
    subscriber = session.declare_subscriber(key)
    # Declarations travel in order, so once the router knows this one, it knows the first.
    marker = uuid.uuid4().hex
    with session.declare_subscriber(marker), _client(address) as witness:
        _await_subscriber(_publisher(witness, marker))
    return subscriber
