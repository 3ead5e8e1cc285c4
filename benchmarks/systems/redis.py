"""Redis pub/sub through redis-py, with the hiredis parser and one pipeline per burst."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import repeat
from typing import Any

import hiredis
import redis

from benchmarks.systems.peer import Encrypting, program_version, run_server, run_tls_server
from rbmq._bench.system import END, Server

# Without the last line, Redis cuts off a subscriber that falls 32 MB behind.
_SETTINGS = """
bind 127.0.0.1
port {port}
save ""
client-output-buffer-limit pubsub 0 0 0
"""
_TLS_SETTINGS = """
port 0
tls-port {port}
tls-cert-file "{cert}"
tls-key-file "{key}"
tls-auth-clients no
tls-ciphersuites TLS_AES_128_GCM_SHA256
"""
_READ_BYTES = 1 << 20


class Redis(Encrypting):
    """Subscribers read replies off the connection: `listen()` would build a dict for each."""

    name = "redis"

    def version(self) -> str:
        server = program_version("redis-server").partition(" sha=")[0]
        return f"{server}, redis-py {redis.__version__}, hiredis {hiredis.__version__}"

    def serve(self, size: int) -> AbstractContextManager[Server]:
        if self.encrypts:
            return run_tls_server("redis-server", _SETTINGS + _TLS_SETTINGS)
        return run_server("redis-server", _SETTINGS)

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        client = connect(address)
        _send(client, b"data", payload, bursts)
        client.publish(b"data", END)

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        subscriber = subscriber_of(address, b"data")
        ready()
        count = 0
        while len(subscriber.read_response()[2]) == size:
            count += 1
        done(count)

    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        subscriber, client = subscriber_of(address, b"pong"), connect(address)
        for _ in laps:
            client.publish(b"ping", payload)
            subscriber.read_response()

    def send_pings(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        _send(connect(address), b"ping", payload, bursts)

    def receive_pongs(
        self, address: str, ready: Callable[[], None], arrived: Callable[[], None]
    ) -> None:
        subscriber = subscriber_of(address, b"pong")
        ready()
        while True:
            subscriber.read_response()
            arrived()

    def echo(self, address: str, ready: Callable[[], None]) -> None:
        subscriber, client = subscriber_of(address, b"ping"), connect(address)
        ready()
        while True:
            client.publish(b"pong", subscriber.read_response()[2])


def _send(client: redis.Redis, channel: bytes, payload: bytes, bursts: Iterable[int]) -> None:
    pipeline = client.pipeline(transaction=False)
    for burst in bursts:
        if burst == 1:
            client.publish(channel, payload)
            continue
        for _ in repeat(None, burst):
            pipeline.publish(channel, payload)
        pipeline.execute()


def _options(address: str) -> dict[str, Any]:
    place, _, authority = address.partition(" ")
    host, port = place.split(":")
    # A timeout costs a poll before each read.
    options = {"host": host, "port": int(port), "protocol": 2, "socket_timeout": None}
    return options | {"ssl_ca_certs": authority} if authority else options


def connect(address: str) -> redis.Redis:
    options = _options(address)
    client = redis.Redis(**options, ssl="ssl_ca_certs" in options, single_connection_client=True)
    client.ping()
    return client


def raw_connection(address: str) -> Any:
    options = _options(address)
    kind = redis.SSLConnection if "ssl_ca_certs" in options else redis.Connection
    pool = redis.ConnectionPool(kind, **options, socket_read_size=_READ_BYTES)
    return pool.make_connection()


def subscriber_of(address: str, channel: bytes, command: str = "SUBSCRIBE") -> Any:
    connection = raw_connection(address)
    connection.send_command(command, channel)
    connection.read_response()
    return connection
