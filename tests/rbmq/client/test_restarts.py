"""A restart of the broker is not a loss, whether it is stopped or killed."""

import threading
import time

import pytest

import rbmq
from tests.support.brokers import (
    FLOOD,
    SMALL_BUFFER,
    expect_numbered,
    numbered,
    publish_numbered,
    publish_until_held,
)
from tests.support.inboxes import drain, numbers_of
from tests.support.logs import config_with_logs
from tests.support.outages import Remote, Restartable, await_outage, await_reconnect
from tests.support.waiting import BRIEF, SILENCE, WAIT, background, blocked, until

either_way = pytest.mark.parametrize("how", ["terminate", "kill"])


@pytest.fixture
def mq(listen, make_config, spawn, own):
    """Its broker waits for the last one's clients for longer than any test."""
    config = make_config(buffer_size=SMALL_BUFFER, broker={"resume_within": 10 * WAIT})
    return Restartable(listen, config, own, spawn)


def receive_all(subs, count, how, received=()):
    """Every number below `count` must come, and only a crash may bring one twice."""
    received = list(received)

    def has_all():
        for sub in subs:
            received.extend(numbers_of(drain(sub)))
        return len(set(received)) >= count

    until(has_all)
    assert sorted(set(received) if how == "kill" else received) == list(range(count))
    return received


@pytest.mark.heavy
@pytest.mark.every_transport
@either_way
def test_a_subscriber_that_is_not_reading_misses_nothing(mq, how):
    gaps = []
    sub, pub = mq.subscriber("t", on_gap=gaps.append), mq.publisher()
    count = publish_until_held(pub)
    mq.restart(how)
    background(publish_numbered, pub, range(count, FLOOD))
    assert list(dict.fromkeys(receive_all([sub], FLOOD, how))) == list(range(FLOOD))
    assert gaps == []


@pytest.mark.tcp_only
@either_way
def test_publishers_wait_for_a_subscriber_that_is_back_later(mq, own, how):
    remote, pub = Remote(mq, own), mq.publisher()
    sub = remote.subscriber("t")
    remote.gateway.is_open = False
    mq.restart(how)
    await_reconnect(pub)
    newcomer = mq.publisher()
    publish_numbered(pub, range(5))
    publish_numbered(newcomer, range(5, 10))
    flushes = [blocked(each.flush) for each in (pub, newcomer)]
    remote.gateway.is_open = True
    receive_all([sub], 10, "terminate")
    assert [flush.result(WAIT) for flush in flushes] == [None, None]


@pytest.mark.tcp_only
def test_what_was_flushed_for_a_subscriber_that_is_away_outlives_a_crash(mq, own):
    reader, writer = Remote(mq, own), Remote(mq, own)
    sub, pub = reader.subscriber("t"), writer.publisher()
    reader.gateway.go_down()
    publish_numbered(pub, range(10))
    pub.flush(timeout=WAIT)
    # Nor may a reconnect make the publisher forget them.
    writer.gateway.cut()
    await_reconnect(pub)
    for _ in range(2):
        mq.restart("kill")
    reader.gateway.is_open = True
    expect_numbered(sub, range(10))


@pytest.mark.tcp_only
@pytest.mark.parametrize("job_waits", [False, True])
def test_a_publisher_that_returns_to_a_stopping_broker_repeats_nothing(mq, own, job_waits):
    writer, worker, sub = Remote(mq, own), Remote(mq, own), mq.subscriber("t")
    member, pub = worker.subscriber("job", group="pool"), writer.publisher()
    worker.gateway.go_down()
    writer.gateway.go_silent(["server"])
    # A job that has not been received keeps all that follows it from being acknowledged.
    pub.publish("job" if job_waits else "unheard", b"")
    publish_numbered(pub, range(10))
    expect_numbered(sub, range(10))
    writer.gateway.go_down()
    stopping = blocked(mq.stop, "terminate")
    writer.gateway.is_open = True
    until(lambda: pub.reconnects or stopping.done())
    worker.gateway.is_open = True
    stopping.result(WAIT)
    mq.start()
    publish_numbered(pub, [10])
    expect_numbered(sub, [10])
    assert len(member.receive_many(timeout=WAIT) if job_waits else []) == job_waits


