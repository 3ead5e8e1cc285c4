"""How the asyncio clients share their loop, and what cancelling them does."""

import asyncio
import contextlib
import itertools
import random
import time

import pyarrow as pa
import pytest

from tests.support.brokers import numbered
from tests.support.tasks import expect, expect_no_more, results, soon
from tests.support.waiting import WAIT

pytestmark = pytest.mark.asyncio

# How long a client may keep its loop from other tasks.
TURN = 0.001
COUNT = 100
ONE_ROW = pa.record_batch({"value": [b"x"]})
CALLS = {
    "publish": lambda pub, sub: pub.publish("unheard", b"x"),
    "publish_many": lambda pub, sub: pub.publish_many("unheard", [b"x"]),
    "publish_arrow": lambda pub, sub: pub.publish_arrow(ONE_ROW, topic="unheard"),
    "flush": lambda pub, sub: pub.flush(),
    "receive": lambda pub, sub: sub.receive(),
    "iteration": lambda pub, sub: anext(sub),
    "receive_many": lambda pub, sub: sub.receive_many(1),
    "receive_arrow": lambda pub, sub: sub.receive_arrow(1),
}


class Trips:
    """A task that notes the time of each trip through the loop."""

    def __init__(self):
        self.times = []

    async def run(self):
        while True:
            self.times.append(time.monotonic())
            await asyncio.sleep(0)


def longest_stretch(counts):
    """The most steps in a row that saw the same count of trips."""
    return max(len(list(steps)) for _, steps in itertools.groupby(counts))


async def stocked(aio):
    """Clients with which none of `CALLS` has to wait, `COUNT` times over."""
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    await pub.publish_many("t", [b"x"] * (COUNT + 1))
    await pub.flush(WAIT)
    await sub.receive(WAIT)
    await soon(sub.subscribe("u"))  # Its answer follows the messages.
    return pub, sub


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
async def test_calls_that_need_not_wait_yield_to_the_loop_only_after_a_whole_turn(aio, call):
    clients, trips = await stocked(aio), Trips()
    aio.start(trips.run())
    started = time.monotonic()
    for _ in range(COUNT):
        await call(*clients)
    turns = [end - start for start, end in itertools.pairwise([started, *trips.times])]
    assert [turn for turn in turns if turn < TURN] == []


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
async def test_a_task_that_never_has_to_wait_starves_no_other(aio, call):
    clients, trips, counts = await stocked(aio), Trips(), []
    aio.start(trips.run())
    for _ in range(20):
        await call(*clients)
        counts.append(len(trips.times))
        time.sleep(TURN)
    # The call that has just yielded, and the one that starts the next turn.
    assert longest_stretch(counts) <= 2


async def test_one_long_batch_starves_no_other_task(aio):
    def slowly():
        for _ in range(20):
            counts.append(len(trips.times))
            time.sleep(TURN)
            yield b"x"

    pub, trips, counts = await aio.publisher(), Trips(), []
    aio.start(trips.run())
    await pub.publish_many("unheard", slowly())
    assert longest_stretch(counts) <= 2


