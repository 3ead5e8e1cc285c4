"""`where` in the broker."""

import random

import pytest

import rbmq
from rbmq._wire.errors import error_named
from tests.support.brokers import FLOOD, Embedded, numbered, receive_until
from tests.support.filters import Judge, random_filter, random_headers
from tests.support.raw_client import ask, say_hello
from tests.support.raw_peer import Kind, RawPeer
from tests.support.waiting import WAIT, background, many


def numbers_until_end(sub):
    return [int(message.data) for message in receive_until(sub, "end")]


def filtered(mq, pattern, where, **options):
    """A subscriber that also hears "end", whatever its headers."""
    sub = mq.subscriber(pattern, where=where, **options)
    sub.subscribe("end")
    return sub


def publish_all(mq, events, topic="t"):
    with mq.publisher() as pub:
        for number, headers in enumerate(events):
            pub.publish(topic, str(number), headers)
        pub.publish("end", b"")


@pytest.fixture
def kept(listen, make_config, own, tmp_path):
    """A broker with a log of everything."""
    mq = Embedded(listen, make_config(broker={"data_dir": str(tmp_path)}), own)
    with rbmq.Admin(mq.address, config=mq.config, timeout=WAIT) as admin:
        admin.create_log("all", [">"])
    return mq


def test_live_subscribers_and_readers_of_a_log_get_what_sqlite_selects(kept, own):
    dice = random.Random(4)
    events = [random_headers(dice) for _ in range(many(400))]
    judge = own(Judge(events))
    wishes = [[random_filter(dice, 2) for _ in range(dice.randint(1, 3))] for _ in range(8)]

    def subscribe(filters, **options):
        sub = kept.subscriber("end", **options)
        for where, _ in filters:
            sub.subscribe(dice.choice(["t.a", "t.*", "t.>"]), where=where)
        return sub

    subs = [(each, subscribe(each, **log)) for each in wishes for log in ({}, {"log": "all"})]
    everything = kept.subscriber("t.a", "end")
    publish_all(kept, events, "t.a")
    for filters, sub in subs:
        assert numbers_until_end(sub) == judge.matches(" OR ".join(f"({s})" for _, s in filters))
    assert numbers_until_end(everything) == list(range(len(events)))


def test_a_replay_keeps_the_offsets_of_what_passes(kept):
    publish_all(kept, [{"n": n} for n in range(100)])
    sub = kept.subscriber(">", log="all", start=10, where="n IN (3, 10, 11, 99) OR n IS NULL")
    assert [sub.receive(timeout=WAIT).offset for _ in range(4)] == [10, 11, 99, 100]


def test_a_filter_belongs_to_its_pattern_and_a_message_arrives_once(mq):
    sub = filtered(mq, "a", "n > 1")
    sub.subscribe("a", where="n > 2 OR n = 0")
    sub.subscribe("*", where="n = 3")
    sub.subscribe("b")
    with mq.publisher() as pub:
        for n in range(4):
            for topic in "abc":
                pub.publish(topic, f"{topic}{n}", {"n": n})
        pub.publish("end", b"")
    assert b" ".join(each.data for each in receive_until(sub, "end")) == b"a0 b0 b1 a2 b2 a3 b3 c3"


def test_unsubscribing_removes_a_pattern_with_all_its_filters_and_no_one_else_s(mq):
    leaving, staying = filtered(mq, "t", "n = 0"), filtered(mq, "t", "n = 0")
    leaving.subscribe("t", where="n = 1")
    leaving.unsubscribe("t")
    publish_all(mq, [{"n": 0}, {"n": 1}])
    assert (numbers_until_end(leaving), numbers_until_end(staying)) == ([], [0])
    assert mq.broker.stats()["unmatched"] == 1


def test_a_group_gives_each_message_to_one_member_whose_filter_holds(mq):
    members = [filtered(mq, "t", where, group="g") for where in ("n < 40", "n >= 20 AND n < 60")]
    # First those that both match, which neither's backlog then keeps from being shared.
    values = [*range(20, 80), *range(20)]
    publish_all(mq, [{"n": n} for n in values])
    low, high = ([values[index] for index in numbers_until_end(each)] for each in members)
    assert sorted(low + high) == list(range(60))
    assert 20 < max(low) < 40
    assert 20 <= min(high) < 39


