"""A stream that does not reach its end never looks like one that did."""

import threading

import pytest

import rocketbufs as rb
from tests.support.children import pause, say
from tests.support.links import BID, CHUNK, SIZE, Link, expect_chunks, take, write_chunks
from tests.support.waiting import WAIT, background, until

pytestmark = pytest.mark.every_transport

CUT_OFF = rf"buffer {BID} from .* was cut off before its end"


def sends_three(address):
    out = rb.ROut(rb.Connection(address, timeout=WAIT))
    out.create_buffer(BID, SIZE)
    pause()
    write_chunks(out, range(3))
    out.flush()
    say("sent")
    pause()
    raise RuntimeError("a bug")


@pytest.fixture
def source(net, spawn):
    """A process that sends three chunks when it is resumed, and the RIn that gets them."""
    listener = net.listener()
    child = spawn(sends_three, listener.address)
    rin = net.rin(listener.accept(timeout=WAIT))
    rin.subscribe(BID, SIZE, timeout=WAIT)
    return child, rin


def fail_within(context):
    with pytest.raises(KeyError), context:
        raise KeyError


def send_and_die(child):
    child.resume()
    child.hear()
    child.kill()


def expect_cut_off(rin, numbers, match=CUT_OFF):
    expect_chunks(rin, numbers)
    with pytest.raises(rb.ConnectionLost, match=match):
        background(next, rin).result(WAIT)


@pytest.mark.parametrize("hops", [1, 3])
def test_the_death_of_a_source_reaches_the_sink_after_its_segments(net, source, hops):
    child, end = source
    for _ in range(hops):
        end = net.splice(end).rin
    send_and_die(child)
    expect_cut_off(end, range(3))


def test_it_passes_a_relay_with_a_callback_and_is_logged_at_a_sink_with_one(net, source, caplog):
    child, rin = source
    rin.set_data_arrived_cb(lambda bid, segment: None)
    sizes = []
    net.splice(rin).rin.set_data_arrived_cb(lambda bid, segment: sizes.append(len(segment)))
    send_and_die(child)
    until(lambda: "was cut off" in caplog.text)
    assert sizes == [CHUNK] * 3


def test_a_sink_that_polls_is_told_once_it_has_consumed_all(net, source):
    def consume():
        end.data_consumed(BID, len(end.get_buf_ref(BID)))

    child, rin = source
    end = net.splice(rin).rin
    send_and_die(child)
    with pytest.raises(rb.ConnectionLost, match=CUT_OFF):
        until(consume)


def test_the_other_buffers_of_the_sink_go_on(net, source):
    child, rin = source
    relay = net.splice(rin)
    relay.out.create_buffer(8, SIZE)
    relay.rin.subscribe(8, SIZE, timeout=WAIT)
    send_and_die(child)
    expect_cut_off(relay.rin, range(3))
    write_chunks(relay.out, [9], 8)
    expect_chunks(relay.rin, [9], 8)


def test_one_dead_source_of_two_spoils_the_end_for_those_who_were_subscribed(
    net, link, source, caplog
):
    child, rin = source
    relay = net.splice(rin)
    relay.out.splice(link.rin, BID)
    send_and_die(child)
    until(lambda: "a splice into buffer 7 has ended" in caplog.text)
    late = net.reader(relay.out)
    write_chunks(link.out, [3])
    link.out.close_buffer(BID)
    expect_cut_off(relay.rin, range(4))
    expect_chunks(late, [3])
    assert take(late) == (BID, b"")


def test_a_segment_too_large_for_a_relay_cuts_its_sinks_off(net):
    link = net.link(2 * SIZE, SIZE)
    end = net.splice(link.rin).rin
    link.out.write(BID, bytes(SIZE + 1))
    expect_cut_off(end, [])


@pytest.mark.parametrize("closed", ["rin", "connection", "rout"])
def test_a_relay_that_closes_before_its_source_cuts_its_sinks_off(net, closed):
    accepted, dialled = net.pair()
    link = Link(net.out(accepted), net.rin(dialled))
    link.out.create_buffer(BID, SIZE)
    link.rin.subscribe(BID, SIZE, timeout=WAIT)
    relay = net.splice(link.rin)
    end = net.splice(relay.rin).rin
    write_chunks(link.out, [0])
    expect_chunks(end, [0])
    {"rin": link.rin, "connection": dialled, "rout": relay.out}[closed].close()
    expect_cut_off(end, [])


def test_a_relay_that_closes_with_segments_its_callback_has_not_seen_cuts_its_sinks_off(net, link):
    release = threading.Event()
    link.rin.set_data_arrived_cb(lambda bid, segment: release.wait(WAIT))
    end = net.splice(link.rin).rin
    write_chunks(link.out, range(2))
    link.out.close(timeout=WAIT)
    closing = background(link.rin.close)
    expect_cut_off(end, [])
    release.set()
    closing.result(WAIT)


@pytest.mark.parametrize("call", ["close_buffer", "unsubscribe"])
def test_a_relay_may_end_a_buffer_on_purpose(net, link, call):
    relay = net.splice(link.rin)
    getattr(relay.out if call == "close_buffer" else link.rin, call)(BID)
    assert take(relay.rin) == (BID, b"")


@pytest.mark.parametrize("spliced", [False, True])
def test_an_exception_that_leaves_with_is_no_clean_end(net, link, spliced):
    end = net.splice(link.rin).rin if spliced else link.rin
    write_chunks(link.out, range(3))
    fail_within(link.out)
    expect_cut_off(end, range(3), CUT_OFF if spliced else "an exception ended")


def test_an_exception_that_ends_the_program_is_no_clean_end(source):
    child, rin = source
    child.resume()
    child.hear()
    child.resume()
    expect_cut_off(rin, range(3), "an exception ended")


def test_a_buffer_that_was_closed_before_the_exception_is_whole(net, link):
    end = net.splice(link.rin).rin
    link.out.close_buffer(BID)
    fail_within(link.out)
    assert take(end) == (BID, b"")


def test_an_exception_that_closes_the_connection_of_an_open_rout_is_no_clean_end(net):
    accepted, dialled = net.pair()
    out, rin = net.out(accepted), net.rin(dialled)
    out.create_buffer(BID, SIZE)
    rin.subscribe(BID, SIZE, timeout=WAIT)
    write_chunks(out, range(3))
    out.flush(WAIT)
    fail_within(accepted)
    expect_cut_off(rin, range(3), "an exception ended")


def test_a_sender_hears_what_a_reader_that_failed_did_not_get(link, caplog):
    link.fill()
    fail_within(link.rin)
    until(lambda: "an exception ended" in caplog.text)
    assert f"{SIZE} bytes were not sent" in caplog.text


def test_a_reader_that_fails_leaves_the_rout_on_its_connection_alone(net):
    accepted, dialled = net.pair()
    link = Link(net.out(accepted), net.rin(dialled))
    link.out.create_buffer(BID, SIZE)
    link.rin.subscribe(BID, SIZE, timeout=WAIT)
    fail_within(net.rin(accepted))
    write_chunks(link.out, [0])
    expect_chunks(link.rin, [0])
