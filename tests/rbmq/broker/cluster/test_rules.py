"""The rules of replication in docs/cluster.md. Each test fails if its rule is taken out."""

import asyncio
import itertools
import operator
import os
import shutil
import signal
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rbmq
from rbmq._client.brokers import Brokers
from rbmq.broker._cluster.exile import Exile
from rbmq.broker._cluster.shards.directory import Directory
from rbmq.broker._cluster.shards.files import common_end
from rbmq.broker._logs.database import Databases
from rbmq.broker._logs.kept_log import KeptLog
from tests.support.brokers import Clients, numbered
from tests.support.disks import Disk, build_shim
from tests.support.log_files import files_of, parse
from tests.support.owner import abandon
from tests.support.proxy import Gateway
from tests.support.replicas import (
    SIZE,
    append,
    await_stored,
    create,
    flip_bit,
    folder_of,
    number_of,
    read,
    stored,
)
from tests.support.waiting import BRIEF, WAIT, background, blocked, until

pytestmark = pytest.mark.tcp_only

LEASE = 2
SHORT_LEASE = {"cluster": {"lease": LEASE}}
# Past every wait after which a broker acts on another's silence.
PAST_THE_LEASE = 2.5 * LEASE


@pytest.fixture
def with_disks(make_cluster, tmp_path):
    """Its brokers each have a `disk` that misbehaves on request."""

    def start(**settings):
        cluster, shim = make_cluster(0, **settings), build_shim(tmp_path)
        for number in range(3):
            cluster.brokers.append(broker := cluster.make())
            broker.disk = Disk(shim, tmp_path / f"disk-{number}")
            broker.env |= broker.disk.environment
            broker.start(wait=False)
        return cluster.start(0)

    return start


def publish_unconfirmed(clients, number, wait=3 * BRIEF):
    """Returns the publisher, whose flush has timed out."""
    pub = clients.publisher()
    pub.publish("t", numbered(number, SIZE))
    with pytest.raises(TimeoutError):
        pub.flush(wait)
    return pub


def expect_nothing(readers):
    for reader in readers:
        with pytest.raises(TimeoutError):
            reader.receive(timeout=BRIEF)


def expect_next(readers, number):
    assert {number_of(each.receive(timeout=WAIT).data) for each in readers} == {number}


def restart(brokers):
    for broker in [each.start(wait=False) for each in brokers]:
        broker.await_ready()


# A message is committed once every copy that is in sync has synced it.


def test_nothing_is_acknowledged_or_shown_until_every_copy_has_synced_it(with_disks):
    cluster = with_disks(cluster={"lease": 60})
    brokers = create(cluster)
    readers = [each.subscriber("t", log="t") for each in brokers]
    for number, broker in enumerate(brokers):
        with broker.disk.suffering("held sync") as struck:
            pub = publish_unconfirmed(brokers[1], number)
            struck()
            expect_nothing(readers)
        pub.flush(WAIT)
        expect_next(readers, number)


# The set changes in etcd first.


@pytest.mark.slow
def test_the_leader_waits_for_a_dead_follower_until_etcd_has_removed_it(make_cluster, own_etcd):
    cluster = make_cluster(etcd=own_etcd, **SHORT_LEASE)
    leader, follower, _ = create(cluster)
    append(leader, [0])
    own_etcd.kill()
    follower.kill()
    pub = publish_unconfirmed(leader, 1, PAST_THE_LEASE)
    own_etcd.start()
    pub.flush(WAIT)
    assert follower.id not in cluster.entry("t")["in_sync"]


def test_the_leader_waits_for_a_joiner_before_etcd_has_it(make_cluster, monkeypatch):
    cluster = make_cluster(2, in_process=True, cluster={"lease": 60})
    leader, _ = create(cluster, copies=2)
    append(leader, [0])
    joiner, proposed, released = cluster.add(in_process=False), threading.Event(), threading.Event()
    swap = Directory.swap

    async def swap_late(self, key, before, after):
        if joiner.id in after.in_sync:
            proposed.set()
            await asyncio.to_thread(released.wait, WAIT)
        return await swap(self, key, before, after)

    monkeypatch.setattr(Directory, "swap", swap_late)
    leader.admin().update_log("t", copies=3)
    assert proposed.wait(WAIT)
    joiner.send(signal.SIGSTOP)
    pub = publish_unconfirmed(leader, 1)
    assert joiner.id not in cluster.entry("t")["in_sync"]
    joiner.send(signal.SIGCONT)
    pub.flush(WAIT)
    released.set()
    assert stored(joiner) == [0, 1]


