"""Urgent messages overtake, and `drop_oldest` keeps the newest."""

import threading

import pytest

import rbmq
from tests.rbmq.client.test_expiry import CALLS
from tests.support.brokers import (
    FLOOD,
    Embedded,
    expect_numbered,
    numbered,
    publish_numbered,
    publish_until_held,
)
from tests.support.outages import await_reconnect, restart
from tests.support.tasks import fill, soon
from tests.support.waiting import WAIT, background, blocked, until


def await_urgent(sub):
    until(lambda: sub._express and any(inbox.unread_size for inbox in sub._express._inboxes))


@pytest.mark.every_transport
@pytest.mark.parametrize("call", CALLS)
def test_it_is_the_next_that_a_full_subscriber_receives(sub, pub, call):
    count = publish_until_held(pub)
    for data in (b"first", bytes(40_000), bytes(400_000)):
        CALLS[call](pub, "t", data, {"n": 1}, urgent=True)
        await_urgent(sub)
        if len(data) < 100_000:
            message = sub.receive(0)
            assert (message.data, message.headers) == (data, {"n": 1})
    received = [sub.receive(WAIT).data for _ in range(count + 1)]
    received.remove(bytes(400_000))
    assert received == list(map(numbered, range(count)))


@pytest.mark.parametrize("options", [{}, {"group": "g"}, {"on_slow": "drop"}, {"copy": False}])
def test_another_publishers_overtakes_too(mq, options):
    sub, pub, other = mq.subscriber("t", **options), mq.publisher(), mq.publisher()
    publish_numbered(pub, range(90))
    other.publish("t", b"urgent", urgent=True)
    other.flush(WAIT)
    await_urgent(sub)
    message = sub.receive(0)
    assert (message.data, type(message.data)) == (b"urgent", type(sub.receive(WAIT).data))


def test_each_lane_keeps_its_order_under_back_pressure(sub, pub):
    lanes = [
        background(pub.publish_many, topic, map(numbered, range(FLOOD)), urgent=topic == "urgent")
        for topic in ("urgent", "usual")
    ]
    got = {"urgent": [], "usual": []}
    while sum(map(len, got.values())) < 2 * FLOOD:
        for message in sub.receive_many(50, timeout=WAIT):
            got[message.topic].append(message.data)
    assert got["urgent"] == got["usual"] == list(map(numbered, range(FLOOD)))
    assert [lane.result(WAIT) for lane in lanes] == [None, None]


def test_it_wakes_each_that_waits(sub, pub):
    for _ in range(2):  # The first opens the lane.
        waits = [blocked(sub.receive), blocked(next, sub)]
        pub.publish_many("t", [b"a", b"b"], urgent=True, timeout=0)
        assert sorted(each.result(WAIT).data for each in waits) == [b"a", b"b"]


def test_a_close_delivers_the_very_first(sub, mq):
    with mq.publisher() as pub:
        pub.publish("t", b"last words", urgent=True)
    assert sub.receive(WAIT).data == b"last words"


def test_a_request_gets_by_a_service_that_is_behind(sub, pub):
    publish_until_held(pub)
    asking = background(pub.request, "t", b"how are you", urgent=True, timeout=WAIT)
    await_urgent(sub)
    sub.receive(0).reply(b"busy")
    assert asking.result(WAIT).data == b"busy"
    sub.close()


def test_the_members_of_a_group_get_each_once(mq):
    members, pub = [mq.subscriber("t", group="g") for _ in range(3)], mq.publisher()
    got, done = [], threading.Event()

    def work(member):
        for message in member:
            got.append(message.data)
            if len(got) == FLOOD:
                done.set()

    for member in members:
        background(work, member)
    pub.publish_many("t", map(numbered, range(FLOOD)), urgent=True)
    assert done.wait(WAIT)
    assert sorted(got) == sorted(map(numbered, range(FLOOD)))


def test_none_is_lost_or_repeated_through_a_lost_connection_and_a_restart(mq, sub, pub, own):
    for number in range(300):
        pub.publish("t", numbered(number), urgent=True)
        if number == 100:
            for client in (sub, pub):
                client._session.link.close("a fault")
                await_reconnect(client)
        if number == 200:
            restart(mq, own, sub, pub)
        if number == 220:
            expect_numbered(sub, range(221))
    expect_numbered(sub, range(221, 300))
    pub.publish("t", b"end")
    assert sub.receive(WAIT).data == b"end"


