from dataclasses import replace

import pytest

from benchmarks import suites
from benchmarks.cells.cluster import Crossing, FollowerReaders, Replicated
from benchmarks.cells.failover import check_once_in_order
from benchmarks.report import report
from benchmarks.results import Results
from benchmarks.roster import NAMES, systems_named
from benchmarks.systems.streams import replicated_for
from rbmq._bench.processes import RunFailed, forking_workers
from rbmq._bench.runs import Run
from tests.benchmarks.figures import checked_runs

pytestmark = pytest.mark.slow

TCP = systems_named("rbmq", [])[0]
RATE = "messages_per_second"


@pytest.fixture
def measure(tmp_path):
    """`measure(cell)` gives the figures of its shortest run, which must leave no file."""

    def measure(cell, system=TCP):
        (run,) = checked_runs([system], [replace(cell, disk=tmp_path)], 0)
        assert not list(tmp_path.iterdir())
        return run.figures

    with forking_workers():
        yield measure


@pytest.mark.parametrize("through", ["leader", "follower", "outsider"])
def test_a_flood_with_three_copies_gives_the_cpu_time_of_each_role(measure, through):
    roles = {name.partition("_")[0] for name in measure(Replicated(100, through)) if "cpu" in name}
    assert roles == {"leader", "follower", *["forwarder"] * (through == "outsider")}


def test_jetstream_stores_the_flood_with_three_replicas(measure):
    peer = replicated_for(*systems_named("nats", []))[0]
    assert RATE in measure(suites.THROUGH_LEADER, peer)
    assert peer.version().endswith("3 replicas")


def test_a_live_flood_crosses_two_brokers(measure):
    assert "share_of_without" in measure(Crossing(100))


def test_readers_on_a_follower_cost_the_leader_only_its_two_feeds(measure):
    sent = measure(FollowerReaders(20, messages=500, size=1000))["leader_bytes_per_message"]
    assert 2 * 1000 <= sent < 3 * 1000


@pytest.mark.parametrize(
    ("cell", "pauses"), [(suites.KILLED, 2), (suites.STOPPED, 2), (suites.ROLLING, 1)], ids=str
)
def test_publishers_go_on_when_brokers_go(measure, cell, pauses):
    assert len(measure(cell)) == pauses


def test_a_message_that_is_lost_repeated_or_out_of_order_gives_no_figure():
    check_once_in_order([0, 1, 2], 3)
    for numbers, lost, repeated in [([0, 2], 1, 0), ([0, 1, 1, 2], 0, 1), ([1, 0, 2], 0, 0)]:
        with pytest.raises(RunFailed, match=f"{lost} were lost and {repeated} repeated"):
            check_once_in_order(numbers, 3)


def test_the_report_sets_a_cluster_against_the_peer_a_lone_broker_and_the_clock():
    systems = [system for name in NAMES for system in systems_named(name, [])]
    planned = {
        (s.name, cell.name) for cell, s, _ in suites.plan_of("cluster", systems, False, None)
    }
    runs = [
        Run("rbmq tcp", suites.DURABLE.name, {RATE: 400}),
        Run("rbmq tcp", suites.THROUGH_LEADER.name, {RATE: 200}),
        Run("nats unsynced", suites.THROUGH_LEADER.name, {RATE: 16}),
        Run("rbmq tcp", suites.THROUGH_FOLLOWER.name, {RATE: 100}),
        Run("rbmq tcp", suites.KILLED.name, {"pause_through_leader_ms": 3200}),
        Run("rbmq tcp", suites.STOPPED.name, {"pause_through_follower_ms": 600}),
        Run("rbmq tcp", suites.ONE_READER.name, {"leader_bytes_per_message": 250}),
        Run("rbmq tcp", suites.MANY_READERS.name, {"leader_bytes_per_message": 500}),
    ]
    assert {(run.system, run.cell) for run in runs} <= planned
    roles = {"rbmq tcp": "tcp", "nats unsynced": "peer"}
    results = Results("a machine", {}, roles, 1, {run.cell: 1 for run in runs}, runs)
    rows = {" ".join(line.split()) for line in report({"cluster": results}).splitlines()}
    assert {
        "| Three copies, 100 B, through the leader | TCP | ≥ 10 times the peer | 12.5 | yes |",
        "| Three copies, 100 B, through the follower | TCP | ≥ 10 times the peer | 6.25 | no |",
        "| Three copies, 100 B, through the leader | TCP | ≥ 0.3 times a lone broker "
        "| 0.500 | yes |",
        "| Pause after the leader's SIGKILL, through the leader | TCP | ≤ 5 s | 3.20 s | yes |",
        "| Pause after the leader's SIGTERM, through the follower | TCP | ≤ 0.5 s | 0.600 s | no |",
        "| 1,000 readers on a follower: the leader's bytes | TCP | ≤ 1.05 times one reader "
        "| 2.00 | no |",
    } <= rows
