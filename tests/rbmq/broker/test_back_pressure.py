import random

import pytest

import rbmq
from tests.support.brokers import (
    FLOOD,
    SMALL_BUFFER,
    Separate,
    await_backlog,
    await_holder,
    expect_numbered,
    numbered,
    publish_numbered,
    publish_until_held,
    receive_until,
)
from tests.support.resources import peak_resident_bytes, resident_bytes
from tests.support.waiting import BRIEF, WAIT, background, blocked

pytestmark = pytest.mark.every_transport

MIB = 2**20


@pytest.mark.parametrize("size", [8, 1000, 40_000])
def test_a_stalled_subscriber_holds_the_publisher_and_loses_nothing(mq, size):
    sub, pub = mq.subscriber("t"), mq.publisher()
    numbers = range(10 * SMALL_BUFFER // (size + 8))
    publishing = blocked(publish_numbered, pub, numbers, size=size)
    expect_numbered(sub, numbers, size)
    publishing.result(WAIT)


def test_a_publish_that_times_out_sent_nothing(mq):
    sub, pub = mq.subscriber("t", "end"), mq.publisher()
    count = publish_until_held(pub)
    expect_numbered(sub, range(count))
    pub.publish("end", b"", timeout=WAIT)
    assert receive_until(sub, "end") == []


@pytest.mark.parametrize("timeout", [0, BRIEF])
def test_a_batch_that_times_out_resumes_from_sent(mq, timeout):
    sub, pub = mq.subscriber("t"), mq.publisher()
    payloads = list(map(numbered, range(FLOOD)))
    with pytest.raises(TimeoutError) as caught:
        pub.publish_many("t", payloads, timeout=timeout)
    assert 0 < caught.value.sent < FLOOD
    publishing = background(pub.publish_many, "t", payloads[caught.value.sent :])
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)


def test_flush_waits_until_the_broker_has_routed_everything(mq):
    sub, pub = mq.subscriber("t"), mq.publisher()
    count = publish_until_held(pub)
    with pytest.raises(TimeoutError):
        pub.flush(timeout=BRIEF)
    flushing = blocked(pub.flush)
    expect_numbered(sub, range(count))
    flushing.result(WAIT)
    assert mq.broker.stats()["messages_in"] == count


def test_a_stalled_subscriber_holds_no_publisher_of_other_topics(mq):
    mq.subscriber("t")
    publish_until_held(mq.publisher())
    sub = mq.subscriber("other")
    publishing = background(publish_numbered, mq.publisher(), range(FLOOD), "other")
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)


@pytest.mark.parametrize("size", [1000, 40_000])
@pytest.mark.parametrize("leave", [rbmq.Subscriber.close, lambda sub: sub.unsubscribe("t")])
def test_a_stalled_subscriber_that_leaves_frees_the_others(mq, leave, size):
    stalled, sub, pub = mq.subscriber("t"), mq.subscriber("t"), mq.publisher()
    numbers = range(FLOOD * 1000 // size)
    publishing = background(publish_numbered, pub, numbers, size=size)
    reading = blocked(expect_numbered, sub, numbers, size)
    background(leave, stalled).result(WAIT)
    reading.result(WAIT)
    publishing.result(WAIT)


def test_subscription_changes_do_not_wait_behind_data(mq):
    sub = mq.subscriber("t")
    count = publish_until_held(mq.publisher())
    background(sub.subscribe, "added").result(WAIT)
    mq.publisher().publish("added", b"")
    topics = [sub.receive(timeout=WAIT).topic for _ in range(count + 1)]
    assert topics.count("added") == 1


@pytest.mark.parametrize("own_buffer", ["t", "other"])
def test_a_topic_with_a_buffer_of_its_own_is_held_alone(mq, own_buffer):
    stalled, sub, pub = mq.subscriber("t"), mq.subscriber("other"), mq.publisher()
    pub.create_topic(own_buffer)
    count = publish_until_held(pub)
    publishing = background(publish_numbered, pub, range(FLOOD), "other")
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)
    flushing = blocked(pub.flush)
    expect_numbered(stalled, range(count))
    flushing.result(WAIT)


def test_create_topic_keeps_the_order_of_a_topic_that_is_in_use(mq):
    sub, pub = mq.subscriber("t"), mq.publisher()
    count = publish_until_held(pub)

    def go_on():
        pub.create_topic("t")
        publish_numbered(pub, range(count, FLOOD))

    publishing = blocked(go_on)
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)


