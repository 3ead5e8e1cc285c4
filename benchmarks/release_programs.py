"""The programs of `benchmarks.release`. They use only what both builds' manuals show."""

import json
import logging
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable
from itertools import repeat
from pathlib import Path

import rbmq

_IN_PLACE_FROM = 32 << 10
_TRIP = bytes(34)


def _say(value: object) -> None:
    print(json.dumps(value), flush=True)


def _say_ready() -> None:
    _say(str(Path(rbmq.__file__).parents[1]))


def broker(data_dir: str | None = None) -> None:
    config = rbmq.Config.load(os.environ["ROCKETBUFS_CONFIG"])
    if data_dir:
        config = config.replace(
            broker={"data_dir": data_dir, "logs": {"kept": {"topics": ["data"]}}}
        )
    with rbmq.Broker("127.0.0.1:0", config=config) as serving:
        _say_ready()
        _say(serving.address)
        signal.pause()


def flood(address: str, size: int, seconds: float) -> None:
    payload, burst, sent = bytes(size), max(1, min(1000, (1 << 20) // size)), 0
    with rbmq.Publisher(address) as publisher:
        _say_ready()
        start = time.monotonic()
        while not sent or time.monotonic() < start + seconds:
            for _ in repeat(None, burst):
                publisher.publish("data", payload)
            sent += burst
        _say([sent, start])
        while True:  # Each member of a group has to get an end.
            publisher.publish_many("data", [b""] * 4)
            time.sleep(0.001)


def append(address: str, size: int, seconds: float) -> None:
    payload, sent = bytes(size), 0
    with rbmq.Publisher(address) as publisher:
        _say_ready()
        start = time.monotonic()
        while not sent or time.monotonic() < start + seconds:
            for _ in repeat(None, 1000):
                publisher.publish("data", payload)
            sent += 1000
        publisher.flush()
        _say(sent / (time.monotonic() - start))


def count(address: str, size: int, group: str | None) -> None:
    with rbmq.Subscriber(address, "data", group=group, copy=size < _IN_PLACE_FROM) as subscriber:
        _say_ready()
        received = 0
        for message in subscriber:
            if len(message.data) != size:
                break
            received += 1
        _say([received, time.monotonic()])


def echo(address: str) -> None:
    def respond() -> None:
        for request in requests:
            request.reply(request.data)

    with (
        rbmq.Subscriber(address, "ping") as pings,
        rbmq.Subscriber(address, "ask") as requests,
        rbmq.Publisher(address) as publisher,
    ):
        threading.Thread(target=respond, daemon=True).start()
        _say_ready()
        for message in pings:
            publisher.publish("pong", message.data)


def _time_trips(trip: Callable[[], object], seconds: float) -> None:
    _say_ready()
    trips: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not trips:
        trip()
        trips.append(time.perf_counter() - start)
    _say(statistics.median(trips) * 1e6)


def ping(address: str, seconds: float) -> None:
    def trip() -> object:
        publisher.publish("ping", _TRIP)
        return pongs.receive().data

    with rbmq.Subscriber(address, "pong") as pongs, rbmq.Publisher(address) as publisher:
        _time_trips(trip, seconds)


def ask(address: str, seconds: float) -> None:
    with rbmq.Publisher(address) as publisher:
        _time_trips(lambda: publisher.request("ask", _TRIP).data, seconds)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # A run ends by killing its programs.
    name, *arguments = json.loads(sys.argv[1])
    globals()[name](*arguments)
