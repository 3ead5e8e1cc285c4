"""Logs in a cluster in which nothing fails."""

import datetime
import random

import pytest

import rbmq
from rbmq.broker._logs.keeper import shard_of
from tests.support.brokers import numbered
from tests.support.log_files import files_of
from tests.support.replicas import append, await_stored, create, folder_of, read, roles, stored
from tests.support.waiting import WAIT, until


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(in_process=True)


def test_what_any_broker_has_acknowledged_is_on_every_disk_and_read_through_every_broker(cluster):
    create(cluster)
    cluster.await_in_sync()
    for turn, broker in enumerate(cluster.brokers):
        append(broker, range(100 * turn, 100 * turn + 100))
        expected = list(range(100 * turn + 100))
        assert [stored(each) for each in cluster.brokers] == [expected] * 3
        assert [read(each) for each in cluster.brokers] == [expected] * 3
    (entry,) = cluster.admin().logs()
    assert (entry["next_offset"], entry["copies"], entry["shards"]) == (300, 3, 1)


def test_messages_of_any_size_arrive_whole_through_a_follower(cluster):
    _, follower, other = create(cluster)
    rng = random.Random(1)
    payloads = [rng.randbytes(size) for size in (0, 1, 16_000, 17_000, 3 << 20, 9 << 20, 5)]
    with follower.publisher() as pub:
        for payload in payloads:
            pub.publish("t", payload, headers={"size": len(payload)})
    with other.subscriber(">", log="t", start="earliest") as reader:
        for payload in payloads:
            message = reader.receive(timeout=WAIT)
            assert (message.data, message.headers) == (payload, {"size": len(payload)})


@pytest.mark.tcp_only
def test_shards_spread_their_leaders_and_keep_each_topic_in_order(cluster):
    create(cluster, shards=6)
    leaders = [each["leader"] for each in cluster.shards("t")]
    assert sorted(map(leaders.count, set(leaders))) == [2, 2, 2]
    with cluster.publisher() as pub:
        for number in range(600):
            pub.publish(f"t.{number % 30}", numbered(number, 8))
    with cluster.subscriber(">", log="t", end="latest") as reader:
        messages = list(reader)
    assert len(messages) == 600
    for topic in range(30):
        own = [each for each in messages if each.topic == f"t.{topic}"]
        assert [each.data for each in own] == [numbered(n, 8) for n in range(topic, 600, 30)]
        assert {each.shard for each in own} == {shard_of(f"t.{topic}", 6)}


@pytest.mark.tcp_only
def test_a_log_is_changed_and_deleted_on_every_broker(cluster):
    first, second, third = (each.admin() for each in cluster.brokers)
    first.create_log("t", ["t"])
    second.create_log("t", ["t"])
    with pytest.raises(rbmq.LogError, match="overlaps"):
        third.create_log("u", ["t"])
    with pytest.raises(rbmq.LogError, match="cannot have 4 copies: the cluster has 3 brokers"):
        third.create_log("u", ["u"], copies=4)
    append(cluster.brokers[2], [0])
    second.update_log("t", topics=["u"])
    append(cluster.brokers[0], [1])
    append(cluster.brokers[0], [2], "u")
    readers = [each.subscriber("t", log="t", start="earliest") for each in cluster.brokers]
    assert [each.receive(timeout=WAIT).offset for each in readers] == [0] * 3
    assert read(cluster) == [0, 2]
    third.delete_log("t")
    for reader in readers:
        with pytest.raises(rbmq.LogError, match=r"deleted|no log"):
            reader.receive(timeout=WAIT)
    first.create_log("t", ["t"])
    append(cluster, [3])
    await_stored(cluster.brokers, [3])


@pytest.mark.tcp_only
def test_a_broker_that_was_away_catches_up_past_retention_and_with_deletions(cluster):
    create(cluster, "gone")
    _, away, _ = create(cluster, max_size="16KiB")
    append(cluster, range(5))
    away.stop()
    for start in range(5, 400, 20):
        append(cluster, range(start, start + 20), size=200)
    cluster.admin().delete_log("gone")
    away.start()
    cluster.await_in_sync()
    append(away, [405])
    numbers = until(lambda: stored(away))
    assert 5 < numbers[0] < 400
    assert numbers == list(range(numbers[0], 406))
    assert not folder_of(away, "gone").exists()


@pytest.mark.tcp_only
def test_followers_give_up_what_the_leader_is_done_with(cluster):
    leader, *followers = create(cluster, until_done=True)
    consumer = leader.subscriber(">", log="t", start="earliest", consumer="c")
    append(cluster, range(3), size=600_000)
    consumer.commit(2)
    for broker in (leader, *followers):
        until(lambda broker=broker: [int(p.stem) for p in files_of(folder_of(broker))] == [3])


@pytest.mark.tcp_only
def test_a_reader_on_a_follower_starts_and_ends_by_time(cluster):
    _, follower, _ = create(cluster)
    append(cluster, [0])
    start = datetime.datetime.now(datetime.UTC)
    append(cluster, [1])
    end = datetime.datetime.now(datetime.UTC)
    append(cluster, [2])
    with follower.subscriber(">", log="t", start=start, end=end) as reader:
        assert [each.offset for each in reader] == [1]


@pytest.mark.tcp_only
def test_a_log_in_the_config_keeps_its_first_publisher_waiting_for_a_second_broker(make_cluster):
    cluster = make_cluster(1, in_process=True, broker={"logs": {"t": {"topics": ["t"]}}})
    pub = cluster.publisher()
    pub.publish("t", numbered(0))

    def says_why():
        with pytest.raises(TimeoutError) as raised:
            pub.flush(0.1)
        return "has 1 of its copies in sync and running, and needs 2" in str(raised.value)

    until(says_why)
    cluster.add()
    pub.flush(WAIT)
    cluster.add()
    until(lambda: len(roles(cluster)) == 3)
    await_stored(cluster.brokers, [0])
