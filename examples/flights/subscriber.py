"""The subscribers: each is a plain Python process, with no Spark in it."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, MutableSequence
from functools import partial
from multiprocessing.synchronize import Event
from typing import NamedTuple

import rbmq
from rocketbufs import Config

END_TOPIC = "flights.end"
LOG, SHARDS = "flights", 4  # with --cluster
TOKEN = os.environ.get("RBMQ_TOKEN") or None  # for a config that has users
TOTALS = ("flights", "over 1 h late", "miles")


class Subscription(NamedTuple):
    name: str
    pattern: str
    same_rows_in_sql: str
    pause: float = 0  # seconds of pretended work after every hundredth message


SUBSCRIPTIONS = [
    Subscription("all", "flights.>", "true"),
    Subscription("EWR", "flights.EWR.*", "origin = 'EWR'"),
    Subscription("JFK", "flights.JFK.*", "origin = 'JFK'"),
    Subscription("LGA (slow)", "flights.LGA.*", "origin = 'LGA'", pause=0.02),
    Subscription("United at EWR", "flights.EWR.UA", "origin = 'EWR' AND carrier = 'UA'"),
]


def live_flights(
    subscription: Subscription, address: str, config: Config, subscribed: Event
) -> Iterator[rbmq.Message]:
    """Those that arrive, until the end is announced."""
    with rbmq.Subscriber(
        address, subscription.pattern, END_TOPIC, name=subscription.name, config=config, token=TOKEN
    ) as subscriber:
        subscribed.set()
        for message in subscriber:
            if message.topic == END_TOPIC:
                return
            yield message


def logged_flights(
    subscription: Subscription, address: str, config: Config, subscribed: Event, complete: Event
) -> Iterator[rbmq.Message]:
    """Those in the log. An announcement would end only one shard, so this is told of the end."""
    reader = partial(
        rbmq.Subscriber,
        address,
        subscription.pattern,
        log=LOG,
        name=subscription.name,
        config=config,
    )
    places = dict.fromkeys(range(SHARDS), 0)
    with reader(start=places) as subscriber:
        subscribed.set()
        while not complete.is_set():
            with contextlib.suppress(TimeoutError):
                for message in subscriber.receive_many(1000, timeout=0.1):
                    places[message.shard or 0] = (message.offset or 0) + 1
                    yield message
    with reader(start=places, end="latest") as rest:
        yield from rest


def count_flights(
    flights: Callable[[], Iterator[rbmq.Message]], pause: float, totals: MutableSequence[int]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for message in flights():
        totals[0] += 1
        totals[1] += int(message.headers.get("dep_delay", 0)) > 60  # A null is left out.
        totals[2] += json.loads(message.data)["distance"]
        if pause and totals[0] % 100 == 0:
            time.sleep(pause)


class Counter:
    """Runs `count_flights` in a process of its own, and sees its totals in shared memory."""

    def __init__(
        self, subscription: Subscription, address: str, config: Config, *, from_log: bool = False
    ) -> None:
        context = multiprocessing.get_context("spawn")
        subscribed = context.Event()
        self.log_is_complete = context.Event()
        self.subscription = subscription
        self.totals = context.RawArray("q", len(TOTALS))
        arguments = subscription, address, config, subscribed
        if from_log:
            flights = partial(logged_flights, *arguments, self.log_is_complete)
        else:
            flights = partial(live_flights, *arguments)
        self.process = context.Process(
            target=count_flights, args=(flights, subscription.pause, self.totals), daemon=True
        )
        self.process.start()
        # A subscriber gets only what is published after it has subscribed.
        if not subscribed.wait(timeout=60):
            raise TimeoutError(f"the subscriber {subscription.name!r} did not start")

    def close(self) -> None:
        self.process.terminate()
        self.process.join()
