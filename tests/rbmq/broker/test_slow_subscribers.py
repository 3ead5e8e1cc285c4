import itertools
import random
import time

import pytest

import rbmq
from tests.support.brokers import (
    FLOOD,
    SMALL_BUFFER,
    Embedded,
    expect_numbered,
    numbered,
    publish_numbered,
    publish_until_held,
    record_size,
)
from tests.support.children import pause, say
from tests.support.inboxes import gather, numbers_of
from tests.support.outages import restart
from tests.support.waiting import BRIEF, SILENCE, WAIT, background, until

LOADS = [(FLOOD, 1000), (60, 40_000), (20, 3 * SMALL_BUFFER)]


def flood(mq, count=FLOOD, size=1000, **options):
    """Fails unless a publisher and a subscriber that keeps up, with these options, get through."""
    with mq.subscriber("t", **options) as keen:
        pub = mq.publisher()
        publishing = background(publish_numbered, pub, range(count), size=size)
        expect_numbered(keen, range(count), size)
        publishing.result(WAIT)
        pub.flush(timeout=WAIT)
    return pub


def room_for(size):
    """How many messages a subscriber that reads none is handed. An empty buffer takes any one."""
    return max(1, SMALL_BUFFER // record_size(size))


def read_until_cut_off(sub, reason):
    messages = []
    with pytest.raises(rbmq.ConnectionLost, match=reason):
        background(messages.extend, sub).result(WAIT)
    return numbers_of(messages)


@pytest.mark.every_transport
@pytest.mark.parametrize(("count", "size"), LOADS)
def test_a_stalled_drop_reader_slows_nobody_and_its_count_is_exact(mq, count, size):
    slow = mq.subscriber("t", on_slow="drop")
    pub = flood(mq, count, size)
    (numbers,) = gather([slow], count)
    assert numbers == list(range(len(numbers)))
    assert len(numbers) == count - slow.dropped == room_for(size)
    (entry,) = [each for each in mq.broker.stats()["subscribers"] if each["on_slow"] == "drop"]
    assert (entry["messages"], entry["dropped"]) == (len(numbers), slow.dropped)
    until(lambda: not any(each["backlog"] for each in mq.broker.stats()["subscribers"]))
    publish_numbered(pub, [count], size=size)
    expect_numbered(slow, [count], size)


def test_dropped_covers_each_gap_by_the_time_the_next_message_is_received(mq):
    def publish():
        for number in range(count):
            size = dice.choice([8, 200, 1000, 1000, 20_000, 100_000])
            pub.publish("t", numbered(number, size))

    slow, pub, dice, count = (
        mq.subscriber("t", on_slow="drop"),
        mq.publisher(),
        random.Random(1),
        3000,
    )
    publishing, numbers = background(publish), []
    until(lambda: slow.dropped)
    deadline = time.monotonic() + WAIT
    while len(numbers) + slow.dropped < count and time.monotonic() < deadline:
        try:
            numbers += numbers_of([slow.receive(timeout=BRIEF)])
        except TimeoutError:
            continue
        assert slow.dropped >= numbers[-1] + 1 - len(numbers)
    publishing.result(WAIT)
    assert numbers == sorted(set(numbers))
    assert len(numbers) + slow.dropped == count


@pytest.mark.parametrize("on_slow", ["drop", "disconnect"])
def test_a_reader_that_keeps_up_loses_nothing_whatever_the_sizes(mq, on_slow):
    sub, pub = mq.subscriber("t", on_slow=on_slow), mq.publisher()
    for number in range(300):
        size = [1000, 8, 5000][number % 3]
        publish_numbered(pub, [number], size=size)
        expect_numbered(sub, [number], size)
    for size in [SMALL_BUFFER - 104, 40_000, 3 * SMALL_BUFFER, 8, SMALL_BUFFER]:
        until(lambda: mq.broker.stats()["subscribers"][0]["backlog"] == 0)
        publish_numbered(pub, [1], size=size)
        expect_numbered(sub, [1], size)
    assert sub.dropped == 0


def test_drops_are_logged_while_the_reader_does_nothing(mq, caplog):
    slow = mq.subscriber("t", on_slow="drop", name="laggard")
    flood(mq)
    (entry,) = [each for each in mq.broker.stats()["subscribers"] if each["name"] == "laggard"]
    until(lambda: f"({entry['dropped']} in all)" in caplog.text)
    warnings = [record for record in caplog.records if "dropped" in record.getMessage()]
    assert all(each.levelname == "WARNING" and "laggard" in each.getMessage() for each in warnings)
    assert slow.dropped == entry["dropped"]


def test_dropped_adds_up_across_a_restart(mq, own):
    slow, received = mq.subscriber("t", on_slow="drop"), 0
    for total in (FLOOD, 2 * FLOOD):
        flood(mq).close()
        received += len(gather([slow], total - received)[0])
        restart(mq, own, slow)
        assert received + slow.dropped == total


@pytest.mark.every_transport
@pytest.mark.parametrize("on_slow", ["drop", "disconnect"])
@pytest.mark.parametrize("size", [8000, 3 * SMALL_BUFFER])
def test_a_frozen_reader_slows_nobody(listen, make_config, own, spawn, on_slow, size):
    def stall(address, on_slow):
        with rbmq.Subscriber(address, "t", on_slow=on_slow, timeout=WAIT):
            say("subscribed")
            pause()

    mq = Embedded(listen, make_config(buffer_size=SMALL_BUFFER, peer_timeout=10 * WAIT), own)
    # More than its socket takes in, and than the publisher's buffer holds.
    roomy = make_config(buffer_size="8MiB", peer_timeout=10 * WAIT)
    child = spawn(stall, mq.address, on_slow, config=roomy)
    child.hear()
    child.freeze()
    flood(mq, (10 << 20) // size, size)


@pytest.mark.every_transport
@pytest.mark.parametrize(("count", "size"), LOADS)
def test_disconnect_raises_after_what_had_arrived_and_slows_nobody(mq, count, size):
    slow = mq.subscriber("t", on_slow="disconnect")
    flood(mq, count, size)
    numbers = read_until_cut_off(slow, "disconnect")
    assert numbers == list(range(len(numbers)))
    assert 1 <= len(numbers) <= room_for(size)


def test_a_disconnected_subscriber_stays_away(mq, own):
    slow = mq.subscriber("t", on_slow="disconnect")
    flood(mq)
    read_until_cut_off(slow, "disconnect")
    until(lambda: mq.names("subscribers") == [])
    witness = mq.subscriber("t", name="witness")
    restart(mq, own, witness)
    for call in [slow.receive, slow.receive_many, lambda: slow.subscribe("u")]:
        assert isinstance(background(call).exception(WAIT), rbmq.ConnectionLost)
    assert (slow.reconnects, mq.names("subscribers")) == (0, ["witness"])


def test_without_flow_control_the_default_is_to_drop(listen, make_config, own):
    mq = Embedded(listen, make_config(buffer_size=SMALL_BUFFER, flow_control=False), own)
    slow, pub = mq.subscriber("t"), mq.publisher()
    background(publish_numbered, pub, range(FLOOD)).result(WAIT)
    pub.flush(timeout=WAIT)
    assert len(gather([slow], FLOOD)[0]) == FLOOD - slow.dropped == room_for(1000)


@pytest.mark.parametrize(("flow_control", "on_slow"), [(True, None), (False, "block")])
def test_block_holds_the_publisher_and_drops_nothing(
    listen, make_config, own, flow_control, on_slow
):
    mq = Embedded(listen, make_config(buffer_size=SMALL_BUFFER, flow_control=flow_control), own)
    slow = mq.subscriber("t", on_slow=on_slow)
    expect_numbered(slow, range(publish_until_held(mq.publisher())))
    assert slow.dropped == 0


@pytest.mark.parametrize("on_slow", ["skip", "", 1])
def test_an_unknown_policy_is_refused_with_the_choices(mq, on_slow):
    with pytest.raises(ValueError, match=r"block.*drop.*disconnect"):
        mq.subscriber("t", on_slow=on_slow)


def strict_broker(listen, make_config, own, max_stall):
    config = make_config(buffer_size=SMALL_BUFFER, broker={"max_stall": max_stall})
    return Embedded(listen, config, own)


@pytest.mark.parametrize("group", [None, "pool"])
@pytest.mark.parametrize(("count", "size"), LOADS)
def test_max_stall_cuts_off_a_subscriber_that_frees_nothing(
    listen, make_config, own, group, count, size
):
    mq = strict_broker(listen, make_config, own, SILENCE / 2)
    stalled, started = mq.subscriber("t", group=group), time.monotonic()
    # With room for everything, the other subscriber is in no danger however slowly it reads.
    flood(mq, count, size, config=make_config(buffer_size="8MiB"))
    assert time.monotonic() - started >= SILENCE / 2
    numbers = read_until_cut_off(stalled, "max_stall")
    assert numbers == list(range(len(numbers)))
    assert stalled.reconnects == 0


def longest_pause_if_cut_off(slow):
    """Reads a flood, slowly at first. Gives None if that went well."""
    moments = [time.monotonic()]
    try:
        for number in range(FLOOD):
            # All of these together free less than is worth a credit.
            if number < 10:
                time.sleep(SILENCE / 5)
            expect_numbered(slow, [number])
            moments.append(time.monotonic())
    except rbmq.ConnectionLost:
        return max(later - earlier for earlier, later in itertools.pairwise(moments))
    return None


def test_max_stall_spares_the_slow_the_idle_and_those_who_drop(listen, make_config, own):
    mq = strict_broker(listen, make_config, own, SILENCE)
    slow, idle, dropper = mq.subscriber("t"), mq.subscriber("u"), mq.subscriber("t", on_slow="drop")
    pub = mq.publisher()
    pub.publish("u", b"unread")
    publishing = background(publish_numbered, pub, range(FLOOD))
    longest = longest_pause_if_cut_off(slow)
    # A busy machine can turn a slow reader into a stalled one. The broker learns of each receive
    # some looks later, so the pause that it sees may be longer than this one.
    assert longest is None or longest > 0.7 * SILENCE
    publishing.result(WAIT)
    assert idle.receive(timeout=WAIT).data == b"unread"
    gather([dropper], FLOOD)
    assert len(mq.names("subscribers")) == (2 if longest else 3)