def test_a_stalled_subscriber_holds_nothing_back_that_it_has_filtered_out(mq):
    stalled, pub = mq.subscriber("t", where="wanted"), mq.publisher()
    for number in range(many(FLOOD) + 200):
        pub.publish("t", numbered(number), {"wanted": False}, timeout=WAIT)
    pub.publish("t", b"this", {"wanted": True})
    pub.flush(WAIT)
    assert stalled.receive(timeout=WAIT).data == b"this"


@pytest.mark.every_transport
def test_a_slow_subscriber_loses_nothing_that_passes_whatever_its_size(mq):
    sub, pub = mq.subscriber("t", where="n = 1"), mq.publisher()
    sizes = [dice.choice([8, 1000, 20_000, 100_000]) for dice in [random.Random(1)] * many(300)]

    def publish():
        for number, size in enumerate(sizes):
            pub.publish("t", numbered(number, size), {"n": number % 3})

    publishing = background(publish)
    for number in range(1, len(sizes), 3):
        assert sub.receive(timeout=WAIT).data == numbered(number, sizes[number])
    publishing.result(WAIT)


def test_a_request_that_no_filter_passes_has_no_responders(mq):
    service, pub = mq.subscriber("t", where="region = 'eu'"), mq.publisher()
    with pytest.raises(rbmq.NoResponders):
        pub.request("t", b"", {"region": "us"}, timeout=WAIT)
    asking = background(pub.request, "t", b"", {"region": "eu"}, timeout=WAIT)
    service.receive(timeout=WAIT).reply(b"yes")
    assert asking.result(WAIT).data == b"yes"


def test_a_long_filter_reaches_the_broker_and_the_next_one(listen, config, own):
    first = Embedded(listen, config, own)
    names = [f"\x01{'é' * (n % 9)}{n}" for n in range(1500)]
    where = "s IN (" + ", ".join("'" + name + "'" for name in names) + ")"
    sub = filtered(first, "t", where)
    first.broker.close()
    second = Embedded(first.address, config, own)
    sub.subscribe("t", where="n = 1")
    publish_all(second, [{"s": names[0]}, {"s": "0"}, {"s": names[-1]}, {"n": 1}])
    assert numbers_until_end(sub) == [0, 2, 3]


def test_a_bad_filter_is_refused_before_connecting_and_harms_no_subscriber(mq):
    with pytest.raises(rbmq.InvalidFilter, match="character 4") as caught:
        rbmq.Subscriber(mq.address, "t", where="n >")
    assert isinstance(caught.value, ValueError)
    with pytest.raises(TypeError, match="where is a str"):
        mq.subscriber("t", where=lambda headers: True)
    sub = filtered(mq, "t", "n = 1")
    with pytest.raises(rbmq.InvalidFilter):
        sub.subscribe("t", where="n ==")
    publish_all(mq, [{"n": 0}, {"n": 1}])
    assert numbers_until_end(sub) == [1]


@pytest.mark.tcp_only
def test_the_broker_refuses_a_bad_filter_too_and_keeps_the_good_one(mq, own):
    peer = own(RawPeer.dial(mq.address)).greet()
    say_hello(peer, "subscriber")
    assert ask(peer, op="subscribe", pattern="t", where="n = 1") == {"op": "ok"}
    refusal = ask(peer, op="subscribe", pattern="t", where="n =")
    assert error_named(refusal["error"]) is rbmq.InvalidFilter
    assert "character 4" in refusal["message"]
    with mq.publisher() as pub:
        pub.publish_batch([("t", b"unwanted", {"n": 0}), ("t", b"selected", {"n": 1})])
    assert peer.expect(Kind.DATA).body.endswith(b"selected")
    assert mq.broker.stats()["messages_out"] == 1


@pytest.mark.asyncio
async def test_the_asyncio_subscriber_filters_too(mq):
    async with rbmq.aio.Subscriber(mq.address, "t", where="n = 1", config=mq.config) as sub:
        await sub.subscribe("t", where="n = 3")
        publish_all(mq, [{"n": n} for n in range(4)])
        assert [(await sub.receive(WAIT)).data for _ in range(2)] == [b"1", b"3"]
