import pytest

import rocketbufs as rb
from tests.support.links import BID, SIZE, chunk, expect_chunks, take, write_chunks
from tests.support.owner import abandon
from tests.support.resources import holdings
from tests.support.waiting import BRIEF, WAIT, Calls, background, blocked, until

pytestmark = pytest.mark.every_transport


def test_iteration_ends_when_the_peer_closes_cleanly(link):
    write_chunks(link.out, range(5))
    link.out.close()
    arrivals = background(lambda: [(bid, bytes(segment)) for bid, segment in link.rin])
    assert arrivals.result(WAIT) == [(BID, chunk(number)) for number in range(5)]
    with pytest.raises(rb.Closed):
        link.rin.receive(timeout=WAIT)


def test_closing_a_sender_waits_for_a_slow_reader(link):
    numbers = link.fill()
    closing = blocked(link.out.close)
    expect_chunks(link.rin, numbers)
    closing.result(WAIT)


def test_a_close_that_times_out_says_how_much_was_not_sent(link):
    numbers = link.fill()
    until(lambda: len(link.rin.get_buf_ref(BID)) == SIZE)
    with pytest.raises(TimeoutError, match=rf"\b({SIZE}|{SIZE:,})\b"):
        link.out.close(timeout=3 * BRIEF)
    link.out.close()
    expect_chunks(link.rin, numbers[: len(numbers) // 2])
    with pytest.raises(rb.ConnectionLost):
        link.rin.receive(timeout=WAIT)


def test_closing_a_sender_does_not_wait_for_a_reader_that_has_left(link):
    link.fill()
    closing = blocked(link.out.close)
    link.rin.close()
    closing.result(WAIT)


OUT_CALLS = {
    "write": lambda out: out.write(BID, b"x"),
    "get_output_segment": lambda out: out.get_output_segment(BID, 1),
    "wait_for_subscribers": lambda out: out.wait_for_subscribers(BID, 2),
    "flush": lambda out: out.flush(),
}


@pytest.mark.parametrize("call", OUT_CALLS.values(), ids=OUT_CALLS)
def test_closing_an_rout_wakes_its_blocked_calls(link, call):
    link.fill()
    waiting = blocked(call, link.out)
    abandon(link.out)
    assert isinstance(waiting.exception(WAIT), rb.Closed)


def test_closing_an_rin_wakes_its_blocked_calls(net):
    _accepted, dialled = net.pair()
    rin = net.rin(dialled)
    calls = [blocked(rin.receive), blocked(rin.receive), blocked(rin.subscribe, BID)]
    iterating = blocked(list, rin)
    rin.close()
    assert [type(call.exception(WAIT)) for call in calls] == [rb.Closed] * 3
    assert iterating.result(WAIT) == []


def test_closed_objects_say_so_and_may_be_closed_again(net, link):
    claimed = link.out.get_output_segment(BID, 1)
    other = net.link()
    with link.out as out, link.rin as rin:
        pass
    out.close()
    rin.close()
    for call, *args in [
        *((call, out) for call in OUT_CALLS.values()),
        (out.deliver, claimed),
        (out.create_buffer, 8),
        (out.add_conn, net.pair()[0]),
        (out.splice, other.rin, BID),
        (other.out.splice, rin, BID),
        (out.send_control_msg, b"x"),
        (rin.receive,),
        (rin.subscribe, 8),
        (rin.get_buf_ref, BID),
        (rin.send_control_msg, b"x"),
    ]:
        with pytest.raises(rb.Closed):
            call(*args)


def test_a_connection_is_duplex_and_each_direction_closes_alone(net):
    ends = net.pair()
    outs = [net.out(end) for end in ends]
    rins = [net.rin(end) for end in ends]
    for out, rin in zip(outs, reversed(rins), strict=True):
        out.create_buffer(BID, SIZE)
        rin.subscribe(BID, SIZE, timeout=WAIT)
    outs[0].write(BID, b"there")
    outs[1].write(BID, b"back")
    assert [take(rin)[1] for rin in rins] == [b"back", b"there"]
    outs[0].close()
    with pytest.raises(rb.Closed):
        rins[1].receive(timeout=WAIT)
    outs[1].write(BID, b"still open")
    assert take(rins[0]) == (BID, b"still open")


@pytest.mark.parametrize("order", [(rb.RIn, rb.ROut), (rb.ROut, rb.RIn)], ids=["in", "out"])
def test_a_connection_closes_with_the_last_of_its_users(net, order):
    accepted, dialled = net.pair()
    first, last = (kind(accepted) for kind in order)
    peer = {rb.RIn: net.out(dialled), rb.ROut: net.rin(dialled)}[type(last)]
    calls = Calls()
    peer.set_control_msg_cb(calls)
    first.close()
    last.send_control_msg(b"still open")
    assert calls.next() == (dialled, b"still open")
    held = holdings()["descriptors"]
    last.close()
    until(lambda: holdings()["descriptors"] < held)


@pytest.mark.parametrize("kind", [rb.ROut, rb.RIn])
def test_a_connection_takes_one_of_each_kind(net, own, kind):
    accepted, _ = net.pair()
    own(kind(accepted))
    with pytest.raises(ValueError, match="already"):
        kind(accepted)


@pytest.mark.parametrize("kind", [rb.ROut, rb.RIn])
@pytest.mark.parametrize("wrong", ["127.0.0.1:7420", None])
def test_only_a_connection_will_do(kind, wrong):
    with pytest.raises(TypeError):
        kind(wrong)


def test_closing_a_connection_wakes_both_of_its_ends(net):
    accepted, dialled = net.pair()
    calls = [blocked(net.rin(end).receive) for end in (accepted, dialled)]
    accepted.close()
    assert isinstance(calls[0].exception(WAIT), rb.Closed)
    assert isinstance(calls[1].exception(WAIT), rb.Closed | rb.ConnectionLost)


def test_connections_outlive_their_listener(net):
    with net.listener() as listener:
        rin = net.rin(net.connect(listener.address))
        out = net.out(listener.accept(timeout=WAIT))
    out.create_buffer(BID, SIZE)
    rin.subscribe(BID, SIZE, timeout=WAIT)
    write_chunks(out, [1])
    expect_chunks(rin, [1])
