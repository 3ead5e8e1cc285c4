import itertools
import signal
import time

import pytest

import rbmq
from tests.support.brokers import (
    FLOOD,
    Embedded,
    Separate,
    expect_numbered,
    publish_numbered,
    publish_until_held,
    receive_until,
)
from tests.support.children import hold_the_gil, say
from tests.support.outages import Remote, await_outage, await_reconnect, restart
from tests.support.resources import await_blocked, leaks
from tests.support.waiting import BRIEF, SILENCE, WAIT, background, blocked, until

# The cause of a loss names the peer_timeout that ran out.
TIMED_OUT = f"silent for {SILENCE:g} s (peer_timeout)"
LONGEST_PAUSE = 0.25


def await_reason(caplog, client_name, reason):
    def said():
        return [each for each in caplog.messages if f"{client_name!r} has reconnected" in each]

    assert reason in until(said)[0]


class Stranded:
    """Clients whose broker was killed, with ten messages of `pub` unacknowledged."""

    def __init__(self, mq, own):
        self.sub, self.pub = mq.subscriber("t"), mq.publisher()
        self.revive = lambda: own(rbmq.Broker(mq.address, config=mq.config))
        publish_numbered(self.pub, range(5), "acknowledged")
        self.pub.flush(timeout=WAIT)
        mq.process.freeze()
        publish_numbered(self.pub, range(10), "unacknowledged")
        mq.process.kill()
        await_outage(self.sub, self.pub)


@pytest.fixture
def stranded(listen, small_config, own, spawn):
    return Stranded(Separate(listen, small_config, own, spawn), own)


@pytest.mark.every_transport
def test_subscriptions_return_as_they_were_after_a_restart(mq, own):
    sub = mq.subscriber("first.*", "gone", "end", name="keeper", on_slow="drop")
    sub.subscribe("added.>")
    sub.unsubscribe("gone")
    pub = mq.publisher(name="source")
    restart(mq, own, sub, pub)
    for topic in ["first.a", "gone", "added.a.b", "other", "end"]:
        pub.publish(topic, b"")
    assert [message.topic for message in receive_until(sub, "end")] == ["first.a", "added.a.b"]
    (entry,) = mq.broker.stats()["subscribers"]
    assert (entry["name"], entry["on_slow"]) == ("keeper", "drop")
    assert sorted(entry["patterns"]) == ["added.>", "end", "first.*"]
    assert mq.names("publishers") == ["source"]


def test_a_thousand_subscriptions_return(mq, own):
    topics = [f"topic.{number}" for number in range(1000)]
    sub, pub = mq.subscriber(*topics), mq.publisher()
    restart(mq, own, sub)
    for topic in topics:
        pub.publish(topic, b"", timeout=WAIT)
    assert [sub.receive(timeout=WAIT).topic for _ in topics] == topics


def test_a_topic_keeps_its_own_buffer_after_a_restart(mq, own):
    stalled, other, pub = mq.subscriber("t"), mq.subscriber("u"), mq.publisher()
    pub.create_topic("t")
    restart(mq, own, stalled, other, pub)
    count = publish_until_held(pub)
    pub.publish("u", b"passes", timeout=WAIT)
    assert other.receive(timeout=WAIT).data == b"passes"
    expect_numbered(stalled, range(count))


def test_each_reconnect_is_counted_and_logged(mq, own, caplog):
    sub = mq.subscriber("t", name="counter")
    assert sub.reconnects == 0

    def warnings():
        return [r for r in caplog.records if "'counter' has reconnected" in r.getMessage()]

    for count in (1, 2, 3):
        restart(mq, own, sub)
        until(lambda count=count: len(warnings()) == count)
        assert (sub.reconnects, sub.dropped) == (count, 0)
    assert {record.levelname for record in warnings()} == {"WARNING"}


@pytest.mark.every_transport
def test_what_had_arrived_is_received_before_what_the_new_broker_brings(mq, own):
    sub, pub = mq.subscriber("t"), mq.publisher()
    for start in (0, 20, 40):
        publish_numbered(pub, range(start, start + 20))
        pub.flush(timeout=WAIT)
        restart(mq, own, sub)
    expect_numbered(sub, range(60))


@pytest.mark.every_transport
def test_calls_wait_for_the_broker_to_return(stranded):
    sub, pub = stranded.sub, stranded.pub
    receiving = background(sub.receive)
    calls = [
        blocked(pub.flush),
        blocked(pub.publish, "nobody", b""),
        blocked(pub.create_topic, "v"),
        blocked(sub.subscribe, "u"),
    ]
    stranded.revive()
    assert [call.result(WAIT) for call in calls] == [None] * 4
    pub.publish("u", b"back")
    assert receiving.result(WAIT).data == b"back"


