"""The keys about threads. Workers belong to the process, so each test starts one."""

import os
import threading

import pytest

import rocketbufs as rb
from tests.support.children import say
from tests.support.resources import thread_ids
from tests.support.waiting import WAIT

pytestmark = pytest.mark.every_transport

CPUS = sorted(os.sched_getaffinity(0))


def report_workers(listen, cpus):
    os.sched_setaffinity(0, cpus)
    # Under ThreadSanitizer the first new thread starts one of the sanitizer's own as well.
    threading.Thread(target=int).start()
    before = thread_ids()
    listener = rb.Listener(listen)
    out = rb.ROut()
    out.create_buffer(1, 4096)
    readers = []
    for _ in range(6):
        readers.append(rb.RIn(rb.Connection(listener.address)))
        out.add_conn(listener.accept())
        readers[-1].subscribe(1, 4096)
    out.write(1, b"to all")
    say([bytes(rin.receive(timeout=WAIT)[1]) for rin in readers])
    python_threads = {thread.native_id for thread in threading.enumerate()}
    workers = thread_ids() - before - python_threads
    say([sorted(os.sched_getaffinity(worker)) for worker in workers])
    say(sorted(os.sched_getaffinity(0)))


@pytest.fixture
def worker_cpus(spawn, make_config, listen, active_transport):
    table = "rdma" if active_transport == "rdma" else "tcp"

    def run(cpus=CPUS, **keys):
        child = spawn(report_workers, listen, cpus, config=make_config(**{table: keys}))
        assert child.hear() == [b"to all"] * 6
        workers = child.hear()
        assert child.hear() == cpus, "the caller's thread must stay as it was"
        child.ends_cleanly()
        return workers

    return run


@pytest.mark.parametrize("count", [1, 3])
def test_num_threads_is_the_number_of_workers_and_none_is_pinned(worker_cpus, count):
    assert worker_cpus(num_threads=count) == [CPUS] * count


@pytest.mark.tcp_only
@pytest.mark.shm_only
def test_thread_pinning_gives_each_worker_a_processor_of_its_own(worker_cpus):
    workers = worker_cpus(num_threads=2, thread_pinning=True)
    assert [len(cpus) for cpus in workers] == [1, 1]
    assert len({cpu for (cpu,) in workers}) == min(2, len(CPUS))


@pytest.mark.tcp_only
@pytest.mark.shm_only
def test_thread_pinning_stays_within_the_processors_that_the_process_may_use(worker_cpus):
    assert worker_cpus(CPUS[-1:], num_threads=2, thread_pinning=True) == [CPUS[-1:]] * 2
