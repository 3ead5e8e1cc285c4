import hashlib
import random
import time

import pyarrow as pa
import pytest

import rbmq
from tests.support.brokers import (
    SMALL_BUFFER,
    Embedded,
    Separate,
    expect_numbered,
    is_held,
    numbered,
    publish_numbered,
    receive_until,
)
from tests.support.inboxes import numbers_of
from tests.support.outages import Remote, await_reconnect, restart
from tests.support.resources import peak_resident_bytes, resident_bytes
from tests.support.waiting import BRIEF, WAIT, background, until

pytestmark = pytest.mark.every_transport

MIB = 1 << 20
LARGE = 10 * SMALL_BUFFER
LIMIT = 3 * SMALL_BUFFER


def noise(size):
    """Unlike a numbered message, it shows a part that is repeated or out of place."""
    return random.Random(size).randbytes(size)


def digests(payloads):
    """Keeps megabytes out of the report of a failure."""
    return [(len(data), hashlib.sha1(data).hexdigest()) for data in payloads]


def expect(sub, payloads):
    assert digests(sub.receive(timeout=WAIT).data for _ in payloads) == digests(payloads)


@pytest.fixture
def strict(make_config):
    return make_config(buffer_size=SMALL_BUFFER, broker={"max_message_size": LIMIT})


def test_every_size_around_that_of_the_buffer_arrives(pub, sub):
    sizes = [*range(SMALL_BUFFER - 40, SMALL_BUFFER + 10), *range(LIMIT - 30, LIMIT + 2)]
    payloads = [noise(size) for size in sizes]
    background(pub.publish_many, "t", payloads)
    expect(sub, payloads)


@pytest.mark.parametrize("way", ["publish", "publish_many", "publish_arrow"])
def test_large_messages_keep_their_place_topic_and_headers(pub, sub, way):
    def publish():
        if way == "publish_many":
            pub.publish_many("a.b", payloads, {"n": 1})
        elif way == "publish_arrow":
            batch = pa.table({"value": payloads, "n": [1] * len(payloads)})
            pub.publish_arrow(batch, topic="a.b", header_columns=["n"])
        else:
            for data in payloads:
                pub.publish("a.b", data, {"n": 1})

    payloads = [noise(size) for size in (1, LARGE, 2, 0, LARGE + 1, LARGE + 2, 3)]
    publishing = background(publish)
    messages = [sub.receive(timeout=WAIT) for _ in payloads]
    publishing.result(WAIT)
    assert digests(message.data for message in messages) == digests(payloads)
    assert all((each.topic, each.headers) == ("a.b", {"n": 1}) for each in messages)


@pytest.mark.parametrize("way", ["receive_many", "receive_arrow"])
def test_large_messages_come_in_batches_too(pub, sub, way):
    payloads, received = [noise(size) for size in (1, 2, LARGE, 3, LARGE + 1, LARGE + 2, 4)], []
    background(pub.publish_many, "t", payloads)
    while len(received) < len(payloads):
        batch = getattr(sub, way)(timeout=WAIT)
        received += [m.data for m in batch] if way == "receive_many" else batch["value"].to_pylist()
    assert digests(received) == digests(payloads)


def test_subscribers_with_buffers_of_any_size_all_get_it(mq, make_config):
    subs = [mq.subscriber("t", config=make_config(buffer_size=size)) for size in (4096, LIMIT, MIB)]
    payloads = [noise(size) for size in (5000, LARGE, 1, 2 * MIB, 2)]
    background(mq.publisher().publish_many, "t", payloads)
    for reading in [background(expect, sub, payloads) for sub in subs]:
        reading.result(WAIT)


@pytest.mark.parametrize("shared", [True, False], ids=["one publisher", "one each"])
def test_large_messages_of_several_threads_do_not_mix(mq, sub, shared):
    def publish(pub, topic):
        for number in range(12):
            pub.publish(topic, numbered(number, LARGE if number % 3 else 8))

    first = mq.publisher()
    for topic in "abc":
        background(publish, first if shared else mq.publisher(), topic)
    messages = [sub.receive(timeout=WAIT) for _ in range(36)]
    for topic in "abc":
        assert numbers_of([each for each in messages if each.topic == topic]) == list(range(12))


def test_receives_that_time_out_in_the_middle_of_one_lose_nothing(pub, sub):
    def poll():
        try:
            return sub.receive(timeout=0)
        except TimeoutError:
            return None

    background(pub.publish, "t", noise(LARGE))
    assert digests([until(poll).data]) == digests([noise(LARGE)])


@pytest.mark.parametrize("timeout", [0, BRIEF])
def test_a_large_publish_that_times_out_sent_nothing(mq, timeout):
    sub, pub, accepted = mq.subscriber("t", "end"), mq.publisher(), []
    for number in range(6):
        try:
            pub.publish("t", numbered(number, LARGE), timeout=timeout)
            accepted.append(number)
        except TimeoutError:
            pass
    assert 0 < len(accepted) < 6
    background(pub.publish, "end", b"")
    assert numbers_of(receive_until(sub, "end")) == accepted


