"""Gives each fuzzing target its seeds and the inputs that are kept. It needs no fuzzer."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.fuzz import seeds
from tests.support.waiting import WAIT

pytestmark = pytest.mark.xdist_group("fuzz")

HERE = Path(__file__).parent


def run(*command, **options):
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=8 * WAIT, check=False, **options
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    run("make", jobs, "-f", HERE / "Makefile", f"OUT={folder}", "ENGINE=", cwd=HERE.parents[1])
    return folder


@pytest.mark.parametrize("target", seeds.TARGETS)
def test_no_kept_input_breaks_the_core(programs, target, tmp_path):
    kept = sorted(HERE.glob(f"*/{target}/*"))
    assert kept
    seeds.write(target, tmp_path)
    run(programs / target, *sorted(tmp_path.iterdir()), *kept)