@pytest.mark.tcp_only
def test_a_subscriber_that_is_too_late_is_told_of_the_gap(listen, make_config, spawn, own):
    mq = Restartable(listen, make_config(broker={"resume_within": SILENCE / 2}), own, spawn)
    remote, pub, events = Remote(mq, own), mq.publisher(), []
    sub = remote.subscriber("t", on_gap=events.append)
    remote.gateway.is_open = False
    mq.restart("terminate")
    pub.publish("t", b"missed")
    pub.flush(timeout=WAIT)
    remote.gateway.is_open = True
    await_reconnect(sub)
    pub.publish("t", b"after")
    events.append(sub.receive(WAIT).data)
    assert events == [rbmq.Gap("away"), b"after"]


@either_way
def test_a_subscriber_that_holds_nobody_back_is_told_of_a_crash(mq, how):
    gaps, pub = [], mq.publisher()
    sub = mq.subscriber("t", on_slow="drop", on_gap=gaps.append)
    mq.restart(how)
    pub.publish("t", b"")
    sub.receive(WAIT)
    assert gaps == [rbmq.Gap("away")] * (how == "kill")


@pytest.mark.heavy
@pytest.mark.every_transport
@either_way
def test_requests_wait_for_their_service(mq, how):
    service, pub, done = mq.subscriber("ask"), mq.publisher(), threading.Event()
    served = []

    def serve():
        for request in service:
            served.append(request.data)
            request.reply(request.data)

    def ask():
        asked = []
        while not done.is_set():
            asked.append(b"%d" % len(asked))
            assert pub.request("ask", asked[-1], timeout=WAIT).data == asked[-1]
        return asked

    background(serve)
    asking = background(ask)
    for _ in range(2):
        mq.restart(how)
        count = len(served)
        until(lambda count=count: len(served) > count + 10 or asking.done())
    done.set()
    asked = asking.result(WAIT)
    assert (list(dict.fromkeys(served)) if how == "kill" else served) == asked


@either_way
def test_a_reply_finds_its_requester_through_the_next_broker(mq, how):
    service, pub = mq.subscriber("ask"), mq.publisher()
    asking = background(pub.request, "ask", b"", timeout=WAIT)
    request = service.receive(WAIT)
    mq.stop(how)
    request.reply(b"answer")
    mq.start()
    assert asking.result(WAIT).data == b"answer"


def test_what_is_left_of_an_unsubscribe_outlives_a_crash(mq):
    sub, pub = mq.subscriber("t", "other"), mq.publisher()
    count = publish_until_held(pub)
    sub.unsubscribe("other")
    time.sleep(BRIEF)
    mq.restart("kill")
    receive_all([sub], count, "kill")


def test_a_cut_within_its_hello_does_not_count_a_subscriber_as_back(mq, monkeypatch):
    sub, pub = mq.subscriber("t"), mq.publisher()
    greet, mishaps = sub._greet, [rbmq.ConnectionLost("the answer was lost")]

    def greet_in_vain(channel):
        welcome = greet(channel)
        if mishaps:
            time.sleep(0.4)  # The broker holds routing for 0.3 s in any case.
            raise mishaps.pop()
        return welcome

    monkeypatch.setattr(sub, "_greet", greet_in_vain)
    mq.restart("terminate")
    publish_numbered(pub, range(10))
    expect_numbered(sub, range(10))


@pytest.mark.tcp_only
@either_way
@pytest.mark.parametrize("could_see", [True, False])
def test_a_long_outage_is_a_gap_only_if_a_broker_could_have_run_in_it(
    listen, make_config, spawn, own, how, could_see
):
    mq = Restartable(listen, make_config(broker={"resume_within": SILENCE}), own, spawn)
    # Through a gateway, a client cannot tell whether anything listens at the broker's address.
    clients, gaps = mq if could_see else Remote(mq, own), []
    sub = clients.subscriber("t", on_gap=gaps.append)
    mq.stop(how)
    time.sleep(SILENCE + BRIEF)
    mq.start()
    await_reconnect(sub)
    mq.publisher().publish("t", b"")
    sub.receive(WAIT)
    assert gaps == ([] if could_see else [rbmq.Gap("away")])


