"""The exchange feed: its packets, the gateway, the synthetic session and the demo."""

import itertools
import random
import re
import socket
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import rbmq
from examples.market import expected, network, sequencer, synthetic, xdp
from examples.market.gateway import CLOSE_TOPIC, Counts, Gateway, open_channel
from tests.support.brokers import receive_until
from tests.support.waiting import WAIT, background

ROOT = Path(__file__).parents[2]
A, B = 0, 1


def packet(number, service=102):
    """Has one message, whose volume is the packet's number."""
    return xdp.pack(service, number, 0, [xdp.MESSAGE.pack(xdp.MESSAGE.size, 0, 7, 0, 0, number)])


class Bench:
    """A gateway on a real broker, whose channels and clock the test plays."""

    def __init__(self, own):
        address = own(rbmq.Broker("127.0.0.1:0")).address
        self.subscriber = own(rbmq.Subscriber(address, ">"))
        self.publisher = own(rbmq.Publisher(address))
        self.gateway = Gateway(self.publisher, patience=1)

    def play(self, *arrivals, now=0):
        for channel, number in arrivals:
            self.gateway.take(channel, packet(number), now)
        self.gateway.expire(now)
        return self.published()

    def published(self):
        """A packet's number for each message, and a gap's ends for each gap."""
        self.publisher.publish("marker", b"")
        return [
            tuple(each.headers.values()) or xdp.MESSAGE.unpack_from(each.data)[-1]
            for each in receive_until(self.subscriber, "marker")
            if each.topic != CLOSE_TOPIC
        ]


@pytest.fixture
def bench(own):
    return Bench(own)


def test_the_headers_are_laid_out_as_documented():
    message = bytes.fromhex("0014 0066 0000002a 00000001 00000002 00000003")
    datagram = bytes.fromhex("0024 01f5 00000009 00000001 0066 00 01") + message
    assert xdp.pack(102, 9, 1, [message]) == datagram
    assert xdp.unpack(datagram) == (102, 9, [("xdp.102.42", message)])


def test_the_other_channel_fills_a_loss_and_order_is_kept(bench):
    assert bench.play((A, 1), (A, 3), (A, 4), (B, 1)) == [1]
    assert bench.play((B, 2), (B, 3), (B, 4)) == [2, 3, 4]
    assert bench.gateway.counts == Counts(datagrams=7, duplicates=3, messages=4)


def test_what_both_channels_have_passed_is_reported_as_a_gap(bench, caplog):
    assert bench.play((A, 1), (B, 1), (A, 4), (B, 4)) == [1, (2, 3), 4]
    assert (bench.gateway.counts.gaps, bench.gateway.counts.missing_packets) == (1, 2)
    assert "gap in service 102: 2 from packet 2" in caplog.text
    assert bench.play((B, 2)) == []


def test_with_one_channel_dead_a_gap_is_reported_once_patience_runs_out(bench):
    assert bench.play((A, 1), (A, 3), (A, 4), (A, 6), now=10) == [1]
    assert bench.play(now=10.9) == []
    assert bench.play(now=11) == [(2, 2), 3, 4]
    bench.gateway.finish()
    assert bench.published() == [(5, 5), 6]


def test_one_wild_number_does_not_make_later_packets_look_old(bench):
    assert bench.play((A, 1), (B, 1), (A, 4_000_000_000)) == [1]
    assert bench.play(now=100) == []
    assert bench.play((B, 2), (A, 3), now=100) == [2, 3]


def test_no_more_than_the_limit_waits_behind_a_gap(bench):
    numbers = range(2, sequencer.MOST_HELD + 3)
    assert bench.play(*((A, number) for number in numbers)) == [(1, 1), *numbers]


def test_a_short_or_inconsistent_packet_is_counted_and_its_twin_is_used(bench):
    message = packet(1)[16:]
    good = xdp.pack(102, 1, 0, [message, message])

    def altered(place, form, value):
        return good[:place] + struct.pack(form, value) + good[place + struct.calcsize(form) :]

    bad = [good[:size] for size in range(len(good))]
    bad += [
        good + b"\0",
        xdp.pack(102, 1, 0, [message] * 70),
        xdp.pack(102, 1, 0, [message + b"x"]),
    ]
    bad += [altered(15, "B", count) for count in (0, 1, 3)]
    bad += [altered(place, ">H", size) for place in (0, 16, 36) for size in (0, 19, 21, 65535)]
    for datagram in bad:
        bench.gateway.take(A, datagram, 0)
    assert (bench.gateway.counts.malformed, bench.published()) == (len(bad), [])
    bench.gateway.take(B, good, 0)
    assert bench.published() == [1, 1]


