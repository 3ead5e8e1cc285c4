"""What is said about data and messages that are under way when one side goes."""

import pytest

import rocketbufs as rb
from tests.support.children import pause, say
from tests.support.links import BID
from tests.support.waiting import BRIEF, WAIT, Calls, blocked, until

pytestmark = pytest.mark.every_transport

LARGE = 16 << 20


def subscribes(address, size):
    rin = rb.RIn(rb.Connection(address, timeout=WAIT))
    rin.subscribe(BID, size)
    say("subscribed")
    pause()


def feed_frozen_reader(net, spawn, size):
    listener, out = net.listener(), net.out()
    child = spawn(subscribes, listener.address, size)
    out.add_conn(listener.accept(timeout=WAIT))
    assert child.hear() == "subscribed"
    child.freeze()
    return out, child


@pytest.mark.parametrize("size", [100, LARGE])
def test_a_close_that_gives_up_counts_data_that_has_only_started_to_leave(net, spawn, size):
    out, _ = feed_frozen_reader(net, spawn, size)
    out.create_buffer(BID, size)
    out.write(BID, bytes(size))
    with pytest.raises(TimeoutError, match=f"{size} bytes not sent"):
        out.close(timeout=BRIEF)


def test_a_reader_that_dies_during_a_close_is_reported_once(net, spawn, caplog):
    out, child = feed_frozen_reader(net, spawn, 100)
    out.create_buffer(BID, 1000)
    for _ in range(5):
        out.write(BID, bytes(100))
    closing = blocked(out.close)
    child.kill()
    closing.result(WAIT)
    assert ["bytes were not sent" in each.message for each in caplog.records] == [True]


def await_earlier_news(out):
    """Callbacks run on the thread that takes in an ROut's news, which comes in order."""
    calls = Calls()
    out.create_buffer(BID, 100)
    out.set_data_delivered_cb(calls)
    # The first may share its place in the queue with older news of the buffers.
    for ctx in range(2):
        out.deliver(out.get_output_segment(BID, 1, timeout=WAIT), ctx=ctx)
        assert calls.next() == ctx


def test_control_messages_from_a_peer_that_has_closed_wait_for_a_callback(net):
    def is_gone():
        try:
            out.send_control_msg(b"", to=accepted)
        except (rb.Closed, rb.ConnectionLost):
            return True
        return False

    accepted, dialled = net.pair()
    with rb.RIn(dialled) as rin:
        rin.send_control_msg(b"last words")
    out, calls = net.out(accepted), Calls()
    until(is_gone)
    await_earlier_news(out)
    out.set_control_msg_cb(calls)
    assert calls.next() == (accepted, b"last words")


def test_a_reader_that_dies_with_data_on_its_way_is_reported(net, spawn, caplog):
    out, child = feed_frozen_reader(net, spawn, 100)
    out.create_buffer(BID, 100)
    out.write(BID, bytes(100))
    closing = blocked(out.close)
    child.kill()
    closing.result(WAIT)
    until(lambda: "100 bytes, sent since the last flush, may not all have arrived" in caplog.text)


@pytest.mark.parametrize("flow_control", [True, False])
def test_segments_that_nobody_gets_are_reported_once_if_they_were_to_be_safe(caplog, flow_control):
    with rb.ROut() as out:
        for bid in (1, 2):
            out.create_buffer(bid, 100, flow_control=flow_control)
            for _ in range(3):
                out.write(bid, b"unheard")
    said = [each.message.partition(",")[0] for each in caplog.records]
    assert said == ["buffer 1 has no subscriber", "buffer 2 has no subscriber"] * flow_control


def test_each_time_that_a_buffer_is_left_without_subscribers_is_reported(link, caplog):
    for times in (1, 2):
        link.out.write(BID, b"heard")
        link.rin.unsubscribe(BID)
        link.out.write(BID, b"unheard")
        until(lambda times=times: caplog.text.count("has no subscriber") == times)
        link.rin.subscribe(BID, 100, timeout=WAIT)


def test_a_program_that_writes_to_nobody_and_exits_at_once_is_told(spawn):
    def write():
        out = rb.ROut()
        out.create_buffer(BID, 100)
        out.write(BID, b"unheard")
        return out

    child = spawn(write)
    assert child.wait() == 0
    assert "buffer 7 has no subscriber" in child.stderr
