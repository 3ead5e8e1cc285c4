import itertools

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
    receive_until,
)
from tests.support.children import pause, say
from tests.support.inboxes import drain, gather, numbers_of
from tests.support.outages import restart
from tests.support.waiting import WAIT, background, blocked, until


def members(mq, count, group="pool", **options):
    return [mq.subscriber("t", group=group, **options) for _ in range(count)]


def handed(mq):
    return [each["messages"] for each in mq.broker.stats()["subscribers"]]


def assert_shared_out(shares, count):
    assert sorted(itertools.chain(*shares)) == list(range(count))
    assert all(share == sorted(share) for share in shares)


@pytest.mark.parametrize(("count", "size"), [(FLOOD, 1000), (60, 40_000), (20, 3 * SMALL_BUFFER)])
def test_each_message_goes_to_one_member(mq, count, size):
    pool = members(mq, 3)
    background(publish_numbered, mq.publisher(), range(count), size=size)
    shares = gather(pool, count)
    assert_shared_out(shares, count)
    assert all(shares)


def test_members_that_have_yet_to_receive_are_handed_one_message_each(mq):
    pool, pub = members(mq, 3), mq.publisher()
    pub.publish_many("t", [number.to_bytes(8, "little") for number in range(30)])
    pub.flush(timeout=WAIT)
    until(lambda: handed(mq) == [1, 1, 1])
    assert sorted(numbers_of([member.receive(WAIT) for member in pool])) == [0, 1, 2]


def test_each_group_and_each_plain_subscriber_gets_every_message(mq):
    ours, theirs, plain = members(mq, 2, "ours"), members(mq, 2, "théirs"), mq.subscriber("t")
    publish_numbered(mq.publisher(), range(40))
    assert_shared_out(gather(ours, 40), 40)
    assert_shared_out(gather(theirs, 40), 40)
    expect_numbered(plain, range(40))


def test_a_member_gets_only_what_its_own_pattern_matches(mq):
    wide, narrow = mq.subscriber("job.*", group="pool"), mq.subscriber("job.b", group="pool")
    pub = mq.publisher()
    publish_numbered(pub, range(10), "job.a")
    publish_numbered(pub, range(10, 20), "job.b")
    shares = gather([wide, narrow], 20)
    assert_shared_out(shares, 20)
    assert min(shares[1]) >= 10


def test_a_message_that_matches_a_member_in_several_ways_arrives_once(mq):
    sub, pub = mq.subscriber("t", "*", group="pool"), mq.publisher()
    sub.subscribe("t", group="other")
    sub.subscribe(">")
    publish_numbered(pub, range(10))
    pub.publish("end", b"")
    assert numbers_of(receive_until(sub, "end")) == list(range(10))


def test_one_subscriber_can_share_one_topic_and_get_all_of_another(mq):
    pool, pub = [mq.subscriber("end") for _ in range(2)], mq.publisher()
    for member in pool:
        member.subscribe("t", group="pool")
    publish_numbered(pub, range(10))
    pub.publish("end", b"")
    shares = [numbers_of(receive_until(member, "end")) for member in pool]
    assert_shared_out(shares, 10)
    assert all(shares)


def test_a_message_outside_the_group_does_not_overtake_the_backlog(mq):
    member, pub = mq.subscriber("mark"), mq.publisher()
    member.subscribe("t", group="pool")
    for start in range(0, 30, 10):
        publish_numbered(pub, range(start, start + 10), size=8)
        pub.publish("mark", b"")
    pub.close(WAIT)
    for start in range(0, 30, 10):
        assert numbers_of(receive_until(member, "mark")) == list(range(start, start + 10))


def test_the_patterns_of_one_member_keep_their_order(mq):
    member, pub = mq.subscriber("a", "b", "c", group="pool"), mq.publisher()
    for number in range(60):
        pub.publish("aabcb"[number % 5], numbered(number, 8))
    expect_numbered(member, range(60), size=8)


@pytest.mark.parametrize("leave", [lambda sub: sub.unsubscribe("t"), rbmq.Subscriber.close])
def test_the_others_take_over_from_a_member_that_leaves(mq, leave):
    leaver, stayer = members(mq, 2)
    leave(leaver)
    until(lambda: sum("t" in each["patterns"] for each in mq.broker.stats()["subscribers"]) == 1)
    publish_numbered(mq.publisher(), range(10))
    expect_numbered(stayer, range(10))


