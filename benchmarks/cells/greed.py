"""Clients that take all the memory that they can get, and what a broker then has.

Each job reports once it can do no more, and keeps what it has.
"""

import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import rbmq
from benchmarks.cells.tenancy import Place, SharedBroker, shared_broker
from rbmq._bench.processes import Report, collect

Job: TypeAlias = Callable[[Place, Report], None]
LARGE = 60 << 20
MAX_MEMORY = 512 << 20
_SETTLING_TIME = 2.0
_GLANCE = 0.02


def _as_many(make: Callable[[], object], most: int) -> list[object]:
    made: list[object] = []
    with contextlib.suppress(rbmq.Error):
        made.extend(make() for _ in range(most))
    return made


def _stay(report: Report, _kept: object) -> None:
    report(None)
    signal.pause()


def freeze(report: Report, _kept: object) -> None:
    """So that not even its own buffers take anything."""
    report(None)
    os.kill(os.getpid(), signal.SIGSTOP)
    signal.pause()


def _fill(place: Place, count: int, size: int, times: int, **config: object) -> list[object]:
    payloads = [bytes(size)] * times

    def fill() -> rbmq.Publisher:
        publisher = rbmq.Publisher(place.address, timeout=0, **place.options(**config))
        with contextlib.suppress(TimeoutError):
            publisher.publish_many("t", payloads, timeout=_GLANCE)
        return publisher

    return _as_many(fill, count)


def _dial_nats(place: Place, text: bytes) -> socket.socket:
    host, _, port = place.nats.rpartition(":")
    connection = socket.create_connection((host, int(port)), timeout=10 * _GLANCE)
    with contextlib.suppress(OSError):
        connection.sendall(b"CONNECT %s\r\n" % json.dumps({"auth_token": place.tenant}).encode())
        connection.sendall(text)
    return connection


# Those who receive nothing


def _subscribers(place: Place, count: int, **options: Any) -> list[object]:
    terms = place.options(buffer_size="256MiB") | options
    return _as_many(lambda: rbmq.Subscriber(place.address, "t", timeout=0, **terms), count)


def blocker(place: Place, report: Report) -> None:
    freeze(report, _subscribers(place, 1, **place.options()))


def droppers(place: Place, report: Report) -> None:
    kinds = "drop", "drop_oldest"
    freeze(report, [_subscribers(place, 100, on_slow=kind) for kind in kinds])


def members(place: Place, report: Report) -> None:
    freeze(report, [_subscribers(place, 1, group=f"g{n}", on_slow="drop") for n in range(100)])


def readers(place: Place, report: Report) -> None:
    with rbmq.Admin(place.address, **place.options()) as admin:
        admin.create_log("t", ["t"], max_size="1GiB")
    names, terms = iter(range(20)), place.options(buffer_size="256MiB")
    workers = _as_many(
        lambda: rbmq.Worker(place.address, "t", log="t", group=f"w{next(names)}", **terms), 20
    )
    freeze(report, (workers, _subscribers(place, 100, log="t")))


def nats_subscribers(place: Place, report: Report) -> None:
    text = b"".join(b"SUB t g%d %d\r\n" % (n, n) for n in range(5))
    _stay(report, [_dial_nats(place, text) for _ in range(200)])


def ordered_groups(place: Place, report: Report) -> None:
    with rbmq.Admin(place.address, **place.options()) as admin:
        admin.create_log("jobs", ["jobs.>"])
    with rbmq.Publisher(place.address, **place.options()) as publisher:
        for topic in range(400):
            publisher.publish_many(f"jobs.{topic}", [bytes(8000)] * 12)

    def take_jobs(group: str) -> object:
        worker = rbmq.Worker(
            place.address, "jobs.>", log="jobs", group=group, ordered=True, **place.options()
        )
        jobs: list[object] = []
        with contextlib.suppress(TimeoutError):
            jobs.extend(worker.receive(10 * _GLANCE) for _ in range(400))
        return worker, jobs

    names = iter(range(25))
    _stay(report, _as_many(lambda: take_jobs(f"g{next(names)}"), 25))


def nats_leavers(place: Place, report: Report) -> None:
    """They unsubscribe while a large message waits for them."""
    kept = [_dial_nats(place, b"SUB t 1\r\n") for _ in range(30)]
    time.sleep(10 * _GLANCE)
    publisher = _fill(place, 1, LARGE, 1)
    time.sleep(_SETTLING_TIME)
    for connection in kept:
        connection.sendall(b"UNSUB 1\r\n")
    _stay(report, (kept, publisher))


def subscriptions(place: Place, report: Report) -> None:
    subscriber, names = rbmq.Subscriber(place.address, **place.options()), iter(range(10**6))
    where = " OR ".join(f"n{n} = {n}" for n in range(200))

    def subscribe() -> None:
        subscriber.subscribe(f"{next(names)}{'.x' * 100}", where=where)

    _stay(report, (subscriber, _as_many(subscribe, 5000)))