# Only a member of the set can lead.


@pytest.mark.slow
def test_neither_a_copy_that_is_behind_nor_an_emptied_disk_leads(make_cluster):
    cluster = make_cluster(in_process=True, **SHORT_LEASE)
    leader, emptied, behind = create(cluster)
    append(leader, [0])
    behind.stop()
    append(leader, [1])
    leader.stop()
    emptied.stop()
    shutil.rmtree(emptied.data_dir)
    restart([behind, emptied])
    pub = publish_unconfirmed(behind, 2, PAST_THE_LEASE)
    assert [each["leader"] for each in cluster.shards()] == [None]
    leader.start()
    pub.flush(WAIT)
    await_stored(cluster.brokers, [0, 1, 2])


# A copy cuts its tail by comparing epochs.


@pytest.mark.slow
def test_a_returning_leader_cuts_what_was_never_committed_and_nothing_else(make_cluster, own_etcd):
    cluster = make_cluster(etcd=own_etcd, **SHORT_LEASE)
    leader, *followers = create(cluster)
    append(leader, [0])
    # Without etcd, both stay in the set.
    own_etcd.kill()
    for each in followers:
        each.kill()
    pub = publish_unconfirmed(leader, 666)
    await_stored([leader], [0, 666])
    abandon(pub)
    leader.kill()
    own_etcd.start()
    restart(followers)
    append(followers[0], [1, 2])
    leader.start()
    await_stored(cluster.brokers, [0, 1, 2])
    assert read(leader) == [0, 1, 2]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 40)), max_size=12))
