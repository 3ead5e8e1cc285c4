"""A group's backlog waits in the broker, is dealt on demand, and is taken back."""

import threading
import time

import pytest

import rbmq
from rbmq._wire.protocol import number_for
from tests.support.brokers import (
    FLOOD,
    SMALL_BUFFER,
    Embedded,
    expect_numbered,
    numbered,
    publish_numbered,
    publish_until_held,
)
from tests.support.children import pause, say
from tests.support.inboxes import drain, gather, numbers_of
from tests.support.outages import Remote, await_reconnect
from tests.support.users import token, user_keys
from tests.support.waiting import BRIEF, SILENCE, WAIT, background, blocked, until

JOBS = 200
RETURNED = 12
# Longer than the time for which a member is handed messages ahead.
LONG_JOB = 0.06


@pytest.fixture
def hasty(listen, make_config, own):
    config = make_config(buffer_size=SMALL_BUFFER, broker={"resume_within": SILENCE / 2})
    return Embedded(listen, config, own)


def member_of(mq, pattern="t", **options):
    return mq.subscriber(pattern, group="pool", **options)


def publish_jobs(mq, count=JOBS, topic="t"):
    pub = mq.publisher()
    pub.publish_many(topic, [numbered(number, 8) for number in range(count)], timeout=WAIT)
    pub.close(WAIT)


def take(member, count):
    return numbers_of([member.receive(WAIT) for _ in range(count)])


@pytest.mark.every_transport
@pytest.mark.parametrize("buffer_size", [4096, SMALL_BUFFER])
@pytest.mark.parametrize("leave", [lambda sub: sub.unsubscribe("t"), rbmq.Subscriber.close])
def test_a_rolling_deploy_does_every_job_once(mq, make_config, leave, buffer_size):
    config = make_config(buffer_size=buffer_size)
    old = [member_of(mq, config=config) for _ in range(4)]
    publish_jobs(mq)
    new, done = [member_of(mq, config=config) for _ in range(4)], []
    for member in old:
        done += take(member, 5)
        leave(member)
    done += [number for share in gather(new, JOBS - len(done)) for number in share]
    assert sorted(done) == list(range(JOBS))
    assert mq.broker.stats()["dropped"] == 0


def test_one_that_has_unsubscribed_does_not_receive_what_it_gave_back(mq):
    leaver = member_of(mq)
    leaver.subscribe("end")
    publish_jobs(mq)
    done = take(leaver, 50)
    leaver.unsubscribe("t")
    mq.publisher().publish("end", b"")
    assert leaver.receive(WAIT).topic == "end"
    assert done + take(member_of(mq), JOBS - 50) == list(range(JOBS))


@pytest.mark.every_transport
def test_a_killed_member_loses_only_what_it_had_received(hasty, spawn):
    def work(address):
        with rbmq.Subscriber(address, "t", group="pool", timeout=WAIT) as jobs:
            say("joined")
            say([int.from_bytes(jobs.receive(WAIT).data, "little") for _ in range(50)])
            pause()

    child = spawn(work, hasty.address, config=hasty.config)
    child.hear()
    publish_jobs(hasty)
    done = set(child.hear())
    survivor = member_of(hasty)
    child.kill()
    until(lambda: done.update(numbers_of(drain(survivor))) or len(done) == JOBS)


@pytest.mark.tcp_only
def test_a_member_that_is_cut_off_keeps_its_hand_and_repeats_nothing(mq, own):
    remote = Remote(mq, own)
    member = member_of(remote)
    publish_jobs(mq)
    done = []
    for cuts in range(1, 6):
        until(lambda done=done: mq.broker.stats()["messages_out"] > len(done))
        remote.gateway.go_silent(["client"])
        done += take(member, 1)
        remote.gateway.cut()
        await_reconnect(member, cuts)
        done += take(member, 10)
    member.close()
    assert done + take(member_of(mq), JOBS - len(done)) == list(range(JOBS))


def test_members_that_join_share_a_backlog_evenly(mq):
    pool = [member_of(mq)]
    publish_jobs(mq, 24)
    pool += [member_of(mq) for _ in range(3)]
    shares = [[] for _ in pool]
    for _ in range(6):
        for member, share in zip(pool, shares, strict=True):
            share += take(member, 1)
        time.sleep(LONG_JOB)
    assert sorted(number for share in shares for number in share) == list(range(24))


def test_an_idle_member_gets_all_that_a_busy_one_is_not_about_to_take(mq):
    busy, idle = member_of(mq), member_of(mq)
    publish_jobs(mq, 100)
    done = take(busy, 1) + take(idle, 98) + take(busy, 1)
    assert sorted(done) == list(range(100))


def test_a_member_that_slows_down_gives_back_what_it_took_ahead(mq):
    first, count = member_of(mq), 2000
    publish_jobs(mq, count)
    done = take(first, count - 500)
    time.sleep(LONG_JOB)
    done += take(first, 1)
    done += take(member_of(mq), 490)
    assert len(set(done)) == len(done)


def test_batches_grow_even_if_each_takes_long(mq):
    member, sizes = member_of(mq), []
    publish_jobs(mq, 31)
    while sum(sizes) < 31:
        time.sleep(LONG_JOB)
        sizes.append(len(member.receive_many(timeout=WAIT)))
    assert max(sizes) > 2


