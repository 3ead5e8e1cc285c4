"""The matcher, when it is behind the log or starts again."""

import asyncio
import contextlib
import json
import random

import pytest
from msgspec.structs import replace

import rbmq
from examples.context_broker import matcher
from examples.context_broker.connection import QUEUE_LOG, QUEUE_TOPICS, Connection
from examples.context_broker.ngsi.entities import read_attributes
from examples.context_broker.ngsi.subscriptions import Subscription, read_terms
from examples.context_broker.ngsi.updates import creation
from examples.context_broker.server import own_broker
from examples.context_broker.store import Store
from examples.context_broker.term import new_term
from tests.examples.context_broker.support import terms
from tests.support.waiting import WAIT

WITH_REFUSED_FILTERS = 6


def subscription(name, q, throttling=0):
    wanted = terms("", condition={"expression": {"q": q}}, throttling=throttling)
    return Subscription(name, "", ("/#",), 0, read_terms(wanted))


def change(at, colour):
    attrs = read_attributes({"at": at, "colour": colour}, key_values=True)
    return replace(creation("", "/", "e", "T", attrs), at=at)


def history(chance):
    """Records, and the notifications that are due for them."""
    records, due, wishes, notified = [], set(), {}, {}
    for at in range(1000, 1200):
        if chance.random() < 0.2:
            name, colour = chance.choice("ab"), chance.randrange(8)
            wishes[name] = colour, 7 if name == "a" else 0
            records.append(subscription(name, f"colour=={colour}..{colour + 1}", wishes[name][1]))
        records.append(change(at, colour := chance.randrange(9)))
        for name, (wanted, throttling) in wishes.items():
            if colour - wanted in (0, 1) and at - notified.get(name, 0) >= throttling:
                notified[name] = at
                due.add((name, at))
    return [*records, subscription("end", "colour==-1"), change(2000, -1)], due


@contextlib.asynccontextmanager
async def started(connection):
    async with new_term(connection) as term, connection.publisher("jobs") as jobs:
        store = Store(connection, term)
        await store.load()
        yield store, matcher.Matcher(connection, store, jobs)


@pytest.mark.asyncio
@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 7))]
)
async def test_the_jobs_depend_only_on_the_log(seed, tmp_path, own, monkeypatch):
    monkeypatch.setattr(matcher, "_MAX_STALE_FILTERS", 4)
    if seed == WITH_REFUSED_FILTERS:
        monkeypatch.setattr(matcher, "filter_of", lambda trigger: "(")
    broker = own(own_broker(tmp_path, rbmq.Config()))
    connection, chance = own(Connection(broker.address, rbmq.Config())), random.Random(seed)
    records, due = history(chance)
    async with started(connection) as (store, _), store.writing():
        for record in records:
            await store.write(record)
    queued = set()
    async with rbmq.aio.Subscriber(broker.address, QUEUE_TOPICS, log=QUEUE_LOG) as jobs:
        while ("end", 2000) not in queued:
            async with started(connection) as (_, restarted):
                running, goal = asyncio.create_task(restarted.run()), len(queued) + 6
                while len(queued) < goal and ("end", 2000) not in queued:
                    job = json.loads((await jobs.receive(WAIT)).data)
                    queued.add((job["subscriptionId"], job["data"][0]["at"]))
                running.cancel()
                await asyncio.wait([running])
    assert len(due) > 40
    assert queued == due | {("end", 2000)}
