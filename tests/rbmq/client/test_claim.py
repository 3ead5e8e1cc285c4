"""`claim`: a message that the program writes in place."""

import asyncio
import time

import numpy as np
import pytest

import rbmq
from tests.support.brokers import LIMIT, SMALL_BUFFER, expect_numbered, publish_until_held
from tests.support.outages import restart
from tests.support.waiting import BRIEF, WAIT, background

pytestmark = pytest.mark.every_transport

# Copied, lent, and lent although no buffer could hold it.
SIZES = [1000, 40_000, 5 * SMALL_BUFFER]
each_size = pytest.mark.parametrize("size", SIZES)


def fill(view, number):
    np.frombuffer(view, np.uint8)[:] = number


def expect(sub, size, number):
    assert sub.receive(timeout=WAIT).data == bytes([number]) * size


@pytest.mark.parametrize("size", [0, 1, *SIZES])
def test_what_is_written_is_published_with_its_headers(pub, sub, size):
    for number in range(3):
        with pub.claim("a.b", size, {"n": number, "text": "x" * 5000 * number}) as view:
            assert (type(view), len(view), view.readonly) == (memoryview, size, False)
            assert not size or np.frombuffer(view, np.uint8).ctypes.data % 64 == 0
            fill(view, number)
        headers = {"n": number, "text": "x" * 5000 * number}
        assert sub.receive(timeout=WAIT) == rbmq.Message("a.b", bytes([number]) * size, headers)


@each_size
def test_an_exception_publishes_nothing(pub, sub, size):
    def fail():
        with pub.claim("t", size) as view:
            fill(view, 1)
            raise KeyError

    for _ in range(20):
        with pytest.raises(KeyError):
            fail()
    pub.publish("t", b"next")
    assert sub.receive(timeout=WAIT).data == b"next"


@each_size
def test_messages_go_in_the_order_in_which_their_blocks_end(pub, sub, size):
    def send():
        with pub.claim("t", size) as outer:
            fill(outer, 3)
            with pub.claim("t", size) as inner:
                fill(inner, 1)
            pub.create_topic("t")
            pub.publish("t", b"\2" * size)

    sending = background(send)
    for number in (1, 2, 3):
        expect(sub, size, number)
    sending.result(WAIT)


def test_create_topic_waits_for_a_claim_that_the_broker_has_in_part(mq, sub):
    pub, size = mq.publisher(), 60 * SMALL_BUFFER
    for topic in "abc":
        with pub.claim(topic, size):
            pass
        reading = background(lambda: [len(sub.receive(timeout=WAIT).data) for _ in range(2)])
        time.sleep(0.001)
        pub.create_topic(topic)
        pub.publish(topic, b"later")
        assert reading.result(WAIT) == [size, 5]


@each_size
def test_an_array_that_outlives_its_block_reaches_no_later_message(pub, sub, size):
    with pub.claim("t", size) as view:
        stale = np.ndarray(size, np.uint8, view)
        stale[:] = 1
    expect(sub, size, 1)
    with pytest.raises(ValueError, match="released"):
        view[0] = 0
    for number in range(2, 30):
        with pub.claim("t", size) as view:
            fill(view, number)
            stale[:] = 0
        expect(sub, size, number)
    pub.close(WAIT)
    assert not stale.any()


@each_size
def test_a_view_holds_nothing_of_another_topic(pub, sub, size):
    for _ in range(20):
        with pub.claim("secret", size) as view:
            fill(view, 7)
        expect(sub, size, 7)
        with pub.claim("open", size):
            pass
        expect(sub, size, 0)


@each_size
def test_it_times_out_before_the_block_while_the_publisher_is_held(pub, sub, size):
    count = publish_until_held(pub)
    with pytest.raises(TimeoutError, match="room"), pub.claim("t", size, timeout=BRIEF):
        pytest.fail("there was room")
    expect_numbered(sub, range(count))
    with pub.claim("t", size, timeout=WAIT) as view:
        fill(view, 1)
    expect(sub, size, 1)


@each_size
def test_the_broker_may_restart_within_the_block(mq, own, pub, sub, size):
    with pub.claim("t", size) as view:
        fill(view, 1)
        restart(mq, own, pub, sub)
    expect(sub, size, 1)


def test_bad_arguments_are_refused_before_the_block(limited):
    pub = limited.publisher()
    for arguments, error in [
        (("t", LIMIT + 1), rbmq.MessageTooLarge),
        (("t", 1 << 60), rbmq.MessageTooLarge),
        (("t", -1), ValueError),
        (("t", 1.5), TypeError),
        (("t.*", 1), rbmq.InvalidTopic),
        (("t", 1, {"name": object()}), TypeError),
    ]:
        with pytest.raises(error), pub.claim(*arguments):
            pytest.fail(f"{arguments} were accepted")


@each_size
def test_a_claim_is_for_one_message_of_an_open_publisher(mq, size):
    pub = mq.publisher()
    claim = pub.claim("t", size)
    with claim:
        pass
    with pytest.raises(ValueError, match="call claim again"), claim:
        pass
    with pytest.raises(rbmq.Closed), pub.claim("t", size):
        pub.close(WAIT)
    with pytest.raises(rbmq.Closed), pub.claim("t", size):
        pytest.fail("the publisher is closed")


@each_size
@pytest.mark.asyncio
async def test_with_asyncio_it_waits_without_blocking_the_loop(aio, size):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    count = 3 * SMALL_BUFFER // size + 3

    async def send(number, *, fails=False):
        async with pub.claim("t", size, timeout=WAIT) as view:
            fill(view, number)
            if fails:
                raise KeyError

    async def send_all():
        for number in range(count):
            with pytest.raises(KeyError):
                await send(255, fails=True)
            await send(number)

    sending = asyncio.create_task(send_all())
    await asyncio.sleep(BRIEF)
    for number in range(count):
        assert (await sub.receive(timeout=WAIT)).data == bytes([number]) * size
    await sending
