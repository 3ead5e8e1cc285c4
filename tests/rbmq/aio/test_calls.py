"""Each call of the asyncio clients."""

import asyncio
import inspect
import random

import pyarrow as pa
import pytest

import rbmq
import rbmq.aio
from tests.support.brokers import FLOOD, LIMIT, numbered
from tests.support.tasks import echo, expect, expect_no_more, fill, results, soon
from tests.support.waiting import BRIEF, WAIT

pytestmark = pytest.mark.asyncio


@pytest.mark.parametrize("name", ["Publisher", "Subscriber"])
async def test_it_has_the_calls_and_arguments_of_the_blocking_client(name):
    blocking, awaited = getattr(rbmq, name), getattr(rbmq.aio, name)
    public = [each for each in dir(blocking) if not each.startswith("_")]
    assert [each for each in dir(awaited) if not each.startswith("_")] == public

    def arguments(function):
        _, *after_self = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in after_self]

    for call in ["__init__", *(each for each in public if callable(getattr(blocking, each)))]:
        assert arguments(getattr(awaited, call)) == arguments(getattr(blocking, call)), call


async def test_a_message_arrives_without_a_flush(mq, aio):
    sub, pub = await aio.subscriber("a.*", name="in"), await aio.publisher(name="out")
    (receiving,) = await aio.blocked(sub.receive())
    await pub.publish("a.b", "é", {"n": 1})
    message = await soon(receiving)
    assert (message.topic, message.data, message.headers) == ("a.b", "é".encode(), {"n": 1})
    assert (mq.names("subscribers"), mq.names("publishers")) == (["in"], ["out"])


@pytest.mark.every_transport
@pytest.mark.parametrize("copy", [True, False])
async def test_messages_of_any_size_keep_their_order_within_one_loop(aio, copy):
    sub, pub = await aio.subscriber("t", copy=copy), await aio.publisher()
    rng = random.Random(1)
    payloads = [rng.randbytes(rng.choice([0, 9, 1000, 40_000, 300_000])) for _ in range(40)]
    publishing = aio.start(pub.publish_many("t", payloads))
    for payload in payloads:
        message = await soon(anext(sub))
        assert type(message.data) is (bytes if copy else memoryview)
        assert bytes(message.data) == payload
    await soon(publishing)


def refilled(payloads):
    scratch = bytearray()
    for scratch[:] in payloads:
        yield scratch


@pytest.mark.parametrize("form", [list, refilled])
async def test_a_long_batch_arrives_whole_through_receive_many(aio, form):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    payloads, arrived = [numbered(number, 8) for number in range(9000)], []
    publishing = aio.start(pub.publish_many("t", form(payloads), {"k": 1}))
    while len(arrived) < len(payloads):
        messages = await sub.receive_many(500, timeout=WAIT)
        assert 1 <= len(messages) <= 500
        arrived += [(message.data, message.headers) for message in messages]
    assert arrived == [(payload, {"k": 1}) for payload in payloads]
    await soon(publishing)
    await expect_no_more(pub, sub)


async def test_a_long_table_arrives_whole_through_receive_arrow(aio):
    sub, pub = await aio.subscriber(">"), await aio.publisher()
    rows = [{"topic": f"t.{n % 3}", "value": b"%d" % n, "n": n} for n in range(9000)]
    table = pa.Table.from_batches(pa.Table.from_pylist(rows).to_batches(5000))
    publishing, arrived = aio.start(pub.publish_arrow(table, header_columns=["n"])), []
    while len(arrived) < len(rows):
        batch = await sub.receive_arrow(700, timeout=WAIT)
        assert 1 <= len(batch) <= 700
        arrived += batch.to_pylist()
    assert [(row["topic"], row["value"], row["headers"].replace(" ", "")) for row in arrived] == [
        (row["topic"], row["value"], f'{{"n":{row["n"]}}}') for row in rows
    ]
    await soon(publishing)
    await expect_no_more(pub, sub)