async def test_polling_an_empty_inbox_starves_no_other_task(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    aio.start(pub.publish("t", b"x"))
    message, deadline = None, time.monotonic() + WAIT
    while message is None:
        assert time.monotonic() < deadline
        with contextlib.suppress(TimeoutError):
            message = await sub.receive(0)


async def test_tasks_that_share_clients_move_each_message_once(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()

    async def write(first):
        for number in range(first, first + 200):
            await pub.publish("t", numbered(number))

    async def read():
        return [(await sub.receive()).data for _ in range(200)]

    outcomes = await results(*map(write, range(0, 800, 200)), *(read() for _ in range(4)))
    assert outcomes[:4] == [None] * 4
    assert sorted(itertools.chain(*outcomes[4:])) == sorted(map(numbered, range(800)))


async def dawdle(rng):
    for _ in range(rng.randrange(5)):
        await asyncio.sleep(0)
    if rng.random() < 0.1:
        time.sleep(TURN)  # The other threads get ahead, and the client's turn runs out.


class Canceller:
    """Cancels each call after a few trips through the loop, unless it is done by then."""

    def __init__(self):
        self.rng = random.Random(1)
        self.count = 0
        self._deadline = time.monotonic() + WAIT

    async def __call__(self, call):
        """Returns its result, or the CancelledError."""

        async def caught():
            try:
                return await call
            except asyncio.CancelledError as error:
                self.count += 1
                return error

        assert time.monotonic() < self._deadline
        task = asyncio.create_task(caught())
        await asyncio.sleep(0)
        await dawdle(self.rng)
        task.cancel()
        return await task


def was_cancelled(outcome):
    return isinstance(outcome, asyncio.CancelledError)


def mixed(count):
    """Numbered payloads, some of them larger than a buffer."""
    return [numbered(number, 150_000 if number % 25 == 9 else 3000) for number in range(count)]


RECEIVES = {
    "receive": (lambda sub: sub.receive(), lambda message: [message.data]),
    "iteration": (anext, lambda message: [message.data]),
    "receive_many": (lambda sub: sub.receive_many(), lambda many: [each.data for each in many]),
    "receive_arrow": (lambda sub: sub.receive_arrow(), lambda batch: batch["value"].to_pylist()),
}


@pytest.mark.parametrize(("call", "payloads_of"), RECEIVES.values(), ids=RECEIVES)
async def test_cancelling_a_receive_at_any_moment_loses_nothing(aio, call, payloads_of):
    sub, pub, cancel = await aio.subscriber("t"), await aio.publisher(), Canceller()
    for payload in mixed(100):
        assert was_cancelled(await cancel(call(sub)))
        await pub.publish("t", payload, timeout=WAIT)
        while was_cancelled(outcome := await cancel(call(sub))):
            pass
        assert payloads_of(outcome) == [payload]
    await expect_no_more(pub, sub)


async def read_haltingly(sub, count, cancel):
    """Every so often it stops until the sender has been cancelled again, or has finished."""
    arrived = []
    for number in range(count):
        seen = cancel.count
        while number % 40 == 0 and number < count - 150 and cancel.count == seen:
            await asyncio.sleep(0)
        arrived.append((await sub.receive()).data)
    return arrived


SENDS = {
    "publish": lambda pub, rest: pub.publish("t", rest[0]),
    "a list": lambda pub, rest: pub.publish_many("t", rest),
    "an iterator": lambda pub, rest: pub.publish_many("t", iter(rest)),
    "a table": lambda pub, rest: pub.publish_arrow(
        pa.table({"value": pa.chunked_array([rest[:3], rest[3:]], pa.binary())}), topic="t"
    ),
}


@pytest.mark.parametrize("form", SENDS)
async def test_a_cancelled_publish_sent_nothing_and_a_batch_the_prefix_it_tells(aio, form):
    sub, pub, cancel = await aio.subscriber("t"), await aio.publisher(), Canceller()
    payloads, sent = mixed(400), 0
    reading = aio.start(read_haltingly(sub, len(payloads), cancel))
    while rest := payloads[sent : sent + (1 if form == "publish" else 30)]:
        if not was_cancelled(outcome := await cancel(SENDS[form](pub, rest))):
            sent += len(rest)
        elif form != "publish":
            sent += outcome.sent
    assert await soon(reading) == payloads
    assert cancel.count >= 5
    await expect_no_more(pub, sub)


async def test_a_cancelled_request_is_sent_at_most_once_and_its_reply_answers_no_other(aio):
    sub, pub, cancel = await aio.subscriber("t"), await aio.publisher(), Canceller()
    seen, cancelled = [], set()

    async def serve():
        async for message in sub:
            seen.append(int(message.data))
            message.reply(message.data)

    aio.start(serve())
    for number in range(0, 200, 2):
        # Its neighbour's reply may be taken in by the one that is cancelled.
        neighbour = aio.start(pub.request("t", str(number), timeout=None))
        outcome = await cancel(pub.request("t", str(number + 1), timeout=None))
        if was_cancelled(outcome):
            cancelled.add(number + 1)
        else:
            assert int(outcome.data) == number + 1
        assert int((await soon(neighbour)).data) == number
    assert cancelled, "no request was cancelled, so nothing was shown"
    assert set(seen) | cancelled == set(range(200))
    assert len(seen) == len(set(seen))


async def test_cancelling_one_reader_as_a_message_arrives_leaves_it_to_another(aio):
    sub, pub, rng = await aio.subscriber("t"), await aio.publisher(), random.Random(1)
    for number in range(50):
        doomed, other = aio.start(sub.receive()), aio.start(sub.receive())
        await asyncio.sleep(0)
        await pub.publish("t", numbered(number))
        await dawdle(rng)
        if doomed.cancel():
            assert (await soon(other)).data == numbered(number)
        else:
            assert doomed.result().data == numbered(number)
            assert other.cancel()


async def test_cancelled_control_calls_leave_the_clients_usable(aio):
    sub, pub, cancel = await aio.subscriber("t"), await aio.publisher(), Canceller()
    for number in range(20):
        topic = f"u.{number}"
        await cancel(sub.subscribe(topic))
        await cancel(pub.create_topic(topic, 4096))
        await soon(asyncio.gather(sub.subscribe(topic), pub.create_topic(topic, 4096)))
        await pub.publish(topic, numbered(number))
        await cancel(pub.flush())
        await expect(sub, [number])
    await expect_no_more(pub, sub)
