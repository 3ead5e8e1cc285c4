import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.plan import WORKLOADS
from rbmq._plan import calibration

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_a_workload_is_none_of_the_commands_own_floods_and_can_be_made_exactly(workload):
    assert workload.size not in (*calibration._SIZES, *calibration._STORED_SIZES)
    if workload.subscriptions:
        assert workload.subscriptions % workload.matches == 0
        assert workload.matches % workload.subscribers == 0


@pytest.mark.slow
def test_it_sets_the_commands_prediction_beside_a_flood(tmp_path):
    options = ["--only", "mixed", "--repeats", "1", "--seconds", "0.01"]
    command = [sys.executable, "-m", "benchmarks.plan", *options, "--json", tmp_path / "p.json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    ((name, row),) = json.loads((tmp_path / "p.json").read_text()).items()
    assert row["ratio"] == pytest.approx(row["predicted"] / row["measured"])
    assert run.stdout.splitlines()[-1].split()[:2] == ["mixed", row["limit"]]
    assert (name, len(row["runs"])) == ("mixed", 1)
