"""etcd, brokers and clients of a fault run, and ways to wait until they are well."""

import contextlib
import itertools
import signal
import time

import rbmq
from examples.local_cluster import BrokerProcess, Etcd
from tests.rbmq.broker.cluster.faults.clients import MAX_SIZE, NO_ANSWER, Clients
from tests.rbmq.broker.cluster.faults.history import Entry, violations
from tests.support import log_files
from tests.support.disks import CachingDisk, build_shim
from tests.support.waiting import WAIT

LEASE = 2
PEER_TIMEOUT = 1.5
COPIES = 3
LOGS = {"plain": 1, "split": 3}
LIMIT = 2 * WAIT


class Site(contextlib.ExitStack):
    def __init__(self, folder, network, seed):
        super().__init__()
        self.network, self._folder = network, folder
        self._shim = build_shim(folder)
        self._numbers, self._checks = itertools.count(), itertools.count()
        self._config = rbmq.Config(transport="tcp", peer_timeout=PEER_TIMEOUT)
        (folder / "token").write_text("the token of a cluster that is under test")
        (folder / "token").chmod(0o600)
        self.etcd_host = network.add_host()
        self.etcd = self.enter_context(Etcd(folder / "etcd", *self.etcd_host))
        self.brokers = []
        self._ended, self._retired = set(), []
        # As last seen: the answer of `Admin.cluster`, and each broker's id.
        self.status, self.ids = None, {}
        self.clients = [
            Clients(log, shards, self.addresses, self._config, seed) for log, shards in LOGS.items()
        ]

    def start(self):
        self.etcd.start()
        for broker in [self.add_broker() for _ in range(COPIES)]:
            broker.await_ready()
        self.await_brokers()
        for log, shards in LOGS.items():
            self.ask("create_log", log, [f"{log}.>"], shards=shards, max_size=MAX_SIZE * shards)
        for clients in self.clients:
            clients.start()
        self.await_health()

    def addresses(self):
        return [broker.address for broker in self.brokers]

    def add_broker(self):
        host = self.network.add_host()
        config = {
            "transport": "tcp",
            "peer_timeout": PEER_TIMEOUT,
            "broker": {"anonymous": True, "resume_within": LEASE},
            "cluster": {"lease": LEASE, "token_file": str(self._folder / "token")},
        }
        folder = self._folder / f"broker{next(self._numbers)}"
        broker = self.enter_context(BrokerProcess(folder, self.etcd, "faults", *host, config))
        broker.name, broker.host = folder.name, host
        broker.disk = CachingDisk(self._shim, folder / "disk")
        broker.env |= broker.disk.environment
        self.brokers.append(broker.start(wait=False))
        return broker

    def ask(self, call, *args, **options):
        """Makes a call of `Admin`, again and again until it has an answer."""
        deadline = time.monotonic() + LIMIT
        addresses = itertools.cycle(self.addresses())
        while True:
            try:
                with rbmq.Admin(next(addresses), config=self._config, timeout=3) as admin:
                    return getattr(admin, call)(*args, **options)
            except NO_ANSWER:
                if time.monotonic() > deadline:
                    raise

    def look(self):
        self.status = self.ask("cluster")
        self.ids = {broker: broker.id for broker in self.brokers if broker.is_running}
        return self.status

    def await_none(self, what, find):
        """Waits until `find` returns nothing, and fails at once if a client has."""
        deadline = time.monotonic() + LIMIT
        while found := find():
            errors = [error for clients in self.clients for error in clients.history.errors]
            assert not errors, "\n".join(["a client got an error:", *errors])
            assert time.monotonic() < deadline, f"after {LIMIT} s, {what}: {found}"
            time.sleep(0.1)

    def kill(self, broker):
        self._ended.add(broker)
        broker.kill()

    def stop(self, broker):
        """Waits for the end of a broker that has been sent SIGTERM."""
        broker.send(signal.SIGCONT)
        status = broker.process.wait(LIMIT)
        assert status == 0 or broker in self._ended, f"SIGTERM ended {broker.name} with {status}"
        self._ended.add(broker)

    def retire(self, broker):
        """It runs until the cluster no longer lists it."""
        self.brokers.remove(broker)
        self._retired.append(broker)

    def revive(self):
        ended = [broker for broker in self.brokers if broker in self._ended]
        self._ended.clear()
        for broker in [each.start(wait=False) for each in ended]:
            broker.await_ready()

    def check_running(self):
        for broker in self.brokers:
            assert broker.is_running, f"{broker.name} ended with {broker.process.returncode}"

    def await_brokers(self):
        def odd():
            self.check_running()
            listed = {(each["id"], each["alive"]) for each in self.look()["brokers"]}
            return listed ^ {(broker.id, True) for broker in self.brokers}

        self.await_none("the list of brokers is wrong about", odd)
        while self._retired:
            self._retired.pop().kill()

    def await_service(self):
        """Every publisher gets something new acknowledged, on every shard."""
        now = time.monotonic()

        def waiting():
            self.check_running()
            return [name for clients in self.clients for name in clients.waiting_since(now)]

        self.await_none("these publishers still wait", waiting)

    def await_copies(self):
        def lacking():
            self.check_running()
            ids = {broker.id for broker in self.brokers}
            return [
                shard
                for shard in self.look()["shards"]
                if not (len(shard["copies"]) == COPIES and shard["leader"] in ids)
                or set(shard["in_sync"]) != set(shard["copies"]) & ids
                or len(shard["in_sync"]) != COPIES
            ]

        self.await_none("these shards are not in sync", lacking)

    def await_health(self):
        """A copy that came back short may be listed as in sync, but not after a new commit."""
        self.await_brokers()
        self.await_copies()
        self.await_service()
        self.await_copies()

    def folder_of(self, broker, log, shard):
        return broker.data_dir / "logs" / (f"{log}@{shard}" if shard else log)

    def shards(self):
        return [shard for shard in self.status["shards"] if shard["log"] in LOGS]

    def check_read_through(self, broker):
        for clients in self.clients:
            entries = clients.read_through(broker.address, LIMIT)
            clients.history.reads[f"a check of {broker.name}, {next(self._checks)}"] = entries

    def finish(self):
        """Brings all to rest, completes the histories, and returns their violations."""
        self.await_health()
        for clients in self.clients:
            clients.stop_publishing()
        self._await_clients("these still publish", Clients.still_publishing)
        for broker in self.brokers:
            for clients in self.clients:
                clients.history.final[broker.name] = clients.read_through(broker.address, LIMIT)
        problems = []
        try:
            self._await_clients("these are not at the end", Clients.behind)
        except AssertionError as error:  # The histories may say why.
            problems.append(str(error))
        for clients in self.clients:
            clients.stop()
        self._await_clients("these do not stop", Clients.still_running)
        self._read_copies()
        return problems + [
            f"{clients.log}: {line}"
            for clients in self.clients
            for line in violations(clients.history)[:20]
        ]

    def _await_clients(self, what, find):
        self.await_none(what, lambda: [name for each in self.clients for name in find(each)])

    def _read_copies(self):
        self.await_copies()
        by_id = {broker.id: broker for broker in self.brokers}
        histories = {clients.log: clients.history for clients in self.clients}
        for shard in self.shards():
            log, number = shard["log"], shard["shard"]
            histories[log].copies[number] = {
                broker.name: list(_batches(self.folder_of(broker, log, number), number))
                for broker in map(by_id.get, shard["copies"])
            }


def _batches(folder, shard):
    for path in log_files.files_of(folder):
        for batch in log_files.parse(path).batches:
            yield tuple(
                Entry(shard, batch.offset + index, batch.time, record.topic, record.data)
                for index, record in enumerate(batch.records)
            )
