"""Heartbeats, peer_timeout, and peers that die."""

import ctypes
import itertools
import time

import pytest

import rocketbufs as rb
from tests.support.children import pause, say
from tests.support.links import BID, CHUNK, SIZE, Link, chunk, expect_chunks, take, write_chunks
from tests.support.proxy import Proxy
from tests.support.waiting import SILENCE, WAIT, background, blocked

pytestmark = pytest.mark.every_transport

TIMED_OUT = rf"silent for {SILENCE:g} s \(peer_timeout\)"


@pytest.fixture
def impatient(make_config):
    return make_config(peer_timeout=SILENCE)


@pytest.fixture
def proxied(net, own):
    """A link whose ROut is the proxy's client."""

    def connect(config=None, **options):
        listener = net.listener(config)
        proxy = own(Proxy(listener.address, **options))
        link = Link(net.out(net.connect(proxy.address, config)), net.rin(listener.accept(WAIT)))
        link.out.create_buffer(BID, SIZE)
        link.rin.subscribe(BID, SIZE, timeout=WAIT)
        return link, proxy

    return connect


def open_sender(address, size):
    out = rb.ROut(rb.Connection(address, timeout=WAIT))
    out.create_buffer(BID, size)
    out.wait_for_subscribers(BID)
    return out


def stalled_reader(address):
    with rb.RIn(rb.Connection(address, timeout=WAIT)) as rin:
        rin.subscribe(BID, SIZE)
        pause()


def subscribe_to_child(net, listener, size=SIZE):
    rin = net.rin(listener.accept(timeout=WAIT))
    rin.subscribe(BID, size, timeout=WAIT)
    return rin


def test_idle_and_stalled_connections_outlast_peer_timeout(net, impatient):
    idle, stalled = net.link(config=impatient), net.link(config=impatient)
    numbers = stalled.fill()
    with pytest.raises(TimeoutError):
        idle.rin.receive(timeout=2.5 * SILENCE)
    write_chunks(idle.out, [1])
    expect_chunks(idle.rin, [1])
    expect_chunks(stalled.rin, numbers)


def test_a_peer_that_holds_the_gil_still_sends_heartbeats_at_our_pace(net, spawn, impatient):
    def sleep_with_the_gil(address):
        with open_sender(address, SIZE) as out:
            ctypes.PyDLL(None).usleep(int(2.5e6 * SILENCE))
            out.write(BID, b"alive")

    listener = net.listener(impatient)
    spawn(sleep_with_the_gil, listener.address)
    assert take(subscribe_to_child(net, listener)) == (BID, b"alive")


def test_a_frozen_sender_is_lost_after_peer_timeout(net, spawn, impatient):
    def send_one(address):
        with open_sender(address, SIZE) as out:
            out.write(BID, b"before")
            out.flush()
            say("flushed")
            pause()

    listener = net.listener(impatient)
    child = spawn(send_one, listener.address)
    rin = subscribe_to_child(net, listener)
    child.hear()
    child.freeze()
    assert take(rin) == (BID, b"before")
    with pytest.raises(rb.ConnectionLost, match=TIMED_OUT):
        rin.receive(timeout=WAIT)


@pytest.mark.parametrize("fate", ["freeze", "kill"])
def test_a_lost_reader_does_not_disturb_the_others(net, link, spawn, impatient, fate):
    listener = net.listener(impatient)
    child = spawn(stalled_reader, listener.address)
    link.out.add_conn(listener.accept(timeout=WAIT))
    link.out.wait_for_subscribers(BID, 2, timeout=WAIT)
    writing = blocked(write_chunks, link.out, range(100))
    getattr(child, fate)()
    expect_chunks(link.rin, range(100))
    writing.result(WAIT)
    link.out.close(timeout=WAIT)


def test_a_sender_killed_mid_stream_leaves_whole_segments_and_then_an_error(net, spawn):
    def stream(address, size):
        out = open_sender(address, 4 * size)
        for number in itertools.count():
            out.write(BID, bytes([number % 256]) * size)

    size = 1_000_003
    listener = net.listener()
    child = spawn(stream, listener.address, size)
    rin = subscribe_to_child(net, listener, 16 * size)

    def read():
        for number, (_, segment) in enumerate(rin):
            assert bytes(segment) == bytes([number % 256]) * size
            rin.data_consumed(BID, size)
            if number == 5:
                child.kill()

    assert isinstance(background(read).exception(WAIT), rb.ConnectionLost)


@pytest.mark.tcp_only
def test_both_ends_notice_a_network_that_goes_silent(proxied, impatient):
    # The silence counts from the last word heard, which comes later than this.
    started = time.monotonic()
    link, proxy = proxied(impatient)
    proxy.go_silent()
    writing = background(write_chunks, link.out, range(100))
    with pytest.raises(rb.ConnectionLost, match=TIMED_OUT):
        link.rin.receive(timeout=WAIT)
    assert time.monotonic() - started >= SILENCE
    writing.result(WAIT)


@pytest.mark.tcp_only
def test_half_a_segment_is_never_received(proxied):
    link, proxy = proxied()
    write_chunks(link.out, [0])
    link.out.flush(timeout=WAIT)
    proxy.cut_after(CHUNK // 2)
    write_chunks(link.out, [1])
    expect_chunks(link.rin, [0])
    for _ in range(2):
        with pytest.raises(rb.ConnectionLost):
            link.rin.receive(timeout=WAIT)


@pytest.mark.tcp_only
@pytest.mark.parametrize("piece", [1, 7])
def test_frames_may_arrive_cut_anywhere(proxied, piece):
    link, _ = proxied(piece=piece)
    parts = [chunk(size, size) for size in range(1, 60)]
    for part in parts:
        link.out.write(BID, part)
    link.out.close(timeout=WAIT)
    assert [bytes(segment) for _, segment in link.rin] == parts
