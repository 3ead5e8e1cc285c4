"""Windows that grow on a long link, and shrink behind a slow reader."""

import itertools
import pickle
import random
import threading
import time

import pytest

import rbmq
from tests.support.brokers import Clients, Separate, expect_numbered, numbered, publish_numbered
from tests.support.disks import Disk, build_shim
from tests.support.logs import Killable, config_with_logs
from tests.support.proxy import Gateway
from tests.support.resources import shared_memory
from tests.support.waiting import BRIEF, WAIT, background, many

DEFAULT = 4 << 20
SIZE = 60_000


class Flood:
    """Numbered messages, for as long as it takes."""

    def __init__(self, pub, size):
        self.sent, self._size, self._stops = 0, size, threading.Event()
        self._done = background(self._run, pub)

    def _run(self, pub):
        while not self._stops.is_set():
            pub.publish("t", numbered(self.sent, self._size))
            self.sent += 1
        pub.publish("t", b"")

    def end(self, sub, received):
        self._stops.set()
        while data := bytes(sub.receive(timeout=WAIT).data):
            assert data == numbered(received, self._size)
            received += 1
        self._done.result(WAIT)
        assert received == self.sent


@pytest.fixture
def near(listen, config, own, spawn):
    return Separate(listen, config, own, spawn)


@pytest.fixture
def gateway(near, own):
    """So long that a window is the limit from 8 MB/s on, which even a busy machine reaches."""
    return own(Gateway(near.address, delay=0.1))


@pytest.fixture
def far(gateway, config, own):
    return Clients(gateway.address, config, own)


def grown_rings(pid="self"):
    return {each.inode for each in shared_memory(pid) if each.size == 4 * DEFAULT}


@pytest.mark.tcp_only
@pytest.mark.parametrize("distant", ["publisher", "subscriber"])
def test_on_a_long_link_the_rings_grow_and_lose_nothing(near, far, gateway, distant):
    before = grown_rings()
    sub = (far if distant == "subscriber" else near).subscriber("t", copy=False)
    flood = Flood((far if distant == "publisher" else near).publisher(), SIZE)
    # A publisher keeps its messages until the subscriber has them, so its ring grows either way.
    wanted, deadline = 1 + (distant == "subscriber"), time.monotonic() + WAIT
    last = sub.receive(timeout=WAIT)
    for number in itertools.count(1):
        message = sub.receive(timeout=WAIT)
        assert bytes(last.data) == numbered(number - 1, SIZE)
        assert bytes(message.data) == numbered(number, SIZE)
        last = message
        if number % 50 == 0 and len(grown_rings() - before) >= wanted:
            break
        assert time.monotonic() < deadline, "no ring has grown"
    assert grown_rings(near.process.pid)
    del last, message
    expect_numbered(sub, range(number + 1, number + 200), SIZE)
    gateway.cut()
    flood.end(sub, number + 200)


@pytest.mark.tcp_only
def test_a_batch_of_views_is_whole_while_the_ring_grows_under_a_backlog(near, far):
    before, deadline = grown_rings(), time.monotonic() + WAIT
    sub, end = far.subscriber("t", copy=False), None
    flood = Flood(near.publisher(), SIZE)
    expect_numbered(sub, [0], SIZE)
    number, start = 1, time.monotonic()
    for turn in itertools.count():
        for message in sub.receive_many(2, timeout=WAIT):
            assert bytes(message.data) == numbered(number, SIZE)
            number += 1
        # Fast enough for the window to be tight, and too slow to empty the ring.
        time.sleep(max(0, start + number * SIZE / 13e6 - time.monotonic()))
        if end is None and turn % 20 == 0 and grown_rings() - before:
            end = number + 400  # It may have been the publisher's, which grows first.
        if end is not None and number >= end:
            break
        assert time.monotonic() < deadline, "no ring has grown"
    del message
    flood.end(sub, number)


@pytest.mark.tcp_only
@pytest.mark.parametrize("where", ["config", "create_topic"])
def test_a_size_that_is_set_stays(near, far, make_config, where):
    sub = near.subscriber("t")
    if where == "config":
        pub = far.publisher(config=make_config(buffer_size=DEFAULT))
    else:
        pub = far.publisher()
        pub.create_topic("t", DEFAULT)
    sending = background(publish_numbered, pub, range(300), size=SIZE)
    expect_numbered(sub, range(300), SIZE)
    sending.result(WAIT)
    assert not grown_rings(near.process.pid)


def test_a_config_remembers_whether_the_size_was_set():
    unset, default = rbmq.Config(), rbmq.Config(buffer_size=DEFAULT)
    assert unset.buffer_size == default.buffer_size
    assert unset != default
    for config in (unset, default):
        assert pickle.loads(pickle.dumps(config)) == config.replace(transport="tcp") == config


@pytest.mark.every_transport
def test_behind_a_slow_reader_few_messages_wait(near, make_config):
    adaptive = make_config(flow_control="adaptive")
    sub = near.subscriber("t", config=adaptive)
    flood = Flood(near.publisher(config=adaptive), 1000)
    # Fixed windows would hold 8,000. The first half is fast, so that the windows open.
    expect_numbered(sub, range(5000))
    for number in itertools.count(5000, 20):
        expect_numbered(sub, range(number, number + 20))
        time.sleep(0.002)
        if number > 6000 and flood.sent - number < 400:
            break
        assert number < 50_000, "the windows have not shrunk"
    time.sleep(BRIEF)
    assert flood.sent - number < 800
    flood.end(sub, number + 20)


@pytest.mark.every_transport
@pytest.mark.parametrize("group", [None, "g"])
@pytest.mark.parametrize("copy", [True, False])
def test_a_shrunk_window_lets_any_message_through(mq, make_config, copy, group):
    dice, config = random.Random(1), make_config(buffer_size="1MiB", flow_control="adaptive")
    sub, pub = (
        mq.subscriber("t", copy=copy, group=group, config=config),
        mq.publisher(config=config),
    )
    large = [30_000, 200_000, 900_000, 1_500_000]
    sizes = [dice.choice(large) if dice.random() < 0.02 else 500 for _ in range(many(1000))]
    sending = background(pub.publish_many, "t", map(numbered, itertools.count(), sizes))
    for number, size in enumerate(sizes):
        message = sub.receive(timeout=WAIT)
        assert message.data == numbered(number, size)
        time.sleep(0.02 * (number % 100 == 0))
    sending.result(WAIT)


def test_a_slow_disk_opens_an_adaptive_window(
    listen, make_config, own, spawn, tmp_path, monkeypatch
):
    disk = Disk(build_shim(tmp_path), tmp_path / "mishaps", monkeypatch)
    mq = Killable(listen, config_with_logs(make_config, tmp_path / "data"), own, spawn)
    pub = mq.publisher(config=make_config(flow_control="adaptive"))
    for _ in range(5):
        with disk.suffering("held sync"), pytest.raises(TimeoutError) as full:
            pub.publish_many("t", itertools.repeat(bytes(1000)), timeout=BRIEF)
        pub.flush(WAIT)
    assert full.value.sent > 1000


def test_a_subscriber_that_drops_keeps_its_whole_buffer(near, make_config):
    sub = near.subscriber("t", on_slow="drop", config=make_config(flow_control="adaptive"))
    with near.publisher() as pub:
        publish_numbered(pub, range(3000))
    expect_numbered(sub, range(3000))
