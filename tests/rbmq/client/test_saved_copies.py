"""Memory and objects that are used again never show through."""

import contextlib
import itertools
import random
import signal
import time

import pytest

import rbmq
from tests.support.brokers import Embedded, Separate, expect_numbered, numbered
from tests.support.children import say
from tests.support.resources import shared_memory
from tests.support.waiting import BRIEF, WAIT, background, many


@pytest.mark.every_transport
def test_a_payload_is_what_was_sent_whatever_became_of_earlier_ones(pub, sub):
    dice, kept = random.Random(5), []
    for _ in range(many(2000)):
        sent = dice.randbytes(dice.randrange(900, 1100))
        pub.publish("t", sent)
        data = sub.receive(timeout=WAIT).data
        assert (data, hash(data)) == (sent, hash(sent))
        if dice.random() < 0.2:
            kept.append((dice.choice([data, memoryview(data)]), sent))
    assert all(data == sent for data, sent in kept)


@pytest.mark.every_transport
def test_a_payload_ends_where_its_length_says(pub, sub):
    for number in range(1000, 900, -1):
        pub.publish("t", b"1" * number)
        assert int(sub.receive(timeout=WAIT).data) == int("1" * number)


@pytest.mark.tcp_only
def test_long_runs_arrive_whole_through_many_laps_of_the_ring(listen, make_config, own):
    mq = Embedded(listen, make_config(buffer_size=1_000_003), own)
    sub, pub = mq.subscriber("t"), mq.publisher()
    dice = random.Random(7)
    noise = dice.randbytes(1 << 20)
    spans = [sorted(dice.sample(range(len(noise)), 2)) for _ in range(many(200))]
    sending = background(pub.publish_many, "t", (noise[start:end] for start, end in spans))
    for start, end in spans:
        assert sub.receive(timeout=WAIT).data == noise[start:end]
    sending.result(WAIT)


@pytest.mark.tcp_only
def test_a_broker_that_dies_in_a_flood_raises_no_sigpipe(listen, config, own, spawn):
    def flood(address):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        pub, payload = rbmq.Publisher(address, timeout=WAIT), bytes(1 << 20)
        pub.publish("t", payload)
        say("flooding")
        while pub.connected:
            with contextlib.suppress(TimeoutError):
                pub.publish("t", payload, timeout=BRIEF)
        with pytest.raises(TimeoutError):
            pub.publish_many("t", iter(lambda: payload, None), timeout=BRIEF)
        say("alive")

    for _ in range(3):
        mq = Separate(listen, config, own, spawn)
        publisher = spawn(flood, mq.address)
        assert publisher.hear() == "flooding"
        mq.process.kill()
        assert publisher.hear() == "alive"


def test_a_message_is_what_was_sent_whatever_became_of_earlier_ones(pub, sub):
    dice, kept = random.Random(6), []
    for number in range(many(3000)):
        headers = dice.choice([None, {"n": number}])
        sent = rbmq.Message(dice.choice("ab"), dice.randbytes(dice.choice([0, 1, 30, 32])), headers)
        pub.publish(sent.topic, sent.data, headers)
        message = sub.receive(timeout=WAIT)
        assert (message.topic, message.data, message.offset) == (sent.topic, sent.data, None)
        assert hash(message) != hash(sent)
        fate = dice.randrange(8)
        if fate == 0:
            kept.append((message, sent))
        elif fate == 1:
            kept.append((message.data, sent.data))
        elif fate == 2:
            assert message.headers == sent.headers
            message.headers["added"] = True
        elif fate == 3:
            message.__init__("other", b"made")
    assert all(got == sent for got, sent in kept)


@pytest.mark.shm_only
def test_a_quick_exchange_that_keeps_pausing_misses_no_frame(listen, config, own, spawn):
    def echo(address):
        with rbmq.Subscriber(address, "ping") as sub, rbmq.Publisher(address) as pub:
            say("ready")
            for message in sub:
                pub.publish("pong", message.data)

    mq, dice = Separate(listen, config, own, spawn), random.Random(2)
    spawn(echo, mq.address, config=config).hear()
    sub, pub, numbers = mq.subscriber("pong"), mq.publisher(), itertools.count()
    deadline = time.monotonic() + WAIT
    # Until the broker has bypasses, which take 16 KiB, and for a good while after.
    for trip in itertools.count():
        sent = list(itertools.islice(numbers, dice.choice([1] * 20 + [2, 40])))
        for number in sent:
            pub.publish("ping", numbered(number, 8))
        expect_numbered(sub, sent, 8)
        resume_at = time.perf_counter() + dice.choice([0] * 100 + [3e-5, 5e-5, 7e-5, 1e-4, 3e-3])
        while time.perf_counter() < resume_at:
            pass
        if trip % 3000 == 2999 and any(m.size == 16 << 10 for m in shared_memory(mq.process.pid)):
            break
        assert time.monotonic() < deadline, "no bypass was made"
