"""Every kind of client at once, for as long as ROCKETBUFS_SOAK_SECONDS says.

The seed fixes each message and each cut; how they interleave is up to the machine.
"""

import contextlib
import logging
import os
import random
import statistics
import struct
import threading
import time
import zlib
from concurrent.futures import FIRST_COMPLETED, wait

import pytest

import rbmq
from tests.support.brokers import SMALL_BUFFER, Separate
from tests.support.outages import Remote
from tests.support.resources import holdings, resident_bytes
from tests.support.waiting import SILENCE, WAIT, background, until

SECONDS = float(os.environ.get("ROCKETBUFS_SOAK_SECONDS", "3"))
SEED = int(os.environ.get("ROCKETBUFS_SOAK_SEED", "1"))
PUBLISHERS = range(4)
LABEL = struct.Struct("<IQ")
NOISE = random.Random(SEED).randbytes(8 * SMALL_BUFFER)
SAMPLES = 40
MOST_GROWTH = 16 << 20

pytestmark = pytest.mark.timeout(SECONDS + 10 * WAIT)


def payload(publisher, number):
    """Most are small. Some are about as large as a buffer, and some several times as large."""
    label = LABEL.pack(publisher, number)
    dice, kind = divmod(zlib.crc32(label, SEED), 100)
    if kind < 80:
        size = dice % 300
    elif kind < 96:
        size = dice % SMALL_BUFFER
    elif kind < 98:
        size = SMALL_BUFFER - dice % 100
    else:
        size = SMALL_BUFFER + dice % (6 * SMALL_BUFFER)
    start = dice % SMALL_BUFFER
    return label + NOISE[start : start + size]


def topic(publisher, number):
    return f"soak.{publisher}.{'odd' if number % 2 else 'even'}"


def publish_until(stop, pub, publisher):
    """Returns how many it published."""
    dice, number = random.Random(f"{SEED} {publisher}"), 0
    while not stop.is_set():
        for _ in range(dice.randrange(1, 50)):
            name, data = topic(publisher, number), payload(publisher, number)
            if dice.random() < 0.2:
                pub.publish_many(name, [data], {"number": number}, timeout=WAIT)
            else:
                pub.publish(name, data, {"number": number}, timeout=WAIT)
            number += 1
        if dice.random() < 0.1:
            pub.flush(timeout=WAIT)
    pub.flush(timeout=WAIT)
    return number


class Asker:
    """A cut may lose a reply, but swaps none."""

    def __init__(self, pub, timeout):
        self.pub, self._timeout = pub, timeout
        self.answered = self.lost = 0

    def ask_until(self, stop):
        while not stop.wait(0.002):
            data = payload(0, self.answered + self.lost)
            try:
                assert self.pub.request("echo", data, timeout=self._timeout).data == data
                self.answered += 1
            except TimeoutError:
                self.lost += 1


def echo(sub):
    for request in sub:
        request.reply(request.data)


class Reader:
    """Checks each message, and keeps sums instead of lists, so that its own memory is flat."""

    def __init__(self, sub, *, step=1, batch=1, rest=0):
        self.sub = sub
        self.last = [-1 for _ in PUBLISHERS]
        self.counts, self.squares, self.gaps, self.repeats = (
            [0 for _ in PUBLISHERS] for _ in range(4)
        )
        self.done = background(self._read, step, batch, rest)

    def _read(self, step, batch, rest):
        # One that rests is to fall behind, however slow the publishers are.
        until(lambda: not rest or self.sub.dropped)
        with contextlib.suppress(rbmq.Closed):
            while True:
                for message in self.sub.receive_many(batch):
                    self._check(message, step)
                if rest:
                    time.sleep(rest)

    def _check(self, message, step):
        publisher, number = LABEL.unpack_from(message.data)
        assert (message.topic, message.headers) == (topic(publisher, number), {"number": number})
        intact = bytes(message.data) == payload(publisher, number)
        assert intact, f"message {number} of publisher {publisher} is damaged"
        self.gaps[publisher] += number > self.last[publisher] + step
        self.repeats[publisher] += number <= self.last[publisher]
        self.last[publisher] = number
        self.squares[publisher] += number**2
        self.counts[publisher] += 1


