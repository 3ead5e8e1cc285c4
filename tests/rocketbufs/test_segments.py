"""Claiming, delivering, receiving and consuming."""

import array
import socket

import numpy as np
import pyarrow as pa
import pytest

import rocketbufs as rb
from tests.support.links import BID, CHUNK, SIZE, chunk, expect_chunks, take, write_chunks
from tests.support.waiting import BRIEF, WAIT, blocked, until

pytestmark = pytest.mark.every_transport


def test_a_delivered_segment_arrives(link):
    segment = link.out.get_output_segment(BID, 5)
    assert isinstance(segment, rb.Segment)
    segment[:] = b"hello"
    link.out.deliver(segment)
    bid, arrived = link.rin.receive(timeout=WAIT)
    assert isinstance(arrived, rb.Segment)
    assert (bid, len(arrived), bytes(arrived), arrived.intact) == (BID, 5, b"hello", True)


def test_each_delivery_is_one_arrival(link):
    parts = [chunk(size, size) for size in (1, 2, 1, 700, 3, 4096, 1)]
    for part in parts:
        link.out.write(BID, part)
    link.out.flush(timeout=WAIT)
    assert [take(link.rin)[1] for _ in parts] == parts


def test_less_than_was_claimed_may_be_delivered(link):
    segment = link.out.get_output_segment(BID, SIZE)
    segment[:3] = b"abc"
    link.out.deliver(segment, 3)
    link.out.write(BID, b"def")
    assert [take(link.rin), take(link.rin)] == [(BID, b"abc"), (BID, b"def")]


@pytest.mark.parametrize("size", [0, -1, 6])
def test_delivering_a_size_outside_the_claim_is_refused_and_loses_nothing(link, size):
    segment = link.out.get_output_segment(BID, 5)
    segment[:] = b"hello"
    with pytest.raises(ValueError, match=str(size)):
        link.out.deliver(segment, size)
    link.out.deliver(segment)
    assert take(link.rin) == (BID, b"hello")


def test_delivering_twice_is_refused_and_sends_once(link):
    segment = link.out.get_output_segment(BID, 4)
    segment[:] = b"once"
    link.out.deliver(segment)
    later = link.out.get_output_segment(BID, 4)
    later[:] = b"next"
    with pytest.raises(ValueError, match="already") as caught:
        link.out.deliver(segment)
    assert isinstance(caught.value, rb.Error)
    link.out.deliver(later)
    assert [take(link.rin), take(link.rin)] == [(BID, b"once"), (BID, b"next")]


def test_only_a_segment_claimed_from_this_rout_can_be_delivered(net, link):
    other = net.link()
    other.out.write(BID, b"received")
    for foreign in (other.rin.receive(timeout=WAIT)[1], other.out.get_output_segment(BID, 1)):
        with pytest.raises(ValueError, match="segment"):
            link.out.deliver(foreign)
    for wrong in (b"bytes", None):
        with pytest.raises(TypeError):
            link.out.deliver(wrong)


def test_a_buffer_has_one_claim_at_a_time_and_dropping_the_segment_gives_it_up(link):
    segment = link.out.get_output_segment(BID, SIZE)
    segment[:4] = b"lost"
    with pytest.raises(rb.Error):
        link.out.get_output_segment(BID, 1, blocking=False)
    del segment
    assert len(link.out.get_output_segment(BID, SIZE, blocking=False)) == SIZE
    link.out.write(BID, b"kept")
    assert take(link.rin) == (BID, b"kept")


def test_segments_are_contiguous_across_the_end_of_the_ring(link):
    size = SIZE // 2 + 13
    for number in range(20):
        link.out.write(BID, chunk(number, size), timeout=WAIT)
        _, segment = link.rin.receive(timeout=WAIT)
        assert memoryview(segment).contiguous
        assert bytes(segment) == chunk(number, size)
        link.rin.data_consumed(BID, size)


def test_a_segment_is_indexed_and_sliced_like_bytes(link):
    segment = link.out.get_output_segment(BID, 6)
    segment[:] = b"abcdef"
    segment[1:3] = b"XY"
    segment[-1] = ord("Z")
    with pytest.raises(ValueError, match=r"structure|size|length"):
        segment[:] = b"seven!!"
    link.out.deliver(segment)
    _, arrived = link.rin.receive(timeout=WAIT)
    assert (bytes(arrived[1:4]), bytes(arrived[-2:]), arrived[0]) == (b"XYd", b"eZ", ord("a"))
    with pytest.raises(IndexError):
        arrived[6]


