"""Nothing is received after its ttl, and messages and gaps together account for all."""

import asyncio
import random
import time

import pyarrow as pa
import pytest

import rbmq
from tests.support.brokers import numbered, publish_numbered
from tests.support.logs import Logged, config_with_logs
from tests.support.tasks import soon
from tests.support.waiting import WAIT, background, until

SHORT, LONG = 0.02, 3600


def outlive(pub):
    """Waits until the broker has all, and what it has with a short ttl has expired."""
    pub.flush(WAIT)
    time.sleep(2 * SHORT)


@pytest.fixture
def logged(listen, make_config, own, tmp_path):
    return Logged(listen, config_with_logs(make_config, tmp_path), own, tmp_path)


def claim(pub, topic, data, headers, **options):
    with pub.claim(topic, len(data), headers, **options) as room:
        room[:] = data


def request(pub, topic, data, headers, **options):
    with pytest.raises(TimeoutError):
        pub.request(topic, data, headers, timeout=0.001, **options)


def arrow(pub, topic, data, headers, **options):
    columns = {"value": [data]} | {name: [value] for name, value in (headers or {}).items()}
    pub.publish_arrow(pa.table(columns), topic=topic, header_columns=headers or (), **options)


CALLS = {
    "publish": rbmq.Publisher.publish,
    "many": lambda pub, topic, data, headers, **o: pub.publish_many(topic, [data], headers, **o),
    "batch": lambda pub, *message, **options: pub.publish_batch([message], **options),
    "claim": claim,
    "arrow": arrow,
    "request": request,
}


@pytest.mark.every_transport
@pytest.mark.parametrize("size", [10, 40_000])
@pytest.mark.parametrize("call", CALLS)
def test_every_call_takes_a_ttl_which_holds_in_the_subscribers_own_buffer(
    listen, config, own, call, size
):
    broker, gaps = own(rbmq.Broker(listen, config=config)), []
    sub = own(rbmq.Subscriber(broker.address, "t", on_gap=gaps.append, config=config))
    pub = own(rbmq.Publisher(broker.address, config=config))
    for headers in (None, {"n": 1}):
        CALLS[call](pub, "t", b"x" * size, headers, ttl=SHORT)
        CALLS[call](pub, "t", b"y" * size, headers, ttl=LONG)
        outlive(pub)
        message = sub.receive(WAIT)
        assert (message.data, message.headers) == (b"y" * size, headers or {})
    assert (gaps, sub.expired, sub.dropped) == ([rbmq.Gap("expired", 1)] * 2, 2, 0)
    until(lambda: broker.stats()["expired"] == 2)


def test_the_time_counts_from_when_the_broker_has_it_though_it_waits_there(mq):
    slow, pub = mq.subscriber("slow"), mq.publisher()
    sub = mq.subscriber("t")
    publish_numbered(pub, range(90), "slow")
    until(lambda: mq.broker.stats()["publishers"][0]["held_by"])
    backlog = mq.broker.stats()["publishers"][0]["backlog"]
    pub.publish("t", b"late", ttl=10 * SHORT)
    until(lambda: mq.broker.stats()["publishers"][0]["backlog"] > backlog)
    time.sleep(11 * SHORT)
    slow.close()
    pub.publish("t", b"after")
    assert (sub.receive(WAIT).data, sub.expired) == (b"after", 1)


def take_one(sub):
    return [sub.receive(WAIT)]


def take_many(sub):
    return sub.receive_many(7, timeout=WAIT)


def take_arrow(sub):
    rows = sub.receive_arrow(7, timeout=WAIT).to_pylist()
    assert {row["headers"] for row in rows} == {None}
    return [rbmq.Message(row["topic"], row["value"]) for row in rows]


@pytest.mark.parametrize("take", [take_one, take_many, take_arrow])
@pytest.mark.parametrize("kind", ["live", "views", "member", "reader"])
def test_messages_and_gaps_account_for_each_that_was_published(logged, kind, take):
    dice, told = random.Random(f"{kind} {take.__name__}"), []
    options = {"views": {"copy": False}, "member": {"group": "g"}}.get(kind, {})
    make = logged.reader if kind == "reader" else logged.subscriber
    sub, pub = make("t", on_gap=told.append, **options), logged.publisher()
    ttls = [dice.choice([None, LONG, SHORT, SHORT]) for _ in range(400)] + [None]
    for number, ttl in enumerate(ttls):
        pub.publish("t", b"%d" % number, ttl=ttl)
    outlive(pub)
    while not told or told[-1] != 400:
        messages = take(sub)
        told += [int(bytes(each.data)) for each in messages]
    expected = 0
    for each in told:
        if isinstance(each, int):
            assert (each, ttls[each] != SHORT) == (expected, True)
            expected += 1
            continue
        assert (each.reason, set(ttls[expected : expected + each.count])) == ("expired", {SHORT})
        if kind == "reader":
            assert (each.first, each.last) == (expected, expected + each.count - 1)
        expected += each.count
    assert sub.expired == ttls.count(SHORT)


