"""A live subscriber, or a requester, whose connection breaks while its broker goes on."""

import random

import pytest

import rbmq
from tests.support.brokers import (
    FLOOD,
    SMALL_BUFFER,
    Embedded,
    Separate,
    await_holder,
    expect_numbered,
    numbered,
    publish_numbered,
    publish_until_held,
)
from tests.support.inboxes import drain, numbers_of
from tests.support.outages import Remote, await_reconnect
from tests.support.resources import peak_resident_bytes, resident_bytes
from tests.support.waiting import BRIEF, SILENCE, WAIT, background, blocked, many, until

pytestmark = pytest.mark.tcp_only


@pytest.fixture
def mq(listen, make_config, own):
    """Its broker waits for a subscriber for longer than any test."""
    config = make_config(buffer_size=SMALL_BUFFER, broker={"resume_within": 10 * WAIT})
    return Embedded(listen, config, own)


@pytest.fixture
def remote(mq, own):
    return Remote(mq, own)


def go_away(mq, remote):
    remote.gateway.go_down()
    until(lambda: not mq.names("subscribers"))


def come_back(remote, client):
    count = client.reconnects
    remote.gateway.is_open = True
    await_reconnect(client, count + 1)


@pytest.mark.parametrize("on_slow", ["block", "drop", "disconnect"])
def test_what_is_published_during_a_cut_arrives_after_it(mq, remote, on_slow):
    gaps, pub = [], mq.publisher()
    sub = remote.subscriber("t", on_slow=on_slow, on_gap=gaps.append)
    publish_numbered(pub, range(5))
    go_away(mq, remote)
    publish_numbered(pub, range(5, 30))
    pub.flush(timeout=WAIT)
    come_back(remote, sub)
    publish_numbered(pub, [30])
    expect_numbered(sub, range(31))
    assert (gaps, sub.dropped) == ([], 0)


@pytest.mark.parametrize("take", ["receive", "in place", "receive_many", "receive_arrow", "group"])
def test_a_cut_at_any_byte_loses_and_repeats_nothing(mq, remote, take):
    chance, count = random.Random(take), 300
    sizes = [chance.choice([8, 8, 64, 1000, 20_000, 2 * SMALL_BUFFER]) for _ in range(count)]
    sub = remote.subscriber("t", copy=take != "in place", group="g" if take == "group" else None)
    pub, payloads = mq.publisher(), list(map(numbered, range(count), sizes))

    def receive():
        received = []
        while len(received) < count:
            if take == "receive_arrow":
                received += sub.receive_arrow(timeout=WAIT)["value"].to_pylist()
            else:
                messages = sub.receive_many(1 + 9 * (take == "receive_many"), timeout=WAIT)
                received += [bytes(message.data) for message in messages]
        return received

    receiving = background(receive)
    for cuts, start in enumerate(range(0, count, 30), 1):
        # Within a prefix, as often as not.
        passed = chance.choice(
            [17 + chance.randrange(8), chance.randrange(sum(sizes[start:][:30]))]
        )
        remote.gateway.cut_after(passed, "server")
        pub.publish_many("t", payloads[start : start + 30], timeout=WAIT)
        await_reconnect(sub, cuts)
    assert receiving.result(WAIT) == payloads


def test_one_that_is_away_counts_as_slow(mq, remote):
    sub, pub = remote.subscriber("t", name="absent"), mq.publisher()
    go_away(mq, remote)
    publishing = blocked(publish_numbered, pub, range(FLOOD))
    until(lambda: mq.broker.stats()["publishers"][0]["held_by"] == "absent")
    come_back(remote, sub)
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)


def test_one_that_drops_is_told_what_did_not_fit_while_it_was_away(mq, remote):
    events, pub = [], mq.publisher()
    sub = remote.subscriber("t", on_slow="drop", on_gap=events.append)
    for _ in range(2):
        before = sub.dropped
        go_away(mq, remote)
        publish_numbered(pub, range(FLOOD))
        pub.flush(timeout=WAIT)
        come_back(remote, sub)
        until(lambda: events.extend(numbers_of(drain(sub))) or rbmq.Gap in map(type, events))
        (gap,) = [event for event in events if isinstance(event, rbmq.Gap)]
        assert gap == rbmq.Gap("dropped", sub.dropped - before)
        assert [event for event in events if event is not gap] == list(range(FLOOD - gap.count))
        events.clear()


