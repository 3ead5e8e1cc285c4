"""Memory that is used again, or lent to the kernel, never shows through."""

import contextlib
import random
import signal

import pytest

import rbmq
from tests.support.brokers import Embedded, Separate
from tests.support.children import say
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