def test_the_caller_may_reuse_its_buffer_once_publish_returns(pub, sub):
    data = bytearray(noise(LARGE))
    background(pub.publish, "t", data).result(WAIT)
    data[:] = bytes(LARGE)
    expect(sub, [noise(LARGE)])


def test_closing_a_publisher_delivers_a_large_message(pub, sub):
    reading = background(expect, sub, [noise(LARGE)])
    pub.publish("t", noise(LARGE))
    pub.close()
    reading.result(WAIT)


def test_a_graceful_stop_hands_over_a_large_message(mq, pub, sub):
    background(pub.publish, "t", noise(LARGE))
    until(lambda: mq.broker.stats()["messages_in"])
    background(mq.broker.close).result(WAIT)
    expect(sub, [noise(LARGE)])


def test_an_oversize_message_is_refused_and_its_neighbours_arrive(listen, strict, own, config):
    mq = Embedded(listen, strict, own)
    # The limit is the broker's, whatever the client's own config says.
    sub, pub = mq.subscriber("t", config=config), mq.publisher(config=config)
    too_large = bytes(LIMIT + 1)
    for number, refused in enumerate(
        [
            lambda: pub.publish("t", too_large),
            lambda: pub.publish_many("t", [too_large]),
            lambda: pub.publish_arrow(pa.table({"value": [b"x", too_large]}), topic="t"),
            lambda: pub.request("t", too_large),
        ]
    ):
        publish_numbered(pub, [number])
        with pytest.raises(rbmq.MessageTooLarge, match=f"{LIMIT}.*max_message_size"):
            refused()
    pub.publish("t", noise(LIMIT), {"headers": "do not count"})
    expect_numbered(sub, range(4))
    expect(sub, [noise(LIMIT)])
    assert pub.reconnects == 0


def test_a_batch_stops_at_an_oversize_message_and_says_how_far_it_got(listen, strict, own):
    mq = Embedded(listen, strict, own)
    sub, pub = mq.subscriber("t"), mq.publisher()
    with pytest.raises(rbmq.MessageTooLarge) as caught:
        pub.publish_many("t", [b"a", b"b", bytes(LIMIT + 1), b"c"])
    assert caught.value.sent == 2
    pub.publish("t", b"d")
    expect(sub, [b"a", b"b", b"d"])


def test_an_oversize_reply_is_refused_and_a_smaller_one_can_follow(listen, strict, own):
    mq = Embedded(listen, strict, own)
    sub = mq.subscriber("t")
    asking = background(mq.publisher().request, "t", b"", timeout=WAIT)
    request = sub.receive(timeout=WAIT)
    with pytest.raises(rbmq.MessageTooLarge):
        request.reply(bytes(LIMIT + 1))
    request.reply(b"too large")
    assert asking.result(WAIT).data == b"too large"


def test_a_publisher_learns_the_limit_of_a_new_broker(mq, pub, sub, own, strict):
    restart(mq, own, pub, sub, config=strict)
    with pytest.raises(rbmq.MessageTooLarge):
        pub.publish("t", bytes(LIMIT + 1))


@pytest.mark.tcp_only
@pytest.mark.parametrize("size", [LIMIT + 1, LARGE])
def test_a_queued_message_that_a_new_broker_refuses_spares_its_neighbours(
    mq, sub, own, strict, make_config, caplog, size, monkeypatch
):
    monkeypatch.setattr("rbmq.broker._drain.PATIENCE", 0)  # for the publisher that is away
    remote = Remote(mq, own)
    pub = remote.publisher(config=make_config(buffer_size=4 * SMALL_BUFFER))
    remote.gateway.go_silent()
    pub.publish("t", b"before")
    pub.publish("t", bytes(size), timeout=WAIT)
    remote.gateway.go_down()
    restart(mq, own, sub, config=strict)
    remote.gateway.is_open = True
    pub.publish("t", b"after", timeout=WAIT)
    expect(sub, [b"before", b"after"])
    until(lambda: "max_message_size" in caplog.text)
    with pytest.raises(rbmq.MessageTooLarge, match=f"gave up 1 unconfirmed .* is now {LIMIT}"):
        pub.flush(WAIT)
    pub.flush(WAIT)


