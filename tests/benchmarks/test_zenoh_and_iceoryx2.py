import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from benchmarks.systems.iceoryx2 import Iceoryx2
from benchmarks.systems.zenoh import Zenoh
from rbmq._bench.cells import RoundTrip, Throughput
from rbmq._bench.processes import collect, worker
from tests.benchmarks.figures import checked_runs

pytestmark = pytest.mark.slow


class LateIceoryx2(Iceoryx2):
    def subscribe(self, address, size, ready, done):
        def ready_and_absent():
            ready()
            time.sleep(1)

        super().subscribe(address, size, ready_and_absent, done)


@pytest.mark.parametrize("system", [Zenoh(), Iceoryx2()], ids=lambda system: system.name)
def test_everything_is_delivered_and_only_a_broker_has_a_brokers_cpu(system):
    # A cell fails unless each subscriber counts all that was sent.
    cells = [Throughput(33, 2), Throughput(512 << 10), RoundTrip(34)]
    *floods, trip = checked_runs([system], cells, 0.02)
    assert "round_trip_p50_us" in trip.figures
    has_cpu = ["broker_cpu_seconds_per_million" in run.figures for run in floods]
    assert has_cpu == [system.name == "zenoh"] * 2


def test_iceoryx2_loses_nothing_to_a_subscriber_that_starts_late():
    assert Throughput(32).run(LateIceoryx2(), 0.05)


def test_iceoryx2_leaves_no_file_and_no_shared_memory():
    def left():
        return [*folder.glob("*"), *Path("/dev/shm").glob(f"{folder.name}*")]

    system = Iceoryx2()
    with system.serve(8) as server:
        folder = Path(server.address.partition(" ")[2])
        echo = partial(run_echo, system, server.address)
        with worker("echo", echo, {}) as process:
            collect([process])
            assert {path.parent for path in left()} == {folder, Path("/dev/shm")}
    assert not left()


def run_echo(system, address, report):
    system.echo(address, partial(report, None))


def test_zenohs_router_has_one_socket_which_is_on_loopback():
    with Zenoh().serve(8) as server:
        sockets = psutil.Process(server.pid).net_connections()
    assert [(each.laddr.ip, each.status) for each in sockets] == [("127.0.0.1", "LISTEN")]
