"""One tenant's round trips, beside another tenant that behaves as badly as it may."""

import contextlib
import itertools
import os
import signal
import statistics
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import rbmq
from benchmarks.cells import greed
from benchmarks.cells.tenancy import Place, shared_broker
from rbmq._bench.processes import Report, RunFailed, collect

RATE = 50 << 20
"""The neighbour's publish_rate."""
_PAYLOAD, _BURST = 1024, 64
_PAUSE, _WARM_UP = 0.001, 0.5
_WIDEST = "\U0001f680"
_LONGEST_HEADER = {"h": _WIDEST * 16_000}
_MOST_HEADERS = {"h": _WIDEST * 1000} | {f"{n:x}": "" for n in range(8000)}


class Outcome(NamedTuple):
    median: float
    p99: float
    rate: float | None
    """Bytes a second that the neighbour has received, if it floods."""


def _echo(place: Place, report: Report) -> None:
    with rbmq.Subscriber(place.address, "ping", **place.options()) as subscriber:
        report(None)
        for message in subscriber:
            message.reply(message.data)


def _ping(seconds: float, place: Place, report: Report) -> None:
    trips = []
    with rbmq.Publisher(place.address, **place.options()) as publisher:
        start = time.perf_counter() + _WARM_UP
        while (sent := time.perf_counter()) < start + seconds:
            publisher.request("ping", bytes(32))
            if sent > start:
                trips.append(time.perf_counter() - sent)
            time.sleep(_PAUSE)
    report(trips)


def _flood(place: Place, report: Report) -> None:
    """It sends as fast as it is let, and numbers the first message of each burst."""
    with rbmq.Publisher(place.address, **place.options()) as publisher:
        report(None)
        burst = [bytes(_PAYLOAD)] * _BURST
        for number in itertools.count():
            burst[0] = number.to_bytes(_PAYLOAD, "little")
            publisher.publish_many("t", burst)


def _count(seconds: float, place: Place, report: Report) -> None:
    marks: list[tuple[float, int]] = []
    with rbmq.Subscriber(place.address, "t", **place.options()) as subscriber:
        report(None)
        for count, message in enumerate(subscriber):
            if count % _BURST:
                continue
            if int.from_bytes(message.data[:8], "little") != count // _BURST:
                raise RunFailed("the flooding tenant has lost messages")
            marks.append((time.perf_counter(), count))
            if marks[-1][0] > marks[0][0] + _WARM_UP + seconds:
                break
        first = next(mark for mark in marks if mark[0] > marks[0][0] + _WARM_UP)
        report((marks[-1][1] - first[1]) * _PAYLOAD / (marks[-1][0] - first[0]))
        for _ in subscriber:
            pass


def _huge_subscribers(place: Place, report: Report) -> None:
    subscriber = partial(rbmq.Subscriber, place.address, "t", **place.options(buffer_size="1GiB"))
    greed.freeze(report, [subscriber(on_slow="drop"), subscriber(on_slow="drop_oldest")])


def _flood_huge_buffers(place: Place, report: Report) -> None:
    def flood() -> None:
        with contextlib.suppress(rbmq.Error):
            publisher = rbmq.Publisher(place.address, **place.options(buffer_size="1GiB"))
            publisher.publish_many("t", [bytes(1 << 20)] * 64)
            signal.pause()

    for _ in range(4):
        threading.Thread(target=flood, daemon=True).start()
    time.sleep(_WARM_UP)
    report(None)
    signal.pause()


def _worst_filters(headers: dict[str, str], place: Place, report: Report) -> None:
    """Each has as many of the longest and slowest patterns as a filter has room for."""
    with (
        rbmq.Subscriber(place.address, **place.options()) as subscriber,
        rbmq.Publisher(place.address, **place.options()) as publisher,
    ):
        for number in range(10):
            likes = (f"h LIKE '%{_WIDEST * 240}_{number}.{n}%'" for n in range(370))
            subscriber.subscribe("t", where=" OR ".join(likes))
        report(None)
        publisher.publish_many("t", itertools.repeat(b""), headers)


NEIGHBOURS: dict[str, list[Callable[[Place, Report], None]]] = {
    "nobody": [],
    "floods": [_flood],
    "never reads": [greed.blocker, _flood],
    "asks for huge buffers": [_huge_subscribers, _flood_huge_buffers],
    "and has 200 subscribers that drop": [greed.droppers, _flood_huge_buffers],
    "has the worst filters": [partial(_worst_filters, _LONGEST_HEADER)],
    "and sends 8,000 headers": [partial(_worst_filters, _MOST_HEADERS)],
}


def _as_if_elsewhere(job: greed.Job, place: Place, report: Report) -> None:
    """It yields its processor at once to the other tenant's clients. The broker does not know."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    job(place, report)


def measure(neighbour: str, seconds: float, yields: bool) -> Outcome:
    limits = {"publish_rate": RATE, "max_memory": "256MiB"}
    with shared_broker({"quiet": {}, "loud": limits}) as broker:
        collect([broker.start(_echo, "quiet")])
        counters = [broker.start(partial(_count, seconds), "loud")] if neighbour == "floods" else []
        collect(counters)
        for job in NEIGHBOURS[neighbour]:
            collect([broker.start(partial(_as_if_elsewhere, job) if yields else job, "loud")])
        (trips,) = collect([broker.start(partial(_ping, seconds), "quiet")], seconds + 60)
        rates = collect(counters)
    return Outcome(
        statistics.median(trips), statistics.quantiles(trips, n=100)[98], next(iter(rates), None)
    )
