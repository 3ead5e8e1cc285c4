import pytest

from benchmarks import suites
from benchmarks.results import NO_RESULTS, Results
from benchmarks.roster import systems_named
from benchmarks.targets import target_rows
from tests.benchmarks.figures import checked_runs

pytestmark = pytest.mark.slow


def test_claims_are_timed_at_both_sizes_both_ways_and_set_against_their_target():
    runs = checked_runs([systems_named("rbmq", [])[1]], suites.CLAIMS, 0)
    results = Results("", {}, {"rbmq shm": "shm"}, 1, {}, runs)
    rows = [row for row in target_rows(results, NO_RESULTS, NO_RESULTS) if "Claims" in row[0]]
    ratios = [run.figures["times_small"] for run in runs]
    assert [float(row[3]) for row in rows] == pytest.approx(ratios, rel=0.01)
    assert len(rows) == 2
