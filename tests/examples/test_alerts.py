import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_alerts_that_arrive_are_those_that_spark_sql_selects():
    command = [sys.executable, "-m", "examples.alerts", "--rules", "2000", "--days", "3"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = re.findall(r"^ +(\d+) +(\d+)  ", run.stdout, re.MULTILINE)
    assert len(counts) == 20
    assert all(received == expected for received, expected in counts)
    assert sum(int(received) for received, _ in counts) > 20