@pytest.mark.slow
@pytest.mark.tcp_only
def test_the_time_that_a_broker_takes_to_stop_makes_no_gap(listen, make_config, spawn, own):
    mq = Restartable(listen, make_config(broker={"resume_within": 4 * SILENCE}), own, spawn)
    reader, writer, gaps = Remote(mq, own), Remote(mq, own), []
    sub = reader.subscriber("t", on_gap=gaps.append)
    reader.gateway.is_open = False
    mq.restart("kill")
    # The broker waits for this one, and meanwhile turns the subscriber away.
    writer.publisher()
    writer.gateway.go_down()
    until(lambda: not mq.stats()["publishers"])
    stopping = blocked(mq.stop, "terminate")
    reader.gateway.is_open = True
    stopping.result(WAIT)
    mq.start()
    await_reconnect(sub)
    mq.publisher().publish("t", b"")
    sub.receive(WAIT)
    assert gaps == []


def test_a_request_that_found_nobody_is_never_stored(listen, make_config, spawn, own, tmp_path):
    mq = Restartable(listen, config_with_logs(make_config, tmp_path / "data"), own, spawn)
    member, pub = mq.subscriber("job", group="pool"), mq.publisher()
    # The publisher keeps all that follows a job which has not been received.
    pub.publish("job", b"")
    with pytest.raises(rbmq.NoResponders):
        pub.request("t", b"", timeout=WAIT)
    service = mq.subscriber("t")
    mq.restart("kill")
    pub.publish("t", b"only this")
    pub.flush(timeout=WAIT)
    assert service.receive(WAIT).data == b"only this"
    assert mq.admin().logs()[0]["next_offset"] == 1
    assert member.receive(WAIT).topic == "job"


# Groups


def members(mq, count):
    return [mq.subscriber("t", group="pool") for _ in range(count)]


@pytest.mark.heavy
@pytest.mark.every_transport
@either_way
@pytest.mark.parametrize("publisher", ["stays", "goes on", "closes"])
def test_the_backlog_of_a_group_outlives_the_broker(mq, how, publisher):
    pool, pub = members(mq, 3), mq.publisher()
    count = 40 if publisher == "stays" else 150
    publish_numbered(pub, range(count))
    if publisher == "goes on":
        publish_numbered(pub, range(FLOOD), "unheard")
    pub.close(WAIT) if publisher == "closes" else pub.flush(WAIT)
    first = numbers_of([pool[0].receive(WAIT) for _ in range(10)])
    for restarts in (1, 2):
        mq.restart(how)
        for member in pool:
            await_reconnect(member, restarts)
    # Whichever of them has brought the backlog back, any can take it.
    pool.pop().close()
    receive_all(pool, count, how, first)


@either_way
def test_large_messages_and_requests_in_a_backlog_outlive_the_broker(
    listen, make_config, spawn, own, how
):
    # The publisher may finish closing just as the broker ends. The next then waits for it in vain.
    config = make_config(buffer_size=SMALL_BUFFER, broker={"resume_within": WAIT / 2})
    mq = Restartable(listen, config, own, spawn)
    (member,), pub, asker = members(mq, 1), mq.publisher(), mq.publisher()
    pub.publish("t", numbered(0))
    pub.flush(WAIT)
    asking = background(asker.request, "t", b"question", {"n": 1}, timeout=WAIT)
    until(lambda: mq.stats()["messages_in"] == 2)
    pub.publish("t", large := numbered(1, 3 * SMALL_BUFFER))
    closing = background(pub.close, WAIT)
    until(lambda: mq.stats()["publishers"][0]["bytes"])
    mq.restart(how)
    received = {}
    while len(received) < 3:
        message = member.receive(WAIT)
        received[message.data] = message
    assert set(received) == {numbered(0), b"question", large}
    assert received[b"question"].headers == {"n": 1}
    received[b"question"].reply(b"answer")
    assert asking.result(WAIT).data == b"answer"
    closing.result(WAIT)


