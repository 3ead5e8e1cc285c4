"""A log with two copies in a cluster of three, as the clients of each broker see it."""

import pytest

import rbmq
from tests.support.logs import LogClients
from tests.support.waiting import WAIT

# The last has no copy of the log.
ROLES = ["leader", "follower", "outsider"]
everywhere = pytest.mark.parametrize("role", ROLES)
away_from_the_leader = pytest.mark.parametrize("role", ROLES[1:])


class Vantages(LogClients):
    """Makes the log "t" anew. Its own clients use the leader, and `at(role)` gives others."""

    def __init__(self, cluster, own, copies=2, token=None, **settings):
        with rbmq.Admin(cluster.address, config=cluster.config, token=token, timeout=WAIT) as admin:
            for each in admin.logs():
                admin.delete_log(each["name"])
            admin.create_log("t", ["t", "t.>"], copies=copies, **settings)
        cluster.await_in_sync("t")
        (shard,) = cluster.shards("t")
        self.cluster, self.brokers = cluster, {}
        for broker in cluster.brokers:
            has_copy = "follower" if broker.id in shard["copies"] else "outsider"
            self.brokers["leader" if broker.id == shard["leader"] else has_copy] = broker
        super().__init__(self.brokers["leader"].address, cluster.config, own)

    def at(self, role):
        return LogClients(self.brokers[role].address, self.config, self._own)

    def stats(self, role):
        with self.at(role).admin() as admin:
            return admin.stats()

    def serving(self, name):
        """The roles of the brokers that send messages to the client of that name."""
        return [
            role
            for role in self.brokers
            if any(each["name"] == name for each in self.stats(role)["subscribers"])
        ]