@pytest.mark.parametrize(("on_slow", "max_stall"), [("disconnect", None), ("block", "50ms")])
def test_a_subscriber_that_is_too_slow_for_them_is_cut_off(
    listen, make_config, own, on_slow, max_stall
):
    config = make_config(broker={"max_stall": max_stall} if max_stall else {})
    mq = Embedded(listen, config, own)
    sub, pub = mq.subscriber("t", on_slow=on_slow), mq.publisher()
    pub.publish_many("t", map(numbered, range(FLOOD)), urgent=True, timeout=WAIT)
    pub.flush(WAIT)
    with pytest.raises(rbmq.ConnectionLost, match="max_stall" if max_stall else "slow"):
        [sub.receive(WAIT) for _ in range(FLOOD)]


def test_it_overtakes_between_the_brokers_of_a_cluster(make_cluster):
    first, second = make_cluster(2, in_process=True, buffer_size="64KiB").brokers
    sub, pub = second.subscriber("t"), first.publisher()
    with pytest.raises(TimeoutError):
        pub.publish_many("t", map(numbered, range(100_000)), timeout=0.5)
    pub.publish("t", b"expires", urgent=True, ttl=1e-6)
    pub.publish("t", b"urgent", urgent=True)
    until(lambda: sub._express and sum(i.unread_size for i in sub._express._inboxes) >= 64)
    assert (sub.receive(0).data, sub.expired) == (b"urgent", 1)
    sub.close()


@pytest.mark.asyncio
async def test_asyncio(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    (waiting,) = await aio.blocked(sub.receive())
    await pub.publish("t", b"wakes", urgent=True)
    assert (await soon(waiting)).data == b"wakes"
    await fill(pub)
    await soon(pub.publish("t", b"overtakes", urgent=True))
    await_urgent(sub._core)
    assert (await sub.receive()).data == b"overtakes"
    await sub.close()


@pytest.mark.every_transport
@pytest.mark.parametrize("options", [{}, {"group": "g"}, {"copy": False}])
def test_drop_oldest_holds_nobody_back_and_keeps_the_newest(mq, options):
    told = []
    sub = mq.subscriber("t", on_slow="drop_oldest", on_gap=told.append, **options)
    pub = mq.publisher()
    publish_numbered(pub, range(FLOOD))
    pub.flush(WAIT)
    until(lambda: sub.dropped)
    sub.subscribe("later")  # So all that the broker has said so far has come.
    kept = []
    while kept[-1:] != [FLOOD - 1]:
        kept.append(int.from_bytes(sub.receive(WAIT).data[:8], "little"))
    assert kept == list(range(FLOOD - len(kept), FLOOD))
    assert len(kept) >= 30
    assert {gap.reason for gap in told} == {"dropped"}
    assert sum(gap.count for gap in told) == sub.dropped == FLOOD - len(kept)
    until(lambda: mq.broker.stats()["dropped"] == sub.dropped)


def test_a_publisher_keeps_nothing_for_such_a_member(mq):
    mq.subscriber("t", group="g", on_slow="drop_oldest")
    pub = mq.publisher()
    publish_numbered(pub, range(FLOOD))
    pub.flush(WAIT)
    assert not pub._session._channel.has_vault


def test_it_drops_nothing_while_there_is_room(mq):
    sub, pub = mq.subscriber("t", on_slow="drop_oldest"), mq.publisher()
    for first in range(0, 500, 50):
        publish_numbered(pub, range(first, first + 50))
        pub.flush(WAIT)
        expect_numbered(sub, range(first, first + 50))
    assert sub.dropped == 0


def test_in_a_flood_it_goes_forward_and_accounts_for_all(mq):
    told, count = [], 20 * FLOOD
    sub = mq.subscriber("t", on_slow="drop_oldest", on_gap=told.append)
    flooding, expected = background(publish_numbered, mq.publisher(), range(count)), 0
    while expected < count:
        message = sub.receive(WAIT)
        expected += sum(gap.count for gap in told)
        told.clear()
        assert message.data == numbered(expected)
        expected += 1
    flooding.result(WAIT)