@pytest.mark.parametrize("leaver", ["member", "publisher"])
def test_a_client_that_closes_leaves_its_copies_with_another(mq, leaver):
    pool, pub, count = members(mq, 2), mq.publisher(), 110
    publish_numbered(pub, range(count))
    until(lambda: all(each.is_empty for each in pub._streams) or pub._streams[0].hurry())
    pub.close(WAIT)
    if leaver == "member":
        max(pool, key=lambda member: len(member._standing._vault or ())).close()
    mq.restart("kill")
    receive_all([member for member in pool if member._is_open()], count, "kill")


def test_a_publisher_that_is_closing_returns_nothing_that_members_have(mq):
    (member,), pub = members(mq, 1), mq.publisher()
    count = publish_until_held(pub)
    closing = blocked(pub.close)
    mq.restart("terminate")
    receive_all([member], count, "terminate")
    closing.result(WAIT)
    with pytest.raises(TimeoutError):
        member.receive(timeout=BRIEF)


@pytest.mark.tcp_only
def test_a_publisher_keeps_the_jobs_of_a_member_that_is_away(mq, own):
    remote, pub = Remote(mq, own), mq.publisher()
    (member,) = members(remote, 1)
    remote.gateway.go_down()
    until(lambda: not mq.stats()["subscribers"])
    publish_numbered(pub, range(20))
    closing = blocked(pub.close)
    time.sleep(BRIEF)
    mq.restart("kill")
    remote.gateway.is_open = True
    receive_all([member], 20, "kill")
    closing.result(WAIT)


def test_returned_jobs_that_find_no_member_are_counted_and_logged(listen, make_config, spawn, own):
    mq = Restartable(listen, make_config(broker={"resume_within": SILENCE}), own, spawn)
    (member,), pub = members(mq, 1), mq.publisher()
    publish_numbered(pub, range(5))
    until(lambda: pub._streams[0].is_empty or pub._streams[0].hurry())
    mq.stop("kill")
    member.close()
    closing = background(pub.close)
    mq.start()
    closing.result(WAIT)
    until(lambda: "dropped 5 messages" in mq.process.stderr)


def test_members_can_finish_the_backlog_of_a_broker_that_has_stopped(mq):
    pool, pub = members(mq, 2), mq.publisher()
    count = publish_until_held(pub)
    accepted = mq.stats()["messages_in"]
    mq.stop("terminate")
    received = [number for member in pool for number in numbers_of(drain(member))]
    assert sorted(received) == list(range(len(received)))
    assert accepted <= len(received) <= count


def test_a_member_that_closes_during_a_restart_waits_to_give_its_share_back(mq):
    (leaver, stayer), pub = members(mq, 2), mq.publisher()
    publish_numbered(pub, range(40))
    pub.close(WAIT)
    mq.stop("terminate")
    await_outage(leaver)
    closing = blocked(leaver.close)
    mq.start()
    closing.result(WAIT)
    receive_all([stayer], 40, "terminate")


def test_a_member_that_cannot_give_its_share_back_says_so(listen, make_config, spawn, own, caplog):
    mq = Restartable(listen, make_config(broker={"resume_within": BRIEF}), own, spawn)
    (member,), pub = members(mq, 1), mq.publisher()
    publish_numbered(pub, range(5))
    pub.close(WAIT)
    mq.stop("terminate")
    member.close()
    assert "without a broker to give back messages" in caplog.text


def test_a_close_that_gives_up_on_the_next_broker_raises_for_what_is_unsent(mq, monkeypatch):
    pub = mq.publisher()
    pub.publish("t", b"sent")
    pub.flush(WAIT)
    mq.process.freeze()
    pub.publish("t", b"unsent")
    mq.stop("kill")
    await_outage(pub)
    patience = iter([True])
    monkeypatch.setattr(type(pub), "_must_stay", lambda _: next(patience, False))
    with pytest.raises(TimeoutError, match=r"messages .* not sent"):
        pub.close(BRIEF)
