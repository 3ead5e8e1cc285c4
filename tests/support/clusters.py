"""A cluster of brokers, and its clients, for tests."""

import contextlib
import json
import os
import sys
import tomllib

import rbmq
from examples.local_cluster import BrokerProcess, toml_lines
from rbmq.broker._cluster.etcd import Etcd
from rbmq.broker._cluster.settings import cluster_settings_of
from tests.support.brokers import Clients
from tests.support.waiting import WAIT, until


def merged(base, more):
    """The tables of a config, key by key."""
    both = dict(base)
    for key, value in more.items():
        is_table = isinstance(value, dict) and isinstance(both.get(key), dict)
        both[key] = merged(both[key], value) if is_table else value
    return both


class ClusterBroker(BrokerProcess, Clients):
    """Its clients are given its address alone."""

    def __init__(self, cluster, folder, settings, **options):
        BrokerProcess.__init__(self, folder, cluster.etcd, cluster.name, config=settings, **options)
        Clients.__init__(self, self.address, cluster.config, cluster._own)


class EmbeddedClusterBroker(ClusterBroker):
    """In the test's process, where it starts sooner, and cannot be killed or paused."""

    broker = None

    @property
    def is_running(self):
        return self.broker is not None

    def start(self, wait=True):
        self.broker = rbmq.Broker(config=self.write_config())
        return self

    def await_ready(self):
        return self

    def stop(self):
        if self.broker:
            self.broker.close()
        self.broker = None

    def kill(self):
        raise AssertionError("a broker in the test's process can only be stopped")

    def send(self, number):
        self.kill()


class Cluster(Clients):
    """Its clients are given the addresses of all its brokers.

    `basics` is a config file, and `settings` are added to that. `own` closes what it is given.
    """

    def __init__(self, folder, etcd, basics, own, host="127.0.0.1", in_process=False, **settings):
        self.folder, self.etcd, self.name = folder, etcd, f"test-{os.urandom(6).hex()}"
        self.brokers = []
        self._own, self._host, self._in_process = own, host, in_process
        self._made = []
        folder.mkdir(parents=True, exist_ok=True)
        self.token_file = folder / "cluster.token"
        self.token_file.write_text(os.urandom(16).hex())
        basics = merged(
            tomllib.loads(basics.read_text()), {"cluster": {"token_file": self.token_file}}
        )
        self.settings = merged(basics, settings)
        self.config = folder / "client.toml"
        for_clients = {k: v for k, v in self.settings.items() if k not in ("broker", "cluster")}
        self.config.write_text("".join(toml_lines(for_clients)))
        own(self)

    @property
    def address(self):
        return ",".join(broker.address for broker in self.brokers)

    def make(self, host=None, prefix=(), in_process=True, **settings):
        """A broker that has not started, and is not among `brokers`."""
        kind = EmbeddedClusterBroker if self._in_process and in_process else ClusterBroker
        folder, settings = (
            self.folder / f"broker-{len(self._made)}",
            merged(self.settings, settings),
        )
        self._made.append(kind(self, folder, settings, host=host or self._host, prefix=prefix))
        return self._made[-1]

    def add(self, **options):
        """Starts one more broker, with the arguments of `make`."""
        self.brokers.append(broker := self.make(**options).start())
        return broker

    def start(self, count):
        """Starts so many at once."""
        self.brokers += [self.make().start(wait=False) for _ in range(count)]
        for broker in self.brokers:
            broker.await_ready()
        return self

    def broker(self, id):
        return next(broker for broker in self.brokers if broker.id == id)

    def status(self):
        """`Admin.cluster()`, from a broker that runs."""
        running = ",".join(broker.address for broker in self.brokers if broker.is_running)
        with rbmq.Admin(running, config=self.config, timeout=WAIT) as admin:
            return admin.cluster()

    def shards(self, log=None):
        """The entries of `status` for the shards of one log, or of all."""
        return [each for each in self.status()["shards"] if log in (None, each["log"])]

    def keys(self):
        """All that the cluster has in etcd."""
        found = self._call(
            "Range", key=f"{self.name}/".encode(), range_end=f"{self.name}0".encode()
        )
        return {each.key.decode().partition("/")[2]: each.value for each in found.kvs}

    def put_keys(self, keys):
        pairs = ({"key": f"{self.name}/{key}".encode(), "value": keys[key]} for key in keys)
        self._call("Txn", success=[{"request_put": pair} for pair in pairs])

    def entry(self, log, shard=0):
        """What etcd has for a shard. Unlike `status`, it hides nothing."""
        return json.loads(self.keys()[f"shards/{log}/{shard}"])

    def _call(self, method, **fields):
        settings = cluster_settings_of(rbmq.Config(cluster={"etcd": self.etcd.address}))
        with contextlib.closing(Etcd(settings)) as etcd:
            return etcd.call(method, WAIT, **fields)

    def leader_of(self, log, shard=0):
        """Waits until a broker that runs leads it, and returns that one of `brokers`."""

        def find():
            leaders = [each["leader"] for each in self.shards(log) if each["shard"] == shard]
            return [each for each in self.brokers if each.is_running and each.id in leaders]

        return until(find)[0]

    def await_in_sync(self, log=None, copies=1):
        """Waits until each shard has a leader that runs, and all its copies are in sync.

        Each must have at least so many.
        """

        def are_whole():
            running = {each.id for each in self.brokers if each.is_running}
            return all(
                each["leader"] in running and len(each["in_sync"]) == len(each["copies"]) >= copies
                for each in self.shards(log)
            )

        until(are_whole)

    def close(self):
        for broker in self._made:
            (broker.stop if isinstance(broker, EmbeddedClusterBroker) else broker.kill)()
            # pytest shows this with a failure.
            sys.stderr.write(f"--- {broker.folder.name} at {broker.address}\n{broker.output()}")