@pytest.mark.tcp_only
@pytest.mark.parametrize("passed", [40, SMALL_BUFFER, LARGE // 2, LARGE - 1])
def test_a_publisher_cut_in_the_middle_sends_it_again_and_it_arrives_once(mq, sub, own, passed):
    remote, payloads = Remote(mq, own), [b"before", noise(LARGE), b"after"]
    pub = remote.publisher()
    remote.gateway.cut_after(passed)
    background(pub.publish_many, "t", payloads)
    expect(sub, payloads)
    await_reconnect(pub)


@pytest.mark.tcp_only
def test_a_publisher_cut_while_it_is_being_delivered_does_not_repeat_it(mq, sub, own):
    remote = Remote(mq, own)
    pub = remote.publisher()
    background(pub.publish_many, "t", [noise(LARGE), b"after"])
    until(lambda: mq.broker.stats()["messages_in"])
    remote.gateway.cut()
    await_reconnect(pub)
    expect(sub, [noise(LARGE), b"after"])


@pytest.mark.tcp_only
@pytest.mark.parametrize("passed", [40, SMALL_BUFFER, LARGE // 2, LARGE - 1])
def test_a_subscriber_cut_in_the_middle_gets_all_of_it_once(mq, pub, sub, own, passed):
    remote = Remote(mq, own)
    exposed = remote.subscriber("t")
    remote.gateway.cut_after(passed, "server")
    reading = background(exposed.receive)
    background(pub.publish, "t", noise(LARGE))
    expect(sub, [noise(LARGE)])
    await_reconnect(exposed)
    pub.publish("t", b"after")
    assert digests([reading.result(WAIT).data]) == digests([noise(LARGE)])
    expect(exposed, [b"after"])


@pytest.mark.heavy
def test_64_mib_arrive_in_order_among_small_ones_with_default_settings(listen, config, own):
    mq = Embedded(listen, config, own)
    sub, pub, large = mq.subscriber("t"), mq.publisher(), noise(MIB - 1) * 64 + noise(64)
    with pytest.raises(rbmq.MessageTooLarge):
        pub.publish("t", large + b"!")
    payloads = [b"a", large, b"b", large, b"c"]
    background(pub.publish_many, "t", payloads)
    assert [sub.receive(timeout=WAIT).data == data for data in payloads] == [True] * 5


@pytest.mark.heavy
@pytest.mark.tcp_only
def test_those_held_by_a_stalled_subscriber_hold_up_nobody_else(listen, config, own, spawn):
    mq, large = Separate(listen, config, own, spawn), noise(MIB) * 60
    stalled, other, admin = mq.subscriber("t", name="stalled"), mq.subscriber("u"), mq.admin()
    for _ in range(5):
        mq.publisher().publish("t", large, timeout=WAIT)
    until(lambda: [each["held_by"] for each in admin.stats()["publishers"]] == ["stalled"] * 5)
    mq.publisher().publish("u", large[: 20 * MIB], timeout=WAIT)
    assert other.receive(timeout=WAIT).data == large[: 20 * MIB]
    assert all(stalled.receive(timeout=WAIT).data == large for _ in range(5))


@pytest.mark.heavy
@pytest.mark.memory_figures
def test_large_messages_do_not_pile_up_behind_a_slow_subscriber(listen, make_config, own, spawn):
    config = make_config(buffer_size=SMALL_BUFFER, broker={"max_memory": "256MiB"})
    mq = Separate(listen, config, own, spawn)
    sub, large = mq.subscriber("t"), noise(MIB) * 16
    pubs, before = [mq.publisher() for _ in range(40)], resident_bytes(mq.process.pid)
    for pub in pubs:
        background(pub.publish, "t", large)
    for _ in pubs:
        time.sleep(0.02)
        assert sub.receive(timeout=WAIT).data == large
    assert peak_resident_bytes(mq.process.pid) - before < 256 * MIB


@pytest.mark.heavy
@pytest.mark.memory_figures
def test_the_brokers_memory_is_bounded_however_many_send_64_mib(
    listen, make_config, own, spawn, carrier
):
    mq = Separate(listen, make_config(broker={"max_memory": "320MiB"}), own, spawn)
    subs, large, admin = [mq.subscriber("t"), mq.subscriber("t")], noise(MIB) * 64, mq.admin()
    pubs, before = [mq.publisher() for _ in range(6)], resident_bytes(mq.process.pid)

    def send(pub):
        pub.publish("t", large)
        pub.flush()

    def count_whole(sub):
        return sum(sub.receive(timeout=WAIT).data == large for _ in pubs)

    def has_taken_all_it_will():
        size = resident_bytes(mq.process.pid)
        time.sleep(2 * BRIEF)
        # What is lent takes none of its memory.
        has_begun = is_held(admin) if carrier == "shm" else before + 64 * MIB < size
        return has_begun and size == resident_bytes(mq.process.pid)

    sending = [background(send, pub) for pub in pubs]
    until(has_taken_all_it_will)
    # One loan may overdraw the subscribers' buffers.
    assert sum(each.done() for each in sending) <= (carrier == "shm")
    assert [each.result(WAIT) for each in [background(count_whole, s) for s in subs]] == [6, 6]
    assert peak_resident_bytes(mq.process.pid) - before < 320 * MIB
    until(lambda: resident_bytes(mq.process.pid) < before + (8 * 8 + 16) * MIB)