def test_one_that_was_cut_off_for_good_while_away_learns_of_it(mq, remote):
    sub, pub = remote.subscriber("t", on_slow="disconnect"), mq.publisher()
    go_away(mq, remote)
    publish_numbered(pub, range(FLOOD))
    pub.flush(timeout=WAIT)
    remote.gateway.is_open = True
    expect_numbered(sub, range(SMALL_BUFFER // 1016))
    with pytest.raises(rbmq.ConnectionLost, match="its buffer was full"):
        sub.receive(timeout=WAIT)


def test_one_that_does_not_read_takes_no_more_memory_with_each_cut(mq, remote):
    sub, pub = remote.subscriber("t"), mq.publisher()
    publishing = blocked(publish_numbered, pub, range(FLOOD))
    for cuts in range(1, 1 + many(12)):
        await_holder(mq.broker)
        remote.gateway.cut()
        await_reconnect(sub, cuts)
    assert mq.broker.stats()["messages_in"] < 6 * SMALL_BUFFER // 1000
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)


def test_max_stall_holds_for_one_that_is_away_too(listen, make_config, own):
    settings = {"resume_within": 10 * WAIT, "max_stall": BRIEF}
    mq = Embedded(listen, make_config(buffer_size=SMALL_BUFFER, broker=settings), own)
    remote = Remote(mq, own)
    sub = remote.subscriber("t")
    go_away(mq, remote)
    background(publish_numbered, mq.publisher(), range(FLOOD)).result(WAIT)
    remote.gateway.is_open = True
    with pytest.raises(rbmq.ConnectionLost, match="max_stall"):
        sub.receive(timeout=WAIT)


def test_one_that_closes_frees_its_publishers_at_once(mq):
    sub, pub = mq.subscriber("t"), mq.publisher()
    publish_until_held(pub)
    sub.close()
    pub.close(WAIT)


def test_a_publisher_stays_until_one_that_is_away_has_its_messages(mq, remote):
    sub, pub = remote.subscriber("t"), mq.publisher()
    go_away(mq, remote)
    publish_numbered(pub, range(5))
    pub.flush(timeout=WAIT)
    closing = blocked(pub.close)
    come_back(remote, sub)
    closing.result(WAIT)
    expect_numbered(sub, range(5))


def test_a_reply_waits_for_a_requester_that_is_away(mq, remote):
    service, pub = mq.subscriber("ask"), remote.publisher()
    asking = background(pub.request, "ask", b"", timeout=WAIT)
    request = service.receive(WAIT)
    remote.gateway.go_down()
    until(lambda: not mq.names("publishers"))
    request.reply(b"late")
    until(lambda: mq.broker.stats()["messages_in"] == 2)
    come_back(remote, pub)
    assert asking.result(WAIT).data == b"late"


def test_a_request_waits_for_a_service_that_is_away(mq, remote):
    service, pub = remote.subscriber("ask"), mq.publisher()
    go_away(mq, remote)
    asking = blocked(pub.request, "ask", b"", timeout=WAIT)
    come_back(remote, service)
    service.receive(WAIT).reply(b"here")
    assert asking.result(WAIT).data == b"here"


@pytest.mark.memory_figures
def test_one_that_stays_away_frees_its_publishers_and_is_told_of_the_gap(
    listen, make_config, own, spawn
):
    config = make_config(broker={"resume_within": SILENCE})
    mq, events = Separate(listen, config, own, spawn), []
    remote = Remote(mq, own)
    sub, pub = remote.subscriber("t", on_gap=events.append), mq.publisher()
    pub.publish("t", b"before")
    events.append(sub.receive(WAIT).data)
    before = resident_bytes(mq.process.pid)
    remote.gateway.go_down()
    # A gibibyte, which the broker must neither keep nor let through until the time is up.
    pub.publish_many("t", [bytes(1 << 18)] * 4096, timeout=WAIT)
    pub.flush(timeout=WAIT)
    assert "gave up on the subscriber" in mq.process.stderr
    assert peak_resident_bytes(mq.process.pid) - before < 32 << 20
    come_back(remote, sub)
    pub.publish("t", b"after")
    events.append(sub.receive(WAIT).data)
    assert events == [b"before", rbmq.Gap("away"), b"after"]
    assert sub.dropped == 0


def test_without_a_callback_a_gap_is_logged_as_a_loss(listen, make_config, own, caplog):
    mq = Embedded(listen, make_config(broker={"resume_within": 0}), own)
    remote = Remote(mq, own)
    sub = remote.subscriber("t")
    go_away(mq, remote)
    come_back(remote, sub)
    mq.publisher().publish("t", b"")
    sub.receive(WAIT)
    assert "has lost an unknown number of messages (away)" in caplog.text
