"""The demo's cluster: etcd and three brokers on this machine, with one log for all the flights."""

from contextlib import ExitStack
from pathlib import Path

import rbmq
from examples.flights.report import console
from examples.flights.subscriber import LOG, SHARDS
from examples.local_cluster import PATIENCE, BrokerProcess, Etcd
from rocketbufs import Config

BROKERS = 3


class Cluster:
    """`stack` ends its processes."""

    def __init__(self, folder: Path, config: Config, stack: ExitStack) -> None:
        etcd = stack.enter_context(Etcd(folder / "etcd")).start()
        self.brokers = [
            stack.enter_context(BrokerProcess(folder / f"broker-{number}", etcd, "demo"))
            for number in range(BROKERS)
        ]
        for broker in self.brokers:
            broker.start(wait=False)
        for broker in self.brokers:
            broker.await_ready()
        self.address = ",".join(broker.address for broker in self.brokers)
        self.admin = stack.enter_context(rbmq.Admin(self.address, config=config, timeout=PATIENCE))
        self.admin.create_log(LOG, ["flights.>"], copies=BROKERS, shards=SHARDS)
        self.killed_at: int | None = None
        """How many flights the log had when its leader was killed."""

    def logged(self) -> int:
        (log,) = self.admin.logs()
        return int(log["next_offset"])

    def leader(self) -> BrokerProcess:
        """That of the first shard."""
        self.logged()  # It is answered only once every shard has a leader.
        shards = self.admin.cluster()["shards"]
        (id,) = (each["leader"] for each in shards if (each["log"], each["shard"]) == (LOG, 0))
        return next(broker for broker in self.brokers if broker.id == id)

    def kill_leader_after(self, flights: int) -> None:
        """Once, and as a crash would: it gets no chance to hand anything over."""
        if self.killed_at is None and (logged := self.logged()) >= flights:
            (leader := self.leader()).kill()
            self.killed_at = logged
            console.print(f"Killed the leader of shard 0, {leader.address}, at {logged:,} flights.")

    def show_result(self, flights: int) -> bool:
        """Tells whether the log has that many, and got some of them after the kill."""
        logged = self.logged()
        console.print(f"The log has {logged:,} flights, and {self.leader().address} leads shard 0.")
        if logged != flights:
            console.print(f"FAILED: the source has {flights:,}.")
        elif self.killed_at in (None, logged):
            console.print("FAILED: the stream was over before the leader was killed.")
        else:
            return True
        return False

    def kill(self) -> None:
        for broker in self.brokers:
            broker.kill()
