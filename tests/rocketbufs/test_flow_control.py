"""Credit, with flow control on and off."""

import pytest

import rocketbufs as rb
from tests.support.links import BID, CHUNK, SIZE, chunk, expect_chunks, take, write_chunks
from tests.support.waiting import BRIEF, WAIT, Calls, background, blocked, still_waits

pytestmark = pytest.mark.every_transport


def test_a_full_buffer_holds_the_sender_until_data_is_consumed(link):
    numbers = link.fill()
    with pytest.raises(rb.BufferFull):
        link.out.get_output_segment(BID, 1, blocking=False)
    claiming = blocked(link.out.get_output_segment, BID, 1)
    expect_chunks(link.rin, numbers[:1])
    assert len(claiming.result(WAIT)) == 1


def test_receiving_without_consuming_returns_no_credit(link):
    link.fill()
    for _ in range(SIZE // CHUNK):
        link.rin.receive(timeout=WAIT)
    with pytest.raises(TimeoutError):
        link.out.get_output_segment(BID, 1, timeout=BRIEF)


@pytest.mark.parametrize("timeout", [0, BRIEF])
def test_a_write_that_times_out_sent_nothing(link, timeout):
    numbers = link.fill()
    with pytest.raises(TimeoutError):
        link.out.write(BID, b"never", timeout=timeout)
    expect_chunks(link.rin, numbers)
    link.out.write(BID, b"next", timeout=WAIT)
    assert take(link.rin) == (BID, b"next")


@pytest.mark.parametrize("size", [1, 100, 4095, 4096, 4097])
def test_a_buffer_holds_exactly_the_size_asked(net, size):
    link = net.link(size, size)
    for number in range(2):
        link.out.write(BID, chunk(number, size), timeout=WAIT)
    with pytest.raises(TimeoutError):
        link.out.write(BID, b"x", timeout=BRIEF)
    assert [take(link.rin)[1] for _ in range(2)] == [chunk(0, size), chunk(1, size)]


def test_receive_says_when_unconsumed_bytes_leave_no_room_for_the_next_segment(link):
    link.out.write(BID, bytes(SIZE - 10))
    link.out.write(BID, b"eleven long", timeout=WAIT)
    link.rin.receive(timeout=WAIT)
    with pytest.raises(rb.BufferFull, match="data_consumed"):
        link.rin.receive(timeout=WAIT)
    link.rin.data_consumed(BID, 1)
    assert bytes(link.rin.receive(timeout=WAIT)[1]) == b"eleven long"


def test_a_stalled_buffer_holds_up_no_other_on_its_connection(link):
    link.out.create_buffer(8, SIZE)
    link.rin.subscribe(8, SIZE, timeout=WAIT)
    link.fill()
    arrived = Calls()

    def consume_only_the_other(bid, segment):
        if bid == 8:
            arrived(bytes(segment))
            link.rin.data_consumed(8, CHUNK)

    link.rin.set_data_arrived_cb(consume_only_the_other)
    write_chunks(link.out, range(100), 8)
    assert arrived.take(100) == list(map(chunk, range(100)))


def test_the_slowest_subscriber_sets_the_pace(net, link):
    slow = net.reader(link.out)
    numbers = link.fill()
    expect_chunks(link.rin, numbers)
    writing = blocked(write_chunks, link.out, [99])
    expect_chunks(slow, [*numbers, 99])
    writing.result(WAIT)
    expect_chunks(link.rin, [99])


def test_flush_returns_once_every_subscriber_has_the_bytes(net, link):
    slow = net.reader(link.out)
    numbers = link.fill()
    with pytest.raises(TimeoutError):
        link.out.flush(timeout=BRIEF)
    flushing = blocked(link.out.flush)
    expect_chunks(link.rin, numbers)
    assert still_waits(flushing)
    half = len(numbers) // 2
    expect_chunks(slow, numbers[:half])
    flushing.result(WAIT)
    assert bytes(slow.get_buf_ref(BID)) == b"".join(map(chunk, numbers[half:]))


def write_one_by_one(out, numbers):
    for number in numbers:
        write_chunks(out, [number])
        out.flush(timeout=WAIT)


@pytest.mark.parametrize("switched_off_in", ["call", "config"])
def test_without_flow_control_the_receiver_keeps_the_newest_bytes(
    net, make_config, switched_off_in
):
    if switched_off_in == "call":
        link = net.link(flow_control=False)
    else:
        link = net.link(config=make_config(flow_control=False))
    write_one_by_one(link.out, range(100))
    newest = range(100 - SIZE // CHUNK, 100)
    assert bytes(link.rin.get_buf_ref(BID)) == b"".join(map(chunk, newest))
    expect_chunks(link.rin, newest)


def test_a_buffer_may_ask_for_flow_control_against_the_config(net, make_config):
    link = net.link(flow_control=True, config=make_config(flow_control=False))
    numbers = link.fill()
    with pytest.raises(TimeoutError):
        link.out.write(BID, b"x", timeout=BRIEF)
    expect_chunks(link.rin, numbers)


def test_without_flow_control_a_burst_never_waits_and_its_end_is_kept(net):
    link = net.link(flow_control=False)
    write_chunks(link.out, range(2000))
    link.out.flush(timeout=WAIT)
    kept = bytes(link.rin.get_buf_ref(BID))
    assert len(kept) == SIZE
    assert kept[-CHUNK:] == chunk(1999)


def test_intact_turns_false_once_a_segment_is_evicted(net):
    link = net.link(flow_control=False)
    write_one_by_one(link.out, range(SIZE // CHUNK))
    _, segment = link.rin.receive(timeout=WAIT)
    assert (bytes(segment), segment.intact) == (chunk(0), True)
    write_one_by_one(link.out, [99])
    assert not segment.intact


def test_consuming_a_segment_that_was_evicted_meanwhile_is_no_error(net):
    link = net.link(flow_control=False)
    write_one_by_one(link.out, [0])
    _, segment = link.rin.receive(timeout=WAIT)
    write_one_by_one(link.out, range(1, 50))
    link.rin.data_consumed(BID, len(segment))
    expect_chunks(link.rin, range(50 - SIZE // CHUNK, 50))


@pytest.mark.races_by_design
def test_without_flow_control_intact_segments_are_whole_and_in_order(net):
    link = net.link(flow_control=False)

    def write():
        for number in range(1, 20_000):
            link.out.write(BID, number.to_bytes(4, "big") * 250, timeout=WAIT)
        link.out.close()

    writing = background(write)
    last = 0
    for _, segment in link.rin:
        data = bytes(segment)
        if segment.intact:
            assert data == data[:4] * 250
            assert int.from_bytes(data[:4], "big") > last
            last = int.from_bytes(data[:4], "big")
    writing.result(WAIT)
    assert last == 19_999