def test_epochs_find_the_end_of_what_any_two_copies_share(terms):
    """In each term a copy leads and appends, and the next copy takes some of what it lacks."""

    def epochs_of(copy):
        return [(at, id) for at, id in enumerate(copy) if copy[at - 1 : at] != [id]]

    copies = [[], [], []]
    for epoch, (leader, count, taken) in enumerate(terms):
        copies[leader] += [str(epoch)] * count
        theirs, mine = copies[leader], copies[leader - 1]
        end = common_end(epochs_of(mine), len(mine), epochs_of(theirs), len(theirs))
        assert end == len([*itertools.takewhile(bool, map(operator.eq, mine, theirs))])
        if taken % 4:
            copies[leader - 1] = theirs[: end + taken // 4]


# A leader with an old epoch acknowledges nothing, and a reader resumes by epoch.


@pytest.fixture
def with_ways(make_cluster, etcd, own, monkeypatch):
    """A cluster, and each broker's way to etcd. One that loses that keeps its clients."""

    async def no_reason(self):
        return None

    monkeypatch.setattr(Exile, "_find_reason", no_reason)
    cluster, ways = make_cluster(0, in_process=True, **SHORT_LEASE), {}
    for _ in range(3):
        way = own(Gateway(etcd.address))
        ways[cluster.add(cluster={"etcd": way.address})] = way
    return cluster, ways


@pytest.mark.slow
def test_a_leader_that_has_not_heard_of_its_successor_acknowledges_nothing(with_ways):
    cluster, ways = with_ways
    old, other, _ = create(cluster)
    append(old, [0])
    reader = old.subscriber("t", log="t", start="latest")
    ways[old].go_down()
    until(lambda: cluster.entry("t")["leader"] not in (old.id, None))
    append(other, [1])
    pub = publish_unconfirmed(old, 2, PAST_THE_LEASE)
    expect_nothing([reader])
    ways[old].is_open = True
    pub.flush(WAIT)
    await_stored(cluster.brokers, [0, 1, 2])
    expect_next([reader], 1)


@pytest.mark.slow
def test_a_leader_that_has_not_heard_of_its_successor_tells_nobody_where_the_log_ends(
    with_ways, monkeypatch
):
    monkeypatch.setattr(Brokers, "learn", lambda *_: None)
    cluster, ways = with_ways
    old, other, _ = create(cluster)
    append(old, [0])
    admin = old.admin()
    ways[old].go_down()
    until(lambda: cluster.entry("t")["leader"] not in (old.id, None))
    append(other, [1, 2])
    reads = [background(read, old, start=start, timeout=2 * LEASE) for start in (0, 2)]
    assert "waits for its leader" in admin.logs()[0]["error"]
    for each in reads:
        assert isinstance(each.exception(WAIT), TimeoutError | rbmq.ConnectionLost)
    ways[old].is_open = True
    assert read(old) == [0, 1, 2]


def test_a_reader_notices_other_messages_at_its_offset(make_cluster, own, tmp_path, monkeypatch):
    monkeypatch.setattr(Brokers, "learn", lambda *_: None)
    cluster = make_cluster(2, in_process=True)
    create(cluster, copies=2)
    append(cluster, [0])
    await_stored(cluster.brokers, [0])
    sizes = {path: path.stat().st_size for b in cluster.brokers for path in files_of(folder_of(b))}
    way = own(Gateway(cluster.brokers[0].address))
    reader = Clients(way.address, cluster.config, own).subscriber("t", log="t", start="latest")
    append(cluster, [1])
    expect_next([reader], 1)
    way.go_down()
    for broker in cluster.brokers:
        broker.stop()
    for path, size in sizes.items():
        os.truncate(path, size)
    restart(cluster.brokers)
    append(cluster, [2, 3])
    way.is_open = True
    with pytest.raises(rbmq.LogError, match="has gone back"):
        reader.receive(timeout=WAIT)


# Below two in sync nothing is committed, and a bad copy makes no other cut.


def test_with_one_copy_left_publishers_wait_and_are_told_why(make_cluster):
    cluster = make_cluster(in_process=True)
    leader, *followers = create(cluster)
    reader = leader.subscriber("t", log="t")
    for each in followers:
        each.stop()
    pub = publish_unconfirmed(leader, 0)

    def says_why():
        with pytest.raises(TimeoutError) as raised:
            pub.flush(BRIEF)
        return "has 1 of its copies in sync and running, and needs 2" in str(raised.value)

    until(says_why)
    expect_nothing([reader])
    followers[0].start()
    pub.flush(WAIT)
    expect_next([reader], 0)


def shorten(folder):
    os.truncate(path := files_of(folder)[-1], parse(path).batches[-2].start)


def damage_newest(folder):
    flip_bit(path := files_of(folder)[-1], parse(path).batches[0].start + 60)


def damage_oldest(folder):
    flip_bit(path := files_of(folder)[0], parse(path).batches[0].start + 60)


def lose_a_file(folder):
    files_of(folder)[1].unlink()


def lose_oldest(folder):
    files_of(folder)[0].unlink()


@pytest.mark.slow
@pytest.mark.parametrize("harm", [shorten, damage_newest, damage_oldest, lose_a_file, lose_oldest])
@pytest.mark.parametrize("role", [0, 1], ids=["leader", "follower"])
def test_a_copy_that_comes_back_harmed_is_mended_and_harms_no_other(make_cluster, harm, role):
    cluster = make_cluster(**SHORT_LEASE)
    brokers = create(cluster, max_size="64KiB")
    for number in range(22):
        append(brokers[0], [number], size=1000)
    assert len(files_of(folder_of(brokers[role]))) > 2
    for broker in brokers:
        broker.send(signal.SIGSTOP)
    for broker in brokers:
        broker.kill()
    harm(folder_of(brokers[role]))
    restart(brokers)
    assert [read(each) for each in brokers] == [[*range(22)]] * 3
    append(cluster, [22])

    def is_mended():
        # A reader finds the damage, but the first ones may have been relayed to another copy.
        assert read(brokers[role]) == [*range(23)]
        return stored(brokers[role]) == [*range(23)]

    until(is_mended)
    await_stored(brokers, range(23))
    cluster.await_in_sync()


def meet_damage_alone(cluster):
    """Returns a read that has met damage in the leader's copy, and the dead followers."""
    leader, *followers = create(cluster, max_size="64KiB")
    for number in range(22):
        append(leader, [number], size=1000)
    damage_oldest(folder_of(leader))
    for broker in followers:
        broker.kill()
    reading = background(read, leader)
    until(lambda: "is damaged" in leader.output())
    return reading, followers


@pytest.mark.slow
def test_a_reader_that_meets_damage_waits_for_a_sound_copy(make_cluster):
    reading, followers = meet_damage_alone(make_cluster(cluster={"lease": 5}))
    restart(followers)
    assert reading.result(WAIT) == [*range(22)]


@pytest.mark.slow
def test_a_reader_is_told_of_damage_that_no_copy_comes_to_mend(make_cluster):
    reading, _ = meet_damage_alone(make_cluster(**SHORT_LEASE))
    with pytest.raises(rbmq.LogError, match="is damaged"):
        reading.result(WAIT)


# Resend marks, consumers' places and queues' answers are replicated. test_stages.py has commits.


def test_what_is_sent_again_to_the_next_leader_is_kept_once(make_cluster, own):
    cluster = make_cluster(in_process=True, broker={"resume_within": 0})
    leader, *followers = create(cluster)
    way = own(Gateway(leader.address))
    pub = Clients(way.address, cluster.config, own).publisher()
    pub.publish("t", numbered(0, SIZE))
    pub.flush(WAIT)
    way.go_silent(["server"])
    pub.publish("t", numbered(1, SIZE))
    await_stored(cluster.brokers, [0, 1])
    leader.stop()
    way.go_down()
    pub.publish("t", numbered(2, SIZE))
    pub.flush(WAIT)
    assert read(followers[0]) == [0, 1, 2]


@pytest.mark.slow
def test_a_commit_and_an_answer_wait_for_every_copy_and_outlive_the_leader(with_disks):
    cluster = with_disks(cluster={"lease": 60})
    leader, *followers = create(cluster)
    append(leader, range(3))
    reader = leader.subscriber("t", log="t", start="earliest", consumer="c")
    worker = cluster._own(
        rbmq.Worker(leader.address, "t", log="t", group="g", config=leader.config)
    )
    job = worker.receive(timeout=WAIT)
    with followers[0].disk.suffering("held sync of databases") as struck:
        job.ack()
        calls = [background(reader.commit, 1), background(worker.flush)]
        struck()
        time.sleep(3 * BRIEF)
        assert not any(each.done() for each in calls)
    for each in calls:
        each.result(WAIT)
    worker.close()
    reader.close()
    leader.stop()
    assert read(followers[0], consumer="c") == [2]
    with rbmq.Worker(followers[0].address, "t", log="t", group="g", config=leader.config) as worker:
        assert worker.receive(timeout=WAIT).offset == 1


def test_a_leader_that_leaves_confirms_no_answer_that_only_it_has(make_cluster, own, monkeypatch):
    monkeypatch.setattr("rbmq._client.worker._CONFIRM_EVERY", 10 * WAIT)
    cluster = make_cluster(in_process=True, cluster={"lease": 60})
    leader, *_ = create(cluster)
    append(leader, [0])
    worker = own(rbmq.Worker(leader.address, "t", log="t", group="g", config=leader.config))
    worker.receive(timeout=WAIT).ack()
    worker.flush(WAIT)
    append(leader, [1])
    job = worker.receive(timeout=WAIT)
    time.sleep(BRIEF)  # That is saved too.
    struck, released, retiring = (threading.Event() for _ in range(3))
    repeat, retire = Databases.repeat, KeptLog.retire

    def repeat_late(self, change):
        struck.set()
        released.wait(WAIT)
        repeat(self, change)

    async def retire_late(self):
        await asyncio.sleep(BRIEF)
        retiring.set()
        await retire(self)

    monkeypatch.setattr(Databases, "repeat", repeat_late)
    monkeypatch.setattr(KeptLog, "retire", retire_late)
    job.ack()
    assert struck.wait(WAIT)
    flush = blocked(worker.flush)  # It waits behind that save, and then has nothing to write.
    stopping = background(leader.stop)
    assert retiring.wait(WAIT)
    is_confirmed = flush.done()
    released.set()
    assert not is_confirmed
    flush.result(WAIT)
    stopping.result(WAIT)


# etcd is not on the data path.


@pytest.mark.slow
def test_without_etcd_all_goes_on_and_no_leader_changes(make_cluster, own_etcd):
    cluster = make_cluster(etcd=own_etcd, **SHORT_LEASE)
    brokers = create(cluster)
    append(cluster, [0])
    before = cluster.entry("t")
    own_etcd.kill()
    time.sleep(PAST_THE_LEASE)
    for number, broker in enumerate(brokers, 1):
        append(broker, [number])
        assert read(broker, consumer=f"c{number}", start="earliest") == [*range(number + 1)]
    own_etcd.start()
    time.sleep(PAST_THE_LEASE)
    assert cluster.entry("t") == before


# An unknown outcome is never reported as a failure.


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["failed sync", "full disk"])
def test_a_leader_whose_disk_fails_hands_over_and_fails_no_publisher(with_disks, mishap):
    cluster = with_disks(**SHORT_LEASE)
    brokers = create(cluster)
    pubs = [each.publisher() for each in brokers[:2]]
    with brokers[0].disk.suffering(mishap):
        for number, pub in enumerate(pubs):
            pub.publish("t", numbered(number, SIZE))
        for pub in pubs:
            pub.flush(WAIT)
    numbers = read(cluster)
    assert sorted(numbers) == [0, 1]
    await_stored(brokers, numbers)