@pytest.mark.parametrize("count", [1, 3])
def test_the_backlog_is_as_large_as_the_buffers_of_the_members(mq, count):
    for _ in range(count):
        member_of(mq, name="member").subscribe("*", group="pool")
    blocked(publish_numbered, mq.publisher(), range(FLOOD))
    fits = count * SMALL_BUFFER // 1016
    until(lambda: fits - 2 <= mq.broker.stats()["messages_in"] <= fits)
    until(lambda: mq.broker.stats()["publishers"][0]["held_by"] == "member")


def test_a_job_that_waits_holds_up_no_other_topic_of_its_publisher(mq):
    member, other, pub = member_of(mq), mq.subscriber("u"), mq.publisher()
    publish_numbered(pub, range(10))
    background(publish_numbered, pub, range(FLOOD), "u")
    expect_numbered(other, range(FLOOD))
    expect_numbered(member, range(10))


@pytest.mark.parametrize("pattern", ["t", "*"])
def test_a_backlog_without_members_waits_for_the_next(mq, pattern):
    member, pub = member_of(mq), mq.publisher()
    publish_numbered(pub, range(5))
    pub.flush(WAIT)
    member.close()
    until(lambda: not mq.names("subscribers"))
    publish_numbered(pub, range(5, 10))
    with pytest.raises(rbmq.NoResponders):
        pub.request("t", b"", timeout=WAIT)
    expect_numbered(member_of(mq, pattern), range(10))


def test_a_backlog_goes_only_to_members_whose_patterns_and_filters_match(mq):
    wide, pub = member_of(mq, "job.*"), mq.publisher()
    for number in range(12):
        pub.publish(f"job.{number % 2}", numbered(number), {"third": number % 3 == 0})
    pub.flush(WAIT)
    narrow = member_of(mq, "job.0", where="third")
    wide.close()
    assert take(narrow, 2) == [0, 6]
    assert take(member_of(mq, "job.*"), 10) == [1, 2, 3, 4, 5, 7, 8, 9, 10, 11]


def test_a_backlog_that_nobody_takes_is_counted_and_logged(hasty, caplog):
    member, pub = member_of(hasty), hasty.publisher()
    count = publish_until_held(pub)
    member.close()
    pub.flush(WAIT)
    stats = hasty.broker.stats()
    assert stats["dropped"] + stats["unmatched"] == count > stats["dropped"] > 0
    until(lambda: f"dropped {stats['dropped']} messages: the group 'pool'" in caplog.text)


def test_a_backlog_whose_members_held_nobody_back_holds_nobody_without_them(mq):
    member, pub = member_of(mq, on_slow="drop"), mq.publisher()
    publish_numbered(pub, range(5))
    pub.flush(WAIT)
    member.close()
    deserted = {"name": "pool", "tenant": None, "members": 0, "backlog": 5080}
    until(lambda: mq.broker.stats()["groups"] == [deserted])
    publish_numbered(pub, range(5, FLOOD))
    pub.flush(WAIT)
    stats = mq.broker.stats()
    assert (stats["dropped"], stats["unmatched"]) == (FLOOD - SMALL_BUFFER // 1016, 0)


def test_a_member_that_is_in_two_groups_spoils_no_taking_back(mq):
    leaver, overlapping, stayer = (member_of(mq) for _ in range(3))
    overlapping.subscribe("t", group="other")
    publish_jobs(mq, 40)
    done = take(leaver, 3)
    leaver.close()
    overlapping.close()
    assert sorted(done + take(stayer, 37)) == list(range(40))


def test_what_a_member_returns_reaches_no_member_of_another_user(
    listen, make_config, own, tmp_path
):
    rights = {"subscribe": ["t"], "groups": ["pool"]}
    users = user_keys(tmp_path, worker=rights, viewer=rights)
    mq = Embedded(listen, make_config(broker=users | {"resume_within": BRIEF}), own)
    worker, viewer = (member_of(mq, token=token(name)) for name in ("worker", "viewer"))
    viewer._streams[0].send(RETURNED, number_for("pool"), 0, "t", b"made up", None, WAIT)
    until(lambda: mq.broker.stats()["messages_out"])
    viewer.close()
    until(lambda: mq.broker.stats()["dropped"] == 1)
    assert drain(worker) == []


def test_a_member_cannot_take_more_than_its_room_by_offering_to_keep_it(mq):
    (member := member_of(mq))._hand.keep()
    blocked(publish_numbered, mq.publisher(), range(FLOOD))
    until(lambda: mq.broker.stats()["publishers"][0]["held_by"])
    assert mq.broker.stats()["messages_out"] == 1
    member._hand.start_over()  # or it would stay for a broker to come


def test_threads_that_share_a_member_get_each_job_once(mq):
    member, done, lock = member_of(mq), [], threading.Lock()

    def work():
        for message in member:
            with lock:
                done.extend(numbers_of([message]))

    workers = [background(work) for _ in range(4)]
    publish_numbered(mq.publisher(), range(FLOOD))
    until(lambda: len(done) >= FLOOD)
    time.sleep(BRIEF)
    member.close()
    assert [worker.result(WAIT) for worker in workers] == [None] * 4
    assert sorted(done) == list(range(FLOOD))
