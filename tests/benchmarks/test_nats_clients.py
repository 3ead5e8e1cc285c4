import pytest

from benchmarks.cells.nats_clients import NatsFlood
from benchmarks.results import Results
from benchmarks.roster import systems_named
from benchmarks.targets import nats_rows
from tests.benchmarks.figures import checked_runs

pytestmark = pytest.mark.slow


def test_each_client_runs_on_both_brokers_and_the_native_ones_have_targets():
    systems = [systems_named("rbmq", [])[0], *systems_named("nats", [])]
    cells = [NatsFlood(32, 4, client) for client in ("bare", "library", "python")]
    runs = checked_runs(systems, cells, 0.05)
    assert len(runs) == 6
    results = Results("", {}, {"rbmq tcp": "tcp", "nats": "peer"}, 1, {}, runs)
    measured = [row for row in nats_rows(results) if row[3]]
    rates = [run.figures["messages_per_second"] for run in runs if run.cell == cells[0].name]
    assert len(measured) == 4
    assert float(measured[0][3]) == pytest.approx(rates[0] / rates[1], rel=0.01)
