"""/metrics and /healthz on the brokers of a cluster."""

import re

import pytest

from examples.local_cluster import Etcd, free_ports
from rbmq.broker._monitoring.metrics import exposition
from tests.support.monitoring import ailing_cluster, get, promtool, scrape, series_of
from tests.support.snippets import ROOT
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.tcp_only


def test_each_state_is_counted_and_the_manual_has_each_metric(mq):
    text = exposition(mq.broker.stats() | {"logs": [], "cluster": ailing_cluster()}, []).decode()
    promtool("metrics", text=text)
    metrics = {name: each for name, each in series_of(text).items() if "_cluster_" in name}
    odd, t = (r"odd\x1b",), ("t",)
    assert metrics == {
        "rbmq_cluster_brokers": {("alive",): 2, ("dead",): 1},
        "rbmq_cluster_etcd_reachable": {(): 0},
        "rbmq_cluster_shards": {odd: 1, t: 4},
        "rbmq_cluster_shards_led": {odd: 1, t: 3},
        "rbmq_cluster_shards_without_leader": {odd: 0, t: 1},
        "rbmq_cluster_shards_under_replicated": {odd: 0, t: 3},
        "rbmq_cluster_shards_below_two_in_sync": {odd: 0, t: 2},
        "rbmq_cluster_bytes_fed_total": {(): 700},
        "rbmq_cluster_messages_crossed_total": {(): 9},
    }
    manual = (ROOT / "docs" / "monitoring.md").read_text(encoding="utf-8")
    assert set(re.findall(r"\brbmq_cluster_\w+", manual)) == metrics.keys()


def test_a_sharded_log_is_one_series_with_the_sums(mq, address):
    mq.admin().create_log("s", ["s.>"], shards=4)
    with mq.publisher() as publisher:
        for number in range(20):
            publisher.publish(f"s.{number}", b"")
    mq.reader(log="s", consumer="c").commit(dict.fromkeys(range(4), 0))
    metrics = scrape(address)
    assert metrics["rbmq_log_next_offset"] == {("s",): 20, ("t",): 0}
    assert metrics["rbmq_log_consumers"][("s",)] == 1
    assert metrics["rbmq_consumer_lag_messages"] == {("c", "s"): 16}


@pytest.mark.slow
def test_the_metrics_follow_a_cluster_and_each_survivor_stays_healthy(make_cluster, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        cluster, pages = make_cluster(0, etcd=etcd.start()), {}
        for port in free_ports("127.0.0.1", 3):
            page = f"127.0.0.1:{port}"
            pages[cluster.add(broker={"metrics": page})] = page
        cluster.admin().create_log("t", ["t"])
        cluster.await_in_sync()
        leader = cluster.leader_of("t")
        first, second = (each for each in cluster.brokers if each is not leader)

        def figure(name, *labels):
            return scrape(pages[leader])[f"rbmq_cluster_{name}"][labels]

        with first.subscriber("live") as subscriber, leader.publisher() as publisher:
            publisher.publish("t", bytes(1000))
            publisher.publish("live", b"")
            publisher.flush(WAIT)
            subscriber.receive(WAIT)
        assert figure("bytes_fed_total") >= 2000
        assert figure("messages_crossed_total") == figure("shards_led", "t") == 1
        assert (figure("brokers", "alive"), figure("shards_under_replicated", "t")) == (3, 0)
        assert scrape(pages[first])["rbmq_cluster_shards_led"] == {("t",): 0}

        first.kill()
        until(lambda: figure("brokers", "dead") == figure("shards_under_replicated", "t") == 1)
        assert figure("shards_below_two_in_sync", "t") == 0
        second.kill()
        until(lambda: figure("shards_below_two_in_sync", "t") == 1)
        assert figure("etcd_reachable") == 1
        etcd.kill()
        until(lambda: figure("etcd_reachable") == 0)
        assert get(pages[leader], "/healthz") == (200, "ok\n")