@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_channels_do_all_that_arrives_is_published_once_in_order(bench, seed):
    passages = list(network.transmit(synthetic.session(1, seed), seed, faults=150))
    lanes = [[d for _, c, d in network.in_turn(passages) if c == channel] for channel in (A, B)]
    turns = [channel for channel in (A, B) for _ in lanes[channel]]
    random.Random(seed).shuffle(turns)
    for channel in turns:
        bench.gateway.take(channel, lanes[channel].pop(0), 0)
    bench.gateway.finish()
    messages = receive_until(bench.subscriber, CLOSE_TOPIC)
    lost = set()
    for service in synthetic.SERVICES:
        wanted = [
            (f"xdp.{service}.{quote.symbol}", quote)
            for each in passages
            if each.arrives and each.sent.service == service
            for quote in each.sent.quotes
        ]
        ours = [each for each in messages if each.topic.startswith(f"xdp.{service}.")]
        assert [(each.topic, xdp.MESSAGE.unpack_from(each.data)[2:]) for each in ours] == wanted
        for gap in (each.headers for each in messages if each.topic == f"gaps.{service}"):
            lost |= {(service, number) for number in range(gap["first"], gap["last"] + 1)}
    assert lost == expected.lost(passages) != set()


def test_over_udp_an_empty_and_an_overlong_datagram_are_skipped(bench, own):
    channels, sender = (
        [own(open_channel()) for _ in "AB"],
        own(socket.socket(type=socket.SOCK_DGRAM)),
    )
    message = xdp.MESSAGE.pack(1384, 0, 7, 0, 0, 1).ljust(1384, b"\0")
    longest = xdp.pack(102, 1, 0, [message])
    for channel, datagram in [(A, b""), (A, longest + bytes(500)), (B, longest), (A, packet(2))]:
        sender.sendto(datagram, channels[channel].getsockname())
    # This one reads the real clock, and must wait for the first packet however late that is read.
    gateway = Gateway(bench.publisher, patience=WAIT)
    counts = gateway.counts
    background(gateway.serve, channels, lambda: counts.datagrams < 4).result(WAIT)
    assert (bench.published(), counts.malformed) == ([1, 2], 2)


def test_the_session_has_the_published_shape_and_follows_its_seed():
    session = list(synthetic.session(30, seed=1))
    assert (
        list(synthetic.session(1, 1))
        == list(synthetic.session(1, 1))
        != list(synthetic.session(1, 2))
    )
    messages, size = sum(len(s.quotes) for s in session), sum(len(s.datagram) for s in session)
    assert messages / len(session) == pytest.approx(5.05, rel=0.01)
    assert size / len(session) == pytest.approx(287.53, rel=0.02)
    assert (size - 16 * len(session)) / messages == pytest.approx(53.74, rel=0.02)
    assert max(len(each.datagram) for each in session) <= 1400
    shares = Counter(each.service for each in session)
    published = {101: 0.1, 102: 5.5, 103: 35.1, 104: 35.4, 105: 0.8, 106: 19.4, 107: 0.8}
    for service, percent in published.items():
        assert 97 * shares[service] / len(session) == pytest.approx(percent, abs=0.7)
    times = {}
    for each in session:
        for quote in each.quotes:
            times.setdefault((each.service, quote.symbol), []).append(quote.time)
    gaps = [b - a for series in times.values() for a, b in itertools.pairwise(series)]
    assert sum(gap < 1 for gap in gaps) / len(gaps) == pytest.approx(0.7, abs=0.02)
    assert sum(gap < 10 for gap in gaps) / len(gaps) == pytest.approx(0.8, abs=0.02)


def demo(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_demo_agrees_with_a_direct_computation(config):
    run = demo("-m", "examples.market", "--config", config, "--seconds", "10")
    assert run.returncode == 0, run.stdout + run.stderr
    counts = re.findall(r"^(?:Subscriber \S+|Bars) +([\d,]+) .*agrees$", run.stdout, re.MULTILINE)
    assert len(counts) == 5
    assert "0" not in counts
    assert "Traceback" not in run.stderr


WITH_TWO_FAULTS = """
from examples.market import __main__ as demo, bars

demo.SUBSCRIPTIONS["xdp.103.*"] = lambda service, symbol: service == 104
read_bars = bars.read_bars
bars.read_bars = lambda *arguments: (found := read_bars(*arguments)) + found[:1]
demo.exit_after(demo.main)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_demo_fails_on_a_wrong_count_and_on_a_repeated_bar():
    run = demo("-c", WITH_TWO_FAULTS, "--seconds", "1")
    assert run.returncode == 1, run.stdout + run.stderr
    assert re.findall(r"^(Subscriber \S+|Bars) .*DIFFERS", run.stdout, re.MULTILINE) == [
        "Subscriber xdp.103.*",
        "Bars",
    ]
