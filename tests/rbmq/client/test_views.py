"""`copy=False`."""

import gc
import random

import numpy as np
import pyarrow as pa
import pytest

import rbmq
from tests.support.brokers import FLOOD, SMALL_BUFFER, expect_numbered, numbered, publish_numbered
from tests.support.inboxes import numbers_of
from tests.support.outages import restart
from tests.support.waiting import WAIT, background, many, until

pytestmark = pytest.mark.every_transport


@pytest.fixture
def sub(mq):
    return mq.subscriber(">", copy=False)


def address(data):
    return pa.py_buffer(data).address


def is_in_a_ring(data):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "/memfd:" in line]
    return any(int(start, 16) <= address(data) < int(end, 16) for start, end in spans)


def read_until_full(sub, first):
    """Returns the number of the message that the buffer has no room for."""
    for number in range(first, FLOOD):
        try:
            expect_numbered(sub, [number])
        except rbmq.BufferFull:
            return number
    raise AssertionError("the kept view does not stop the buffer")


@pytest.mark.parametrize("size", [0, 8, 1000, SMALL_BUFFER - 104, 3 * SMALL_BUFFER])
def test_data_is_a_read_only_memoryview_at_any_size(pub, sub, size):
    background(pub.publish, "a.b", numbered(7, size), {"n": 1})
    message = sub.receive(timeout=WAIT)
    assert (type(message.data), message.data.readonly) == (memoryview, True)
    assert (message.topic, message.data, message.headers) == ("a.b", numbered(7, size), {"n": 1})
    with pytest.raises(TypeError):
        message.data[:1] = b"x"


def test_only_with_copy_false_does_data_lie_in_the_receive_buffer(mq, pub, sub):
    copier = mq.subscriber("t")
    publish_numbered(pub, [0])
    assert is_in_a_ring(sub.receive(timeout=WAIT).data)
    assert not is_in_a_ring(copier.receive(timeout=WAIT).data)


@pytest.mark.parametrize("topic", ["t", "odd", "a.longer.topic"])
@pytest.mark.parametrize("headers", [None, {"shape": "30,40"}])
def test_numpy_reads_an_aligned_array_in_place(pub, sub, topic, headers):
    frame = np.arange(1200.0).reshape(30, 40)
    # Enough to cross the end of the ring.
    for lap in range(10):
        pub.publish(topic, b"odd")
        pub.publish(topic, frame + lap, headers)
        sub.receive(timeout=WAIT)
        array = np.frombuffer(sub.receive(timeout=WAIT).data).reshape(30, 40)
        assert np.array_equal(array, frame + lap)
        assert (array.flags.aligned, array.flags.writeable) == (True, False)
        assert is_in_a_ring(array)


