"""The same NATS clients on nats-server and on RBMQ, which compares the brokers themselves."""

import ctypes
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t
from dataclasses import dataclass
from typing import Literal

import rbmq
from benchmarks.systems.native import library_of, load
from benchmarks.systems.nats import Nats, NatsForFloods
from rbmq._bench.cells import Figures, Throughput
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import Server, System

_CLIENTS = {"bare": "a bare NATS client", "library": "NATS's C client", "python": "nats-py"}
_CALLS = {
    "join": (c_int, (c_int, c_bool)),
    "publish": (c_int, (c_char_p, c_size_t, c_size_t)),
    "finish": (c_int, ()),
    "count": (c_int64, ()),
}


@dataclass(frozen=True)
class NatsFlood(Throughput):
    client: Literal["bare", "library", "python"] = "bare"

    @property
    def name(self) -> str:
        return f"{super().name}, by {_CLIENTS[self.client]}"

    def suits(self, system: System) -> bool:
        return type(system) is Nats or (type(system) is Rbmq and system.config.transport == "tcp")

    def run(self, system: System, seconds: float) -> Figures:
        if isinstance(system, Rbmq):
            system = _NatsPort(system.name, system.config.replace(broker={"nats": "127.0.0.1:0"}))
        else:
            system = NatsForFloods()
        clients = _Visitors(system) if self.client == "python" else _Native(system, self.client)
        return super().run(clients, seconds)


class _NatsPort(Rbmq):
    def _address_of(self, broker: rbmq.Broker) -> str:
        return str(broker.nats_address)


class _Visitors(Nats):
    """nats-py's programs, on any broker."""

    def __init__(self, host: System) -> None:
        self._host = host

    def serve(self, size: int) -> AbstractContextManager[Server]:
        return self._host.serve(size)


class _Native(_Visitors):
    def __init__(self, host: System, client: str) -> None:
        super().__init__(host)
        self._library, self._client = library_of("nats_load", "-lnats"), client

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        c = self._join(address, subscribes=False)
        publish = getattr(c, f"{self._client}_publish")
        for burst in bursts:
            publish(payload, len(payload), burst)
        getattr(c, f"{self._client}_finish")()

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        c = self._join(address, subscribes=True)
        ready()
        done(getattr(c, f"{self._client}_count")())

    def _join(self, address: str, *, subscribes: bool) -> ctypes.CDLL:
        c = load(self._library, {f"{self._client}_{name}": its for name, its in _CALLS.items()})
        getattr(c, f"{self._client}_join")(int(address.rpartition(":")[2]), subscribes)
        return c
