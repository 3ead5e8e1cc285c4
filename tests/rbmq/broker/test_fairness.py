"""Publishers that compete for slow subscribers, and those that leave data behind."""

import collections
import contextlib
import itertools
import logging

import pytest

import rbmq
from tests.support.brokers import Embedded, await_backlog, numbered, publish_until_held
from tests.support.waiting import WAIT, background, until


def flood(pub, topic):
    with contextlib.suppress(rbmq.Closed):
        pub.publish_many(topic, itertools.repeat(numbered(0)))


def test_a_message_for_two_busy_subscribers_gets_its_turn_at_both(mq):
    subs = [mq.subscriber(topic, "both") for topic in "xy"]
    floods = [background(flood, mq.publisher(), topic) for topic in "xy"]
    until(lambda: sum(bool(pub["held_by"]) for pub in mq.broker.stats()["publishers"]) == 2)
    mq.publisher().publish("both", b"")
    until(lambda: any(pub["messages"] == 1 for pub in mq.broker.stats()["publishers"]))

    rounds = ([sub.receive(timeout=WAIT).topic for sub in subs] for _ in range(1000))
    assert collections.Counter(itertools.chain.from_iterable(rounds))["both"] == 2
    assert not any(each.done() for each in floods)


def test_publishers_share_a_slow_subscriber(mq):
    sub = mq.subscriber("*")
    for topic in "abc":
        background(flood, mq.publisher(), topic)
    until(lambda: sum(bool(pub["held_by"]) for pub in mq.broker.stats()["publishers"]) == 3)
    shares = collections.Counter(sub.receive(timeout=WAIT).topic for _ in range(400))
    assert set(shares) == set("abc")


def test_a_publisher_held_by_one_subscriber_does_not_block_the_way_to_another(mq):
    mq.subscriber("t")
    other = mq.subscriber("t", "u")
    reading = background(lambda: next(message for message in other if message.topic == "u"))
    publish_until_held(mq.publisher())
    mq.publisher().publish("u", b"through")
    assert reading.result(WAIT).data == b"through"


@pytest.mark.heavy
def test_what_departed_publishers_leave_behind_is_bounded(
    listen, make_config, own, caplog, carrier, monkeypatch
):
    # With less memory, the publishers would get smaller buffers.
    monkeypatch.setattr("rbmq.broker._inlets._ORPHANS_PART", 32)
    mq = Embedded(listen, make_config(buffer_size="64MiB", broker={"max_memory": "8GiB"}), own)
    mq.subscriber("t", name="stalled", config=make_config(buffer_size="2MiB"))
    for count in range(1, 7):
        pub = mq.publisher()
        pub.publish_many("t", itertools.repeat(bytes(1 << 20), 60))
        # The subscriber has room for one of them, and a loan may overdraw that.
        await_backlog(mq.broker, 58 if carrier == "shm" else 59, size=1 << 20)
        with pytest.raises(TimeoutError, match="not sent"):
            pub.close(timeout=0)
        until(lambda: not mq.names("publishers"))
        drops = [each for each in caplog.records if "dropping" in each.message]
        assert len(drops) == max(0, count - 4)
    assert all(each.levelno == logging.WARNING and "'stalled'" in each.message for each in drops)