def test_a_group_without_members_keeps_nothing(mq):
    (member,), pub = members(mq, 1), mq.publisher()
    member.unsubscribe("t")
    publish_numbered(pub, range(5))
    pub.flush(timeout=WAIT)
    member.subscribe("t", group="pool")
    publish_numbered(pub, [5])
    expect_numbered(member, [5])
    assert mq.broker.stats()["unmatched"] == 5


@pytest.mark.parametrize("on_slow", ["block", "drop", "disconnect"])
@pytest.mark.parametrize(("count", "size"), [(FLOOD, 1000), (20, 3 * SMALL_BUFFER)])
def test_a_hung_member_does_not_stop_its_group(mq, on_slow, count, size):
    (hung,), (worker,), pub = members(mq, 1, on_slow=on_slow), members(mq, 1), mq.publisher()
    worker.subscribe("over")
    reading = background(receive_until, worker, "over")
    background(publish_numbered, pub, range(count), size=size).result(WAIT)
    pub.publish("over", b"")
    done = numbers_of(reading.result(WAIT))
    assert count - len(done) <= max(1, SMALL_BUFFER // size)
    assert_shared_out([done, *gather([hung], count - len(done))], count)


@pytest.mark.every_transport
@pytest.mark.parametrize(("fate", "size"), [("freeze", 1000), ("kill", 1000), ("freeze", 20_000)])
def test_a_lost_member_holds_up_only_the_message_that_it_was_handed(
    listen, make_config, own, spawn, fate, size
):
    def work(address):
        with rbmq.Subscriber(address, "t", group="pool", timeout=WAIT):
            say("joined")
            pause()

    # The group must go on long before the broker gives the member up.
    patient = {"peer_timeout": 10 * WAIT, "broker": {"resume_within": 10 * WAIT}}
    mq = Embedded(listen, make_config(buffer_size=SMALL_BUFFER, **patient), own)
    child = spawn(work, mq.address, config=mq.config)
    child.hear()
    worker, pub = mq.subscriber("over"), mq.publisher()
    worker.subscribe("t", group="pool")
    getattr(child, fate)()
    # The broker may yet deal to one that is frozen, but not to one that it knows to be away.
    until(lambda: len(mq.names("subscribers")) == 1 + (fate == "freeze"))
    reading = background(receive_until, worker, "over")
    background(publish_numbered, pub, range(FLOOD), size=size).result(WAIT)
    pub.publish("over", b"")
    done = numbers_of(reading.result(WAIT))
    assert done == sorted(set(done))
    assert FLOOD - len(done) == (fate == "freeze")


def test_a_group_that_is_full_holds_the_publisher_and_loses_nothing(mq):
    pool = members(mq, 2)
    count = publish_until_held(mq.publisher())
    assert_shared_out(gather(pool, count), count)


@pytest.mark.parametrize("relief", ["a member reads", "a member joins"])
def test_any_member_with_room_frees_a_held_publisher(mq, relief):
    pool, pub = members(mq, 3), mq.publisher()
    publishing = blocked(publish_numbered, pub, range(FLOOD))
    reader = pool[1] if relief == "a member reads" else members(mq, 1)[0]
    reader.subscribe("over")
    reading = background(receive_until, reader, "over")
    publishing.result(WAIT)
    pub.publish("over", b"")
    done = numbers_of(reading.result(WAIT))
    stalled = [member for member in pool if member is not reader]
    assert_shared_out([done, *gather(stalled, FLOOD - len(done))], FLOOD)


def test_a_full_group_of_droppers_holds_nobody_and_counts_each_message_once(mq):
    pool, pub = members(mq, 2, on_slow="drop"), mq.publisher()
    background(publish_numbered, pub, range(FLOOD)).result(WAIT)
    pub.flush(timeout=WAIT)
    received = sum(map(len, gather(pool, FLOOD)))
    assert received + sum(member.dropped for member in pool) == FLOOD > received
    assert [drain(member) for member in pool] == [[], []]


def test_members_are_members_again_after_a_restart(mq, own):
    first, second = mq.subscriber("t", group="pool"), mq.subscriber()
    second.subscribe("t", group="pool")
    restart(mq, own, first, second)
    publish_numbered(mq.publisher(), range(10))
    shares = gather([first, second], 10)
    assert_shared_out(shares, 10)
    assert all(shares)


@pytest.mark.parametrize(("group", "error"), [("", ValueError), (7, TypeError), (b"x", TypeError)])
def test_a_bad_group_is_refused(mq, sub, group, error):
    with pytest.raises(error, match="group"):
        mq.subscriber("t", group=group)
    with pytest.raises(error, match="group"):
        sub.subscribe("t", group=group)
