"""Past a limit, one client is refused, and the others notice nothing."""

import ctypes
import itertools
import mmap
import os
import resource
import socket
import struct
import threading
from pathlib import Path

import pytest

import rbmq
import rocketbufs
from tests.support.brokers import (
    Clients,
    Embedded,
    Separate,
    await_backlog,
    await_holder,
    publish_numbered,
    publish_until_held,
)
from tests.support.children import pause, say
from tests.support.constants import set_constants
from tests.support.raw_client import BID, SIZE, STREAM, ask, open_stream, record, request, say_hello
from tests.support.raw_peer import IN_END, Kind, RawPeer, data, frame
from tests.support.resources import resident_bytes
from tests.support.waiting import SILENCE, WAIT, background, until


class Bystanders:
    def __init__(self, mq):
        self._sub, self._pub = mq.subscriber("calm"), mq.publisher()

    def noticed_nothing(self):
        self._pub.publish("calm", b"still")
        arrived = self._sub.receive(WAIT).data == b"still"
        return arrived and self._sub.reconnects == self._pub.reconnects == 0


def refusals(make, most=10_000):
    """Calls `make` until it fails. Returns what it made, and the error's words."""
    made = []
    try:
        while len(made) < most:
            made.append(make(timeout=0))
    except OSError as error:
        return made, str(error)
    raise AssertionError("nothing was refused")


def with_heartbeats(peers, call, *args):
    """The result of the call, during which the raw peers are never silent."""
    calling = background(call, *args)

    def beat():
        for peer in peers:
            peer.send(frame(Kind.HEARTBEAT))
        return calling.done()

    until(beat)
    return calling.result()


def test_max_connections_refuses_the_next_but_lets_an_admin_look(listen, make_config, own):
    mq = Embedded(listen, make_config(broker={"max_connections": 4}), own)
    bystanders = Bystanders(mq)
    made, words = refusals(mq.subscriber)
    assert len(made) == 2
    assert "has 4 connections, which is its limit" in words
    assert "max_connections" in words
    with rbmq.Admin(mq.address, config=mq.config) as admin:
        assert admin.stats()["refused"]["max_connections"] == 1
    made[0].close()
    until(lambda: mq.broker.stats()["connections"] == 3)
    mq.publisher()
    assert bystanders.noticed_nothing()


@pytest.mark.tcp_only
def test_a_publisher_has_so_many_buffers_and_so_many_bytes_in_them(mq):
    bystanders, pub = Bystanders(mq), mq.publisher()
    for number in range(1023):
        pub.create_topic(f"t.{number}", 4096)
    with pytest.raises(ValueError, match="at most 1,024 buffers"):
        pub.create_topic("one.more", 4096)
    pub.publish("one.more", b"")
    pub.flush(WAIT)
    pub = mq.publisher()
    for number in range(7):
        pub.create_topic(f"t.{number}", "1GiB")
    with pytest.raises(ValueError, match="at most 8 GiB in all"):
        pub.create_topic("one.more", "1GiB")
    assert bystanders.noticed_nothing()


def test_a_subscriber_has_so_many_subscriptions_and_so_much_text_in_them(mq, monkeypatch):
    limits = {
        "rbmq.broker._access.limits.MOST_SUBSCRIPTIONS": 3,
        "rbmq.broker._access.limits.MOST_SUBSCRIPTION_CHARACTERS": 100,
    }
    set_constants(monkeypatch, limits)
    sub = mq.subscriber("a", "b", "c")
    with pytest.raises(ValueError, match="at most 3 subscriptions"):
        sub.subscribe("d")
    sub.unsubscribe("a")
    with pytest.raises(ValueError, match="at most 100 characters in all"):
        sub.subscribe("d", where=f"s = '{'x' * 100}'")
    sub.subscribe("d", where="s = 'x'")
    mq.publisher().publish("d", b"", {"s": "x"})
    assert sub.receive(WAIT).topic == "d"


