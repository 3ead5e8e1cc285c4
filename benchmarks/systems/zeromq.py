"""ZeroMQ through `zmq.proxy`, with no topic frame: a message is one frame, matched by prefix."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import TypeAlias

import zmq

from benchmarks.systems.peer import Encrypting
from rbmq._bench.processes import Report, collect, worker
from rbmq._bench.system import END, Server

_Socket: TypeAlias = zmq.Socket[bytes]

_EVERYTHING, _PING, _PONG = b"", b">", b"<"
_SUBSCRIBED = b"\x01"
# Queues of this size measure as fast as any other limit or none.
_QUEUE_BYTES = 4 << 20
_ZERO_COPY_FROM = 64 << 10


class ZeroMq(Encrypting):
    """Its address is two endpoints: the publishers' and the subscribers'."""

    name = "zeromq"
    # Its publishers discard what nobody subscribes to.
    takes_unheard = False
    encryption = "CURVE (XSalsa20 and Poly1305), since it has no TLS"

    def version(self) -> str:
        return f"libzmq {zmq.zmq_version()}, pyzmq {zmq.pyzmq_version()}"

    @contextlib.contextmanager
    def serve(self, size: int) -> Iterator[Server]:
        with worker("broker", partial(_proxy, size, self.encrypts), self.environment) as broker:
            (address,) = collect([broker])
            yield Server(address, broker.pid)

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        with _publisher(address, _EVERYTHING, len(payload)) as publisher:
            copy = len(payload) < _ZERO_COPY_FROM
            for burst in bursts:
                for _ in repeat(None, burst):
                    publisher.send(payload, 0, copy)
            publisher.send(END)
        zmq.Context.instance().term()

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        with _subscriber(address, _EVERYTHING, size) as subscriber:
            copy = size < _ZERO_COPY_FROM
            ready()
            count = 0
            while len(subscriber.recv(0, copy)) == size:
                count += 1
            done(count)

    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        message = _PING + payload[1:]
        with _subscriber(address, _PONG) as subscriber, _publisher(address, _PING) as publisher:
            for _ in laps:
                publisher.send(message)
                subscriber.recv()

    def send_pings(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        message = _PING + payload[1:]
        with _publisher(address, _PING) as publisher:
            for burst in bursts:
                for _ in repeat(None, burst):
                    publisher.send(message)

    def receive_pongs(
        self, address: str, ready: Callable[[], None], arrived: Callable[[], None]
    ) -> None:
        with _subscriber(address, _PONG) as subscriber:
            ready()
            while True:
                subscriber.recv()
                arrived()

    def echo(self, address: str, ready: Callable[[], None]) -> None:
        with _subscriber(address, _PING) as subscriber:
            ready()
            with _publisher(address, _PONG) as publisher:
                while True:
                    publisher.send(_PONG + subscriber.recv()[1:])


def _socket(kind: int, size: int) -> _Socket:
    socket: _Socket = zmq.Context.instance().socket(kind)
    socket.hwm = max(8, _QUEUE_BYTES // size)
    if kind == zmq.XPUB:
        # A full queue then blocks the sender, where by default it drops messages.
        socket.setsockopt(zmq.XPUB_NODROP, 1)
    return socket


def _proxy(size: int, encrypts: bool, report: Report) -> None:
    inbound, outbound = _socket(zmq.XSUB, size), _socket(zmq.XPUB, size)
    keys = []
    if encrypts:
        public, secret = zmq.curve_keypair()
        keys.append(public.decode())
        for side in (inbound, outbound):
            side.curve_secretkey, side.curve_server = secret, True
    ports = [side.bind_to_random_port("tcp://127.0.0.1") for side in (inbound, outbound)]
    report(" ".join([*(f"tcp://127.0.0.1:{port}" for port in ports), *keys]))
    zmq.proxy(inbound, outbound)


def _connect(socket: _Socket, address: str, side: int) -> None:
    words = address.split()
    if len(words) > 2:
        socket.curve_serverkey = words[2].encode()
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.connect(words[side])


def _publisher(address: str, prefix: bytes, size: int = 1) -> _Socket:
    """Connect, and wait for a subscription to `prefix`: until then, messages would be dropped."""
    socket = _socket(zmq.XPUB, size)
    _connect(socket, address, 0)
    while socket.recv() != _SUBSCRIBED + prefix:
        pass
    return socket


def _subscriber(address: str, prefix: bytes, size: int = 1) -> _Socket:
    """Subscribe, and wait until the proxy knows it, which ZeroMQ does not acknowledge."""
    socket = _socket(zmq.SUB, size)
    _connect(socket, address, 1)
    socket.subscribe(prefix)
    # Subscriptions travel in order, so once this one has passed the proxy, so has the first.
    marker = uuid.uuid4().bytes
    socket.subscribe(marker)
    _publisher(address, marker).close()
    socket.unsubscribe(marker)
    return socket