def test_create_topic_sets_the_size_of_the_buffer(mq):
    sub, pub = mq.subscriber("t"), mq.publisher()
    pub.create_topic("t", buffer_size=MIB)
    # Several times what the usual buffers hold, with nobody reading.
    for number in range(1000):
        pub.publish("t", numbered(number), timeout=0)
    with pytest.raises(TimeoutError):
        pub.publish_many("t", map(numbered, range(1000, 1200)), timeout=BRIEF)
    expect_numbered(sub, range(1000))


def test_a_message_larger_than_one_subscribers_buffer_reaches_it_and_the_others(mq, make_config):
    small = mq.subscriber("t", config=make_config(buffer_size=4096))
    sub, pub = mq.subscriber("t"), mq.publisher()
    publish_numbered(pub, [0])
    publishing = background(publish_numbered, pub, range(200), size=5000)
    expect_numbered(sub, [0])
    expect_numbered(small, [0])
    reading = background(expect_numbered, small, range(200), 5000)
    expect_numbered(sub, range(200), 5000)
    publishing.result(WAIT)
    reading.result(WAIT)


def test_the_brokers_buffer_size_does_not_limit_a_message(mq, make_config):
    large = make_config(buffer_size=MIB)
    sub, pub = mq.subscriber("t", config=large), mq.publisher(config=large)
    publish_numbered(pub, [1], size=4 * SMALL_BUFFER)
    expect_numbered(sub, [1], 4 * SMALL_BUFFER)


@pytest.mark.parametrize("seed", range(3))
def test_every_subscriber_gets_each_publishers_messages_in_order(mq, seed):
    """Sizes on both sides of the line between copying and splicing, from several publishers."""
    rng = random.Random(seed)
    plans = [
        [
            (f"{name}.{rng.choice('xy')}", rng.randbytes(rng.choice([0, 9, 700, 17_000, 60_000])))
            for _ in range(150)
        ]
        for name in "abc"
    ]
    wanted = {"*.*": "xy", "*.x": "x", "*.y": "y"}
    expected = {
        mq.subscriber(pattern): [[sent for sent in plan if sent[0][-1] in ends] for plan in plans]
        for pattern, ends in wanted.items()
    }

    def publish(pub, plan):
        for topic, data in plan:
            pub.publish(topic, data)

    def read(sub):
        received = {name: [] for name in "abc"}
        for _ in range(sum(map(len, expected[sub]))):
            message = sub.receive(timeout=WAIT)
            received[message.topic[0]].append((message.topic, message.data))
        return list(received.values()) == expected[sub]

    for plan in plans:
        background(publish, mq.publisher(), plan)
    assert [reader.result(WAIT) for reader in [background(read, sub) for sub in expected]] == [
        True
    ] * 3


def test_a_flooding_publisher_does_not_starve_another(mq):
    sub = mq.subscriber("t", "rare")
    flooder = mq.publisher()
    background(publish_numbered, flooder, range(10**9))
    await_holder(mq.broker)
    mq.publisher().publish("rare", bytes(30_000))
    await_backlog(mq.broker, 1, size=30_000)
    assert any(sub.receive(timeout=WAIT).topic == "rare" for _ in range(10 * FLOOD))


@pytest.mark.heavy
@pytest.mark.memory_figures
@pytest.mark.parametrize("size", [1024, 256 * 1024])
def test_a_flood_of_a_gibibyte_is_held_back_and_then_arrives(listen, config, own, spawn, size):
    mq = Separate(listen, config, own, spawn)
    before = resident_bytes(mq.process.pid)
    sub, pub = mq.subscriber("t"), mq.publisher()
    payloads = (numbered(number, size) for number in range(1024 * MIB // size))
    with pytest.raises(TimeoutError) as caught:
        pub.publish_many("t", payloads, timeout=10 * BRIEF)
    held_at = caught.value.sent
    assert held_at * size < 64 * MIB
    publishing = background(publish_numbered, pub, range(held_at, 1024 * MIB // size), size=size)
    expect_numbered(sub, range(1024 * MIB // size), size)
    publishing.result(WAIT)
    assert peak_resident_bytes(mq.process.pid) - before < 64 * MIB