# Those who send


def publishers(place: Place, report: Report) -> None:
    _stay(report, _fill(place, 250, 1000, 4000))


def huge_buffers(place: Place, report: Report) -> None:
    _stay(report, _fill(place, 8, 1 << 20, 128, buffer_size="1GiB"))


def large_messages(place: Place, report: Report) -> None:
    _stay(report, _fill(place, 16, LARGE, 1))


def flood(place: Place, report: Report) -> None:
    publisher = rbmq.Publisher(place.address, **place.options())
    with contextlib.suppress(TimeoutError):
        for size, times in (100, 200_000), (20_000, 20_000), (LARGE, 6):
            publisher.publish_many("t", [bytes(size)] * times, timeout=10)
    _stay(report, publisher)


def flood_of_one_buffer(place: Place, report: Report) -> None:
    """Each message fits in that, so it has no memory of its own to share."""
    publisher = rbmq.Publisher(place.address, **place.options(buffer_size="1GiB"))
    publisher.publish_many("t", [bytes(10 << 20)] * 2)
    publisher.flush()
    _stay(report, publisher)


def nats_publishers(place: Place, report: Report) -> None:
    text = b"PUB t %d\r\n%s\r\n" % (LARGE, bytes(LARGE))
    _stay(report, [_dial_nats(place, text + b"PING\r\n") for _ in range(20)])


MIXES: dict[str, Sequence[Job]] = {
    "250 publishers behind a subscriber": (blocker, publishers),
    "buffers of 1 GiB": (blocker, huge_buffers),
    "messages of 60 MiB": (blocker, large_messages, nats_publishers),
    "200 subscribers that drop": (droppers, flood),
    "100 groups": (members, flood),
    "10 MiB for each of 300": (droppers, members, flood_of_one_buffer),
    "25 ordered groups": (ordered_groups,),
    "120 readers and workers": (readers, flood),
    "1,000 NATS subscriptions": (nats_subscribers, flood),
    "30 NATS clients that unsubscribe": (nats_leavers,),
    "long patterns and filters": (subscriptions, flood),
    "all of them": (
        *(droppers, members, readers, subscriptions, nats_subscribers, flood, blocker),
        *(large_messages, nats_publishers, publishers),
    ),
}


def _run_all(broker: SharedBroker, jobs: Iterable[Job]) -> None:
    for job in jobs:
        collect([broker.start(job, None)], 120)


def peak_memory(mix: str, disk: Path) -> int:
    with shared_broker({}, disk, max_memory=MAX_MEMORY) as broker:
        _run_all(broker, MIXES[mix])
        time.sleep(_SETTLING_TIME)
        return broker.memory("VmHWM")


# Those who have fallen quiet


def quiet_publishers(place: Place, report: Report) -> None:
    kept = [rbmq.Publisher(place.address) for _ in range(200)]
    for publisher in kept:
        publisher.publish_many("t", [bytes(1000)] * 4000)
        publisher.flush()
    _stay(report, kept)


def quiet_readers(place: Place, report: Report) -> None:
    with rbmq.Admin(place.address) as admin:
        admin.create_log("t", ["t"])
    with rbmq.Publisher(place.address) as publisher:
        publisher.publish("t", bytes(LARGE))
    kept = [rbmq.Subscriber(place.address, "t", log="t", start="earliest") for _ in range(20)]
    for reader in kept[::2]:
        reader.receive()
    _stay(report, kept)


QUIET: dict[str, Job] = {
    "200 publishers that have each sent 4 MB": quiet_publishers,
    "20 readers of a 60 MiB message": quiet_readers,
}


def idle_memory(case: str, disk: Path, below: int, patience: float) -> tuple[int, int]:
    """The most that the broker has had, and what it has once that is `below`, or time is up."""
    with shared_broker({}, disk) as broker:
        _run_all(broker, [QUIET[case]])
        deadline = time.monotonic() + patience
        while broker.memory() >= below and time.monotonic() < deadline:
            time.sleep(10 * _GLANCE)
        return broker.memory("VmHWM"), broker.memory()


def bytes_for_a_tenant(count: int) -> float:
    """Each has a user, and has had a client that sent itself a message."""
    sizes = []
    for names in [["t0"], [f"t{n}" for n in range(count + 1)]]:
        with shared_broker({name: {"publish_rate": "1MB/s"} for name in names}) as broker:
            for name in names:
                with (
                    rbmq.Subscriber(broker.address, "t", token=name) as subscriber,
                    rbmq.Publisher(broker.address, token=name) as publisher,
                ):
                    publisher.publish("t", b"")
                    subscriber.receive()
            sizes.append(broker.memory())
    return (sizes[1] - sizes[0]) / count
