"""`.connected`, and a publisher's `give_up_after`."""

import asyncio
import time

import pytest

import rbmq
from tests.support.brokers import publish_until_held
from tests.support.outages import await_reconnect
from tests.support.waiting import BRIEF, WAIT, blocked, until


def test_connected_follows_an_outage_and_the_close(mq, own):
    admin = own(rbmq.Admin(mq.address, config=mq.config, timeout=WAIT))
    clients = [mq.publisher(), mq.subscriber("t"), admin]
    assert [client.connected for client in clients] == [True] * 3
    mq.broker.close()
    until(lambda: not any(client.connected for client in clients))
    own(rbmq.Broker(mq.address, config=mq.config))
    for client in clients:
        await_reconnect(client)
        assert client.connected
        client.close()
        assert not client.connected


def test_a_publisher_gives_up_on_a_broker_that_stays_away_and_goes_on_once_it_is_back(mq, own):
    pub = mq.publisher(give_up_after=BRIEF)
    before_the_outage = time.monotonic()
    mq.broker.close()
    until(lambda: not pub.connected)
    with pytest.raises(rbmq.ConnectionLost, match="the broker has not come back"):
        pub.publish("t", b"refused", timeout=WAIT)
    assert time.monotonic() - before_the_outage >= BRIEF
    with pytest.raises(rbmq.ConnectionLost, match="the broker has not come back"):
        pub.create_topic("u", timeout=WAIT)

    own(rbmq.Broker(mq.address, config=mq.config))
    sub = mq.subscriber("t")
    await_reconnect(pub)
    pub.publish("t", b"taken")
    assert sub.receive(timeout=WAIT).data == b"taken"


def test_a_publisher_never_gives_up_on_a_broker_that_holds_it_back(mq):
    sub, pub = mq.subscriber("t"), mq.publisher(give_up_after=0)
    publish_until_held(pub)
    flushing = blocked(pub.flush)
    sub.close()
    assert flushing.result(WAIT) is None


def test_close_gives_up_as_soon_as_the_other_calls_do(mq, monkeypatch):
    monkeypatch.setattr("rbmq._client.publisher.PATIENCE", 10 * WAIT)
    mq.subscriber("t", on_slow="block")
    pub = mq.publisher(give_up_after=BRIEF)
    publish_until_held(pub)
    monkeypatch.setattr("rbmq.broker._drain.PATIENCE", 0)
    mq.broker.close()
    with pytest.raises(TimeoutError, match=r"not sent.*the broker has not come back"):
        pub.close(WAIT)


def test_an_infinite_give_up_after_is_no_limit(mq):
    pub = mq.publisher(give_up_after=float("inf"))
    mq.broker.close()
    until(lambda: not pub.connected)
    with pytest.raises(TimeoutError, match="waiting to reconnect"):
        pub.publish("t", b"", timeout=BRIEF)


@pytest.mark.parametrize("seconds", [-1, float("nan")])
def test_give_up_after_is_no_less_than_zero(mq, seconds):
    with pytest.raises(ValueError, match="give_up_after is None or seconds from 0 up"):
        mq.publisher(give_up_after=seconds)


@pytest.mark.asyncio
async def test_an_asyncio_publisher_gives_up_too(mq):
    pub = rbmq.aio.Publisher(mq.address, config=mq.config, timeout=WAIT, give_up_after=BRIEF)
    assert not pub.connected
    async with pub:
        assert pub.connected
        mq.broker.close()
        await asyncio.to_thread(until, lambda: not pub.connected)
        with pytest.raises(rbmq.ConnectionLost, match="the broker has not come back"):
            await pub.publish("t", b"refused", timeout=WAIT)
