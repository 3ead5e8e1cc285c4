"""Over shared memory, a large payload is written once and read where it lies."""

import ctypes
import mmap
import random
import resource

import numpy as np
import pytest

import rbmq
from tests.support.brokers import Embedded, Separate, expect_numbered, numbered, publish_numbered
from tests.support.children import pause, say
from tests.support.logs import Logged, config_with_logs
from tests.support.outages import Restartable, await_reconnect
from tests.support.resources import leaks, shared_memory
from tests.support.waiting import BRIEF, WAIT, background, many, until

pytestmark = pytest.mark.shm_only

SIZE = 40_000


@pytest.fixture
def mq(listen, make_config, own):
    return Embedded(listen, make_config(buffer_size="512KiB"), own)


def mapping_of(data):
    address = np.frombuffer(data, np.uint8).ctypes.data
    return next((each for each in shared_memory() if 0 <= address - each.start < each.size), None)


def is_lent(data):
    return (mapping := mapping_of(data)) is not None and not mapping.is_writable


def flood(pub, sub, numbers):
    sending = background(publish_numbered, pub, numbers, size=SIZE)
    expect_numbered(sub, numbers, SIZE)
    sending.result(WAIT)


@pytest.mark.parametrize("size", [SIZE, 4 << 20])
def test_every_subscriber_reads_the_memory_that_the_publisher_wrote(mq, size):
    subs = [mq.subscriber("t", copy=False), mq.subscriber("t", copy=False, group="g")]
    pub = mq.publisher()
    with pub.claim("t", size) as view:
        pool = mapping_of(view).inode
    pub.publish("t", numbered(1, size))
    for expected in (0, 1):
        for sub in subs:
            data = sub.receive(timeout=WAIT).data
            assert data == numbered(expected, size)
            assert is_lent(data)
            assert mapping_of(data).inode == pool


def test_a_subscriber_cannot_make_a_pool_writable(mq):
    sub, libc = mq.subscriber("t", copy=False), ctypes.CDLL(None)
    mq.publisher().publish("t", numbered(1, SIZE))
    data = sub.receive(timeout=WAIT).data
    pool = mapping_of(data)
    start, size = ctypes.c_void_p(pool.start), ctypes.c_size_t(pool.size)
    assert libc.mprotect(start, size, mmap.PROT_READ | mmap.PROT_WRITE) == -1
    assert libc.madvise(start, size, mmap.MADV_REMOVE) == -1
    assert data == numbered(1, SIZE)


def snoop(address, marks):
    """Says which of the marks are anywhere in the memory that it shares."""
    sub = rbmq.Subscriber(address, "open", copy=False, timeout=WAIT)
    say("subscribed")
    kept = sub.receive(timeout=WAIT)
    for _ in range(2):
        pause()
        memory = b"".join(ctypes.string_at(each.start, each.size) for each in shared_memory())
        sub.close()
        say([mark for mark in marks if mark * 100 in memory])
    say(bytes(kept.data[:5]))


def test_a_subscriber_shares_nothing_of_other_topics_or_of_later_messages(mq, spawn):
    child = spawn(snoop, mq.address, [b"first", b"other", b"later"], config=mq.config)
    assert child.hear() == "subscribed"
    sub, pub = mq.subscriber(">"), mq.publisher()

    def pass_on(topic, mark):
        pub.publish(topic, mark * SIZE)
        assert sub.receive(timeout=WAIT).data == mark * SIZE

    pass_on("open", b"first")
    for _ in range(30):
        pass_on("closed", b"other")
    child.resume()
    assert child.hear() == [b"first"]
    until(lambda: len(mq.names("subscribers")) == 1)
    pass_on("closed", b"other")
    pub.flush(WAIT)
    for _ in range(30):
        pass_on("open", b"later")
    child.resume()
    assert child.hear() == [b"first"]
    assert child.hear() == b"first"


@pytest.mark.parametrize("ending", ["none", "subscriber", "publisher", "broker"])
def test_a_view_keeps_its_bytes_whatever_follows(listen, config, own, spawn, ending):
    mq = Restartable(listen, config, own, spawn)
    keeper, sub, pub = mq.subscriber("t", copy=False), mq.subscriber("t"), mq.publisher()
    flood(pub, sub, [1])
    view = keeper.receive(timeout=WAIT).data
    assert is_lent(view)
    if ending == "none":
        keeper.unsubscribe("t")
    elif ending == "subscriber":
        keeper.close()
    elif ending == "publisher":
        keeper.unsubscribe("t")
        pub.close(WAIT)
        pub = mq.publisher()
    else:
        pub.close(WAIT)
        keeper.unsubscribe("t")
        mq.restart("kill")
        await_reconnect(sub)
        pub = mq.publisher()
    flood(pub, sub, range(2, 500))
    assert view == numbered(1, SIZE)


def test_a_subscriber_that_keeps_every_view_gets_copies_and_then_an_error(mq):
    sub, pub, kept = mq.subscriber("t", copy=False), mq.publisher(), []

    def hoard():
        for number in range(200):
            pub.publish("t", numbered(number, SIZE))
            kept.append(sub.receive(timeout=WAIT).data)

    with pytest.raises(rbmq.BufferFull):
        hoard()
    assert is_lent(kept[0])
    assert not is_lent(kept[-1])
    assert kept == [numbered(number, SIZE) for number in range(len(kept))]


