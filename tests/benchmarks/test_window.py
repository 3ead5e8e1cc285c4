import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.cells.steady import SteadyFlood
from benchmarks.cells.window import LongLink, SlowReader
from benchmarks.roster import systems_named
from benchmarks.systems.delay import long_link
from rbmq._bench.processes import RunFailed
from tests.benchmarks.figures import checked_runs

pytestmark = pytest.mark.slow

TCP = systems_named("rbmq", [])[0]


class LossyFlood(SteadyFlood):
    def sender(self, publisher, address):
        send = super().sender(publisher, address)
        return lambda count: send(count - 1)


@pytest.fixture
def ends(round_trip):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        long_link(listener.getsockname()[1], round_trip) as port,
        socket.create_connection(("127.0.0.1", port)) as near,
        listener.accept()[0] as far,
    ):
        yield near, far


@pytest.mark.parametrize("round_trip", [0, 0.02])
def test_the_proxy_passes_on_more_than_it_can_hold_unchanged_and_then_the_end(ends):
    near, far = ends
    content = random.randbytes(1_000_003) * 100

    def send():
        near.sendall(content)
        near.shutdown(socket.SHUT_WR)

    with ThreadPoolExecutor() as pool, far.makefile("rb") as stream:
        sent = pool.submit(send)
        is_same = stream.read() == content
        sent.result()
    assert is_same


@pytest.mark.parametrize("round_trip", [0.1])
def test_no_byte_passes_the_proxy_early_either_way(ends, round_trip):
    for source, sink in (ends, ends[::-1]):
        start = time.monotonic()
        source.sendall(b"x")
        assert sink.recv(1) == b"x"
        assert time.monotonic() - start >= round_trip / 2


def test_a_long_link_gives_its_rate_while_warming_up_and_after():
    (run,) = checked_runs([TCP], [LongLink(1024, 20)], 0)
    rates = {f"messages_per_second{end}" for end in ("", "_warming", "_without")}
    assert run.figures.keys() == {*rates, "share_of_without"}
    # The one burst of the warm-up crosses two hops, each with half the round trip.
    assert run.figures["messages_per_second_warming"] <= 1000 / 0.02


def test_a_slow_reader_keeps_to_its_rate_and_its_messages_wait():
    (run,) = checked_runs([TCP], [SlowReader(1024, 20_000)], 0)
    for end in ("", "_without"):
        assert run.figures[f"messages_per_second{end}"] <= 20_000
    assert {"share_of_without", "share_of_delay"} <= run.figures.keys()


def test_a_steady_flood_that_loses_a_message_gives_no_figure():
    with pytest.raises(RunFailed, match="received 999 of 1,000 messages"):
        LossyFlood(TCP, 32).run(0)
