import pytest

import rbmq
from tests.support.brokers import SMALL_BUFFER, numbered, publish_until_held
from tests.support.outages import Remote, await_reconnect, restart
from tests.support.waiting import BRIEF, WAIT, background, blocked


def echo(sub):
    for request in sub:
        request.reply(request.data, request.headers)


def ask(pub, data=b"", topic="t"):
    return background(pub.request, topic, data, timeout=WAIT)


def ask_in_vain(pub, sub):
    """Returns the request, for which the publisher no longer waits."""
    with pytest.raises(TimeoutError):
        pub.request("t", b"", timeout=BRIEF / 10)
    return sub.receive(timeout=WAIT)


def test_a_request_returns_the_reply_as_a_message(pub, sub):
    asking = background(pub.request, "sum.ints", "1 2", {"base": 10})
    request = sub.receive(timeout=WAIT)
    assert (request.topic, request.data, request.headers) == ("sum.ints", b"1 2", {"base": 10})
    assert request.expects_reply is True
    assert request.reply("três", {"exact": True}) is None
    reply = asking.result(WAIT)
    assert isinstance(reply, rbmq.Message)
    assert (reply.data, reply.headers) == ("três".encode(), {"exact": True})
    assert reply.expects_reply is False


def test_reply_raises_if_nobody_asked(pub, sub):
    pub.publish("t", b"")
    message = sub.receive(timeout=WAIT)
    assert message.expects_reply is False
    with pytest.raises(rbmq.Error, match="nobody asked"):
        message.reply(b"")


@pytest.mark.every_transport
@pytest.mark.parametrize("size", [0, SMALL_BUFFER - 8, 5 * SMALL_BUFFER, 3 << 20])
@pytest.mark.parametrize("copy", [True, False])
def test_requests_and_replies_may_have_any_size(mq, size, copy):
    background(echo, mq.subscriber("t", copy=copy))
    pub = mq.publisher()
    for number in range(3):
        reply = pub.request("t", numbered(number, size), timeout=WAIT)
        assert (type(reply.data), reply.headers) == (bytes, {})
        assert reply.data == numbered(number, size)


@pytest.mark.parametrize("size", [0, 5 * SMALL_BUFFER])
def test_no_responders_comes_without_waiting_for_the_timeout(mq, size):
    sub, pub = mq.subscriber("t", "u"), mq.publisher()
    sub.unsubscribe("t")
    asking = background(pub.request, "t", bytes(size), timeout=None)
    with pytest.raises(rbmq.NoResponders, match="'t'"):
        asking.result(WAIT)
    background(echo, sub)
    assert pub.request("u", b"next", timeout=WAIT).data == b"next"


def test_the_first_reply_wins_and_the_others_answer_nothing_else(mq):
    fast, slow, pub = mq.subscriber("t"), mq.subscriber("t"), mq.publisher()
    asking = ask(pub)
    request = fast.receive(timeout=WAIT)
    request.reply(b"first")
    request.reply(b"again")
    assert asking.result(WAIT).data == b"first"
    asking = ask(pub)
    for data in (b"stale", b"fresh"):
        slow.receive(timeout=WAIT).reply(data)
    assert asking.result(WAIT).data == b"fresh"


@pytest.mark.parametrize("asker", ["the same", "another"])
def test_a_late_reply_never_answers_a_later_request(mq, pub, sub, asker):
    late = ask_in_vain(pub, sub)
    if asker == "another":
        pub.close()
        pub = mq.publisher()
    asking = ask(pub)
    request = sub.receive(timeout=WAIT)
    late.reply(b"late")
    request.reply(b"in time")
    assert asking.result(WAIT).data == b"in time"


def test_a_reply_from_before_a_restart_answers_no_later_request(mq, pub, sub, own):
    late = ask_in_vain(pub, sub)
    pub.flush(timeout=WAIT)
    restart(mq, own, pub, sub)
    asking = ask(pub)
    request = sub.receive(timeout=WAIT)
    late.reply(b"late")
    request.reply(b"in time")
    assert asking.result(WAIT).data == b"in time"


@pytest.mark.every_transport
def test_a_request_can_be_answered_after_a_restart(mq, pub, sub, own):
    asking = ask(pub)
    request = sub.receive(timeout=WAIT)
    restart(mq, own, pub, sub)
    request.reply(b"at last")
    assert asking.result(WAIT).data == b"at last"


def test_megabytes_of_late_replies_do_not_block_the_next(pub, sub):
    late = ask_in_vain(pub, sub)
    for _ in range(300):
        late.reply(bytes(10_000))
    background(echo, sub)
    assert pub.request("t", b"next", timeout=WAIT).data == b"next"


def test_many_requests_are_in_flight_and_answered_in_any_order(pub, sub):
    asking = [ask(pub, numbered(number)) for number in range(50)]
    for request in reversed([sub.receive(timeout=WAIT) for _ in asking]):
        request.reply(request.data)
    assert [each.result(WAIT).data for each in asking] == [numbered(n) for n in range(50)]


