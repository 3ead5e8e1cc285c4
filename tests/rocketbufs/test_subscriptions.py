"""Buffers, and who subscribes to them."""

import pytest

import rocketbufs as rb
from tests.support.links import BID, CHUNK, SIZE, chunk, expect_chunks, take, write_chunks
from tests.support.waiting import BRIEF, WAIT, blocked, still_waits

pytestmark = pytest.mark.every_transport


def test_a_buffer_may_be_created_after_it_was_subscribed_to(link):
    link.rin.subscribe(8, SIZE, timeout=WAIT)
    link.out.create_buffer(8, SIZE)
    link.out.write(8, b"first")
    assert take(link.rin) == (8, b"first")


def test_subscribe_waits_until_an_rout_holds_the_connection(net):
    accepted, dialled = net.pair()
    rin = net.rin(dialled)
    with pytest.raises(TimeoutError):
        rin.subscribe(BID, SIZE, timeout=BRIEF)
    subscribing = blocked(rin.subscribe, BID, SIZE)
    out = net.out(accepted)
    subscribing.result(WAIT)
    out.create_buffer(BID, SIZE)
    write_chunks(out, range(2))
    expect_chunks(rin, range(2))


def test_the_first_segment_after_subscribing_arrives_and_no_earlier_one(link):
    link.out.create_buffer(8, SIZE)
    for number in range(100):
        link.out.write(8, b"too early")
        link.rin.subscribe(8, SIZE, timeout=WAIT)
        write_chunks(link.out, [number], 8)
        expect_chunks(link.rin, [number], 8)
        link.rin.unsubscribe(8)


def test_a_buffer_without_subscribers_never_fills(net):
    out = net.out()
    out.create_buffer(BID, SIZE)
    write_chunks(out, range(100))
    out.flush(timeout=WAIT)
    rin = net.reader(out)
    write_chunks(out, [100])
    expect_chunks(rin, [100])


def test_wait_for_subscribers_counts_them(net, link):
    link.out.wait_for_subscribers(BID, timeout=0)
    with pytest.raises(TimeoutError):
        link.out.wait_for_subscribers(BID, 2, timeout=BRIEF)
    waiting = blocked(link.out.wait_for_subscribers, BID, 3)
    net.reader(link.out)
    assert still_waits(waiting)
    net.reader(link.out)
    waiting.result(WAIT)


def test_one_rout_feeds_many(net):
    pairs = [net.pair() for _ in range(4)]
    out = net.out(*(accepted for accepted, _ in pairs))
    out.create_buffer(BID, SIZE)
    readers = [net.rin(dialled) for _, dialled in pairs]
    for rin in readers:
        rin.subscribe(BID, SIZE, timeout=WAIT)
    for number in range(50):
        write_chunks(out, [number])
        for rin in readers:
            expect_chunks(rin, [number])