async def test_subscribe_and_unsubscribe_have_taken_effect_when_they_return(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    await soon(sub.subscribe("u"))
    await pub.publish("u", numbered(0))
    await expect(sub, [0])
    await soon(sub.unsubscribe("u"))
    await pub.publish("u", numbered(1))
    await expect_no_more(pub, sub)


async def test_a_group_shares_messages_out(aio):
    members, pub = (
        [await aio.subscriber("t", group="g"), await aio.subscriber()],
        await aio.publisher(),
    )
    await soon(members[1].subscribe("t", group="g"))
    await pub.publish_many("t", map(numbered, range(10)))
    first, second = members
    received = [(await second.receive(WAIT)).data for _ in range(9)]
    received.append((await first.receive(WAIT)).data)
    assert sorted(received) == list(map(numbered, range(10)))


async def test_what_a_drop_subscriber_gets_and_drops_adds_up(aio):
    sub, pub = await aio.subscriber("t", on_slow="drop"), await aio.publisher()
    await pub.publish_many("t", map(numbered, range(FLOOD)), timeout=WAIT)
    await pub.flush(WAIT)
    count = len(await sub.receive_many(timeout=WAIT))
    async with asyncio.timeout(WAIT):
        while count + sub.dropped < FLOOD:
            (taken,) = await results(sub.receive_many(timeout=BRIEF))
            count += 0 if isinstance(taken, TimeoutError) else len(taken)
    assert 0 < sub.dropped == FLOOD - count


async def test_a_subscriber_that_was_cut_off_raises_after_what_it_had(aio):
    sub, pub = await aio.subscriber("t", on_slow="disconnect"), await aio.publisher()
    await pub.publish_many("t", map(numbered, range(FLOOD)), timeout=WAIT)
    await expect(sub, range(30))
    with pytest.raises(rbmq.ConnectionLost):
        await expect(sub, range(30, FLOOD))
    with pytest.raises(rbmq.ConnectionLost):
        await soon(anext(sub))


async def test_flush_and_create_topic_wait_for_a_held_topic_and_another_goes_on(aio):
    stalled, other = await aio.subscriber("t"), await aio.subscriber("u")
    pub = await aio.publisher()
    await pub.create_topic("u", "8KiB", timeout=WAIT)
    count = await fill(pub)
    waiting = await aio.blocked(pub.flush(), pub.create_topic("t"))
    aio.start(pub.publish_many("u", map(numbered, range(200))))
    await expect(other, range(200))
    await expect(stalled, range(count))
    assert await results(*waiting) == [None, None]


@pytest.mark.parametrize("timeout", [0, BRIEF / 10])
async def test_a_call_that_times_out_does_nothing_and_leaves_the_client_usable(aio, timeout):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    calls = [sub.receive, sub.receive_many, sub.receive_arrow]
    errors = await results(*(call(timeout=timeout) for call in calls))
    count, late = await fill(pub), bytes(50_000)
    errors += await results(
        pub.publish("t", late, timeout=timeout),
        pub.request("t", late, timeout=timeout),
        pub.flush(timeout),
        pub.publish_many("t", [late], timeout=timeout),
        pub.publish_arrow(pa.table({"value": [late]}), topic="t", timeout=timeout),
    )
    for error in errors:
        assert isinstance(error, TimeoutError)
        assert isinstance(error, rbmq.Error)
    assert [error.sent for error in errors[-2:]] == [0, 0]
    await expect(sub, range(count))
    await expect_no_more(pub, sub)


async def test_bad_input_is_refused_and_a_batch_tells_its_prefix(limited, aio):
    sub = await aio.subscriber(">", address=limited.address)
    pub = await aio.publisher(limited.address)
    for error, call in [
        (rbmq.InvalidTopic, lambda: pub.publish("a..b", b"")),
        (rbmq.InvalidTopic, lambda: pub.publish_many("a.*", [])),
        (rbmq.InvalidTopic, lambda: pub.request("", b"")),
        (rbmq.InvalidTopic, lambda: pub.create_topic(">")),
        (rbmq.InvalidTopic, lambda: sub.subscribe("a..b")),
        (rbmq.MessageTooLarge, lambda: pub.publish("t", bytes(LIMIT + 1))),
        (TypeError, lambda: pub.publish("t", 1)),
        (TypeError, lambda: pub.publish_many("t", "text")),
        (ValueError, lambda: pub.publish_arrow(pa.table({"value": [b"", None]}), topic="t")),
        (ValueError, lambda: sub.receive(-1)),
    ]:
        with pytest.raises(error):
            await soon(call())
    with pytest.raises(rbmq.MessageTooLarge) as caught:
        await pub.publish_many("t", [numbered(0), numbered(1), bytes(LIMIT + 1), numbered(2)])
    await expect(sub, range(caught.value.sent))
    await expect_no_more(pub, sub)


@pytest.mark.every_transport
async def test_a_request_gets_its_reply_or_hears_that_nobody_listens(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    with pytest.raises(rbmq.NoResponders):
        await soon(pub.request("nobody", b"", timeout=None))
    asking = aio.start(pub.request("t", b"why", {"q": 1}, timeout=WAIT))
    message = await sub.receive(WAIT)
    assert (message.data, message.headers, message.expects_reply) == (b"why", {"q": 1}, True)
    assert message.reply(b"because", {"a": 2}) is None
    reply = await asking
    assert (reply.data, reply.headers) == (b"because", {"a": 2})


async def test_a_late_reply_does_not_answer_a_later_request(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    with pytest.raises(TimeoutError):
        await pub.request("t", b"first", timeout=BRIEF / 10)
    aio.start(echo(sub))
    assert (await pub.request("t", b"second", timeout=WAIT)).data == b"second"


@pytest.mark.parametrize(("count", "size"), [(1000, 1000), (10, 300_000)])
async def test_many_requests_in_flight_each_get_their_own_reply_in_any_order(aio, count, size):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    payloads = [numbered(number, size) for number in range(count)]
    # Without a timeout, so that no timer makes up for a wake-up that was missed.
    asking = [aio.start(pub.request("t", payload, timeout=None)) for payload in payloads]
    messages = [await sub.receive(WAIT) for _ in payloads]
    random.Random(1).shuffle(messages)
    for message in messages:
        message.reply(message.data)
    assert [reply.data for reply in await soon(asyncio.gather(*asking))] == payloads
