import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.matching import steps

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(600)
def test_it_measures_the_same_matches_in_every_way(tmp_path):
    options = ["--subscriptions", "1000", "--repeats", "1", "--events", "500", "--slices", "4"]
    options += ["--part", "cost", "--part", "placement", "--json", tmp_path / "m.json"]
    command = [sys.executable, "-m", "benchmarks.matching", *options]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    figures = json.loads((tmp_path / "m.json").read_text())
    wide, narrow = figures["cost"]
    assert narrow["matches"] < 50 < 500 < wide["matches"] < 1500
    visits = {
        (each["workload"], each["placement"]): each["visits"] for each in figures["placement"]
    }
    assert visits["quotes", "content"] < 1.5 < 3.5 < visits["quotes", "hash"]


def test_it_plots_the_steps_and_finds_where_the_executors_change(tmp_path):
    batches = [
        {"at": at, "executors": count, "load": 0.5, "delay": 1}
        for at, count in enumerate([1, 2, 2, 1])
    ]
    runs = [steps.Steps(most, [(0, 10), (3, 100)], batches) for most in (None, 5)]
    steps.draw(runs, tmp_path / "steps.png")
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
    assert runs[0].changes() == [(1, 2), (3, 1)]
