"""`ttl` and `urgent`, from NATS clients and to them."""

import itertools
import time

import pytest

from tests.rbmq.broker.nats.test_consumers import Puller
from tests.rbmq.client.test_expiry import LONG, SHORT, outlive
from tests.support.brokers import publish_until_held
from tests.support.jobs import await_group
from tests.support.nats import header_text, pub
from tests.support.waiting import BRIEF, WAIT, background, until


@pytest.fixture
def mq(start):
    return start({"logs.t.topics": ["t"]})


@pytest.mark.parametrize(
    ("text", "expires"),
    [(text, True) for text in ("0.02", "20ms", "0s1ms9000us")]
    + [(text, False) for text in ("60", "1m30s", "1h", "never")],
)
def test_nats_ttl_is_seconds_or_a_duration(mq, text, expires):
    sub = mq.subscriber("u")
    assert mq.talker().sync(pub("u", b"first", headers=header_text(f"Nats-TTL: {text}"))) == []
    time.sleep(2 * SHORT)
    mq.publisher().publish("u", b"second")
    assert sub.receive(WAIT).headers == ({} if expires else {"Nats-TTL": text})


@pytest.mark.parametrize(
    "header",
    [f"Nats-TTL: {text}" for text in ("0", "-1", "5 s", "1d", "1m30", "soon", "9" * 20)]
    + ["Rbmq-Urgent: yes"],
)
def test_a_bad_one_is_refused_by_name(mq, header):
    talker = mq.talker("u")
    (refusal,) = talker.sync(pub("u", b"x", headers=header_text(header)))
    assert header.split(":")[0] in refusal.text


def test_a_nats_subscriber_sees_only_the_headers_that_were_given(mq):
    talker, publisher, text = mq.talker("u"), mq.publisher(), header_text("Nats-TTL: 1h", "a: b")
    publisher.publish("u", b"ours", ttl=LONG, urgent=True)
    assert talker.read().headers == b""
    mq.talker().send(pub("u", b"theirs", "inbox", text))
    assert talker.read() == ("u", "1", b"theirs", "inbox", text)


def test_what_expires_while_a_nats_subscriber_is_behind_is_not_sent(mq):
    talker, publisher = mq.talker("u"), mq.publisher()
    with pytest.raises(TimeoutError) as held:
        publisher.publish_many("u", itertools.repeat(bytes(32_000)), timeout=5 * BRIEF, ttl=SHORT)
    time.sleep(2 * SHORT)
    background(publisher.publish, "u", b"last")
    sent = len(list(iter(lambda: talker.read().payload, b"last")))
    assert sent + mq.broker.stats()["expired"] == held.value.sent > sent


def test_one_that_expires_as_it_is_routed_takes_no_other_along(mq):
    talker, publisher, count = mq.talker("u"), mq.publisher(), 3000
    reading = background(lambda: list(iter(lambda: talker.read().payload, b"last")))
    for _ in range(count):
        publisher.publish("other", b"")
        publisher.publish("u", b"short", ttl=1e-6)
        publisher.publish("u", b"lasting")
    publisher.publish("u", b"last")
    assert reading.result(WAIT).count(b"lasting") == count


def test_a_stream_keeps_the_ttl_and_a_consumer_passes_over_what_has_expired(mq):
    talker, puller = mq.talker(), Puller(mq)
    for sequence, ttl in enumerate(["20ms", "1h", "20ms"], 1):
        assert talker.ask("t", ttl.encode(), header_text(f"Nats-TTL: {ttl}"))["seq"] == sequence
    outlive(mq.publisher())
    assert [message.offset for message in mq.reader(end="latest")] == [1]
    puller.define()
    (job,) = puller.take()
    assert job.payload == b"1h"
    puller.answer(job)
    assert puller.is_dry()
    await_group(mq, done=3, waiting=0, in_hand=0)


def test_an_urgent_one_overtakes_at_our_subscribers(mq):
    sub = mq.subscriber("u")
    publish_until_held(mq.publisher(), "u")
    assert mq.talker().sync(pub("u", b"stop", headers=header_text("Rbmq-Urgent: true"))) == []
    until(lambda: sub._express and any(inbox.unread_size for inbox in sub._express._inboxes))
    assert sub.receive(0).data == b"stop"
    sub.close()