def test_arrow_reads_a_record_batch_in_place(pub, sub):
    batch, sink = pa.record_batch({"delay": range(1000)}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    pub.publish("t", sink.getvalue())
    received = pa.ipc.open_stream(sub.receive(timeout=WAIT).data).read_next_batch()
    assert received.equals(batch)
    assert is_in_a_ring(received["delay"].buffers()[1])


KEEPERS = {
    "the message": (lambda message: message, lambda kept: kept.data),
    "the view": (lambda message: message.data, bytes),
    "a slice": (lambda message: message.data[:1000], bytes),
    "an array": (lambda message: np.frombuffer(message.data, "u8")[:], bytes),
    "an Arrow buffer": (lambda message: pa.py_buffer(message.data), bytes),
}


@pytest.mark.parametrize(("keep", "read"), KEEPERS.values(), ids=KEEPERS)
def test_one_kept_view_stops_the_buffer_after_a_lap_and_nothing_is_lost(pub, sub, keep, read):
    background(publish_numbered, pub, range(FLOOD))
    expect_numbered(sub, range(5))
    kept = keep(sub.receive(timeout=WAIT))
    stopped = read_until_full(sub, 6)
    assert 0.9 * SMALL_BUFFER < (stopped - 5) * 1000 <= SMALL_BUFFER
    for call in (sub.receive, sub.receive_many, lambda: next(sub)):
        with pytest.raises(rbmq.BufferFull, match="copy=False"):
            call()
    assert read(kept) == numbered(5)
    del kept
    expect_numbered(sub, range(stopped, FLOOD))


def test_space_is_freed_oldest_first(pub, sub):
    background(publish_numbered, pub, range(FLOOD))
    kept = [sub.receive(timeout=WAIT) for _ in range(40)]
    stopped = read_until_full(sub, 40)
    del kept[1:30]
    assert read_until_full(sub, stopped) == stopped
    del kept[0]
    assert read_until_full(sub, stopped) == stopped + 30
    assert numbers_of(kept) == list(range(30, 40))


def test_releasing_the_view_frees_the_space_though_the_message_is_kept(pub, sub):
    background(publish_numbered, pub, range(FLOOD))
    message = sub.receive(timeout=WAIT)
    message.data.release()
    expect_numbered(sub, range(1, FLOOD))
    assert message.topic == "t"


def test_a_view_may_be_dropped_on_another_thread(pub, sub):
    background(publish_numbered, pub, range(FLOOD))
    kept = [sub.receive(timeout=WAIT)]
    stopped = read_until_full(sub, 1)
    background(kept.clear).result(WAIT)
    expect_numbered(sub, range(stopped, FLOOD))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("batch", [1, None])
def test_a_plain_loop_never_fills_the_buffer_whatever_the_sizes(pub, sub, seed, batch):
    dice = random.Random(seed)
    edges = [8, 1000, SMALL_BUFFER // 4, SMALL_BUFFER // 2, SMALL_BUFFER, 2 * SMALL_BUFFER]
    sizes = [max(8, dice.choice(edges) - 8 * dice.randrange(6)) for _ in range(many(300))]
    background(pub.publish_many, "t", [numbered(*each) for each in enumerate(sizes)])
    previous, numbers = [], []
    while len(numbers) < len(sizes):
        messages = sub.receive_many(batch, timeout=WAIT)
        assert numbers_of(previous) == numbers[len(numbers) - len(previous) :]
        numbers += numbers_of(previous := messages)
    assert numbers == list(range(len(sizes)))


def test_a_kept_view_is_unchanged_by_a_large_message_and_many_laps(pub, sub):
    publish_numbered(pub, [1])
    kept = sub.receive(timeout=WAIT).data
    background(publish_numbered, pub, range(5), size=3 * SMALL_BUFFER)
    expect_numbered(sub, range(5), 3 * SMALL_BUFFER)
    assert kept == numbered(1)


@pytest.mark.parametrize("event", ["close", "restart"])
def test_a_view_outlives_its_connection(mq, own, event):
    pub = mq.publisher()
    sub = rbmq.Subscriber(mq.address, "t", copy=False, config=mq.config, timeout=WAIT)
    with sub:
        publish_numbered(pub, [7])
        kept = np.frombuffer(sub.receive(timeout=WAIT).data, "u8")
        if event == "restart":
            restart(mq, own, sub)
            background(publish_numbered, pub, range(FLOOD))
            expect_numbered(sub, range(FLOOD))
    del sub
    gc.collect()
    assert kept.tobytes() == numbered(7)


@pytest.mark.parametrize("options", [{"on_slow": "drop"}, {"flow_control": False}])
def test_dropping_never_overwrites_a_kept_view(mq, make_config, options):
    config = make_config(buffer_size=SMALL_BUFFER, flow_control=options.get("flow_control", True))
    sub = mq.subscriber("t", copy=False, on_slow=options.get("on_slow"), config=config)
    pub = mq.publisher()
    publish_numbered(pub, range(FLOOD))
    kept = sub.receive(timeout=WAIT)
    publish_numbered(pub, range(FLOOD, 2 * FLOOD))
    pub.flush(timeout=WAIT)
    received = read_until_full(sub, 1)
    until(lambda: received + sub.dropped == 2 * FLOOD)
    assert kept.data == numbered(0)


@pytest.mark.parametrize("joins", ["at once", "later"])
def test_a_member_of_a_group_is_told_of_a_kept_view_too(mq, joins):
    sub = mq.subscriber(*["t"] * (joins == "at once"), group="pool", copy=False)
    sub.subscribe("t", group="pool")
    background(publish_numbered, mq.publisher(), range(FLOOD))
    kept = sub.receive(timeout=WAIT)
    stopped = read_until_full(sub, 1)
    del kept
    expect_numbered(sub, range(stopped, FLOOD))


def test_a_view_can_be_published_on(mq, pub, sub):
    sub.unsubscribe(">")
    sub.subscribe("t")
    end = mq.subscriber("forwarded")
    publish_numbered(pub, [7])
    pub.publish("forwarded", sub.receive(timeout=WAIT).data)
    expect_numbered(end, [7])


def test_arrow_batches_can_be_kept_without_end(pub, sub):
    background(publish_numbered, pub, range(FLOOD))
    batches = []
    while sum(map(len, batches)) < FLOOD:
        batches.append(sub.receive_arrow(timeout=WAIT))
    values = pa.Table.from_batches(batches)["value"].to_pylist()
    assert values == [numbered(number) for number in range(FLOOD)]