def serve_with_descriptors(listen, most):
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with rbmq.Broker(listen) as broker:
        say(broker.address)
        pause()
        hoard = []
        try:
            while True:
                hoard.append(socket.socket())
        except OSError:
            say("out of descriptors")
        pause()
        hoard.clear()
        say("has them back")
        pause()


@pytest.fixture
def short_of_descriptors(listen, make_config, own, spawn):
    config = make_config(peer_timeout="1h")
    process = spawn(serve_with_descriptors, listen, 256, config=config)
    return process, Clients(process.hear(), config, own)


@pytest.mark.tcp_only
def test_clients_are_refused_before_they_use_up_the_descriptors(short_of_descriptors):
    _, mq = short_of_descriptors
    bystanders = Bystanders(mq)
    made, words = refusals(mq.subscriber)
    assert len(made) == 256 // 2 - 2
    assert "raise its `ulimit -n`" in words
    assert bystanders.noticed_nothing()


@pytest.mark.rdma_only
def test_a_client_over_rdma_counts_as_the_three_descriptors_that_it_takes(short_of_descriptors):
    process, mq = short_of_descriptors
    small = rbmq.Config(transport="rdma", buffer_size="4KiB")
    made, words = refusals(lambda timeout: mq.subscriber(config=small, timeout=timeout))
    assert len(made) == 256 // 2 // 3
    assert "raise its `ulimit -n`" in words
    assert len(os.listdir(f"/proc/{process.pid}/fd")) < 256 * 5 // 8


@pytest.mark.tcp_only
def test_a_broker_that_runs_out_of_descriptors_all_the_same_goes_on(short_of_descriptors):
    process, mq = short_of_descriptors
    bystanders, pub = Bystanders(mq), mq.publisher()
    process.resume()
    process.hear()
    with pytest.raises(OSError, match="ulimit -n"):
        pub.create_topic("own")
    with pytest.raises(TimeoutError):
        mq.publisher(timeout=SILENCE / 4)
    assert bystanders.noticed_nothing()
    process.resume()
    process.hear()
    pub.create_topic("own")
    assert mq.still_serves()


@pytest.mark.tcp_only
@pytest.mark.parametrize("greets", [False, True])
def test_silent_connections_keep_no_client_out(short_of_descriptors, own, greets):
    _, mq = short_of_descriptors
    bystanders, crowd = Bystanders(mq), []
    for _ in range(400):
        crowd.append(own(RawPeer.dial(mq.address)))
        if greets:
            crowd[-1].greet()
    # The broker would wait an hour for each of them, and has descriptors for about half.
    assert mq.still_serves()
    assert (b"said no hello" in crowd[0].read_to_the_end()) == greets
    assert bystanders.noticed_nothing()


@pytest.mark.tcp_only
def test_heartbeats_keep_no_connection_that_says_no_hello(listen, impatient, own):
    mq = Embedded(listen, impatient, own)
    idler = own(RawPeer.dial(mq.address)).greet()
    assert "said no hello within peer_timeout" in with_heartbeats([idler], idler.expect_rejection)
    assert mq.broker.stats()["refused"]["handshake"] == 1