@pytest.mark.parametrize("timeout", [0, BRIEF])
def test_calls_time_out_meanwhile_and_leave_the_client_usable(stranded, timeout):
    sub, pub = stranded.sub, stranded.pub
    for call in [
        lambda: sub.receive(timeout=timeout),
        lambda: sub.receive_many(timeout=timeout),
        lambda: pub.flush(timeout=timeout),
        lambda: pub.request("nobody", b"", timeout=timeout),
        lambda: pub.publish_many("nobody", [bytes(1000)] * FLOOD, timeout=timeout),
    ]:
        with pytest.raises(TimeoutError):
            call()
    with pytest.raises(TimeoutError, match="reconnect"):
        sub.receive(timeout=BRIEF / 10)
    stranded.revive()
    await_reconnect(sub)
    publish_numbered(pub, range(3))
    expect_numbered(sub, range(3))


@pytest.mark.parametrize("connected", [True, False])
def test_close_ends_an_iteration_in_another_thread(mq, connected, monkeypatch):
    # A close that waits for the broker then hangs.
    monkeypatch.setattr("rbmq._client.subscriber.PATIENCE", 100 * WAIT)
    sub = mq.subscriber("t")
    if not connected:
        mq.broker.close()
        await_outage(sub)
    calls = [background(sub.receive), background(sub.receive_many)]
    if not connected:
        calls.append(background(sub.subscribe, "u"))
    iterating = blocked(list, sub)
    background(sub.close).result(WAIT)
    assert iterating.result(WAIT) == []
    assert {type(call.exception(WAIT)) for call in calls} == {rbmq.Closed}


def test_closing_a_disconnected_publisher_wakes_its_calls_and_says_what_is_lost(stranded):
    pub = stranded.pub
    calls = [
        blocked(pub.request, "t", b"", timeout=None),
        blocked(publish_numbered, pub, range(FLOOD)),
    ]
    with pytest.raises(TimeoutError, match=r"[1-9]\d* messages"):
        pub.close(timeout=BRIEF)
    assert {type(call.exception(WAIT)) for call in calls} == {rbmq.Closed}


def test_closing_a_publisher_waits_for_the_broker_to_return(stranded):
    closing = blocked(stranded.pub.close)
    broker = stranded.revive()
    closing.result(WAIT)
    assert broker.stats()["messages_in"] == 10


def test_ctrl_c_ends_a_wait_for_the_broker(mq, spawn):
    def listen(address):
        sub = rbmq.Subscriber(address, "t", timeout=WAIT)
        say("subscribed")
        await_outage(sub)
        try:
            say("cut off")
            sub.receive()
        except KeyboardInterrupt:
            say("interrupted")

    child = spawn(listen, mq.address)
    child.hear()
    mq.broker.close()
    child.hear()
    await_blocked(child.pid)
    child.signal(signal.SIGINT)
    assert child.hear() == "interrupted"
    assert child.wait() == 0


@pytest.mark.every_transport
def test_what_a_killed_broker_had_not_acknowledged_goes_to_the_next(stranded):
    broker = stranded.revive()
    stranded.pub.flush(timeout=WAIT)
    assert broker.stats()["messages_in"] == 10
    await_reconnect(stranded.pub)


@pytest.mark.tcp_only
@pytest.mark.parametrize("lost", ["client", "server"], ids=["messages", "acknowledgements"])
def test_a_publisher_that_is_cut_off_loses_and_repeats_nothing(mq, sub, own, lost):
    remote = Remote(mq, own)
    pub = remote.publisher()
    remote.gateway.go_silent([lost])
    publish_numbered(pub, range(20))
    flushing = blocked(pub.flush)
    remote.gateway.cut()
    flushing.result(WAIT)
    publish_numbered(pub, [20])
    expect_numbered(sub, range(21))


@pytest.mark.tcp_only
def test_a_publisher_that_is_cut_off_while_closing_loses_nothing(mq, sub, own):
    remote = Remote(mq, own)
    pub = remote.publisher()
    count = publish_until_held(pub)
    closing = blocked(pub.close)
    remote.gateway.cut()
    expect_numbered(sub, range(count))
    closing.result(WAIT)