class Soak:
    """`via()` gives the `Clients` for one that may be cut off."""

    def __init__(self, mq, via):
        self.mq = mq
        self.whole = Reader(mq.subscriber("soak.>", "soak.*.odd"))
        self.viewer = Reader(mq.subscriber("soak.*.*", copy=False), batch=None)
        self.odd = Reader(mq.subscriber("soak.*.odd"), step=2, batch=7)
        self.dropper = Reader(mq.subscriber("soak.>", on_slow="drop"), batch=5, rest=0.005)
        self.members = [Reader(mq.subscriber("soak.>", group="pool"), batch=n) for n in (1, 9)]
        self.exposed = [
            Reader(via().subscriber("soak.>", copy=copy), batch=3) for copy in (True, False)
        ]
        self.uncut = [self.whole, self.viewer, self.odd, self.dropper, *self.members]
        self.readers = self.uncut + self.exposed
        self.service = background(echo, mq.subscriber("echo"))
        self.pubs = [(via() if each else mq).publisher() for each in PUBLISHERS]
        self.askers = [Asker(mq.publisher(), WAIT), Asker(via().publisher(), SILENCE)]
        self.memory = {"self": [], mq.process.pid: []}
        self.holdings = {pid: [] for pid in self.memory}

    def is_under_way(self):
        readers = [self.dropper, *self.exposed]
        all_have_read = all(self.whole.counts) and all(any(each.counts) for each in readers)
        return all_have_read and self.askers[0].answered

    def has_been_cut(self):
        subs = [reader.sub for reader in self.exposed]
        return all(any(client.reconnects for client in kind) for kind in (self.pubs, subs))

    def run(self, seconds, *awaited):
        """The seconds count from when every kind of client is at work, and `awaited` are true."""
        stop = threading.Event()
        sending = [background(publish_until, stop, self.pubs[each], each) for each in PUBLISHERS]
        asking = [background(each.ask_until, stop) for each in self.askers]
        tasks = [*sending, *asking, self.service, *(reader.done for reader in self.readers)]
        try:
            for event in (self.is_under_way, *awaited):
                until(lambda event=event: event() or any(task.done() for task in tasks))
            for _ in range(SAMPLES):
                for ended in wait(tasks, seconds / SAMPLES, FIRST_COMPLETED).done:
                    raise ended.exception() or AssertionError("a client stopped by itself")
                for pid in self.memory:
                    self.memory[pid].append(resident_bytes(pid))
                    self.holdings[pid].append(sum(holdings(pid).values()))
        finally:
            stop.set()
        self.sent = [each.result(WAIT) for each in sending]
        for each in asking:
            each.result(WAIT)
        assert self.askers[0].lost == 0

    def settles(self, count, expected):
        with contextlib.suppress(AssertionError):
            until(lambda: count() >= expected or any(each.done.done() for each in self.readers))
        for reader in self.readers:
            assert not reader.done.done(), reader.done.result()
        assert count() == expected

    def check_counts(self):
        total, none = sum(self.sent), [0 for _ in PUBLISHERS]
        for reader in (self.whole, self.viewer):
            self.settles(lambda reader=reader: sum(reader.counts), total)
            assert (reader.counts, reader.gaps) == (self.sent, none)
        self.settles(lambda: sum(self.odd.counts), sum(count // 2 for count in self.sent))
        assert self.odd.gaps == none
        self.settles(lambda: sum(self.dropper.counts) + self.dropper.sub.dropped, total)
        self.settles(lambda: sum(sum(member.counts) for member in self.members), total)
        shares = zip(*(member.squares for member in self.members), strict=True)
        assert [sum(share) for share in shares] == self.whole.squares
        for reader in self.uncut:
            assert (reader.repeats, reader.sub.reconnects) == (none, 0)
            assert reader is self.dropper or reader.sub.dropped == 0
        for reader in self.exposed:
            for gaps, repeats in zip(reader.gaps, reader.repeats, strict=True):
                # The count rises a moment after the first message of a new connection can come.
                until(lambda breaks=gaps + repeats, sub=reader.sub: breaks <= sub.reconnects)
        assert "Traceback" not in self.mq.process.stderr

    def check_memory(self):
        """The first quarter is for warming up."""
        quarter = SAMPLES // 4

        def growth(samples):
            early, late = samples[quarter : 2 * quarter], samples[-quarter:]
            return statistics.median(late) - statistics.median(early)

        for pid, samples in self.memory.items():
            assert growth(samples) < MOST_GROWTH, (pid, samples)
            # A connection more or less, in the clients, the gateways and the broker, is no leak.
            assert growth(self.holdings[pid]) < 60, (pid, self.holdings[pid])

    def __str__(self):
        cut = [*self.pubs, self.askers[1].pub, *(reader.sub for reader in self.exposed)]
        clients, broker = (
            " ".join(f"{size / 2**20:.1f}" for size in samples[3::4])
            for samples in self.memory.values()
        )
        return (
            f"\nseed {SEED}: {sum(self.sent)} messages, {sum(c.reconnects for c in cut)} reconnects"
            f"\nclients, MiB: {clients}\nbroker, MiB: {broker}"
        )


def cut_until(stop, gateways):
    dice = random.Random(SEED)
    while not stop.wait(dice.uniform(0, 0.1)):
        gateway = dice.choice(gateways)
        if dice.random() < 0.3:
            gateway.cut()
        else:
            gateway.cut_after(int(2 ** dice.uniform(0, 18)), dice.choice(["client", "server"]))


@pytest.fixture
def mq(listen, small_config, own, spawn, caplog):
    # pytest would keep the warning of each reconnect, which looks like a leak.
    caplog.set_level(logging.ERROR, "rbmq")
    yield Separate(listen, small_config, own, spawn)
    assert caplog.get_records("call") == []


@pytest.mark.tcp_only
@pytest.mark.memory_figures
def test_order_counts_and_memory_hold_while_connections_are_cut(mq, own):
    gateways, stop = [], threading.Event()

    def via():
        remote = Remote(mq, own)
        gateways.append(remote.gateway)
        return remote

    soak = Soak(mq, via)
    cutting = background(cut_until, stop, gateways)
    try:
        soak.run(SECONDS, soak.has_been_cut)
    finally:
        stop.set()
    cutting.result(WAIT)
    print(soak)
    soak.check_counts()
    soak.check_memory()


@pytest.mark.every_transport
def test_order_and_counts_hold_among_every_kind_of_client(mq):
    soak = Soak(mq, lambda: mq)
    soak.run(SECONDS / 3)
    soak.check_counts()
    for reader in soak.exposed:
        soak.settles(lambda reader=reader: sum(reader.counts), sum(soak.sent))
        assert reader.sub.reconnects == 0
