"""The disk under the fault test's brokers really loses what was not synced."""

import os
import sqlite3
import subprocess
import sys

import pytest

from tests.support.disks import CachingDisk, build_shim


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    return build_shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def disk(shim, tmp_path):
    return CachingDisk(shim, tmp_path / "disk")


def run_on(disk, folder, code):
    script = f"import os\nfd = os.open('a.log', os.O_WRONLY | os.O_CREAT)\n{code}\nos._exit(0)"
    environment = os.environ | disk.environment
    subprocess.run([sys.executable, "-Sc", script], cwd=folder, env=environment, check=True)


@pytest.mark.parametrize(("spared", "left"), [(0, b"synced"), (1, b"syncED+"), (2, b"sy")])
def test_unsynced_changes_are_undone_even_those_of_an_earlier_process(disk, tmp_path, spared, left):
    run_on(
        disk, tmp_path, "os.pwrite(fd, b'synced', 0); os.fdatasync(fd); os.pwrite(fd, b'ED+', 4)"
    )
    run_on(disk, tmp_path, "os.ftruncate(fd, 2); os.pwrite(fd, b'!', 2); os.rename('a.log', 'b')")
    assert (tmp_path / "b").read_bytes() == b"sy!"
    assert disk.lose_power(lambda count: spared) == 3 - spared
    assert (tmp_path / "b").read_bytes() == left
    assert disk.lose_power() == 0


def test_a_database_keeps_only_the_transactions_that_were_synced(disk, tmp_path):
    statements = (
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (x);"
        "INSERT INTO t VALUES (1); PRAGMA synchronous = OFF; INSERT INTO t VALUES (2)"
    )
    code = f"import sqlite3; c = sqlite3.connect('a.db'); c.executescript({statements!r})"
    run_on(disk, tmp_path, code)
    disk.lose_power()
    connection = sqlite3.connect(tmp_path / "a.db")
    assert connection.execute("SELECT x FROM t").fetchall() == [(1,)]
    connection.close()
