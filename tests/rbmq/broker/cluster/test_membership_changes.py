"""Brokers join and leave, and copies move."""

import shutil
from collections import Counter

import pytest

import rbmq
from tests.support.replicas import append, await_stored, create, folder_of, read, roles
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.tcp_only


def counts(cluster, key):
    lists = (each[key] if key == "copies" else [each[key]] for each in cluster.shards())
    return sorted(Counter(id for ids in lists for id in ids).values())


def test_a_new_broker_takes_its_share_and_a_removed_one_gives_it_back(make_cluster):
    cluster = make_cluster(in_process=True)
    create(cluster, shards=4)
    for number in range(20):
        append(cluster, [number], f"t.{number}")
    with pytest.raises(rbmq.LogError, match="add a broker first"):
        cluster.admin().remove_broker(cluster.brokers[0].id)
    cluster.add()
    until(lambda: counts(cluster, "copies") == [3, 3, 3, 3])
    leaving = cluster.brokers.pop(0)
    cluster.admin().remove_broker(leaving.id, timeout=WAIT)
    assert counts(cluster, "copies") == [4, 4, 4]
    until(lambda: not list((leaving.data_dir / "logs").glob("t*")))
    leaving.stop()
    assert [sorted(read(each)) for each in cluster.brokers] == [list(range(20))] * 3


@pytest.mark.slow
def test_leaders_spread_to_a_new_broker(make_cluster):
    cluster = make_cluster(in_process=True, cluster={"lease": 2})
    create(cluster, shards=8)
    cluster.add()
    until(lambda: counts(cluster, "leader") == [2, 2, 2, 2])


def test_the_copies_of_a_dead_broker_are_made_again(make_cluster):
    cluster = make_cluster(4, in_process=True)
    dead, *_ = create(cluster)
    append(cluster, range(10))
    dead.stop()
    cluster.brokers.remove(dead)
    cluster.admin().remove_broker(dead.id, timeout=WAIT)
    await_stored(cluster.brokers, range(10))
    assert {each["id"] for each in cluster.status()["brokers"]} == {b.id for b in cluster.brokers}


def test_an_emptied_disk_takes_the_place_of_what_it_was(make_cluster):
    cluster = make_cluster(in_process=True)
    emptied, *_ = create(cluster)
    append(cluster, range(10))
    emptied.stop()
    shutil.rmtree(emptied.data_dir)
    emptied.start()
    ids = {each.id for each in cluster.brokers}
    until(lambda: {each["id"] for each in cluster.status()["brokers"]} == ids)
    await_stored(cluster.brokers, range(10))


def test_a_log_gains_and_loses_copies_with_its_consumers(make_cluster):
    cluster = make_cluster(in_process=True)
    (first,) = create(cluster, copies=1)
    append(cluster, range(10))
    cluster.subscriber(">", log="t", start="earliest", consumer="c").commit(4)
    cluster.admin().update_log("t", copies=3)
    until(lambda: len(cluster.shards()[0]["in_sync"]) == 3)
    first.stop()
    assert read(cluster, consumer="c") == list(range(5, 10))
    cluster.admin().update_log("t", copies=1)
    until(lambda: len(roles(cluster)) == 1)
    append(cluster, [10])
    first.start()
    until(lambda: sum(folder_of(each).exists() for each in cluster.brokers) == 1)
    assert read(first) == list(range(11))


def test_the_only_copy_of_a_log_is_never_given_up_with_its_broker(make_cluster):
    cluster = make_cluster(2, in_process=True)
    (only,) = create(cluster, copies=1)
    append(cluster, range(3))
    only.stop()
    with pytest.raises(rbmq.LogError, match="has the only whole copy of the log 't'"):
        cluster.admin().remove_broker(only.id)
    only.start()
    cluster.admin().remove_broker(only.id, timeout=WAIT)
    cluster.brokers.remove(only)
    assert read(cluster) == [0, 1, 2]
