"""Exit, Ctrl-C, fork and leaks."""

import contextlib
import os
import signal
import sys
import threading
import time

import pytest

import rocketbufs as rb
from tests.support.children import pause, say
from tests.support.links import BID, CHUNK, SIZE, Net, chunk, expect_chunks, take, write_chunks
from tests.support.owner import Owner
from tests.support.resources import LEAK_WAIT, await_blocked, holdings, leaks
from tests.support.waiting import BRIEF, WAIT

pytestmark = pytest.mark.every_transport


@pytest.mark.parametrize("kept", [True, False], ids=["kept until exit", "dropped"])
def test_a_script_that_ends_without_flush_delivers_everything(net, spawn, kept):
    def send(address, kept):
        out = rb.ROut(rb.Connection(address, timeout=WAIT))
        out.create_buffer(BID, 200 * CHUNK)
        out.wait_for_subscribers(BID)
        write_chunks(out, range(200))
        say("written")
        return out if kept else None

    listener = net.listener()
    child = spawn(send, listener.address, kept)
    rin = net.rin(listener.accept(timeout=WAIT))
    rin.subscribe(BID, SIZE, timeout=WAIT)
    child.hear()
    time.sleep(3 * BRIEF)
    assert child.running, "it did not wait for the reader"
    expect_chunks(rin, range(200))
    with pytest.raises(rb.Closed):
        rin.receive(timeout=WAIT)
    child.ends_cleanly()


def test_exit_with_live_objects_views_callbacks_and_daemon_threads_is_clean(spawn, listen):
    def leave_a_mess(listen):
        def repeat(call, *args):
            with contextlib.suppress(rb.Error):
                while True:
                    call(*args)

        def consume(bid, segment):
            flowing.set()
            with contextlib.suppress(rb.Closed):
                end.data_consumed(bid, len(segment))

        net = Net(listen)
        idle, busy, viewed = net.link(), net.link(), net.link()
        flowing = threading.Event()
        end = net.splice(busy.rin).rin
        end.set_data_arrived_cb(consume)
        viewed.out.write(BID, b"viewed")
        views = [memoryview(viewed.rin.receive()[1]), viewed.out.get_output_segment(BID, 9)[:]]
        for call in [
            (idle.rin.receive,),
            (idle.out.wait_for_subscribers, BID, 2),
            (net.listener().accept,),
            (busy.out.write, BID, chunk(0)),
        ]:
            threading.Thread(target=repeat, args=call, daemon=True).start()
        flowing.wait()
        return idle, busy, viewed, end, views

    for child in [spawn(leave_a_mess, listen) for _ in range(4)]:
        child.ends_cleanly()


def block_in(name, listen):
    net = Net(listen)
    idle, full = net.link(), net.link()
    numbers = full.fill()
    unheld = net.pair()
    call, *args = {
        "accept": (net.listener().accept,),
        "subscribe": (rb.RIn(unheld[0]).subscribe, BID),
        "receive": (idle.rin.receive,),
        "iteration": (list, idle.rin),
        "wait_for_subscribers": (idle.out.wait_for_subscribers, BID, 2),
        "get_output_segment": (full.out.get_output_segment, BID, 1),
        "write": (full.out.write, BID, b"never"),
        "flush": (full.out.flush,),
        "close": (full.out.close,),
    }[name]
    try:
        say(name)
        call(*args)
    except KeyboardInterrupt:
        say("interrupted")
    write_chunks(idle.out, [1])
    expect_chunks(idle.rin, [1])
    if name != "close":
        expect_chunks(full.rin, numbers)
        write_chunks(full.out, [1])
        expect_chunks(full.rin, [1])
    full.rin.close()
    say("usable")


CALLS = [
    "accept",
    "subscribe",
    "receive",
    "iteration",
    "wait_for_subscribers",
    "get_output_segment",
    "write",
    "flush",
    "close",
]


def test_ctrl_c_ends_a_blocked_call_and_loses_nothing(spawn, listen):
    def block_in_each(listen):
        for name in CALLS:
            block_in(name, listen)

    child = spawn(block_in_each, listen)
    for name in CALLS:
        assert child.hear() == name
        await_blocked(child.pid)
        child.signal(signal.SIGINT)
        assert [child.hear(), child.hear()] == ["interrupted", "usable"], name
    assert child.wait() == 0


def test_a_signal_whose_handler_returns_does_not_end_a_wait(spawn, listen):
    def wait_through_signals(listen):
        link = Net(listen).link()
        signal.signal(signal.SIGALRM, lambda *_: link.out.write(BID, b"from the handler"))
        signal.setitimer(signal.ITIMER_REAL, BRIEF)
        say(take(link.rin))

    assert spawn(wait_through_signals, listen).hear() == (BID, b"from the handler")


@pytest.mark.forks
def test_a_forked_child_finds_objects_closed_and_leaves_the_parent_alone(spawn, listen):
    def fork(listen):
        net = Net(listen)
        link, listener = net.link(), net.listener()
        numbers = link.fill()
        if os.fork() == 0:
            for call, *args in [
                (link.out.write, BID, b"x"),
                (link.out.flush,),
                (link.rin.receive,),
                (link.rin.data_consumed, BID, 1),
                (link.rin.send_control_msg, b"x"),
                (listener.accept,),
            ]:
                with contextlib.suppress(rb.Closed):
                    say(f"{call.__name__} returned {call(*args)}")
            link.rin.close()
            listener.close()
            fresh = net.link()
            write_chunks(fresh.out, [1])
            expect_chunks(fresh.rin, [1])
            say("new objects work")
            sys.exit()
        say(os.wait()[1])
        expect_chunks(link.rin, numbers)
        dialled = net.connect(listener.address)
        say(listener.accept(timeout=WAIT).transport == dialled.transport)

    child = spawn(fork, listen)
    assert [child.hear() for _ in range(3)] == ["new objects work", 0, True]
    child.ends_cleanly()


@pytest.mark.forks
def test_a_forked_child_does_not_keep_the_connections_of_a_dead_parent_open(
    net, spawn, make_config
):
    def fork(address):
        with rb.Connection(address, timeout=WAIT):
            if os.fork() == 0:
                say("forked")
                pause()
                os._exit(0)
            signal.pause()

    patient = make_config(peer_timeout=10 * WAIT)
    listener = net.listener(patient)
    child = spawn(fork, listener.address, config=patient)
    rin = net.rin(listener.accept(timeout=WAIT))
    child.hear()
    child.signal(signal.SIGKILL)
    with pytest.raises(rb.ConnectionLost):
        rin.receive(timeout=WAIT)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_no_descriptor_thread_or_mapping_leaks(spawn, listen, closed):
    def repeat(listen, closed):
        def use():
            with Owner() as own:
                net = Net(listen, own=own) if closed else Net(listen)
                link = net.link()
                relay = net.splice(link.rin)
                if closed:
                    link.rin.set_control_msg_cb(max)
                write_chunks(link.out, range(3))
                expect_chunks(relay.rin, range(2))
                assert holdings()["ring mappings"] > 0

        say(leaks(use))

    assert spawn(repeat, listen, closed).hear(LEAK_WAIT) == {}