def receive_as(sub, way):
    if way == "arrow":
        batch = sub.receive_arrow(timeout=WAIT)
        return list(zip(batch["topic"].to_pylist(), batch["value"].to_pylist(), strict=True))
    messages = sub.receive_many(timeout=WAIT) if way == "many" else [sub.receive(timeout=WAIT)]
    return [(each.topic, bytes(each.data)) for each in messages]


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("flow_control", [True, "adaptive"])
def test_lent_and_copied_messages_keep_their_order(mq, make_config, copy, flow_control):
    dice, config = random.Random(3), make_config(buffer_size="512KiB", flow_control=flow_control)
    noise = dice.randbytes(1 << 20)
    sizes = [0, 10, 5000, 32767, 32768, 100_001, 300_000, 600_000]
    sent = [
        (f"t.{dice.randrange(20)}", noise[dice.randrange(1000) :][: dice.choice(sizes)])
        for _ in range(many(400))
    ]
    sub, received = mq.subscriber("t.*", copy=copy, config=config), []
    sending = background(mq.publisher(config=config).publish_batch, sent)
    while len(received) < len(sent):
        received += receive_as(sub, dice.choice(["one", "many", "arrow"]))
    sending.result(WAIT)
    assert received == sent


def test_subscribers_on_other_transports_and_with_small_buffers_get_them_too(
    listen, make_config, own
):
    mq = Embedded(listen, make_config(broker={"transports": ["shm", "tcp"]}), own)
    subs = [
        mq.subscriber("t", config=rbmq.Config(transport="tcp")),
        mq.subscriber("t", config=make_config(buffer_size="4KiB")),
    ]
    pub, numbers = mq.publisher(), range(200)
    readings = [background(expect_numbered, sub, numbers, SIZE) for sub in subs]
    for number in numbers:
        pub.publish("t", numbered(number, SIZE), {"note": "x" * (number % 2 * 5000)})
    for reading in readings:
        reading.result(WAIT)


def test_a_log_keeps_them(listen, make_config, own, tmp_path):
    mq = Logged(listen, config_with_logs(make_config, tmp_path, buffer_size="1MiB"), own, tmp_path)
    payloads = [numbered(number, [SIZE, SIZE, 80, 2 << 20][number % 4]) for number in range(40)]
    with mq.publisher() as pub:
        pub.publish_many("t", payloads)
    assert mq.payloads() == payloads


def test_a_member_gives_back_what_it_was_lent(listen, config, own, spawn):
    mq = Restartable(listen, config, own, spawn)
    sub, pub = mq.subscriber("t", group="g"), mq.publisher()
    flood(pub, sub, range(100))
    publish_numbered(pub, range(100, 110), size=SIZE)
    pub.close(WAIT)
    mq.restart("kill")
    await_reconnect(sub)
    received = {sub.receive(timeout=WAIT).data for _ in range(10)}
    assert received == {numbered(number, SIZE) for number in range(100, 110)}


def test_those_that_a_dead_broker_had_not_routed_are_sent_again(listen, make_config, own, spawn):
    mq = Restartable(listen, make_config(buffer_size="512KiB"), own, spawn)
    sub, pub = mq.subscriber("t"), mq.publisher()
    mq.process.freeze()
    payloads = [numbered(number, size) for number, size in enumerate([SIZE, 80, SIZE, 2 << 20])]
    pub.publish_many("t", payloads, timeout=WAIT)
    mq.restart("kill")
    assert [sub.receive(timeout=WAIT).data for _ in payloads] == payloads


def test_create_topic_does_not_wait_for_the_loans_of_another(mq):
    mq.subscriber("t")
    pub = mq.publisher()
    publish_numbered(pub, range(20), size=SIZE)
    pub.create_topic("other", timeout=WAIT)
    with pytest.raises(TimeoutError):
        pub.flush(BRIEF)


def test_a_broker_without_a_descriptor_to_spare_carries_on(listen, config, own, spawn):
    mq = Separate(listen, config, own, spawn)
    sub, pub = mq.subscriber("t"), mq.publisher()
    limits = resource.prlimit(mq.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(mq.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    for number in range(many(1000)):
        size = SIZE if number % 100 == 0 else 8
        pub.publish("t", numbered(number, size))
        expect_numbered(sub, [number], size)
    resource.prlimit(mq.process.pid, resource.RLIMIT_NOFILE, limits)
    assert pub.reconnects == sub.reconnects == 0


def test_nothing_is_left_of_pools_whose_publisher_has_gone(listen, config, own, spawn):
    mq = Separate(listen, config, own, spawn)
    sub = mq.subscriber("t")

    def use():
        with mq.publisher() as pub:
            flood(pub, sub, range(3))

    assert leaks(use, times=10, lasting=1) == {}
    assert leaks(use, mq.process.pid, times=10, lasting=1) == {}
    until(lambda: all(each.is_writable for each in shared_memory(mq.process.pid)))


@pytest.mark.slow
def test_a_pool_that_lies_unused_is_freed(listen, config, own, spawn):
    mq = Separate(listen, config, own, spawn)
    sub, pub = mq.subscriber("t"), mq.publisher()
    flood(pub, sub, range(3))
    assert not all(each.is_writable for each in shared_memory(mq.process.pid))
    until(lambda: all(each.is_writable for each in shared_memory(mq.process.pid)))
    flood(pub, sub, range(3))
