import time

import pytest

from benchmarks.cells.operation import Besieged, Encrypted, Idle, Waiting, Watched
from benchmarks.roster import systems_named
from rbmq._bench.rbmq_system import Rbmq
from rocketnet import Config
from tests.benchmarks.figures import checked_runs
from tests.support.waiting import until

pytestmark = pytest.mark.slow


class Polling(Rbmq):
    def echo(self, address, ready):
        ready()
        while True:
            time.sleep(0.001)


def test_each_cell_gives_its_figures():
    cells = [Encrypted(32), Watched(32), Idle(20), Besieged()]
    runs = checked_runs(systems_named("rbmq", [])[:1], cells, 0.2)
    encrypted, watched, idle, besieged = (run.figures for run in runs)
    by_turns = {"messages_per_second", "messages_per_second_without", "share_of_without"}
    assert encrypted.keys() == watched.keys() == by_turns
    assert idle.keys() == {"kibibytes_per_subscriber", "broker_cpu_percent", "reach_all_ms"}
    assert 1 < idle["kibibytes_per_subscriber"] < Config().buffer_size / 1024
    assert besieged.keys() == {"connect_ms", "connect_ms_without"}


def test_waiting_is_measured_for_both_kinds_of_client_and_their_broker():
    systems = [systems_named(name, [])[0] for name in ("rbmq", "rbmq-aio")]
    runs = checked_runs(systems, [Waiting()], 0.1)
    figures = {
        f"{who}_{what}"
        for who in ("broker", "idle_client", "held_publisher")
        for what in ("cpu_percent", "wake_ups_hz")
    }
    assert [(run.system, run.figures.keys()) for run in runs] == [
        ("rbmq tcp", figures),
        ("rbmq-aio tcp", figures),
    ]


def test_a_client_that_polls_shows_in_its_own_figures():
    def stands_out():
        figures = Waiting().run(Polling("polling", Config()), 0.3)
        return all(
            figures[f"idle_client_{what}"] > figures[f"{other}_{what}"]
            for other in ("broker", "held_publisher")
            for what in ("cpu_percent", "wake_ups_hz")
        )

    until(stands_out)
