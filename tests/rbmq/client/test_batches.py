"""`publish_batch`, and lists whose first messages wait for the rest."""

import random
from collections import UserDict

import pyarrow as pa
import pytest

import rbmq
from tests.support.brokers import (
    FLOOD,
    LIMIT,
    SMALL_BUFFER,
    expect_numbered,
    numbered,
    publish_numbered,
    record_size,
)
from tests.support.tasks import soon
from tests.support.waiting import BRIEF, WAIT, background, blocked, still_waits


def arrivals(sub, count):
    messages = (sub.receive(timeout=WAIT) for _ in range(count))
    return [(each.topic, each.data, each.headers) for each in messages]


@pytest.mark.parametrize("container", [list, tuple, iter])
def test_each_message_has_its_own_topic_and_headers(pub, sub, container):
    pub.publish_batch(container([("a", b"1"), ["b", "2", {"n": 2}], ("b", b"3", None), ("a", b"")]))
    expected = [("a", b"1", {}), ("b", b"2", {"n": 2}), ("b", b"3", {}), ("a", b"", {})]
    assert arrivals(sub, 4) == expected


@pytest.mark.parametrize("seed", range(3))
def test_every_batch_leaves_whole_without_a_flush_whatever_its_sizes_and_buffers(pub, sub, seed):
    chance = random.Random(seed)
    pub.create_topic("own", "4KiB")
    for _ in range(40):
        sizes = chance.choices(
            [0, 50, 3000, 2 * SMALL_BUFFER], [3, 20, 6, 1], k=chance.randrange(40)
        )
        batch = [(chance.choice(["a", "b", "own"]), chance.randbytes(size), {}) for size in sizes]
        publishing = background(pub.publish_batch, batch)
        arrived = arrivals(sub, len(batch))
        publishing.result(WAIT)
        # Only those that share a buffer keep their order.
        assert sorted(arrived, key=in_own_buffer) == sorted(batch, key=in_own_buffer)


def in_own_buffer(message):
    return message[0] == "own"


def test_what_a_slow_generator_has_yielded_is_sent(pub, sub):
    def converse():
        for number in range(3):
            yield "t", numbered(number)
            expect_numbered(sub, [number])

    pub.publish_batch(converse())


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (("a.*", b""), rbmq.InvalidTopic),
        (("t", bytes(LIMIT + 1)), rbmq.MessageTooLarge),
        (("t", 5), TypeError),
        (("t",), TypeError),
        ("ab", TypeError),
        (("t", b"", {}, None), TypeError),
    ],
    ids=["topic", "size", "payload", "short", "text", "long"],
)
def test_those_before_a_bad_one_still_leave_and_are_counted(limited, bad, error):
    sub, pub = limited.subscriber(">"), limited.publisher()
    with pytest.raises(error) as caught:
        pub.publish_batch([("t", b"0"), ("u", b"1"), bad, ("t", b"never")])
    assert caught.value.sent == 2
    assert arrivals(sub, 2) == [("t", b"0", {}), ("u", b"1", {})]
    pub.publish("last", b"")
    assert arrivals(sub, 1) == [("last", b"", {})]


def test_a_batch_that_times_out_can_be_taken_up_where_it_stopped(pub, sub):
    batch = [("t", numbered(number)) for number in range(FLOOD)]
    with pytest.raises(TimeoutError) as caught:
        pub.publish_batch(batch, timeout=BRIEF)
    publishing = background(pub.publish_batch, batch[caught.value.sent :])
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)


def test_a_closed_publisher_refuses_even_an_empty_batch(pub):
    pub.close()
    with pytest.raises(rbmq.Closed):
        pub.publish_batch([])


@pytest.mark.asyncio
async def test_under_asyncio_a_batch_larger_than_the_buffers_arrives_whole(aio):
    sub, pub = await aio.subscriber(">"), await aio.publisher()
    batch = [(f"t.{number % 7}", numbered(number, 24), {"n": number}) for number in range(5000)]
    publishing = aio.start(pub.publish_batch(batch))
    messages = [await sub.receive(timeout=WAIT) for _ in batch]
    await soon(publishing)
    assert [(each.topic, each.data, each.headers) for each in messages] == batch


def test_code_that_interrupts_a_batch_can_flush_its_start(pub, sub):
    """A signal handler runs in the same position."""

    class Flushing(UserDict):
        def items(self):
            pub.flush(timeout=WAIT)
            return super().items()

    pub.publish_batch([("t", b"0"), ("t", b"1", Flushing(n=1))])
    assert arrivals(sub, 2) == [("t", b"0", {}), ("t", b"1", {"n": 1})]


@pytest.mark.parametrize(
    "publish",
    [
        lambda pub, data: pub.publish("own", data),
        lambda pub, data: pub.publish_many("own", [data]),
        lambda pub, data: pub.publish_batch([("own", data)]),
        lambda pub, data: pub.publish_arrow(pa.record_batch({"value": [data]}), topic="own"),
    ],
    ids=["publish", "many", "batch", "arrow"],
)
def test_a_call_that_waits_for_room_follows_its_topic_into_a_new_buffer(mq, publish):
    stuck, sub, pub = mq.subscriber("t"), mq.subscriber("own"), mq.publisher()
    publish(pub, numbered(0))
    expect_numbered(sub, [0])
    # These fill the subscriber's buffer and the shared one, each to within a message.
    each = SMALL_BUFFER // record_size(1000)
    background(publish_numbered, pub, range(2 * each)).result(WAIT)
    waiting = blocked(publish, pub, numbered(1, 2000))
    pub.create_topic("own", timeout=WAIT)
    # This makes room in the shared buffer, a little at a time so that it stays held.
    for start in range(0, 2 * each, 8):
        if not still_waits(waiting):
            break
        expect_numbered(stuck, range(start, start + 8))
    waiting.result(WAIT)
    publish(pub, numbered(2, 2000))
    expect_numbered(sub, [1, 2], 2000)
