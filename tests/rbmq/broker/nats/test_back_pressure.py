"""A slow NATS subscriber holds publishers back, and a held NATS publisher stays connected."""

import asyncio
import contextlib
import time

import pytest

from tests.support.brokers import await_holder, expect_numbered, is_held, numbered
from tests.support.nats import PING, PONG, Err, pub
from tests.support.waiting import BRIEF, SILENCE, WAIT, background, still_waits, until

pytestmark = pytest.mark.tcp_only

SIZE = 32_000
# These overfill the sockets on both sides.
COUNT = 1200


def flood(talker):
    for number in range(COUNT):
        talker.send(pub("t", numbered(number, SIZE)))
    return talker.sync()


def flood_as_ours(publisher):
    for number in range(COUNT):
        publisher.publish("t", numbered(number, SIZE))
    publisher.flush(WAIT)


def expect_flood(listener):
    for number in range(COUNT):
        assert listener.read().payload == numbered(number, SIZE)


@pytest.mark.parametrize("sender", ["nats", "ours"])
def test_a_subscriber_that_does_not_read_holds_the_publisher_and_loses_nothing(mq, sender):
    listener = mq.talker("t", name="slow")
    work = (flood, mq.talker()) if sender == "nats" else (flood_as_ours, mq.publisher())
    sent = background(*work)
    until(lambda: [each["held_by"] for each in mq.broker.stats()["publishers"]] == ["slow"])
    assert still_waits(sent)
    expect_flood(listener)
    sent.result(WAIT)


def test_it_is_not_cut_off_however_many_pings_it_cannot_see(start):
    mq = start(peer_timeout=SILENCE / 50)
    listener = mq.talker("t")
    sent = background(flood, mq.talker())
    await_holder(mq.broker)
    time.sleep(SILENCE)
    assert is_held(mq.broker)
    messages = (each for each in iter(listener.read, None) if each != PING)
    assert all(next(messages).payload == numbered(number, SIZE) for number in range(COUNT))
    sent.result(WAIT)


def test_our_slow_subscriber_holds_a_nats_publisher(mq):
    sub, sent = mq.subscriber("t"), background(flood, mq.talker())
    await_holder(mq.broker)
    expect_numbered(sub, range(COUNT), SIZE)
    assert sent.result(WAIT) == []


@pytest.mark.parametrize("more", [b"", "UNSUB 1"])
def test_a_held_publisher_gets_its_pong(mq, more):
    sub, talker = mq.subscriber("t"), mq.talker("other")
    sent = background(talker.send, *(pub("t", numbered(n, SIZE)) for n in range(100)), more, PING)
    assert talker.read() == PONG
    assert is_held(mq.broker)
    expect_numbered(sub, range(100), SIZE)
    sent.result()


@pytest.mark.slow
@pytest.mark.asyncio
async def test_nats_py_outlasts_its_ping_limit_while_it_is_held(mq, dial):
    sub = mq.subscriber("t")
    nc = await dial(mq, ping_interval=1, max_outstanding_pings=2)

    async def publish():
        for number in range(3 * COUNT):
            await nc.publish("t", numbered(number, SIZE))
        await nc.flush(WAIT)

    publishing = asyncio.create_task(publish())
    await asyncio.sleep(6)
    assert nc.is_connected
    assert not publishing.done()
    await asyncio.to_thread(expect_numbered, sub, range(3 * COUNT), SIZE)
    await publishing


def test_a_stopping_broker_delivers_what_it_has_read_ahead(mq):
    sub, talker = mq.subscriber("t"), mq.talker("other")
    talker.sync(*(pub("t", numbered(number, SIZE)) for number in range(50)))
    stopped = background(mq.broker.close)
    assert talker.read()["ldm"]
    expect_numbered(sub, range(50), SIZE)
    assert talker.until(None) == []
    talker.close()
    stopped.result(WAIT)


def test_a_stuck_member_leaves_the_rest_to_the_others(mq):
    stuck, sub = mq.talker("t g"), mq.subscriber("t", group="g")
    sent = background(flood, mq.talker())
    numbers = set()
    while not sent.done():
        with contextlib.suppress(TimeoutError):
            numbers.update(m.data[:8] for m in sub.receive_many(timeout=BRIEF))
    numbers.update(message.payload[:8] for message in stuck.sync())
    while len(numbers) < COUNT:
        numbers.add(sub.receive(timeout=WAIT).data[:8])


def test_a_subscriber_that_leaves_frees_the_publisher(mq):
    listener, sent = mq.talker("t"), background(flood, mq.talker())
    await_holder(mq.broker)
    listener.close()
    assert sent.result(WAIT) == []


def test_max_stall_frees_a_publisher_from_subscriptions_that_have_had_their_count(start):
    mq = start({"max_stall": SILENCE / 5})
    mq.talker(*["t"] * 400).sync(*(f"UNSUB {sid} 1" for sid in range(1, 401)))
    assert flood(mq.talker()) == []


def test_max_stall_cuts_a_stuck_subscriber_off(start):
    mq = start({"max_stall": SILENCE / 5})
    listener = mq.talker("t")
    assert flood(mq.talker()) == []
    *messages, error = listener.until(None)
    assert error == Err("Slow Consumer")
    assert [m.payload for m in messages] == [numbered(n, SIZE) for n in range(len(messages))]
