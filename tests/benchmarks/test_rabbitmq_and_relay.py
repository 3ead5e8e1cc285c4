import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.systems.relay import Relay
from rbmq._bench.cells import RoundTrip, Throughput
from tests.benchmarks.figures import check_figures, checked_runs
from tests.support.resources import readings
from tests.support.waiting import until

pytestmark = pytest.mark.slow

HARNESS = """
import json, psutil
from benchmarks.systems.rabbitmq import RabbitMq
from rbmq._bench.cells import RoundTrip, Throughput
figures = Throughput(32, 2).run(RabbitMq(), 0) | RoundTrip(34).run(RabbitMq(), 0.02)
with RabbitMq().serve(1) as server:
    pass
children = [child.pid for child in psutil.Process().children(recursive=True)]
print(json.dumps([figures, server.pid, children]), flush=True)
input()
"""


@pytest.mark.parametrize("cell", [Throughput(33, 2), Throughput(512 << 10), RoundTrip(34)])
def test_the_relay_delivers_everything(cell):
    # A cell fails unless each subscriber counts all that was sent.
    (run,) = checked_runs([Relay()], [cell], 0.02)
    assert (
        "round_trip_p50_us" if type(cell) is RoundTrip else "messages_per_second"
    ) in run.figures


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_one_rabbitmq_serves_every_run_on_loopback_rests_between_them_and_leaves_nothing():
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-c", HARNESS],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as harness:
        figures, pid, pids = json.loads(harness.stdout.readline())
        children = readings(psutil.Process, pids).values()
        assert {"messages_per_second", "round_trip_p50_us"} <= figures.keys()
        check_figures(figures, time.monotonic() - started, 32)
        names = readings(psutil.Process.name, children)
        assert [each.pid for each, name in names.items() if name == "beam.smp"] == [pid]
        sockets = readings(psutil.Process.net_connections, children).values()
        hosts = {each.laddr.ip for of_child in sockets for each in of_child}
        assert hosts - {"::1"} == {"127.0.0.1"}
        until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        harness.communicate(b"\n")
    assert harness.returncode == 0
    until(lambda: not any(map(is_alive, children)))