@pytest.mark.tcp_only
def test_a_held_publisher_that_is_cut_off_loses_and_repeats_nothing(mq, sub, own):
    remote = Remote(mq, own)
    pub = remote.publisher()
    count = publish_until_held(pub)
    for cuts in (1, 2, 3):
        remote.gateway.cut()
        await_reconnect(pub, cuts)
    background(publish_numbered, pub, range(count, FLOOD))
    expect_numbered(sub, range(FLOOD))


@pytest.mark.tcp_only
def test_attempts_back_off_and_end_with_close(mq, own):
    remote = Remote(mq, own)
    sub, times = remote.subscriber("t"), remote.gateway.dialled_at
    remote.gateway.go_down()
    until(lambda: len(times) >= 7)
    sub.close()
    # The pauses double from 40 ms up to the longest, and chance shortens each by half at most.
    for doublings, (earlier, later) in enumerate(itertools.pairwise(times[1:7])):
        assert later - earlier >= min(0.02 * 2**doublings, LONGEST_PAUSE / 2)

    def stays_away():
        count = len(times)
        time.sleep(LONGEST_PAUSE + BRIEF)
        return len(times) == count

    # An attempt that was under way at the close may still reach the gateway.
    until(stays_away)


@pytest.mark.tcp_only
def test_reconnecting_leaks_nothing(mq, own):
    remote, pub, cuts = Remote(mq, own), mq.publisher(), itertools.count(1)
    sub = remote.subscriber("t")

    def reconnect():
        remote.gateway.cut()
        await_reconnect(sub, next(cuts))
        publish_numbered(pub, [0])
        expect_numbered(sub, [0])

    assert leaks(reconnect, times=4) == {}


@pytest.mark.tcp_only
def test_both_ends_notice_a_proxy_that_goes_silent(listen, impatient, own, caplog):
    mq = Embedded(listen, impatient, own)
    reader, writer = Remote(mq, own), Remote(mq, own)
    sub, pub = reader.subscriber("t", name="far"), writer.publisher(name="source")
    witness = mq.subscriber("t", name="near")
    reader.gateway.is_open = False
    reader.gateway.go_silent()
    writer.gateway.go_silent()
    publish_numbered(pub, range(10))
    until(lambda: pub.reconnects and mq.names("subscribers") == ["near"])
    await_reason(caplog, "source", TIMED_OUT)
    expect_numbered(witness, range(10))
    reader.gateway.is_open = True
    await_reason(caplog, "far", TIMED_OUT)
    publish_numbered(pub, [10])
    expect_numbered(sub, range(11))


@pytest.mark.every_transport
def test_a_frozen_broker_is_noticed_and_rejoined_when_it_thaws(
    listen, impatient, own, spawn, caplog
):
    mq = Separate(listen, impatient, own, spawn)
    sub, pub = mq.subscriber("t", name="watchful"), mq.publisher()
    mq.process.freeze()
    await_outage(sub)
    mq.process.thaw()
    await_reason(caplog, "watchful", TIMED_OUT)
    publish_numbered(pub, range(10))
    expect_numbered(sub, range(10))


def report_what_comes(address, holds_the_gil):
    with rbmq.Subscriber(address, "t", timeout=WAIT) as sub, rbmq.Publisher(address) as pub:
        if holds_the_gil:
            hold_the_gil()
        else:
            say("subscribed")
        data = sub.receive(timeout=WAIT).data
        pub.publish("nobody", b"")
        pub.flush(timeout=WAIT)
        say((data, sub.reconnects, pub.reconnects))


@pytest.mark.every_transport
def test_a_frozen_client_is_noticed_and_returns_when_it_thaws(
    listen, impatient, own, spawn, caplog
):
    mq = Embedded(listen, impatient, own)
    child = spawn(report_what_comes, mq.address, False, config=impatient)
    child.hear()
    child.freeze()
    until(lambda: mq.names("subscribers") == mq.names("publishers") == [])
    until(lambda: caplog.text.count(TIMED_OUT) >= 2)
    child.thaw()
    until(lambda: mq.names("publishers") and mq.names("subscribers"))
    until(lambda: mq.broker.stats()["subscribers"][0]["patterns"])
    mq.publisher().publish("t", b"welcome back")
    assert child.hear()[0] == b"welcome back"


def test_holding_the_gil_past_peer_timeout_loses_no_connection(listen, impatient, own, spawn):
    mq = Embedded(listen, impatient, own)
    child = spawn(report_what_comes, mq.address, True, config=impatient)
    child.hear()
    time.sleep(2 * SILENCE)
    pub = mq.publisher()
    pub.publish("t", b"still there")
    pub.flush(timeout=WAIT)
    child.resume()
    assert child.hear() == (b"still there", 0, 0)
