import os
from pathlib import Path

import pytest

import rbmq
from benchmarks import suites
from benchmarks.cells.log_size import LogSize
from benchmarks.cells.logs import TOPIC, AgainstDisk, Durable, Replay, Unlogged, with_log
from benchmarks.disk import log_files, synced_groups, time_plain_write
from benchmarks.plots import draw
from benchmarks.report import report
from benchmarks.results import Results
from benchmarks.roster import systems_named
from benchmarks.systems.streams import RedisStreams, keepers_for
from rbmq._bench.disk import check_disk
from rbmq._bench.processes import RunFailed, forking_workers
from rbmq._bench.runs import Run
from tests.benchmarks.figures import checked_runs

pytestmark = pytest.mark.slow

TCP, SHM = systems_named("rbmq", [])[:2]


class Forgetful(RedisStreams):
    def append(self, address, bursts):
        super().append(address, (burst[1:] for burst in bursts))


@pytest.fixture(scope="module")
def forking():
    with forking_workers():
        yield


def test_every_keeper_publishes_durably_and_leaves_no_file(forking, tmp_path):
    peers = [each for name in ("redis", "nats") for each in keepers_for(*systems_named(name, []))]
    runs = checked_runs([TCP, SHM, *peers], [Durable(100, disk=tmp_path)], 0)
    measured = {run.system for run in runs if "messages_per_second" in run.figures}
    assert measured >= {"rbmq tcp", "rbmq shm", "redis unsynced", "redis synced", "nats unsynced"}
    assert all("sync" in peer.version().partition(";")[2] for peer in peers)
    assert not list(tmp_path.iterdir())


def test_a_message_that_is_not_stored_gives_no_figure(forking, tmp_path):
    with pytest.raises(RunFailed, match="has stored 999 of 1,000 messages"):
        Durable(100, disk=tmp_path).run(Forgetful("forgetful", False), 0)
    assert not list(tmp_path.iterdir())


def test_our_own_cells_give_their_figures_and_leave_no_file(forking, tmp_path):
    cells = [kind(32 << 10, disk=tmp_path) for kind in (AgainstDisk, Replay, Unlogged)]
    cells.append(LogSize("log", 0, tail=1 << 20, restarts=1, seeks=2, disk=tmp_path))
    against_disk, replay, unlogged, log = (run.figures for run in checked_runs([TCP], cells, 0))
    # The one burst is a mebibyte, and each sync has at least one message of it.
    assert (32 << 10) / 1e6 <= against_disk["megabytes_per_sync"] < 1.1
    assert replay.keys() == {"messages_per_second", "megabytes_per_second"}
    assert "share_of_without" in unlogged
    assert log["log_megabytes"] == log["newest_file_megabytes"] == pytest.approx(1.05, rel=0.05)
    for figure in ("writing_memory_megabytes", "reading_memory_megabytes"):
        assert 5 < log[figure] < 500, "an interpreter takes tens of megabytes"
    assert not list(tmp_path.iterdir())


def test_the_plain_write_syncs_where_the_broker_did(tmp_path, monkeypatch):
    with (
        rbmq.Broker("127.0.0.1:0", config=with_log(TCP, tmp_path).config) as broker,
        rbmq.Publisher(broker.address) as publisher,
    ):
        (path,) = log_files(tmp_path)
        ends = [path.stat().st_size]
        for size in (10, 100_000, 3000):
            publisher.publish(TOPIC, b"x" * size)
            publisher.flush()
            ends.append(path.stat().st_size)
    synced = []
    monkeypatch.setattr(os, "fdatasync", lambda file: synced.append(os.stat(file.name).st_size))
    time_plain_write(tmp_path, [synced_groups(path)])
    assert synced == ends


def test_a_folder_in_memory_or_a_missing_one_is_refused(tmp_path):
    with pytest.raises(RunFailed, match=r"is in memory \(tmpfs\).*--disk"):
        check_disk(Path("/dev/shm"))
    with pytest.raises(RunFailed, match=r"cannot write in .*No such file.*--disk"):
        check_disk(tmp_path / "missing")


def test_the_report_sets_logs_against_the_fastest_peer_and_the_smaller_log(tmp_path):
    rates = {"rbmq tcp": 90, "redis synced": 1, "nats unsynced": 10}
    runs = [Run(name, suites.DURABLE.name, {"messages_per_second": rates[name]}) for name in rates]
    runs += [
        Run("rbmq tcp", suites.AGAINST_DISK.name, {"share_of_plain": 0.7}),
        Run("rbmq tcp", suites.SMALL_LOG.name, {"restart_ms": 10}),
        Run("rbmq tcp", suites.LARGE_LOG.name, {"restart_ms": 30}),
    ]
    roles = dict.fromkeys(rates, "peer") | {"rbmq tcp": "tcp"}
    results = Results("a machine", {}, roles, 1, {run.cell: 1 for run in runs}, runs)
    rows = {" ".join(line.split()) for line in report({"logs": results}).splitlines()}
    assert {
        "| Durable, 100 B | TCP | ≥ 10 times the peer | 9.00 | no |",
        "| Durable, 32 KiB | TCP | ≥ 0.6 times a plain write | 0.700 | yes |",
        "| Ten times the log: restart | TCP | ≤ 1.5 times the smaller | 3.00 | no |",
    } <= rows
    draw("logs", results, tmp_path)
    assert (tmp_path / "logs.png").exists()