def test_numpy_works_in_place_at_both_ends(link):
    segment = link.out.get_output_segment(BID, 800)
    np.frombuffer(segment, np.int64)[:] = np.arange(100)
    link.out.deliver(segment)
    values = np.frombuffer(link.rin.receive(timeout=WAIT)[1], np.int64)
    assert values.tolist() == list(range(100))
    assert np.shares_memory(values, np.frombuffer(link.rin.get_buf_ref(BID), np.int64))


def test_a_socket_reads_straight_into_a_segment(link):
    left, right = socket.socketpair()
    with left, right:
        left.sendall(b"from a socket")
        segment = link.out.get_output_segment(BID, 100)
        link.out.deliver(segment, right.recv_into(segment))
    assert take(link.rin) == (BID, b"from a socket")


@pytest.mark.parametrize(
    "payload",
    [
        bytearray(b"abcd"),
        memoryview(b"..abcd")[2:],
        array.array("i", [1, 2, 3]),
        np.arange(12.0).reshape(3, 4),
        pa.py_buffer(b"abcd"),
    ],
    ids=lambda payload: type(payload).__name__,
)
def test_write_takes_any_contiguous_bytes(link, payload):
    link.out.write(BID, payload)
    assert take(link.rin) == (BID, memoryview(payload).tobytes())


@pytest.mark.parametrize("payload", ["text", 5, None, [1], np.arange(8)[::2], b""], ids=repr)
def test_write_refuses_what_is_not_a_run_of_bytes(link, payload):
    with pytest.raises((TypeError, ValueError, BufferError)):
        link.out.write(BID, payload)
    link.out.write(BID, b"next")
    assert take(link.rin) == (BID, b"next")


@pytest.mark.parametrize("size", [0, -1])
def test_a_claim_needs_a_positive_size(link, size):
    with pytest.raises(ValueError, match=str(size)):
        link.out.get_output_segment(BID, size)


@pytest.mark.parametrize("size", [SIZE + 1, 2**32 + 1])
def test_a_claim_larger_than_its_buffer_is_too_large(link, size):
    with pytest.raises(rb.MessageTooLarge, match=str(SIZE)):
        link.out.get_output_segment(BID, size)


def test_a_write_may_fill_the_buffer_but_not_exceed_it(link):
    with pytest.raises(rb.MessageTooLarge):
        link.out.write(BID, bytes(SIZE + 1))
    link.out.write(BID, chunk(1, SIZE))
    assert take(link.rin) == (BID, chunk(1, SIZE))


def test_get_buf_ref_covers_what_arrived_and_is_not_consumed(link):
    assert len(link.rin.get_buf_ref(BID)) == 0
    for part in (b"abc", b"defg"):
        link.out.write(BID, part)
    link.out.flush(timeout=WAIT)
    assert bytes(link.rin.get_buf_ref(BID)) == b"abcdefg"
    link.rin.data_consumed(BID, 2)
    assert bytes(link.rin.get_buf_ref(BID)) == b"cdefg"


def test_a_stream_can_be_read_with_get_buf_ref_alone(link):
    numbers = range(10 * SIZE // CHUNK)
    writing = blocked(write_chunks, link.out, numbers)
    stream = b""
    while len(stream) < 10 * SIZE:
        part = bytes(until(lambda: link.rin.get_buf_ref(BID)))[:5000]
        link.rin.data_consumed(BID, len(part))
        stream += part
    writing.result(WAIT)
    assert stream == b"".join(map(chunk, numbers))


@pytest.mark.parametrize("size", [6, 2**32 + 1, -1])
def test_consuming_more_than_arrived_is_refused_and_frees_nothing(link, size):
    link.out.write(BID, b"hello")
    link.rin.receive(timeout=WAIT)
    with pytest.raises(ValueError, match=str(size)) as caught:
        link.rin.data_consumed(BID, size)
    assert isinstance(caught.value, rb.Error)
    assert bytes(link.rin.get_buf_ref(BID)) == b"hello"


@pytest.mark.parametrize("timeout", [0, BRIEF])
def test_a_receive_that_times_out_leaves_the_rin_usable(link, timeout):
    with pytest.raises(TimeoutError):
        link.rin.receive(timeout=timeout)
    write_chunks(link.out, [1])
    expect_chunks(link.rin, [1])


def test_a_segment_leaves_without_a_flush_and_wakes_a_waiting_receive(link):
    receiving = blocked(link.rin.receive)
    link.out.write(BID, b"wake")
    assert bytes(receiving.result(WAIT)[1]) == b"wake"


def test_views_stay_readable_after_everything_is_closed(link):
    link.out.write(BID, b"received")
    received = memoryview(link.rin.receive(timeout=WAIT)[1])
    claimed = memoryview(link.out.get_output_segment(BID, 7))
    link.out.close()
    link.rin.close()
    link.out = link.rin = None
    claimed[:] = b"claimed"
    assert (bytes(received), bytes(claimed)) == (b"received", b"claimed")
