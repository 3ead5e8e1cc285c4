"""That RDMA is used as RDMA: by the device's counters, the work requests and the kernel's lists."""

import random
import re
import time

import pytest

import rbmq
import rocketbufs as rb
from tests.support.brokers import Embedded
from tests.support.children import pause, say
from tests.support.links import BID, SIZE, Net, chunk, expect_chunks, take, write_chunks
from tests.support.owner import Owner
from tests.support.resources import sleeps, spins
from tests.support.verbs import (
    INLINE,
    SIGNALLED,
    WRITE_WITH_IMMEDIATE,
    Spy,
    build_spy,
    kernel_objects,
    limit_locked_memory,
    packets_received,
)
from tests.support.waiting import BRIEF, WAIT, background, until

pytestmark = pytest.mark.rdma_only

LARGEST_PACKET = 4096
LOCKED_MEMORY = r"needs (\d+) KiB more of locked memory.*RLIMIT_MEMLOCK.*`ulimit -l unlimited`"


@pytest.fixture(scope="module")
def spy(tmp_path_factory):
    return build_spy(tmp_path_factory.mktemp("spy"))


def writes_among(requests):
    return [request for request in requests if request.opcode == WRITE_WITH_IMMEDIATE]


@pytest.mark.alone
@pytest.mark.parametrize("transport", ["rdma", "tcp"])
def test_the_device_counts_the_packets_of_payloads_over_rdma_and_of_no_others(
    net, make_config, transport
):
    payload, count = chunk(0, 1 << 18), 16
    link = net.link(len(payload), len(payload), config=make_config(transport=transport))
    # The kernel may repeat a reading that is only milliseconds old.
    time.sleep(BRIEF)
    before = packets_received()
    for _ in range(count):
        link.out.write(BID, payload, timeout=WAIT)
        assert take(link.rin) == (BID, payload)
    time.sleep(BRIEF)
    packets, least = packets_received() - before, count * len(payload) // LARGEST_PACKET
    assert packets >= least if transport == "rdma" else packets < least / 10


@pytest.mark.parametrize("call", ["publish", "publish_many"])
def test_a_burst_of_small_messages_takes_twenty_times_fewer_work_requests(spawn, listen, spy, call):
    def burst(listen, library, call, count):
        spy = Spy(library)
        with Owner() as own:
            mq = Embedded(listen, None, own)
            sub, pub = mq.subscriber("t"), mq.publisher()
            payloads, received = [b"%64d" % number for number in range(count)], []
            # The first long write registers its ring, and a burst would pile up behind that.
            pub.publish("t", bytes(10_000))
            sub.receive(timeout=WAIT)
            with spy.watch() as requests:
                if call == "publish_many":
                    pub.publish_many("t", payloads)
                else:
                    for payload in payloads:
                        pub.publish("t", payload)
                while len(received) < count:
                    received += sub.receive_many(timeout=WAIT)
            assert [message.data for message in received] == payloads
            say((len(requests), sum(write.size for write in writes_among(requests))))

    count = 20_000
    # These are all the requests of the publisher, the broker and the subscriber together.
    requests, written = spawn(burst, listen, spy, call, count).hear()
    print(f"{count} messages took {requests} work requests")
    assert written >= 2 * 64 * count
    assert 20 * requests <= count


def test_small_segments_go_inline_many_to_a_post_and_few_are_signalled(spawn, listen, spy):
    def release_a_backlog(listen, library, count):
        spy = Spy(library)
        link = Net(listen).link(2 * SIZE, SIZE)
        link.out.write(BID, bytes(SIZE))
        link.out.flush()
        with spy.watch() as requests:
            for _ in range(count):
                link.out.write(BID, b"small")
            say([len(take(link.rin)[1]) for _ in range(count + 1)])
        say([(write.post, write.flags) for write in writes_among(requests)])

    count = 1000
    child = spawn(release_a_backlog, listen, spy, count)
    assert child.hear() == [SIZE] + [5] * count
    writes = child.hear()
    assert [bool(flags & INLINE) for _, flags in writes] == [True] * count
    assert len({post for post, _ in writes}) < count / 10
    assert 0 < sum(bool(flags & SIGNALLED) for _, flags in writes) < count / 10


def test_a_splice_writes_from_the_very_bytes_that_were_written_to_it(spawn, listen, spy):
    def relay(listen, library, count):
        spy, net = Spy(library), Net(listen)
        link = net.link()
        end = net.splice(link.rin).rin
        with spy.watch() as requests:
            for number in range(count):
                link.out.write(BID, chunk(number, 5000))
                assert take(end) == (BID, chunk(number, 5000))
        say([(write.source, write.target, write.size) for write in writes_among(requests)])

    sources, targets, sizes = zip(*spawn(relay, listen, spy, 20).hear(), strict=True)
    assert sizes == (5000,) * 40
    assert targets[::2] == sources[1::2]


def test_each_connection_has_keys_of_its_own_and_the_kernel_keeps_none_after_it(spawn, listen):
    def come_and_go(listen):
        def census():
            return {kind: len(kernel_objects(kind)) for kind in ("qp", "cq", "pd", "mr", "cm_id")}

        kept = Net(listen).link()
        before = census()
        with Owner() as own:
            links = [Net(listen, own=own).link() for _ in range(3)]
            say([queues["pdn"] for queues in kernel_objects("qp")])
            keys = len(kernel_objects("mr"))
            links[0].rin.unsubscribe(BID)
            until(lambda: len(kernel_objects("mr")) == keys - 1)
            write_chunks(links[1].out, [1])
            expect_chunks(links[1].rin, [1])
        until(lambda: census() == before)
        say(before)
        return kept

    child = spawn(come_and_go, listen)
    domains = child.hear()
    assert len(domains) == len(set(domains)) == 8
    assert all(child.hear().values())


