import pytest

from benchmarks.cells.operation import Besieged, Encrypted, Idle, Watched
from benchmarks.roster import systems_named
from rbmq._bench.runs import run_interleaved

pytestmark = pytest.mark.slow


def test_each_cell_gives_its_figures():
    cells = [Encrypted(32), Watched(32), Idle(20), Besieged()]
    runs = run_interleaved(systems_named("rbmq", [])[:1], cells, 1, 0.2, print)
    encrypted, watched, idle, besieged = (run.figures for run in runs)
    assert encrypted["share_of_without"] > 0 < watched["share_of_without"]
    assert idle["kibibytes_per_subscriber"] > 0 < idle["reach_all_ms"]
    assert besieged["connect_ms"] > 0 < besieged["connect_ms_without"]
