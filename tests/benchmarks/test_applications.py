import pytest

from benchmarks import suites
from benchmarks.cells.market import MarketFeed
from benchmarks.cells.video import VideoIntake
from benchmarks.cells.viewers import Viewers
from benchmarks.plots import draw
from benchmarks.results import Results
from benchmarks.roster import NAMES, role_of, systems_named
from benchmarks.targets import application_rows
from rbmq._bench.processes import forking_workers
from rbmq._bench.runs import Run
from tests.benchmarks.figures import checked_runs

pytestmark = pytest.mark.slow


def test_each_cell_gives_its_figures_on_each_system_that_it_suits():
    systems = [system for name in NAMES for system in systems_named(name, [])]
    cells = [VideoIntake(streams=4, rate=20), MarketFeed(2)]
    with forking_workers():
        runs = checked_runs(systems, cells, 0.5)
    ours = ["rbmq tcp", "rbmq shm"]
    measured = [run.system for run in runs if run.system != "rbmq rdma"]
    assert measured == [*ours, "redis", *ours, "redis", "nats"]
    assert {(run.cell, *run.figures) for run in runs} == {
        (cells[0].name, "delivery_cpu_us_per_chunk"),
        (cells[1].name, "latency_mean_us", "latency_p50_us", "latency_p99_us"),
    }


def test_viewers_are_served_while_video_comes_in():
    systems = [systems_named(name, [])[0] for name in ("rbmq", "redis")]
    with forking_workers():
        runs = checked_runs(systems, [Viewers(VideoIntake(streams=4, rate=20), 0.5)], 0.5)
    assert [run.system for run in runs] == ["rbmq tcp", "redis"]
    for run in runs:
        assert set(run.figures) == {
            "viewer_gigabits_per_second",
            "ingest_gigabits_per_second",
            "delivery_cpu_percent",
        }
        assert run.figures["viewer_gigabits_per_second"] > 0


def test_the_targets_and_plots_come_from_the_runs(tmp_path):
    systems = [systems_named(name, [])[0] for name in ("rbmq", "redis", "nats")]
    costs = {"rbmq tcp": 10, "redis": 20, "nats": 100}
    runs = [
        Run(name, cell.name, dict.fromkeys(["latency_mean_us", "latency_p99_us"], cost * count))
        for count, cell in suites.MARKET.items()
        for name, cost in costs.items()
    ]
    runs += [Run("rbmq tcp", suites.VIDEO.name, {"delivery_cpu_us_per_chunk": 40})]
    runs += [Run("redis", suites.VIDEO.name, {"delivery_cpu_us_per_chunk": 100})]
    runs += [Run("rbmq tcp", suites.VIEWERS.name, {"viewer_gigabits_per_second": 3})]
    runs += [Run("redis", suites.VIEWERS.name, {"viewer_gigabits_per_second": 2})]
    results = Results("", {}, {each.name: role_of(each) for each in systems}, 1, {}, runs)
    rows = [row[3:] for row in application_rows(results) if row[1] == "TCP"]
    assert rows == [["0.400", "yes"], ["1.50", "yes"], ["5.00", "no"], ["0.500", "no"]]
    draw("applications", results, tmp_path)
    assert {path.stem for path in tmp_path.glob("*.png")} == {"market", "video"}
