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
    "bypass": ["net/bypass.c", "base/region.c", "base/status.c"],
    "like": ["mq/filter/like.c"],
    "record": ["mq/record.c"],
    "ring": ["buffer/ring.c", "buffer/account.c", "base/region.c", "base/status.c"],
    "window": ["buffer/window.c"],
}


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=4 * WAIT, check=False)
    assert (result.returncode, result.stderr) == (0, ""), f"{command}:\n{result.stderr}"


@pytest.mark.parametrize("name", sorted(path.stem for path in HERE.glob("*.c")))
def test_the_core_agrees_with_a_plain_model(name, tmp_path):
    sources = [HERE / f"{name}.c", *(CORE / source for source in SOURCES[name])]
    run(*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *sources, "-o", tmp_path / name)
    for seed in range(3):
        run(tmp_path / name, str(seed))
