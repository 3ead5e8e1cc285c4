"""Two context brokers on one RBMQ."""

import asyncio
import contextlib
import json

import pytest

import rbmq
from examples.context_broker import store as storing
from examples.context_broker.connection import QUEUE_LOG, QUEUE_TOPICS, Connection
from examples.context_broker.ngsi.errors import ServiceUnavailable
from examples.context_broker.server import own_broker
from tests.examples.context_broker.test_matcher import change, started, subscription
from tests.support.waiting import WAIT

pytestmark = pytest.mark.asyncio


@pytest.fixture
def broker(tmp_path, own):
    return own(own_broker(tmp_path, rbmq.Config()))


@pytest.fixture
def connection(broker, own):
    return own(Connection(broker.address, rbmq.Config()))


async def keep(store, record):
    async with store.writing():
        await store.write(record)
    await store.confirm()


async def keep_too_late(store, record):
    with pytest.raises(ServiceUnavailable, match="another context broker has taken over"):
        await keep(store, record)


@contextlib.asynccontextmanager
async def running(part):
    task = asyncio.create_task(part)
    yield
    task.cancel()
    await asyncio.wait([task])


async def colours_after_a_start(connection):
    async with started(connection) as (store, _):
        return [entity.attrs["colour"].value for entity in store.state.entities("")]


async def test_the_first_neither_confirms_a_late_change_nor_undoes_one_of_the_second(connection):
    async with started(connection) as (first, _):
        await keep(first, change(1, "early"))
        async with started(connection) as (second, _):
            await keep(second, change(2, "confirmed"))
            await keep_too_late(first, change(3, "late"))
    assert await colours_after_a_start(connection) == ["confirmed"]


async def test_a_late_change_does_not_count_after_a_checkpoint_either(connection, monkeypatch):
    def checkpoint():
        (log,) = (each for each in connection.admin.logs() if each["name"] != QUEUE_LOG)
        return next(each for each in log["consumers"] if each["name"] == "checkpoint")

    async with started(connection) as (first, _), started(connection) as (second, _):
        monkeypatch.setattr(storing, "SLACK", -1 << 30)
        await keep(second, change(1, "confirmed"))
        monkeypatch.undo()
        async with running(second.keep_short()), asyncio.timeout(WAIT):
            while not checkpoint()["next_offset"]:
                await asyncio.sleep(0.01)
        await keep_too_late(first, change(2, "late"))
    assert await colours_after_a_start(connection) == ["confirmed"]


async def test_nobody_is_notified_of_a_late_change(broker, connection):
    async with started(connection) as (first, _), started(connection) as (second, matcher):
        await keep(second, subscription("all", "at>0"))
        await keep_too_late(first, change(1, "late"))
        await keep(second, change(2, "confirmed"))
        jobs = rbmq.aio.Subscriber(broker.address, QUEUE_TOPICS, log=QUEUE_LOG)
        async with jobs, running(matcher.run()):
            job = json.loads((await jobs.receive(WAIT)).data)
    assert job["data"][0]["colour"] == "confirmed"
