"""iceoryx2: shared memory with no broker. A payload is copied into a loan and read in place."""

import contextlib
import ctypes
import importlib.metadata
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from ctypes import memmove
from itertools import repeat
from pathlib import Path
from typing import Any

import iceoryx2

from benchmarks.systems.peer import Peer, keep_open
from rbmq._bench.system import END, NO_BROKER, Server

_SHARED_MEMORY = Path("/dev/shm")
# Ends the name of a file that a subscriber keeps until the first message has reached it.
_WAITING = ".waiting"
_POLL = 0.001
# No other length of queue, and no other alignment, measures faster.
_QUEUE_BYTES, _MOST_QUEUED = 4 << 20, 1024
_ALIGNMENT = 64


class Iceoryx2(Peer):
    """Receivers poll and never sleep. Its address is the payload size and a folder for files."""

    name = "iceoryx2"
    takes_unheard = False
    crosses_networks = False

    def version(self) -> str:
        return f"iceoryx2 {importlib.metadata.version('iceoryx2')}"

    @contextlib.contextmanager
    def serve(self, size: int) -> Iterator[Server]:
        with tempfile.TemporaryDirectory(prefix="iceoryx2-") as folder:
            try:
                yield Server(f"{size} {folder}", NO_BROKER)
            finally:
                # A run ends by killing its clients, which leaves their segments behind.
                for segment in _SHARED_MEMORY.glob(f"{Path(folder).name}*"):
                    segment.unlink()

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        loan, size = _publisher(address, "data").loan_slice_uninit, len(payload)
        # A full queue holds the publisher only for a subscriber that has received something.
        loan(len(END)).assume_init().send()
        while any(_folder(address).glob(f"*{_WAITING}")):
            time.sleep(_POLL)
        for burst in bursts:
            for _ in repeat(None, burst):
                sample = loan(size)
                memmove(sample.payload_ptr, payload, size)
                sample.assume_init().send()
        loan(len(END)).assume_init().send()

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        receive = _subscriber(address, "data").receive
        with tempfile.NamedTemporaryFile(dir=_folder(address), suffix=_WAITING):
            ready()
            while receive() is None:
                time.sleep(_POLL)
        count = 0
        while True:
            if (sample := receive()) is None:
                # With more processes than cores, plain spinning takes the publisher's time.
                os.sched_yield()
            elif sample.header.number_of_elements == size:
                count += 1
            else:
                break
        done(count)

    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        receive = _subscriber(address, "pong").receive
        loan, size = _publisher(address, "ping").loan_slice_uninit, len(payload)
        for _ in laps:
            sample = loan(size)
            memmove(sample.payload_ptr, payload, size)
            sample.assume_init().send()
            while receive() is None:
                pass

    def echo(self, address: str, ready: Callable[[], None]) -> None:
        receive = _subscriber(address, "ping").receive
        loan = _publisher(address, "pong").loan_slice_uninit
        ready()
        while True:
            if (ping := receive()) is not None:
                size = ping.header.number_of_elements
                pong = loan(size)
                memmove(pong.payload_ptr, ping.payload_ptr, size)
                pong.assume_init().send()


def _size(address: str) -> int:
    return int(address.partition(" ")[0])


def _folder(address: str) -> Path:
    return Path(address.partition(" ")[2])


def _service(address: str, topic: str) -> Any:
    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    config = iceoryx2.config.default()
    config.global_cfg.root_path = iceoryx2.Path.new(str(_folder(address)))
    config.global_cfg.prefix = iceoryx2.FileName.new(_folder(address).name)
    node = iceoryx2.NodeBuilder.new().config(config).create(iceoryx2.ServiceType.Ipc)
    return (
        node.service_builder(iceoryx2.ServiceName.new(topic))
        .publish_subscribe(iceoryx2.Slice[ctypes.c_uint8])
        .payload_alignment(iceoryx2.Alignment.new(_ALIGNMENT))
        # A full queue then holds the publisher, where by default it loses its oldest message.
        .enable_safe_overflow(False)
        .history_size(0)
        .subscriber_max_buffer_size(max(2, min(_MOST_QUEUED, _QUEUE_BYTES // _size(address))))
        .open_or_create()
    )


def _publisher(address: str, topic: str) -> Any:
    builder = _service(address, topic).publisher_builder()
    return keep_open(
        builder.initial_max_slice_len(_size(address))
        .backpressure_strategy(iceoryx2.BackpressureStrategy.RetryUntilDelivered)
        .create()
    )


def _subscriber(address: str, topic: str) -> Any:
    return _service(address, topic).subscriber_builder().create()