@pytest.mark.parametrize("leave", [rb.RIn.close, lambda rin: rin.unsubscribe(BID)])
def test_a_stalled_subscriber_that_leaves_frees_the_others(net, link, leave):
    stalled = net.reader(link.out)
    numbers = range(4 * SIZE // CHUNK)
    writing = blocked(write_chunks, link.out, numbers)
    reading = blocked(expect_chunks, link.rin, numbers)
    leave(stalled)
    writing.result(WAIT)
    reading.result(WAIT)


def test_buffers_lists_the_subscriptions(link):
    link.rin.subscribe(8, SIZE, timeout=WAIT)
    assert sorted(link.rin.buffers()) == [BID, 8]
    link.rin.unsubscribe(BID)
    assert list(link.rin.buffers()) == [8]


def test_nothing_arrives_after_unsubscribe(link):
    link.out.create_buffer(8, SIZE)
    link.rin.subscribe(8, SIZE, timeout=WAIT)
    link.rin.unsubscribe(BID)
    write_chunks(link.out, range(100))
    link.out.write(8, b"other")
    assert take(link.rin) == (8, b"other")


def test_many_buffers_share_a_connection_and_each_keeps_its_order(link):
    bids = [0, 2**31, 2**32 - 1, *range(100, 140)]
    for bid in bids:
        link.out.create_buffer(bid, SIZE)
        link.rin.subscribe(bid, SIZE, timeout=WAIT)
    for number in range(5):
        for bid in bids:
            write_chunks(link.out, [bid + number], bid)
    arrived = {bid: [] for bid in bids}
    for _ in range(5 * len(bids)):
        bid, data = take(link.rin)
        arrived[bid].append(data)
    assert arrived == {bid: [chunk(bid + number) for number in range(5)] for bid in bids}


@pytest.mark.parametrize("bid", [-1, 2**32])
def test_a_bid_has_32_bits(link, bid):
    for call in (link.out.create_buffer, link.rin.subscribe):
        with pytest.raises(ValueError, match=str(bid)):
            call(bid, SIZE)


@pytest.mark.parametrize("size", [0, -1, 2**62])
def test_an_impossible_buffer_size_is_refused(link, size):
    for call in (link.out.create_buffer, link.rin.subscribe):
        with pytest.raises(ValueError, match=str(size)):
            call(8, size)


def test_creating_or_subscribing_twice_is_refused_and_harms_nothing(link):
    for call in (link.out.create_buffer, link.rin.subscribe):
        with pytest.raises(ValueError, match="already"):
            call(BID, SIZE)
    write_chunks(link.out, range(2))
    expect_chunks(link.rin, range(2))


@pytest.mark.parametrize(
    "call",
    [
        lambda link: link.out.write(99, b"x"),
        lambda link: link.out.get_output_segment(99, 1),
        lambda link: link.out.close_buffer(99),
        lambda link: link.out.splice(link.rin, 99),
        lambda link: link.rin.get_buf_ref(99),
        lambda link: link.rin.data_consumed(99, 1),
    ],
    ids=["write", "get_output_segment", "close_buffer", "splice", "get_buf_ref", "data_consumed"],
)
def test_an_unknown_bid_is_named_in_the_error(link, call):
    with pytest.raises(rb.Error, match="99"):
        call(link)


def test_sizes_default_to_the_buffer_size_of_the_config(net, make_config):
    link = net.link(None, None, config=make_config(buffer_size="8KiB"))
    with pytest.raises(rb.MessageTooLarge):
        link.out.write(BID, bytes(8193))
    write_chunks(link.out, range(16))
    with pytest.raises(TimeoutError):
        link.out.write(BID, b"x", timeout=BRIEF)


def test_closing_a_buffer_delivers_what_is_queued_and_then_one_empty_segment(link):
    numbers = link.fill()
    link.out.close_buffer(BID)
    with pytest.raises(rb.Error):
        link.out.write(BID, b"late")
    expect_chunks(link.rin, numbers)
    assert take(link.rin) == (BID, b"")
    with pytest.raises(TimeoutError):
        link.rin.receive(timeout=BRIEF)


def test_bytes_of_a_closed_buffer_can_still_be_consumed(link):
    link.out.write(BID, b"last")
    link.out.close_buffer(BID)
    segments = [link.rin.receive(timeout=WAIT)[1] for _ in range(2)]
    assert list(map(bytes, segments)) == [b"last", b""]
    assert bytes(link.rin.get_buf_ref(BID)) == b"last"
    for segment in segments:
        link.rin.data_consumed(BID, len(segment))
    with pytest.raises(rb.Error, match="has ended"):
        link.rin.get_buf_ref(BID)


def test_closing_a_buffer_wakes_a_writer_that_waits_for_room_in_it(link):
    link.fill()
    writing = blocked(link.out.write, BID, b"x")
    link.out.close_buffer(BID)
    assert isinstance(writing.exception(WAIT), rb.Error)


def test_a_bid_can_be_used_again_after_its_buffer_was_closed(link):
    link.out.close_buffer(BID)
    assert take(link.rin) == (BID, b"")
    link.out.create_buffer(BID, SIZE)
    link.rin.subscribe(BID, SIZE, timeout=WAIT)
    write_chunks(link.out, [1])
    expect_chunks(link.rin, [1])


def test_a_segment_too_large_for_one_subscriber_ends_that_subscription_alone(net, link):
    small = net.reader(link.out, CHUNK)
    link.out.create_buffer(8, SIZE)
    small.subscribe(8, SIZE, timeout=WAIT)
    parts = [chunk(0), chunk(1, CHUNK + 1), chunk(2)]
    for part in parts:
        link.out.write(BID, part)
    assert [take(link.rin)[1] for _ in parts] == parts
    expect_chunks(small, [0])
    with pytest.raises(rb.MessageTooLarge, match=str(CHUNK + 1)):
        small.receive(timeout=WAIT)
    link.out.write(8, b"unharmed")
    assert take(small) == (8, b"unharmed")
    link.out.flush(timeout=WAIT)
