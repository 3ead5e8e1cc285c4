"""A broker in a process of its own keeps within max_memory, and gives back what lies idle."""

import os

import pytest

from benchmarks.cells import greed
from rbmq._bench.processes import forking_workers
from rbmq.broker._machine import memory_limit

MIB = 1 << 20
MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def workers():
    with forking_workers():
        yield


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.xdist_group("memory")
@pytest.mark.usefixtures("workers")
class TestResidentMemory:
    @pytest.mark.parametrize("mix", greed.MIXES)
    def test_no_mix_of_clients_takes_it_far_past_the_limit(self, mix, tmp_path):
        assert greed.peak_memory(mix, tmp_path) < 1.25 * greed.MAX_MEMORY

    @pytest.mark.parametrize("case", greed.QUIET)
    def test_idle_clients_give_theirs_back(self, case, tmp_path):
        assert greed.idle_memory(case, tmp_path, 150 * MIB, 120)[1] < 150 * MIB

    def test_an_idle_tenant_costs_little(self):
        assert greed.bytes_for_a_tenant(1000) < 64 << 10


@pytest.mark.parametrize(
    ("cgroup", "files", "limit"),
    [
        (None, {}, MACHINE),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": MIB, "memory.max": 2 * MIB}, MIB),
        ("0::/unseen", {"memory.max": MIB}, MIB),
        ("0::/", {"memory.max": "max"}, MACHINE),
        ("5:cpu:/x\n4:blkio,memory:/a", {"memory/a/memory.limit_in_bytes": MIB}, MIB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, MACHINE),
    ],
)
def test_the_default_goes_by_the_tightest_cgroup(tmp_path, cgroup, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path) == limit


def test_it_is_half_of_that(share):
    assert share().broker.stats()["max_memory"] == memory_limit() // 2
