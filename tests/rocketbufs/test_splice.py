import threading

import pytest

import rocketbufs as rb
from tests.support.children import hold_the_gil, pause, say
from tests.support.links import BID, CHUNK, SIZE, chunk, expect_chunks, take, write_chunks
from tests.support.waiting import BRIEF, WAIT, Calls, background, blocked, until

pytestmark = pytest.mark.every_transport


def test_a_splice_keeps_segment_boundaries(net, link):
    end = net.splice(link.rin).rin
    parts = [chunk(size, size) for size in (1, 1, 900, SIZE, 2, SIZE - 1, 5)] * 5
    writing = background(lambda: [link.out.write(BID, part) for part in parts])
    assert [take(end) for _ in parts] == [(BID, part) for part in parts]
    writing.result(WAIT)


@pytest.mark.parametrize("hops", [1, 4])
def test_back_pressure_passes_up_a_chain_of_splices(net, link, hops):
    end = link.rin
    for _ in range(hops):
        end = net.splice(end).rin
    # A splice copies nothing, so each hop adds the room of its input buffer and no more.
    room = (hops + 2) * SIZE // CHUNK
    write_chunks(link.out, range(room))
    with pytest.raises(TimeoutError):
        link.out.write(BID, b"x", timeout=BRIEF)
    writing = background(write_chunks, link.out, range(room, 500))
    expect_chunks(end, range(500))
    writing.result(WAIT)


def test_a_splice_feeds_many_at_the_pace_of_the_slowest(net, link):
    relay = net.splice(link.rin)
    slow = net.reader(relay.out)
    writing = blocked(write_chunks, link.out, range(200))
    reading = blocked(expect_chunks, relay.rin, range(200))
    expect_chunks(slow, range(200))
    reading.result(WAIT)
    writing.result(WAIT)


def test_a_splice_forwards_what_arrived_before_it(net, link):
    write_chunks(link.out, range(3))
    link.out.flush(timeout=WAIT)
    expect_chunks(net.splice(link.rin).rin, range(3))


def test_a_splice_without_subscribers_consumes_all(net, link):
    net.out().splice(link.rin, BID)
    write_chunks(link.out, range(200))
    link.out.flush(timeout=WAIT)
    until(lambda: len(link.rin.get_buf_ref(BID)) == 0)


def test_a_stalled_reader_that_leaves_frees_the_chain(net, link):
    end = net.splice(link.rin).rin
    writing = blocked(write_chunks, link.out, range(200))
    end.close()
    writing.result(WAIT)


def test_the_end_of_a_buffer_passes_down_the_chain(net, link):
    end = net.splice(net.splice(link.rin).rin).rin
    numbers = link.fill()
    link.out.close_buffer(BID)
    expect_chunks(end, numbers)
    assert take(end) == (BID, b"")


def test_several_inputs_feed_one_bid_which_closes_with_the_last(net, link):
    second = net.link()
    relay = net.splice(link.rin)
    relay.out.splice(second.rin, BID)
    sources = {link.out: range(100), second.out: range(100, 200)}
    writers = [background(write_chunks, out, numbers) for out, numbers in sources.items()]
    number_of = {chunk(number): number for number in range(200)}
    arrived = [number_of[take(relay.rin)[1]] for _ in range(200)]
    for numbers, writer in zip(sources.values(), writers, strict=True):
        writer.result(WAIT)
        assert [number for number in arrived if number in numbers] == list(numbers)
    link.out.close_buffer(BID)
    with pytest.raises(TimeoutError):
        relay.rin.receive(timeout=BRIEF)
    write_chunks(second.out, [200])
    second.out.close_buffer(BID)
    expect_chunks(relay.rin, [200])
    assert take(relay.rin) == (BID, b"")


def test_queued_segments_outlive_the_connection_that_brought_them(net, link):
    end = net.splice(link.rin).rin
    numbers = link.fill()
    link.out.close(timeout=WAIT)
    link.rin.close()
    expect_chunks(end, numbers)
    assert take(end) == (BID, b"")


def test_the_arrival_callback_runs_before_a_segment_is_forwarded(net, link):
    seen, release = Calls(), threading.Event()

    def inspect(bid, segment):
        seen(bid, bytes(segment))
        release.wait(WAIT)

    link.rin.set_data_arrived_cb(inspect)
    end = net.splice(link.rin).rin
    writing = background(write_chunks, link.out, range(100))
    assert seen.next() == (BID, chunk(0))
    with pytest.raises(TimeoutError):
        end.receive(timeout=BRIEF)
    release.set()
    expect_chunks(end, range(100))
    assert seen.take(99) == [(BID, chunk(number)) for number in range(1, 100)]
    writing.result(WAIT)


def test_other_buffers_of_a_spliced_rin_are_received_as_usual(net, link):
    end = net.splice(link.rin).rin
    link.out.create_buffer(8, SIZE)
    link.rin.subscribe(8, SIZE, timeout=WAIT)
    link.out.write(BID, b"forwarded")
    link.out.write(8, b"kept")
    assert (take(end), take(link.rin)) == ((BID, b"forwarded"), (8, b"kept"))


def test_a_spliced_buffer_cannot_be_consumed_by_hand(net, link):
    end = net.splice(link.rin).rin
    numbers = link.fill()
    link.out.flush(timeout=WAIT)
    with pytest.raises(ValueError, match="splice"):
        link.rin.data_consumed(BID, CHUNK)
    expect_chunks(end, numbers)


def test_a_splice_needs_no_python(net, spawn, listen):
    def relay(source, listen):
        listener = rb.Listener(listen)
        say(listener.address)
        rin = rb.RIn(rb.Connection(source))
        rin.subscribe(BID, SIZE)
        out = rb.ROut(listener.accept())
        out.splice(rin, BID)
        pause()
        hold_the_gil()

    listener = net.listener()
    child = spawn(relay, listener.address, listen)
    end = net.rin(net.connect(child.hear()))
    out = net.out(listener.accept(timeout=WAIT))
    out.create_buffer(BID, SIZE)
    end.subscribe(BID, SIZE, timeout=WAIT)
    child.resume()
    child.hear()
    writing = background(write_chunks, out, range(200))
    expect_chunks(end, range(200))
    writing.result(WAIT)
