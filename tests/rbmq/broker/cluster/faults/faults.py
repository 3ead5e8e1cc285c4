"""The kinds of fault. Each is a context manager, and lasts for as long as its block.

A fault only ends processes. The round starts them again once all its faults are over, since a
broker cannot start without etcd.
"""

import contextlib
import os
import shutil
import signal
import time

from tests.rbmq.broker.cluster.faults.site import COPIES, LEASE
from tests.support import log_files

# These destroy what one disk holds, so a round has one at most, and the cluster is well around it.
DESTRUCTIVE = ["emptied_disk", "flipped_bit", "short_copy", "dead_broker_removed"]
# These ask the cluster for something, so they come first in their round.
MEMBERSHIP = ["broker_added", "broker_removed"]
PARTITIONS = ["isolation", "one_way_cut", "cut_between_two", "cut_from_etcd"]
OTHERS = ["kill", "sigterm", "pause", "power_failure", "etcd_down"]
KINDS = OTHERS + PARTITIONS + MEMBERSHIP + DESTRUCTIVE


class Faults:
    """Those of one round. `say` is told the details of each."""

    def __init__(self, site, dice, say):
        self._site, self._dice, self._say = site, dice, say
        # What is left to do once the brokers run again.
        self.aftermath = []

    def _victim(self):
        """More often than not, a leader."""
        site, dice = self._site, self._dice
        leader, anyone = dice.choice(site.shards())["leader"], dice.choice(site.brokers)
        leaders = [broker for broker in site.brokers if site.ids.get(broker) == leader]
        victim = leaders[0] if dice.random() < 0.6 and leaders else anyone
        self._say(victim.name)
        return victim

    def _others(self, victim):
        return [broker.host for broker in self._site.brokers if broker is not victim]

    @contextlib.contextmanager
    def _holding_syncs(self, brokers):
        """Under a light load, only this leaves much unsynced."""
        with contextlib.ExitStack() as stack:
            for broker in brokers:
                for mishap in "held sync", "held sync of databases":
                    if self._dice.random() < 0.6:
                        stack.enter_context(broker.disk.suffering(mishap))
            time.sleep(0.3)
            yield

    @contextlib.contextmanager
    def kill(self):
        victim = self._victim()
        with self._holding_syncs([victim] * self._dice.randrange(2)):
            self._site.kill(victim)
        yield

    @contextlib.contextmanager
    def sigterm(self):
        victim = self._victim()
        victim.send(signal.SIGTERM)
        yield
        self._site.stop(victim)

    @contextlib.contextmanager
    def pause(self):
        victim = self._victim()
        victim.send(signal.SIGSTOP)
        over = time.monotonic() + LEASE + self._dice.uniform(0.7, 1.5)
        yield
        time.sleep(max(0, over - time.monotonic()))
        victim.send(signal.SIGCONT)

    @contextlib.contextmanager
    def power_failure(self):
        brokers, dice = self._site.brokers, self._dice
        with self._holding_syncs(brokers):
            for broker in brokers:
                broker.send(signal.SIGKILL)
            for broker in brokers:
                self._site.kill(broker)
        spare = dice.choice([lambda count: 0, lambda count: dice.randint(0, count)])
        self._say(f"{[broker.disk.lose_power(spare) for broker in brokers]} writes are undone")
        yield

    @contextlib.contextmanager
    def etcd_down(self):
        self._site.etcd.kill()
        yield
        self._site.etcd.start()

    def _cut(self, victim, hosts):
        links = [link for host in hosts for link in ((victim.host, host), (host, victim.host))]
        return self._site.network.cutting(links)

    def isolation(self):
        victim, site = self._victim(), self._site
        hosts = [*self._others(victim), site.etcd_host]
        if self._dice.random() < 0.4:
            self._say("from its clients too")
            hosts.append(site.network.clients)
        return self._cut(victim, hosts)

    def one_way_cut(self):
        victim, dice = self._victim(), self._dice
        hosts = [*self._others(victim), self._site.etcd_host]
        links = [(victim.host, host) for host in dice.sample(hosts, dice.randint(1, len(hosts)))]
        if dice.random() < 0.5:
            links = [link[::-1] for link in links]
        self._say(", ".join(f"{a.address} to {b.address}" for a, b in links))
        return self._site.network.cutting(links)

    def cut_between_two(self):
        victim = self._victim()
        other = self._dice.choice(self._others(victim))
        self._say(f"and {other.address}")
        return self._cut(victim, [other])

    def cut_from_etcd(self):
        return self._cut(self._victim(), [self._site.etcd_host])

    @contextlib.contextmanager
    def broker_added(self):
        self._say(self._site.add_broker().await_ready().name)
        yield

    def _spare_broker(self):
        if len(self._site.brokers) == COPIES:
            self._say(f"once {self._site.add_broker().await_ready().name} is added,")
            self._site.await_brokers()
        return self._victim()

    @contextlib.contextmanager
    def broker_removed(self):
        victim = self._spare_broker()
        self._site.retire(victim)
        self._site.ask("remove_broker", victim.id)
        yield

    @contextlib.contextmanager
    def dead_broker_removed(self):
        victim = self._spare_broker()
        self._site.kill(victim)
        self._site.brokers.remove(victim)
        self._site.ask("remove_broker", victim.id)
        yield

    @contextlib.contextmanager
    def emptied_disk(self):
        victim = self._victim()
        self._site.kill(victim)
        shutil.rmtree(victim.data_dir)
        yield

    def _file_of_a_copy(self):
        """Kills its broker. The file is the newest, more often than not."""
        site, dice = self._site, self._dice
        shard = dice.choice(site.shards())
        chosen = dice.choice([shard["leader"], dice.choice(shard["copies"])])
        (victim,) = [broker for broker in site.brokers if site.ids.get(broker) == chosen]
        site.kill(victim)
        # Or a power failure later in the round would undo the damage.
        victim.disk.lose_power()
        files = log_files.files_of(site.folder_of(victim, shard["log"], shard["shard"]))
        path = dice.choice([files[-1], dice.choice(files)])
        # The broker checks an older file only when it reads it.
        self.aftermath.append(lambda: site.check_read_through(victim))
        self._say(str(path.relative_to(victim.folder.parent)))
        return path

    @contextlib.contextmanager
    def flipped_bit(self):
        path = self._file_of_a_copy()
        data = bytearray(path.read_bytes())
        position = self._dice.randrange(len(data))
        # Nothing covers the last word of a batch, which holds no data.
        while log_files.BATCH_END in data[max(0, position - 7) : position + 8]:
            position -= 1
        data[position] ^= 1 << self._dice.randrange(8)
        path.write_bytes(data)
        self._say(f"at {position} of {len(data)}")
        yield

    @contextlib.contextmanager
    def short_copy(self):
        path = self._file_of_a_copy()
        size = path.stat().st_size
        left = max(0, size - self._dice.randint(1, self._dice.choice([500, 5000, size])))
        os.truncate(path, left)
        self._say(f"from {size} to {left}")
        yield
