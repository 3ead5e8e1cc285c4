"""Streams that pass the limits of a ring, of a queue of receives, and of one RDMA write."""

import itertools

import pytest

import rocketbufs as rb
from tests.support.children import say
from tests.support.links import BID, CHUNK, SIZE, Net, chunk, expect_chunks, take, write_chunks
from tests.support.owner import Owner
from tests.support.resources import LEAK_WAIT, leaks
from tests.support.waiting import BRIEF, WAIT, Calls, background, blocked

pytestmark = pytest.mark.every_transport

POSTED_RECEIVES = 256
# The most that Soft-RoCE moves in one message.
LARGEST_WRITE = 8 << 20


@pytest.mark.parametrize("size", [333, 4093, 12_287], ids=["inline", "a page", "nearly a ring"])
def test_segments_stay_whole_across_the_ends_of_both_rings(net, size):
    link = net.link(16_384, 12_288)
    parts = [chunk(number, size) for number in range(200)]
    writing = background(lambda: [link.out.write(BID, part, timeout=WAIT) for part in parts])
    assert [take(link.rin)[1] for _ in parts] == parts
    writing.result(WAIT)


def frozen_reader(net, spawn, size):
    """An ROut whose reader stands still, and will then tell what it has got."""

    def read(address, size):
        with rb.RIn(rb.Connection(address, timeout=WAIT)) as rin:
            rin.subscribe(BID, size)
            say(list(iter(lambda: take(rin)[1], b"")))

    listener = net.listener()
    child = spawn(read, listener.address, size)
    out = net.out(listener.accept(timeout=WAIT))
    out.create_buffer(BID, size)
    out.wait_for_subscribers(BID, timeout=WAIT)
    child.freeze()
    return out, child


def test_a_receiver_that_stands_still_holds_the_sender_and_loses_nothing(net, spawn):
    out, child = frozen_reader(net, spawn, SIZE)
    writing = blocked(write_chunks, out, range(100))
    child.thaw()
    writing.result(WAIT)
    out.close_buffer(BID)
    assert child.hear() == [chunk(number) for number in range(100)]


def test_more_segments_than_posted_receives_wait_for_a_receiver_that_stands_still(net, spawn):
    out, child = frozen_reader(net, spawn, 1 << 20)
    parts = [b"%d" % number for number in range(10 * POSTED_RECEIVES)]
    for part in parts:
        out.write(BID, part, timeout=WAIT)
    with pytest.raises(TimeoutError):
        out.flush(timeout=BRIEF)
    child.thaw()
    out.close_buffer(BID)
    assert child.hear() == parts


def test_floods_of_segments_and_control_messages_pass_both_ways_at_once(net):
    parts = [b"%d" % number for number in range(4 * POSTED_RECEIVES)]
    ends = [(net.out(end), net.rin(end), Calls()) for end in net.pair()]
    for out, rin, calls in ends:
        out.create_buffer(BID, SIZE)
        rin.subscribe(BID, SIZE, timeout=WAIT)
        rin.set_control_msg_cb(lambda _, data, calls=calls: calls(data))

    def flood(out):
        for part in parts:
            out.write(BID, part, timeout=WAIT)
            out.send_control_msg(part * 200)

    for flooding in [background(flood, out) for out, _, _ in ends]:
        flooding.result(WAIT)
    for _, rin, calls in ends:
        assert [take(rin)[1] for _ in parts] == parts
        assert calls.take(len(parts)) == [part * 200 for part in parts]


def test_a_segment_longer_than_one_write_arrives_as_one_and_in_its_place(net):
    sizes = [5, LARGEST_WRITE + 1, 700, LARGEST_WRITE, 2 * LARGEST_WRITE + 600, 1]
    parts = [chunk(size, size) for size in sizes]
    link = net.link(max(sizes), max(sizes))
    writing = background(lambda: [link.out.write(BID, part, timeout=WAIT) for part in parts])
    assert [take(link.rin)[1] == part for part in parts] == [True] * len(parts)
    writing.result(WAIT)


def test_a_reader_killed_mid_stream_costs_the_others_nothing(net, spawn):
    def read(address):
        rin = rb.RIn(rb.Connection(address, timeout=WAIT))
        rin.subscribe(BID, 64 * CHUNK)
        for number in itertools.count():
            expect_chunks(rin, [number])
            if number == 50:
                say("streaming")

    link, listener = net.link(), net.listener()
    child = spawn(read, listener.address)
    link.out.add_conn(listener.accept(timeout=WAIT))
    link.out.wait_for_subscribers(BID, 2, timeout=WAIT)
    writing = background(write_chunks, link.out, range(1000))
    killing = background(lambda: (child.hear(), child.kill()))
    expect_chunks(link.rin, range(500))
    killing.result(WAIT)
    expect_chunks(link.rin, range(500, 1000))
    writing.result(WAIT)
    link.out.close(timeout=WAIT)


def test_what_a_reader_took_before_it_closed_is_not_reported_as_unsent(net, caplog):
    def take_and_close(rin):
        expect_chunks(rin, [1])
        rin.close()

    for _ in range(10):
        link = net.link()
        reading = background(take_and_close, link.rin)
        write_chunks(link.out, [1])
        reading.result(WAIT)
        link.out.close(timeout=WAIT)
    assert caplog.text == ""


def test_a_hundred_connects_to_one_listener_leak_nothing(spawn, listen):
    def connect_often(listen):
        def use():
            with Owner() as own:
                rin = own(rb.RIn(rb.Connection(listener.address, timeout=WAIT)))
                kept.out.add_conn(listener.accept(timeout=WAIT))
                rin.subscribe(BID, SIZE, timeout=WAIT)
                write_chunks(kept.out, [1])
                expect_chunks(rin, [1])
                expect_chunks(kept.rin, [1])

        net = Net(listen)
        listener, kept = net.listener(), net.link()
        say(leaks(use, times=100, lasting=2))

    assert spawn(connect_often, listen).hear(LEAK_WAIT) == {}