@pytest.mark.alone
@pytest.mark.parametrize("busy", [True, False])
def test_busy_poll_spins_in_place_of_sleeping_and_moves_the_same_bytes(
    spawn, listen, make_config, busy
):
    def stream_and_idle(listen):
        with Owner() as own:
            net = Net(listen, own=own)
            link = net.link()
            end = net.splice(link.rin).rin
            background(write_chunks, link.out, range(300))
            expect_chunks(end, range(300))
            say("idle")
            pause()

    child = spawn(stream_and_idle, listen, config=make_config(rdma={"busy_poll": busy}))
    child.hear()
    if busy:
        until(lambda: spins(child.pid))
        assert not sleeps(child.pid)
    else:
        until(lambda: sleeps(child.pid))
    child.resume()
    child.ends_cleanly()


def tell_the_error(call, *args):
    try:
        call(*args)
    except rb.Error as error:
        say((type(error).__name__, str(error)))


def test_too_little_locked_memory_to_connect_is_named_with_the_fix(net, spawn):
    def connect(address):
        limit_locked_memory(65_536)
        tell_the_error(rb.Connection, address)

    kind, message = spawn(connect, net.listener().address).hear()
    assert kind == "TransportUnavailable"
    assert re.search(LOCKED_MEMORY, message)
    assert "is 64 KiB" in message


def test_a_listener_with_too_little_locked_memory_tells_its_client(net, spawn, listen):
    def serve(listen):
        limit_locked_memory(65_536)
        with rb.Listener(listen) as listener:
            say(listener.address)
            pause()

    with pytest.raises(rb.ConnectionLost, match=r"refused.*locked memory.*ulimit -l"):
        net.connect(spawn(serve, listen).hear())


def test_a_ring_over_the_locked_memory_limit_is_named_and_a_smaller_one_works(spawn, listen):
    def subscribe(listen):
        limit_locked_memory(4 << 20)
        link = Net(listen).link()
        tell_the_error(link.rin.subscribe, 8, 4 << 20)
        link.out.create_buffer(8, SIZE)
        link.rin.subscribe(8, SIZE)
        link.out.write(8, b"fits")
        say(take(link.rin))

    child = spawn(subscribe, listen)
    kind, message = child.hear()
    assert kind == "TransportUnavailable"
    # A ring is mapped twice, and counts twice.
    assert re.search(LOCKED_MEMORY, message)[1] == "8192"
    assert child.hear() == (8, b"fits")


def test_a_ring_that_cannot_be_locked_is_sent_from_as_copies(net, spawn):
    segments = [random.Random(size).randbytes(size) for size in (513, 1024, 1025, 300_000, 1)]

    def send(address, sizes):
        limit_locked_memory(4 << 20)
        with rb.ROut(rb.Connection(address, timeout=WAIT)) as out:
            out.create_buffer(BID, 4 << 20)
            pause()
            for size in sizes:
                out.write(BID, random.Random(size).randbytes(size))

    listener = net.listener()
    child = spawn(send, listener.address, [len(segment) for segment in segments])
    rin = net.rin(listener.accept(timeout=WAIT))
    rin.subscribe(BID, 1 << 20, timeout=WAIT)
    child.resume()
    assert [take(rin) for _ in segments] == [(BID, segment) for segment in segments]
    child.ends_cleanly()


def test_a_publisher_over_the_locked_memory_limit_loses_nothing(spawn, listen, config, own):
    payload = random.Random(0).randbytes(10_000)

    def publish(address, payload):
        limit_locked_memory(4 << 20)
        large = rb.Config(transport="rdma", buffer_size="2MiB")
        with rbmq.Publisher(address, config=large, timeout=WAIT) as pub:
            pub.publish("t", payload)

    mq = Embedded(listen, config, own)
    sub = mq.subscriber("t")
    spawn(publish, mq.address, payload).ends_cleanly()
    assert sub.receive(WAIT).data == payload


def test_the_defaults_work_within_the_usual_limit_on_locked_memory(spawn, listen):
    def serve(listen):
        limit_locked_memory(8 << 20)
        with rbmq.Broker(listen) as broker:
            say(broker.address)
            pause()

    def use(address):
        limit_locked_memory(8 << 20)
        usual, large = rb.Config(), bytes(range(256)) * 8192
        with (
            rbmq.Subscriber(address, "t", group="g", config=usual, timeout=WAIT) as sub,
            rbmq.Publisher(address, config=usual, timeout=WAIT) as pub,
        ):
            asking = background(pub.request, "t", large, timeout=WAIT)
            request = sub.receive(WAIT)
            request.reply(request.data)
            say(asking.result(WAIT).data == large)

    client = spawn(use, f"rdma://{spawn(serve, listen).hear()}")
    assert client.hear() is True
    client.ends_cleanly()


def test_buffers_of_the_default_size_work_within_that_limit_too(spawn, listen):
    def relay(listen):
        limit_locked_memory(8 << 20)
        net = Net(listen)
        link = net.link(None, None)
        end = net.splice(link.rin, None).rin
        write_chunks(link.out, [1])
        say(take(end))

    assert spawn(relay, listen).hear() == (BID, chunk(1))
