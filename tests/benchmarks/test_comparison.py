import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rbmq
from benchmarks import suites
from benchmarks.cells import growth
from benchmarks.cells.flow import FlowControl
from benchmarks.cells.growth import Growth
from benchmarks.cells.paced import FixedRate, LoadedTrip
from benchmarks.results import Results
from benchmarks.roster import has_rdma_card, systems_named
from rbmq._bench.cells import Throughput
from rbmq._bench.processes import RunFailed, forking_workers
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.runs import run_interleaved
from rocketnet import Config
from tests.benchmarks.figures import check_figures, checked_runs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STALL = 0.1


class Lossy(Rbmq):
    def publish(self, address, payload, bursts):
        super().publish(address, payload, (burst - 1 for burst in bursts))


class Crashing(Rbmq):
    def subscribe(self, address, size, ready, done):
        os._exit(1)


class Stalling(Rbmq):
    def send_pings(self, address, payload, bursts):
        def after_a_stall():
            first = next(bursts)
            time.sleep(STALL)
            yield first
            yield from bursts

        super().send_pings(address, payload, after_a_stall())


def lose_message(number):
    """Make this process's publishers skip that call."""
    calls = 0

    class Forgetful(rbmq.Publisher):
        def publish(self, topic, data):
            nonlocal calls
            calls += 1
            if calls != number:
                super().publish(topic, data)

    rbmq.Publisher = Forgetful


class LossyGrowth(Growth):
    def _write(self, *arguments):
        lose_message(1)
        super()._write(*arguments)


class LossyFlow(FlowControl):
    def _send(self, *arguments):
        lose_message(1)
        super()._send(*arguments)


@pytest.fixture
def forking():
    with forking_workers():
        yield


def benchmarks(*options):
    command = [sys.executable, "-m", "benchmarks", "--repeats=1", *options]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def test_every_system_runs_each_kind_of_cell_that_it_can(tmp_path):
    ours, peers = ["rbmq tcp", "rbmq-aio tcp"], ["zeromq", "redis", "nats"]
    started = time.monotonic()
    table = benchmarks(
        f"--systems=rbmq,rbmq-aio,{','.join(peers)}",
        "--config=configs/tcp.toml",
        "--cells=32,512KiB,rtt,request",
        "--seconds=0.02",
        f"--json={tmp_path / 'out.json'}",
    )
    results = Results.load(tmp_path / "out.json")
    for run in results.runs:
        size = {"32 B": 32, "512 KiB": 512 << 10}.get(run.cell)
        check_figures(run.figures, time.monotonic() - started, size)
    for cell, figure, rivals in [
        ("32 B", "messages_per_second", peers),
        ("512 KiB", "megabytes_per_second", peers),
        ("round trip", "round_trip_p50_us", peers),
        ("request", "round_trip_p50_us", ["nats"]),
    ]:
        medians = results.medians(cell, figure)
        assert list(medians) == [*ours, *rivals]
        row = next(line for line in table.splitlines() if line.startswith(f"| {cell}: "))
        shown = float(row.split("|")[-3].replace(",", ""))
        assert shown == pytest.approx(results.ratio("tcp", "peer", cell, figure), rel=0.01)


def test_suites_leave_json_from_which_the_same_report_is_made_again(tmp_path):
    out = f"--out={tmp_path}"
    report = benchmarks("--systems=rbmq", "--suites=splice,flow", "--seconds=0", out)
    assert "| copying relay, 512 KiB: MB/s" in report
    assert "| flow control, 8 KiB: cost, %" in report
    for path in [*tmp_path.glob("*.png"), tmp_path / "report.md"]:
        path.unlink()
    assert benchmarks("--redraw", out) == report == (tmp_path / "report.md").read_text()
    assert {path.stem for path in tmp_path.glob("*.png")} == {"flow-control", "splice"}


def test_the_paced_cells_and_that_with_no_subscriber_run_on_the_peers(forking):
    names = ["rbmq", "zeromq", "redis", "nats", "rabbitmq"]
    systems = [systems_named(name, [])[0] for name in names]
    cells = [Throughput(32, 0), FixedRate(32, 2, 1000), LoadedTrip(34, 1000)]
    runs = checked_runs(systems, cells, 0.02)
    assert len(runs) == 14  # ZeroMQ sends nothing that nobody subscribes to.
    for run in runs:
        assert ("round_trip_p50_us" in run.figures) == (run.cell == cells[2].name)
        assert ("subscriber_cpu_seconds_per_million" in run.figures) == (run.cell == cells[1].name)
        if run.cell == cells[1].name:  # The last of 20 messages is due after 19 ms.
            assert run.figures["messages_per_second"] <= 20 / 0.019


def test_clients_and_topics_grow_on_both_transports(forking):
    growth.allow_many_files()
    cell = Growth(subscribers=5, publishers=3, topics=1200)
    runs = checked_runs(systems_named("rbmq", [])[:2], [cell], 0)
    assert [run.system for run in runs] == ["rbmq tcp", "rbmq shm"]
    for run in runs:
        assert run.figures["deliveries_per_second"] == 5 * run.figures["messages_per_second"]


def test_a_stalled_sender_counts_against_every_ping_that_fell_due_meanwhile(forking):
    figures = LoadedTrip(34, 1000).run(Stalling("stalling", Config()), STALL / 2)
    assert figures["round_trip_p50_us"] > STALL / 2 * 1e6


@pytest.mark.parametrize(
    ("system", "cell", "complaint"),
    [
        (Lossy, Throughput(32), "faulty, 32 B: a subscriber received 999 of 1,000 messages"),
        (Crashing, Throughput(32), "faulty, 32 B: the subscriber's process died"),
        (Rbmq, LossyGrowth(subscribers=3), "a subscriber received 499 of 500 messages"),
        (Rbmq, LossyFlow(32), "with flow_control=True, a subscriber received"),
    ],
)
def test_a_run_that_goes_wrong_gives_no_figure(forking, system, cell, complaint):
    with pytest.raises(RunFailed, match=complaint):
        run_interleaved([system("faulty", Config())], [cell], 1, 0, print)


def test_the_relay_is_only_given_floods_with_subscribers_and_the_idle_round_trip():
    relay = systems_named("relay", [])
    cells = {
        cell for name in suites.SUITES for cell, _, _ in suites.plan_of(name, relay, False, None)
    }
    floods = cells - {suites.IDLE_TRIP}
    assert {suites.IDLE_TRIP, Throughput(32), Throughput(512 << 10)} <= cells
    assert all(type(cell) is Throughput and cell.subscribers for cell in floods)


@pytest.mark.parametrize(
    ("files", "state", "found"),
    [
        (["device"], "4: ACTIVE", True),
        (["device"], "1: DOWN", False),
        (["parent"], "4: ACTIVE", False),
        (["device", "parent"], "4: ACTIVE", False),
    ],
)
def test_only_a_real_card_with_an_active_port_brings_rdma_in(tmp_path, files, state, found):
    (tmp_path / "card/ports/1").mkdir(parents=True)
    (tmp_path / "card/ports/1/state").write_text(state + "\n")
    for name in files:
        (tmp_path / "card" / name).touch()
    assert has_rdma_card(tmp_path) == found
