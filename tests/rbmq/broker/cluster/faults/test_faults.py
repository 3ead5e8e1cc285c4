"""A cluster of real processes keeps its promises through seeded faults."""

import contextlib
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.rbmq.broker.cluster.faults import run
from tests.rbmq.broker.cluster.faults.faults import KINDS
from tests.rbmq.broker.cluster.faults.network import ISOLATE, TOOLS

FIRST_SEED = int(os.environ.get("ROCKETBUFS_FAULT_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + 15)
FAULTS_IN_A_RUN = 20


def play(folder, seed, *options, prefix=()):
    """The run prints to the test's output, which pytest shows after a failure."""
    command = [*prefix, sys.executable, "-m", run.__name__, folder, str(seed), *options]
    process = subprocess.Popen(command, cwd=Path(__file__).parents[5], start_new_session=True)
    try:
        assert process.wait() == 0, f"seed {seed} failed; its output lists the faults so far"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_seeds_make_300_faults_of_all_kinds_and_destroy_one_disk_at_a_time():
    rounds = [kinds for seed in SEEDS for kinds in run.plan(random.Random(seed), FAULTS_IN_A_RUN)]
    counts = Counter(kind for kinds in rounds for kind in kinds)
    assert (counts.total(), counts.keys()) == (300, set(KINDS))
    assert any(len(kinds) > 1 for kinds in rounds)
    assert not any(kind in run.EXCLUSIVE for kinds in rounds for kind in kinds[1:])


def test_a_few_faults_break_no_promise(tmp_path, pytestconfig):
    rounds = "kill", "short_copy+power_failure"
    play(tmp_path, 0, f"--loopback={pytestconfig.option.listen_host}", "--rounds", *rounds)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", SEEDS)
def test_faults_of_every_kind_break_no_promise(tmp_path, seed):
    trial = subprocess.run([*ISOLATE, "true"], env=TOOLS, capture_output=True, text=True)
    assert not trial.returncode, (
        f"this test needs namespaces, so run it as root or allow user namespaces: {trial.stderr}"
    )
    play(tmp_path, seed, f"--count={FAULTS_IN_A_RUN}", prefix=ISOLATE)
