import contextlib
import random
import threading
import time

import pytest

import rbmq
from rbmq._client.channel import Channel
from rbmq._wire.protocol import Passed
from tests.support.brokers import Embedded, Separate, expect_numbered, numbered, publish_numbered
from tests.support.children import say
from tests.support.waiting import WAIT, Calls, background, blocked, many, until


@pytest.mark.every_transport
def test_threads_share_a_publisher_and_each_keeps_its_order(mq):
    sub, pub = mq.subscriber("*"), mq.publisher()
    count = 200 * many(15)

    def publish(name):
        for start in range(0, count, 100):
            if start % 200:
                pub.publish_many(name, map(numbered, range(start, start + 100)), {"from": name})
            else:
                for number in range(start, start + 100):
                    pub.publish(name, numbered(number), {"from": name})
        pub.flush(timeout=WAIT)

    publishers = [background(publish, name) for name in "abcd"]
    expected = dict.fromkeys("abcd", 0)
    for _ in range(4 * count):
        message = sub.receive(timeout=WAIT)
        assert message.headers == {"from": message.topic}
        assert message.data == numbered(expected[message.topic])
        expected[message.topic] += 1
    for publisher in publishers:
        publisher.result(WAIT)


def test_threads_share_a_subscriber_and_each_message_goes_to_one(mq):
    sub, calls = mq.subscriber("t"), Calls()
    readers = [background(lambda: [calls(message.data) for message in sub]) for _ in range(4)]
    count = many(5000)
    publish_numbered(mq.publisher(), range(count), size=200)
    received = calls.take(count)
    sub.close()
    assert sum(len(reader.result(WAIT)) for reader in readers) == count
    assert set(received) == {numbered(number, 200) for number in range(count)}


def echo(address):
    with rbmq.Subscriber(address, "ping") as sub, rbmq.Publisher(address) as pub:
        say("ready")
        for message in sub:
            pub.publish("pong", message.data)


@pytest.mark.every_transport
def test_no_wake_up_is_lost_in_a_long_ping_pong(listen, make_config, own, spawn):
    # Heartbeats are so rare here that none can make up for a lost wake-up.
    config = make_config(buffer_size=4096, peer_timeout=100 * WAIT)
    mq = Separate(listen, config, own, spawn)
    spawn(echo, mq.address, config=config).hear()
    sub, pub = mq.subscriber("pong"), mq.publisher()
    rng = random.Random(1)
    for start in range(0, many(21_000), 3):
        # Pauses and bursts move each side back and forth between sleeping and running.
        if rng.random() < 0.03:
            time.sleep(rng.random() / 500)
        cut = rng.randint(start + 1, start + 3)
        for numbers in (range(start, cut), range(cut, start + 3)):
            publish_numbered(pub, numbers, "ping", 32)
            expect_numbered(sub, numbers, 32)


@pytest.mark.parametrize("threads", [1, 3])
def test_clients_that_come_and_go_do_not_disturb_a_stream(listen, make_config, own, threads):
    tables = {table: {"num_threads": threads} for table in ("tcp", "rdma")}
    mq = Embedded(listen, make_config(buffer_size=65536, **tables), own)
    sub, done = mq.subscriber("t"), threading.Event()

    def visit(under_way):
        while not done.is_set():
            with mq.subscriber("t", "u") as visitor, mq.publisher() as pub:
                pub.publish("u", b"")
                visitor.receive(timeout=WAIT)
                visitor.close()
                mq.broker.stats()
            under_way.set()

    events = [threading.Event() for _ in range(2)]
    visitors = [background(visit, under_way) for under_way in events]
    pub = mq.publisher()
    try:
        assert all(under_way.wait(WAIT) for under_way in events)
        for size in (200, 20_000):
            publishing = background(publish_numbered, pub, range(many(1000)), size=size)
            expect_numbered(sub, range(many(1000)), size)
            publishing.result(WAIT)
    finally:
        done.set()
    for visitor in visitors:
        visitor.result(WAIT)
    until(lambda: len(mq.names("subscribers")) == len(mq.names("publishers")) == 1)


@pytest.mark.every_transport
def test_a_publish_that_races_with_close_either_arrives_or_raises(mq):
    def publish(pub):
        sent = 0
        with contextlib.suppress(rbmq.Closed):
            while True:
                pub.publish("t", numbered(sent))
                sent += 1
        return sent

    def read(sub):
        count = 0
        while sub.receive(timeout=WAIT).topic == "t":
            count += 1
        return count

    sub, last = mq.subscriber("t", "end"), mq.publisher()
    for _ in range(many(20)):
        pub = mq.publisher()
        publishing = background(publish, pub)
        expect_numbered(sub, [0])
        reading = background(read, sub)
        for closing in [background(pub.close) for _ in range(2)]:
            closing.result(WAIT)
        last.publish("end", b"")
        assert reading.result(WAIT) + 1 == publishing.result(WAIT)


def test_a_call_is_not_left_waiting_if_it_comes_while_the_session_makes_one_of_its_own(
    mq, monkeypatch
):
    sub, pub, later = mq.subscriber("t"), mq.publisher(), []
    send = Channel._send

    def send_beside_a_call(channel, requests):
        if isinstance(requests[0], Passed):
            later.append(blocked(sub.subscribe, "later"))
            channel.mailbox.wait(0)  # As the wait for the answer does, if that is slow to come.
        send(channel, requests)

    monkeypatch.setattr(Channel, "_send", send_beside_a_call)
    pub.publish("t", b"", ttl=1e-6)
    pub.publish("t", b"")
    sub.receive(WAIT)
    assert until(lambda: later)[0].result(WAIT) is None
