"""The chaos test of live messages, with its clients spread over a cluster."""

import itertools
import random
import threading

import pytest

from tests.rbmq.test_chaos import BUFFER, GENTLE, ROUGH, SEED, World
from tests.support.brokers import Clients
from tests.support.proxy import Gateway, endpoint
from tests.support.waiting import WAIT, until

pytestmark = [pytest.mark.tcp_only, pytest.mark.slow]


class ClusterWorld(World):
    """Each broker is behind a gateway, so a cut befalls its clients and the other brokers alike."""

    def way_in(self):
        return Clients(self._any_broker().gateway.address, self.mq.config, self.own)

    def cut(self):
        gateway = self._any_broker().gateway
        gateway.go_down()
        threading.Timer(self.chance.uniform(0, 0.3), setattr, [gateway, "is_open", True]).start()

    def stop_the_broker(self):
        broker = self._any_broker()
        assert broker.stop() == 0
        broker.start()
        until(self._are_all_there)

    def kill_the_broker(self):
        self._calm_down()
        (broker := self._any_broker()).kill()
        broker.gateway.close()  # A dead broker's port refuses connections.
        self._calm_down()
        broker.gateway = self.own(Gateway(broker.address, endpoint(broker.gateway.address)[1]))
        broker.start()

    def _are_all_there(self):
        return self._total(lambda stats: len(stats["subscribers"])) == 7

    def _total(self, count):
        return sum(count(stats_of(each)) for each in self.mq.brokers if each.is_running)

    def _calm_down(self):
        """A death amid other faults may make a gap, or lose what a worker has left behind."""
        until(lambda: all(broker.gateway.is_open for broker in self.mq.brokers))
        until(self._are_all_there)
        until(lambda: self._total(members_of) == len(self.workers))
        missing = self.jobs_missing()
        until(lambda: len(missing.difference(self.jobs_done)) <= self.events["kill_a_worker"])
        requests, counts = self.caller.count, {each.id: each.count for each in self.publishers}
        until(lambda: self.caller.count > requests + 1)
        for listener, (source, count) in itertools.product(self.listeners, counts.items()):
            until(lambda seen=listener.seen[source], count=count: seen and seen[-1] > count)

    def _any_broker(self):
        return self.chance.choice(self.mq.brokers)


def stats_of(broker):
    with broker.admin() as admin:
        return admin.stats()


def members_of(stats):
    """With those that have gone, until the broker gives them up."""
    return sum(group["members"] for group in stats["groups"])


@pytest.fixture
def cluster(make_cluster, own):
    patience = {"resume_within": WAIT / 6}
    cluster = make_cluster(0, buffer_size=BUFFER, broker=patience, cluster={"lease": 2})
    for _ in range(3):
        cluster.brokers.append(broker := cluster.make())
        broker.gateway = own(Gateway(broker.address))
        broker.settings["cluster"]["advertise"] = broker.gateway.address
        broker.start(wait=False)
    return cluster.start(0)


@pytest.mark.parametrize("weights", [GENTLE, ROUGH], ids=["gentle", "rough"])
def test_those_who_live_on_miss_nothing(cluster, spawn, own, weights):
    ClusterWorld(cluster, own, spawn, random.Random(SEED)).endure(weights, 100)
