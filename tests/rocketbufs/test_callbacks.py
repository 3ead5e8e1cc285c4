"""Data callbacks and control messages."""

import itertools
import threading

import pytest

import rocketbufs as rb
from tests.support.links import BID, CHUNK, SIZE, chunk, expect_chunks, take, write_chunks
from tests.support.waiting import SILENCE, WAIT, Calls, until

pytestmark = pytest.mark.every_transport

CONTROL_LIMIT = 4096


def consuming(rin, calls):
    def on_data(bid, segment):
        data = bytes(segment)
        rin.data_consumed(bid, len(data))
        calls(data)

    return on_data


def deliver(out, ctx):
    out.deliver(out.get_output_segment(BID, CHUNK, timeout=WAIT), ctx=ctx)


def control_messages(end):
    calls = Calls()
    end.set_control_msg_cb(lambda _connection, data: calls(bytes(data)))
    return calls


def test_the_arrival_callback_gets_every_segment_in_order_and_then_the_end(link):
    write_chunks(link.out, range(3))
    link.out.flush(timeout=WAIT)
    calls = Calls()
    link.rin.set_data_arrived_cb(consuming(link.rin, calls))
    write_chunks(link.out, range(3, 200))
    link.out.close_buffer(BID)
    assert calls.take(201) == [*map(chunk, range(200)), b""]


def test_the_delivery_callback_gets_each_ctx_in_order(link):
    calls = Calls()
    link.out.set_data_delivered_cb(calls)
    contexts = [object() for _ in range(10)]
    for ctx in contexts:
        deliver(link.out, ctx)
    assert calls.take(10) == contexts
    assert calls.stays_silent()


def test_the_delivery_callback_waits_for_every_subscriber(net, link):
    slow = net.reader(link.out, CHUNK)
    calls = Calls()
    link.out.set_data_delivered_cb(calls)
    deliver(link.out, "fits")
    deliver(link.out, "waits")
    assert calls.next() == "fits"
    assert calls.stays_silent()
    take(slow)
    assert calls.next() == "waits"


def test_the_delivery_callback_runs_when_nobody_subscribes(net):
    out = net.out()
    out.create_buffer(BID, SIZE)
    calls = Calls()
    out.set_data_delivered_cb(calls)
    deliver(out, "unheard")
    assert calls.next() == "unheard"


@pytest.mark.parametrize("kind", ["arrived", "delivered", "control"])
def test_an_exception_in_a_callback_is_logged_and_stops_nothing(link, caplog, kind):
    calls = Calls()

    def fail(*_args):
        calls(kind)
        raise RuntimeError("the callback's own fault")

    {
        "arrived": link.rin.set_data_arrived_cb,
        "delivered": link.out.set_data_delivered_cb,
        "control": link.rin.set_control_msg_cb,
    }[kind](fail)
    for _ in range(2):
        deliver(link.out, "ctx")
        link.out.send_control_msg(b"x")
    calls.take(2)
    assert "the callback's own fault" in caplog.text


def test_a_blocked_callback_stops_neither_data_nor_heartbeats(net, make_config):
    link = net.link(config=make_config(peer_timeout=SILENCE))
    calls, release = Calls(), threading.Event()
    consume = consuming(link.rin, calls)
    link.rin.set_data_arrived_cb(lambda *args: release.wait(WAIT) and consume(*args))
    write_chunks(link.out, range(10))
    link.out.flush(timeout=WAIT)
    release.wait(2 * SILENCE)
    release.set()
    write_chunks(link.out, [10])
    assert calls.take(11) == list(map(chunk, range(11)))


def test_a_callback_may_send_and_wait_for_room(net, link):
    onward = net.link(CHUNK, CHUNK)

    def forward(bid, segment):
        onward.out.write(bid, segment, timeout=WAIT)
        link.rin.data_consumed(bid, len(segment))

    link.rin.set_data_arrived_cb(forward)
    expect_chunks(onward.rin, link.fill())


@pytest.mark.parametrize("side", ["rin", "out"])
def test_a_callback_may_close_its_own_object(link, side):
    end, calls = getattr(link, side), Calls()
    register = end.set_data_arrived_cb if side == "rin" else end.set_data_delivered_cb
    register(lambda *_args: calls(end.close()))
    deliver(link.out, "ctx")
    calls.next()
    with pytest.raises(rb.Closed):
        end.send_control_msg(b"x")


def test_control_messages_pass_both_ways_in_order_while_data_is_stalled(link):
    numbers = link.fill()
    messages = [chunk(size, size) for size in (1, CONTROL_LIMIT, 0, 77)] * 5
    for sender, receiver in ((link.out, link.rin), (link.rin, link.out)):
        calls = control_messages(receiver)
        for message in messages:
            sender.send_control_msg(message)
        assert calls.take(len(messages)) == messages
    expect_chunks(link.rin, numbers)


def test_control_messages_wait_for_their_callback(link):
    link.out.send_control_msg(b"early")
    write_chunks(link.out, [0])
    expect_chunks(link.rin, [0])
    assert control_messages(link.rin).next() == b"early"


def test_an_rout_answers_one_connection_or_tells_all(net, link):
    other = net.reader(link.out)
    first, second = control_messages(link.rin), control_messages(other)
    asked = Calls()
    link.out.set_control_msg_cb(asked)
    other.send_control_msg(b"question")
    connection, data = asked.next()
    assert isinstance(connection, rb.Connection)
    assert data == b"question"
    link.out.send_control_msg(b"answer", to=connection)
    link.out.send_control_msg(b"to all")
    assert (first.next(), second.take(2)) == (b"to all", [b"answer", b"to all"])


def test_a_control_message_to_a_connection_of_another_rout_is_refused(net, link):
    foreign, _ = net.pair()
    with pytest.raises(ValueError, match="add_conn"):
        link.out.send_control_msg(b"x", to=foreign)


@pytest.mark.parametrize("side", ["rin", "out"])
def test_a_control_message_over_the_limit_is_too_large(link, side):
    with pytest.raises(rb.MessageTooLarge, match=r"4096|4 KiB"):
        getattr(link, side).send_control_msg(bytes(CONTROL_LIMIT + 1))


@pytest.mark.parametrize(("sending", "receiving"), [("out", "rin"), ("rin", "out")])
def test_unhandled_control_messages_are_bounded_and_none_is_lost(link, sending, receiving):
    sender = getattr(link, sending)

    def accepted(number):
        try:
            sender.send_control_msg(chunk(number, CONTROL_LIMIT))
        except rb.BufferFull:
            return False
        return True

    sent = list(itertools.takewhile(accepted, range(1000)))
    # 256 of them make 1 MiB; the bound may count their framing too.
    assert 250 <= len(sent) <= 256
    calls = control_messages(getattr(link, receiving))
    assert calls.take(len(sent)) == [chunk(number, CONTROL_LIMIT) for number in sent]
    until(lambda: accepted(1000))
    assert calls.next() == chunk(1000, CONTROL_LIMIT)