def test_each_of_many_threads_and_publishers_gets_its_own_replies_from_a_group(mq):
    def converse(pub, caller):
        for number in range(100):
            reply = pub.request("t", numbered(number), {"caller": caller}, timeout=WAIT)
            assert (reply.data, reply.headers) == (numbered(number), {"caller": caller})

    for _ in range(2):
        background(echo, mq.subscriber("t", group="pool"))
    pubs = [mq.publisher(), mq.publisher()]
    for caller in [background(converse, pubs[caller % 2], caller) for caller in range(6)]:
        caller.result(WAIT)
    assert sum(each["messages"] for each in mq.broker.stats()["subscribers"]) == 600


@pytest.mark.parametrize("own_buffer", [False, True])
def test_a_request_keeps_its_place_among_published_messages(pub, sub, own_buffer):
    if own_buffer:
        pub.create_topic("t")
    pub.publish_many("t", [b"before"] * 100)
    asking = ask(pub, b"asked")
    messages = [sub.receive(timeout=WAIT) for _ in range(101)]
    assert [message.expects_reply for message in messages] == [False] * 100 + [True]
    messages[-1].reply(b"answered")
    assert asking.result(WAIT).data == b"answered"


def test_a_reply_reaches_no_subscriber(mq, pub, sub):
    watcher = mq.subscriber(">")
    background(echo, mq.subscriber("t"))
    pub.request("t", b"asked", timeout=WAIT)
    pub.publish("end", b"")
    assert [watcher.receive(timeout=WAIT).topic for _ in range(2)] == ["t", "end"]


def test_a_reply_does_not_wait_behind_published_data(pub, sub):
    asking = ask(pub)
    request = sub.receive(timeout=WAIT)
    publish_until_held(pub)
    request.reply(b"past the queue")
    assert asking.result(WAIT).data == b"past the queue"


def test_closing_a_subscriber_first_sends_its_replies(pub, sub):
    size = 200_000
    asking = [ask(pub, numbered(number, 8)) for number in range(20)]
    for request in [sub.receive(timeout=WAIT) for _ in asking]:
        request.reply(request.data * (size // 8))
    sub.close()
    for number, each in enumerate(asking):
        assert each.result(WAIT).data == numbered(number, size)


def test_closing_a_publisher_ends_its_requests_and_the_reply_harms_nobody(mq, pub, sub):
    asking = blocked(pub.request, "t", b"", timeout=None)
    request = sub.receive(timeout=WAIT)
    pub.close()
    assert isinstance(asking.exception(WAIT), rbmq.Closed)
    request.reply(b"to nobody")
    background(echo, sub)
    assert mq.publisher().request("t", b"next", timeout=WAIT).data == b"next"


def test_reply_raises_once_the_subscriber_is_closed(pub, sub):
    request = ask_in_vain(pub, sub)
    sub.close()
    with pytest.raises(rbmq.Closed):
        request.reply(b"")


def test_a_bad_request_or_reply_is_refused_and_can_be_put_right(pub, sub):
    with pytest.raises(rbmq.InvalidTopic):
        pub.request("t.*", b"")
    with pytest.raises(TypeError):
        pub.request("t", 7)
    asking = ask(pub, b"good")
    request = sub.receive(timeout=WAIT)
    for arguments in [(7,), (b"", {"list": []})]:
        with pytest.raises(TypeError):
            request.reply(*arguments)
    request.reply(request.data)
    assert asking.result(WAIT).data == b"good"


@pytest.mark.tcp_only
def test_reply_does_not_wait_while_the_broker_is_out_of_reach(mq, own):
    remote, pub, size = Remote(mq, own), mq.publisher(), 100_000
    sub = remote.subscriber("t")
    asking = [ask(pub, numbered(number, 8)) for number in range(20)]
    requests = [sub.receive(timeout=WAIT) for _ in asking]
    remote.gateway.go_down()
    reused = bytearray(size)
    for request in requests:
        reused[:] = request.data * (size // 8)
        background(request.reply, reused).result(WAIT)
    remote.gateway.is_open = True
    for number, each in enumerate(asking):
        assert each.result(WAIT).data == numbered(number, size)


@pytest.mark.tcp_only
def test_a_request_that_is_cut_off_is_resent_and_served_once(mq, sub, own):
    remote = Remote(mq, own)
    pub = remote.publisher()
    remote.gateway.cut_after(500)
    asking = ask(pub, numbered(1))
    request = sub.receive(timeout=WAIT)
    await_reconnect(pub)
    request.reply(request.data)
    assert asking.result(WAIT).data == numbered(1)
    pub.publish("end", b"")
    assert sub.receive(timeout=WAIT).topic == "end"
