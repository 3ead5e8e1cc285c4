import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_it_measures_rules_as_selective_as_it_says_and_every_kind_of_subscriber(tmp_path):
    options = ["--subscriptions", "1000", "--repeats", "1", "--seconds", "0.01"]
    command = [sys.executable, "-m", "benchmarks.filters", *options, "--json", tmp_path / "f.json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    figures = json.loads((tmp_path / "f.json").read_text())
    (matching,) = figures["matching"]
    assert matching["subscriptions"] == 1000
    assert 0.0015 < matching["matched_share"] < 0.0025
    assert list(figures["messages_per_second"]) == [
        "no filter",
        "a filter that all pass",
        "a filter that every second one passes",
    ]
