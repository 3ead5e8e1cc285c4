"""Reading a log under asyncio."""

import asyncio

import pytest

import rbmq
import rbmq.aio
from tests.support.brokers import SMALL_BUFFER, numbered
from tests.support.proxy import Gateway
from tests.support.readers import store
from tests.support.tasks import collect, expect, results, soon
from tests.support.waiting import BRIEF, WAIT

pytestmark = pytest.mark.asyncio


@pytest.fixture
def mq(logged):
    """It has stored ten messages."""
    store(logged.publisher(), range(10))
    return logged


async def test_each_call_reads_the_log_and_runs_on_into_new_messages(aio):
    reader = await aio.subscriber("t", log="t", start=6)
    assert (await reader.receive(WAIT)).offset == 6
    assert [each.offset for each in await reader.receive_many(1, timeout=WAIT)] == [7]
    assert (await reader.receive_arrow(1, timeout=WAIT))["offset"].to_pylist() == [8]
    assert (await soon(anext(reader))).offset == 9
    (waiting,) = await aio.blocked(anext(reader))
    await (await aio.publisher()).publish("t", large := numbered(10, 2 * SMALL_BUFFER))
    message = await soon(waiting)
    assert (message.offset, message.data == large) == (10, True)


async def test_a_waiting_task_reads_on_through_a_restart(aio, mq):
    reader, pub = await aio.subscriber("t", log="t", start="earliest"), await aio.publisher()
    (reading,) = await aio.blocked(expect(reader, range(12)))
    await asyncio.to_thread(mq.restart)
    await pub.publish_many("t", map(numbered, [10, 11]), timeout=WAIT)
    await soon(reading)


@pytest.mark.tcp_only
async def test_a_consumer_resumes_after_its_commit_and_evicts_a_waiting_one(aio):
    first = await aio.subscriber("t", log="t", start=3, consumer="c")
    await first.commit(await first.receive(WAIT))
    (waiting,) = await aio.blocked(collect(first))
    await expect(await aio.subscriber("t", log="t", consumer="c"), range(4, 10))
    for error in await results(waiting, first.commit(9)):
        assert isinstance(error, rbmq.LogError)
        assert "taken over the consumer 'c'" in str(error)


@pytest.mark.tcp_only
async def test_a_commit_times_out_or_is_cancelled_and_can_be_repeated(aio, mq, own):
    gateway = own(Gateway(mq.address))
    reader = await aio.subscriber("t", log="t", consumer="c", address=gateway.address)
    gateway.go_down()
    (cancelled,) = await aio.blocked(reader.commit(7))
    cancelled.cancel()
    with pytest.raises(TimeoutError):
        await reader.commit(8, timeout=BRIEF)
    gateway.is_open = True
    await reader.commit(2, timeout=WAIT)
    await expect(await aio.subscriber("t", log="t", consumer="c"), [3])


@pytest.mark.tcp_only
async def test_wrong_arguments_fail_at_once_and_a_missing_log_on_entering(aio, mq):
    with pytest.raises(ValueError, match="a group cannot read a log"):
        rbmq.aio.Subscriber(mq.address, "t", log="t", group="g")
    with pytest.raises(rbmq.LogError, match="there is no log 'u'"):
        await aio.subscriber("t", log="u")
