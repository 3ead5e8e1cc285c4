"""Builds each C property test with the address and undefined-behaviour sanitizers, and runs it."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.waiting import WAIT

HERE = Path(__file__).parent
CORE = HERE.parents[1] / "cext"
FLAGS = [
    *("-std=gnu11", "-D_GNU_SOURCE", "-g", "-O1", "-Wall", "-Wextra", "-Werror", "-pthread"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{CORE}"),
]
SOURCES = {
    "checksum": ["base/checksum.c"],
    "containers": ["base/fifo.c", "base/map.c", "base/status.c"],
    "credit": [],
    "record": ["mq/record.c"],
    "ring": ["buffer/ring.c", "base/region.c", "base/status.c"],
}


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=4 * WAIT, check=False)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


@pytest.fixture(scope="module", params=sorted(path.stem for path in HERE.glob("*.c")))
def program(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("cext") / request.param
    sources = [HERE / f"{request.param}.c", *(CORE / name for name in SOURCES[request.param])]
    run(*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *sources, "-o", path)
    return path


@pytest.mark.parametrize("seed", range(3))
def test_the_core_agrees_with_a_plain_model(program, seed):
    run(program, str(seed))