def test_a_log_keeps_the_time_through_a_restart(logged):
    pub = logged.publisher()
    for ttl in (SHORT, LONG, SHORT):
        pub.publish("t", repr(ttl), {"n": 1}, ttl=ttl)
    outlive(pub)
    logged.restart()
    reader = logged.reader(end="latest", where="n = 1")
    assert [(each.offset, each.headers) for each in reader] == [(1, {"n": 1})]
    assert reader.expired == 2


def test_a_worker_is_not_given_an_expired_job_which_counts_as_done(logged):
    pub, worker = logged.publisher(), logged.worker()
    for number in range(50):
        pub.publish("t", numbered(number), ttl=SHORT if number % 10 else LONG)
    outlive(pub)
    for number in range(0, 50, 10):
        with worker.receive(WAIT) as job:
            assert (job.data, job.headers, job.attempt) == (numbered(number), {}, 1)
    pub.publish("t", b"last")
    worker.receive(WAIT).ack()
    worker.flush(WAIT)
    assert (worker.expired, logged.group()["done"], logged.group()["waiting"]) == (45, 51, 0)


def test_nor_one_that_expires_before_its_retry(logged):
    pub, worker = logged.publisher(), logged.worker()
    pub.publish("t", b"first", ttl=1)
    worker.receive(WAIT).retry(1)
    receiving = background(worker.receive, WAIT)
    until(lambda: worker.expired == 1)
    pub.publish("t", b"second")
    assert receiving.result(WAIT).data == b"second"


@pytest.mark.parametrize("ahead", [-2 * LONG, 2 * LONG])
def test_a_subscriber_learns_how_its_clock_differs_from_the_brokers(mq, monkeypatch, ahead):
    class Clock:
        time_ns = staticmethod(lambda: time.time_ns() + ahead * 10**9)

    monkeypatch.setattr("rbmq.broker._greeter.time", Clock)
    sub, pub = mq.subscriber("t"), mq.publisher()
    pub.publish_batch([("t", b"short")], ttl=SHORT)
    pub.publish("t", b"long", ttl=LONG)
    pub.publish("t", b"endless")
    outlive(pub)
    assert sub.receive(WAIT).data == (b"endless" if ahead > 0 else b"short")


def test_a_header_that_looks_like_a_ttl_stays_a_header(sub, pub):
    headers = {"\0": (1).to_bytes(8, "little") + b"\1", "n": 1}
    pub.publish("t", b"", headers)
    assert sub.receive(WAIT).headers == headers


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"ttl": 0}, ValueError),
        ({"ttl": -1}, ValueError),
        ({"ttl": float("nan")}, ValueError),
        ({"ttl": "5s"}, TypeError),
        ({"ttl": True}, TypeError),
        ({"urgent": "yes"}, TypeError),
    ],
)
@pytest.mark.parametrize("call", [each for each in CALLS if each != "request"])
def test_a_bad_argument_is_named_and_sends_nothing(sub, pub, call, options, error):
    with pytest.raises(error, match=next(iter(options))):
        CALLS[call](pub, "t", b"bad", None, **options)
    pub.publish("t", b"good", ttl=float("inf"))
    assert sub.receive(WAIT).data == b"good"


@pytest.mark.asyncio
async def test_asyncio(aio):
    gaps = []
    sub, pub = await aio.subscriber("t", on_gap=gaps.append), await aio.publisher()
    await pub.publish("t", b"", ttl=SHORT)
    await pub.publish_many("t", [b""], ttl=SHORT)
    await pub.publish_batch([("t", b"")], ttl=SHORT)
    await pub.publish_arrow(pa.table({"value": [b""]}), topic="t", ttl=SHORT)
    async with pub.claim("t", 1, ttl=SHORT):
        pass
    with pytest.raises(TimeoutError):
        await pub.request("t", b"", ttl=SHORT, timeout=SHORT)
    await pub.publish("t", b"kept", ttl=LONG)
    await pub.flush()
    await asyncio.sleep(2 * SHORT)
    assert (await soon(sub.receive())).data == b"kept"
    assert sub.expired == sum(gap.count for gap in gaps) == 6