def serve_with_few_mappings(listen):
    with rbmq.Broker(listen) as broker:
        say(broker.address)
        pause()
        # Neighbours with different rights are never merged into one mapping.
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        pages = limit - len(Path("/proc/self/maps").read_text().splitlines()) - 200
        area = mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE)
        start, libc = ctypes.addressof(ctypes.c_char.from_buffer(area)), ctypes.CDLL(None)
        for page in range(0, pages, 2):
            libc.mprotect(ctypes.c_void_p(start + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
        say("has few left")
        pause()


@pytest.mark.tcp_only
@pytest.mark.memory_figures
def test_a_broker_that_runs_out_of_mappings_goes_on(listen, config, own, spawn):
    process = spawn(serve_with_few_mappings, listen)
    mq = Clients(process.hear(), config, own)
    bystanders = Bystanders(mq)
    process.resume()
    process.hear()
    made, words = refusals(mq.subscriber, most=200)
    assert "vm.max_map_count" in words
    assert bystanders.noticed_nothing()
    for each in made:
        each.close()
    assert mq.still_serves()


def use_up_regions():
    out, count = rocketbufs.ROut(), 0
    try:
        while True:
            out.create_buffer(count, 4096)
            count += 1
    except OSError as error:
        say(str(error))
    say(len([mmap.mmap(-1, 4096) for _ in range(1000)]))
    os._exit(0)


@pytest.mark.tcp_only
@pytest.mark.memory_figures
def test_buffers_leave_mappings_for_all_else(spawn):
    process = spawn(use_up_regions)
    assert "no mappings to spare; raise vm.max_map_count" in process.hear()
    assert process.hear() == 1000


def hold_subscribers(address, count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    subscribers = [rbmq.Subscriber(address, "all") for _ in range(count)]
    say("subscribed")
    say(sum(each.receive(WAIT).data == b"to all" for each in subscribers))
    os._exit(0)


@pytest.mark.tcp_only
@pytest.mark.memory_figures
def test_idle_subscribers_cost_little_and_one_message_reaches_them_all(listen, config, own, spawn):
    mq, count = Separate(listen, config, own, spawn), 500
    assert mq.still_serves()
    before = resident_bytes(mq.process.pid)
    crowd = spawn(hold_subscribers, mq.address, count)
    crowd.hear()
    mq.publisher().publish("all", b"to all")
    assert crowd.hear() == count
    assert (resident_bytes(mq.process.pid) - before) / count < 128 << 10


BREACHES = {
    "data without credit": (data(BID, record() * (SIZE // 16 + 1)), "exceed its credit"),
    "a length that lies": (frame(Kind.DATA, BID, 2**64 - 1) + record(), "exceed its credit"),
    "no length": (frame(Kind.DATA, BID, 0), "malformed"),
    "a body that is too long": (frame(Kind.MESSAGE, flags=IN_END, body=bytes(4097)), "body of"),
    "credit for data never sent": (frame(Kind.CREDIT, BID, 8), "never sent"),
    "data for an unknown buffer": (data(99, record()), "unknown buffer 99"),
    "credit for an unknown buffer": (frame(Kind.CREDIT, 99, 0), "unknown buffer 99"),
    "the end of an unknown buffer": (frame(Kind.END, 99), "unknown buffer 99"),
    "an unknown end": (frame(Kind.MESSAGE, flags=2), "unknown end"),
    "an unknown frame": (frame(200), "unknown frame type"),
    "an answer to nothing": (frame(Kind.SYNCED, value=1), "answers no SYNC"),
    "messages never sent": (frame(Kind.HANDLED, value=1 << 40), "never sent"),
    "a second subscription": (frame(Kind.SUBSCRIBE, BID, SIZE, flags=STREAM), "second SUBSCRIBE"),
    "a buffer of a terabyte": (frame(Kind.SUBSCRIBE, 1, 1 << 40), "names a buffer of"),
    "too many subscriptions": (
        b"".join(frame(Kind.SUBSCRIBE, bid, SIZE) for bid in range(1, 17)),
        "more than 16 subscriptions",
    ),
    "a flood of messages for no end": (frame(Kind.MESSAGE, body=bytes(4096)) * 257, "window"),
}


@pytest.mark.tcp_only
@pytest.mark.parametrize(("breach", "cause"), BREACHES.values(), ids=BREACHES)
def test_a_client_that_breaks_the_protocol_is_disconnected_alone(limited, own, breach, cause):
    bystanders, peer = Bystanders(limited), own(RawPeer.dial(limited.address)).greet()
    say_hello(peer, "publisher", reply_to=1 << 40)
    open_stream(peer)
    peer.send(breach)
    assert cause in peer.expect_rejection()
    assert bystanders.noticed_nothing()
    until(lambda: "raw" not in limited.names("publishers"))


@pytest.mark.tcp_only
def test_a_client_with_a_long_queue_of_requests_does_not_make_the_others_wait_for_it(mq, own):
    peer, others_are_served = own(RawPeer.dial(mq.address)).greet(), threading.Event()
    say_hello(peer, "subscriber")
    where = " OR ".join(f"a={number}" for number in range(300))
    wishes = ({"op": "subscribe", "pattern": f"t.{n}", "where": where} for n in itertools.count())

    def add_one_as_one_is_answered():
        assert ask(peer, **next(wishes)) == {"op": "ok"}

    def keep_the_queue_long():
        while not others_are_served.is_set():
            add_one_as_one_is_answered()

    peer.send(*(request(**wish) for wish in itertools.islice(wishes, 50)))
    add_one_as_one_is_answered()
    asking = background(keep_the_queue_long)
    try:
        assert mq.still_serves()
    finally:
        others_are_served.set()
    asking.result(WAIT)


@pytest.mark.tcp_only
def test_a_request_whose_answer_would_not_fit_is_malformed(mq, own):
    peer = own(RawPeer.dial(mq.address)).greet()
    peer.send(frame(Kind.MESSAGE, flags=IN_END, body=b'{"op":"more","id":%b}' % (b"9" * 4070)))
    assert "malformed" in peer.expect_rejection()


@pytest.mark.tcp_only
def test_refused_strangers_that_stay_use_up_no_descriptors(short_of_descriptors, own):
    process, mq = short_of_descriptors
    most = 0
    for _ in range(400):
        (stranger := own(RawPeer.dial(mq.address))).greet().send(frame(200))
        stranger.expect_rejection()
        most = max(most, len(os.listdir(f"/proc/{process.pid}/fd")))
    assert most < 128


@pytest.mark.tcp_only
def test_clients_that_stop_within_large_messages_give_way_to_one_that_waits(listen, impatient, own):
    limit = 4 << 20
    keys = {"max_message_size": limit, "max_memory": 4 * limit}
    mq = Embedded(listen, rbmq.Config.load(impatient).replace(broker=keys), own)
    stuck = [own(RawPeer.dial(mq.address)).greet() for _ in range(2)]
    for peer in stuck:
        say_hello(peer, "publisher")
        open_stream(peer, limit=limit)
        # Enough that the broker knows whom it is for, and sets memory aside.
        start = struct.pack("<IHBB", limit - 16, 0, 1, 0) + b"u".ljust(17 * SIZE - 8, b"\0")
        for end in range(SIZE, len(start) + 1, SIZE):
            peer.send(data(BID, start[end - SIZE : end]), frame(Kind.ASK, BID, end))
            while peer.expect(Kind.CREDIT).value < end:
                pass
    sub = mq.subscriber("t")
    mq.publisher().publish("t", bytes(limit))
    assert len(with_heartbeats(stuck, sub.receive, WAIT).data) == limit
    assert "no more of a large record" in stuck[0].expect_rejection()


@pytest.mark.tcp_only
def test_the_buffers_of_publishers_that_have_gone_count_by_their_use(
    mq, make_config, monkeypatch, caplog
):
    part = mq.broker.stats()["max_memory"] // (3 << 20)
    set_constants(monkeypatch, {"rbmq.broker._inlets._ORPHANS_PART": part})
    mq.subscriber("t")
    publish_until_held(mq.publisher())
    await_holder(mq.broker)
    for count in [0] * 8 + [1100] * 3:
        assert "dropping" not in caplog.text
        pub = mq.publisher(config=make_config(buffer_size="1MiB"))
        publish_numbered(pub, range(count), "elsewhere")
        pub.flush(WAIT)
        pub.publish("t", b"little")
        pub.publish("t", b"is left")
        await_backlog(mq.broker, 2, size=8)
        with pytest.raises(TimeoutError):
            pub.close(timeout=0)
    until(lambda: "dropping 48 unacknowledged bytes" in caplog.text)
