"""Rings and credit, seen through the interface, against plain models."""

import random
from collections import deque

import pytest

import rocketbufs as rb
from tests.support.links import BID, chunk, take
from tests.support.waiting import WAIT, background, many

pytestmark = pytest.mark.every_transport


class Model:
    """A link as two lists of bytes: what waits at the sender, and what the receiver holds."""

    def __init__(self, out_size, in_size):
        self.out_size, self.in_size = out_size, in_size
        self.queued = deque()
        self.unreceived = deque()
        self.held = b""

    @property
    def room(self):
        return self.out_size - sum(map(len, self.queued))

    @property
    def consumable(self):
        return len(self.held) - sum(map(len, self.unreceived))

    def move(self):
        while self.queued and len(self.held) + len(self.queued[0]) <= self.in_size:
            self.held += self.queued[0]
            self.unreceived.append(self.queued.popleft())


def write_step(link, model, rng):
    limit = min(model.out_size, model.in_size)
    size = rng.choice([1, rng.randint(1, limit), model.room, model.room + 1, limit])
    if not 0 < size <= limit:
        return
    if size > model.room:
        with pytest.raises(rb.BufferFull):
            link.out.get_output_segment(BID, size, blocking=False)
        return
    segment = link.out.get_output_segment(BID, size, timeout=WAIT)
    data = rng.randbytes(rng.choice([size, rng.randint(1, size)]))
    segment[: len(data)] = data
    link.out.deliver(segment, len(data))
    model.queued.append(data)


def receive_step(link, model, _rng):
    if model.unreceived:
        assert bytes(link.rin.receive(timeout=WAIT)[1]) == model.unreceived.popleft()
    elif model.queued:
        with pytest.raises(rb.BufferFull):
            link.rin.receive(timeout=WAIT)
    else:
        with pytest.raises(TimeoutError):
            link.rin.receive(timeout=0)


def consume_step(link, model, rng):
    with pytest.raises(ValueError, match="consume"):
        link.rin.data_consumed(BID, len(model.held) + 1)
    if model.consumable:
        size = rng.choice([1, model.consumable, rng.randint(1, model.consumable)])
        link.rin.data_consumed(BID, size)
        model.held = model.held[size:]


def inspect_step(link, model, _rng):
    if not model.queued:
        link.out.flush(timeout=WAIT)
        assert bytes(link.rin.get_buf_ref(BID)) == model.held


@pytest.mark.parametrize(
    ("out_size", "in_size"),
    [(1, 1), (10, 7), (4096, 4096), (4095, 4097), (8192, 1000), (1000, 12_288), (70_000, 65_536)],
)
def test_a_link_behaves_like_two_bounded_queues(net, out_size, in_size):
    rng = random.Random(out_size)
    link, model = net.link(out_size, in_size), Model(out_size, in_size)
    steps = [write_step, write_step, receive_step, receive_step, consume_step, inspect_step]
    for _ in range(many(2000)):
        rng.choice(steps)(link, model, rng)
        model.move()


@pytest.mark.parametrize("seed", range(3))
def test_every_leaf_of_a_random_splice_tree_gets_the_whole_stream(net, seed):
    rng = random.Random(seed)
    largest = rng.choice([50, 5000, 50_000])

    def grow(out, depth):
        for _ in range(rng.randint(1, 2)):
            rin = net.reader(out, rng.randint(largest, 3 * largest))
            if depth:
                relay = net.out()
                relay.splice(rin, BID)
                yield from grow(relay, rng.randrange(depth))
            else:
                yield rin

    root = net.out()
    root.create_buffer(BID, rng.randint(largest, 3 * largest))
    parts = [chunk(number, rng.randint(1, largest)) for number in range(300)]
    readers = [
        background(lambda rin: [take(rin)[1] for _ in range(len(parts) + 1)], rin)
        for rin in list(grow(root, 3))
    ]
    for part in parts:
        root.write(BID, part, timeout=WAIT)
    root.close_buffer(BID)
    for reader in readers:
        assert reader.result(WAIT) == [*parts, b""]


def test_threads_share_an_rout_and_each_keeps_its_order(link):
    def write(thread):
        for number in range(1000):
            link.out.write(BID, b"%d %d" % (thread, number) + b" " * 100, timeout=WAIT)

    writers = [background(write, thread) for thread in range(4)]
    arrived = [[] for _ in writers]
    for _ in range(4000):
        thread, number = map(int, take(link.rin)[1].split())
        arrived[thread].append(number)
    assert arrived == [list(range(1000))] * 4


@pytest.mark.heavy
def test_positions_pass_two_to_the_32(net):
    size = 2**18 + 8
    count = 2**32 // size + 100
    link = net.link(2**20, 2**20 + 4096)

    def write():
        for number in range(count):
            segment = link.out.get_output_segment(BID, size, timeout=WAIT)
            segment[:8] = segment[-8:] = number.to_bytes(8, "big")
            link.out.deliver(segment)
        link.out.flush(timeout=WAIT)

    writing = background(write)
    for number in range(count):
        _, segment = link.rin.receive(timeout=WAIT)
        assert len(segment) == size
        assert bytes(segment[:8]) == bytes(segment[-8:]) == number.to_bytes(8, "big")
        link.rin.data_consumed(BID, size)
    writing.result(WAIT)
