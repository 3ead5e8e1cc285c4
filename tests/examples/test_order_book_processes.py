"""The order book on a real broker, with workers and writers that are killed and frozen."""

import contextlib
import dataclasses
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys

import pytest

import rbmq
from examples.market.book import audit, generator, worker, writer
from examples.market.book.exchange import ORDERS, Exchange
from examples.market.book.journal import Journal
from examples.market.book.messages import Rejected
from tests.support.brokers import Embedded, Separate
from tests.support.children import say
from tests.support.snippets import ROOT
from tests.support.waiting import WAIT, until

SYMBOLS = 4


def exchange_at(address, name):
    return Exchange(address, rbmq.Config.load(os.environ["ROCKETBUFS_CONFIG"]), name)


def interrupt_publishing(number, share):
    """At the fifth list of messages, the process stores that share and sends itself the signal."""
    original, calls = rbmq.Publisher.publish_many, itertools.count(1)

    def publish_many(publisher, topic, payloads):
        if payloads and next(calls) == 5:
            stored = int(len(payloads) * share)
            original(publisher, topic, payloads[:stored])
            publisher.flush()
            os.kill(os.getpid(), number)
            payloads = payloads[stored:]
        original(publisher, topic, payloads)

    rbmq.Publisher.publish_many = publish_many


def run_worker(address, name, *interruption):
    if interruption:
        interrupt_publishing(*interruption)
    worker.work(exchange_at(address, name))


def run_writer(address, name, *interruption):
    if interruption:
        interrupt_publishing(*interruption)
    writer.CHECKPOINT_EVERY = 20_000
    try:
        writer.write(exchange_at(address, name))
    except writer.Replaced as error:
        say(str(error))


class Day:
    """An exchange, and the orders that it has been sent."""

    def __init__(self, mq, spawn):
        self._spawn, self.admin, self.sent = spawn, mq.admin(), []
        self._to_come = generator.messages(SYMBOLS, 10**9, 5, seed=1)
        self.open(Exchange(mq.address, rbmq.Config.load(mq.config)))

    def open(self, exchange):
        self.exchange = exchange
        exchange.create_logs()

    def start(self, role, *interruption):
        return self._spawn(role, self.exchange.address, self.exchange.name, *interruption)

    def send(self, count, *others):
        messages = [*others, *itertools.islice(self._to_come, count)]
        self.exchange.send(messages)
        self.sent += messages

    def group(self):
        (orders,) = (each for each in self.admin.logs() if each["name"] == ORDERS)
        groups = {each["name"]: each for each in orders["groups"]}
        return groups.get(self.exchange.name, {"workers": 0, "done": 0})

    def end(self, kind):
        return self.exchange.end(self.admin, kind)

    def checkpoint_position(self):
        with contextlib.closing(Journal(self.exchange, self.admin)) as journal:
            return journal.position

    def await_jobs(self):
        until(lambda: self.group()["done"] == len(self.sent))

    def await_output(self):
        """From the writer that runs."""
        wanted = audit.match_directly(self.sent)
        until(lambda: self.exchange.results() == wanted)

    def check(self):
        writer.write(self.exchange, to_end=True)
        found = self.exchange.results()
        assert found == audit.match_directly(self.sent)
        assert len(found) == SYMBOLS
        assert all(each.trades and each.prices for each in found.values())
        return found


@pytest.fixture
def broker_config(make_config, tmp_path):
    return make_config(
        peer_timeout="1s", broker={"data_dir": str(tmp_path / "data"), "resume_within": "100ms"}
    )


@pytest.fixture
def day(listen, broker_config, own, spawn):
    return Day(Embedded(listen, broker_config, own), spawn)


def await_freezing(child):
    until(lambda: os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG))


def test_two_workers_give_the_trades_of_a_direct_computation_and_so_does_a_replay(day):
    for _ in range(2):
        day.start(run_worker)
    until(lambda: day.group()["workers"] == 2)
    day.send(100)
    day.send(100, ("S1", b"\xff"), day.sent[0], ("S2", b'{"type":"cancel","trader":"x","id":1}'))
    day.await_jobs()
    first = day.check()
    rejected = [n for each in first.values() for n in each.notices if isinstance(n, Rejected)]
    assert {each.offset for each in rejected} == {100, 101, 102}
    day.open(dataclasses.replace(day.exchange, name="replay"))
    day.start(run_worker)
    day.await_jobs()
    assert day.check() == first


def test_the_documented_orders_give_a_trade_under_the_documented_pattern(day, own):
    page = (ROOT / "docs/order-book.md").read_text(encoding="utf-8")
    (orders,) = re.findall(r"^```json\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    address, config = day.exchange.address, day.exchange.config
    trades = own(rbmq.Subscriber(address, "book.trades.ACME.*", log="book-trades", config=config))
    day.send(0, ("ACME", orders))
    day.start(run_worker)
    day.start(run_writer)
    wanted = {
        "price": 1001,
        "volume": 4,
        "buyer": "bob",
        "buy_id": 1,
        "seller": "ann",
        "sell_id": 1,
    }
    assert json.loads(trades.receive(timeout=WAIT).data) == wanted


def test_an_order_for_no_valid_symbol_is_answered_and_stops_nothing(day):
    day.send(1, ("BRK.B", b"{}"), ("é" * 124, b"{}"))
    day.start(run_worker)
    day.await_jobs()
    writer.write(day.exchange, to_end=True)
    found = day.exchange.results()
    assert sorted(each.offset for each in found.pop("_").notices) == [0, 1]
    assert found == audit.match_directly(day.sent[2:])


@pytest.mark.parametrize("share", [0, 0.5, 1], ids=["before", "while", "after"])
def test_a_worker_that_is_killed_around_publishing_changes_no_output(day, share):
    day.send(100)
    assert day.start(run_worker, int(signal.SIGKILL), share).wait() == -signal.SIGKILL
    day.start(run_worker)
    day.await_jobs()
    assert day.group()["retries"] > 0
    day.check()


def test_a_frozen_worker_that_publishes_late_changes_no_output_and_works_on(day):
    day.send(100)
    frozen = day.start(run_worker, int(signal.SIGSTOP), 0)
    await_freezing(frozen)
    other = day.start(run_worker)
    day.await_jobs()
    entries = day.end("journal")
    frozen.thaw()
    until(lambda: day.end("journal") > entries)
    other.kill()
    day.send(40)
    day.await_jobs()
    day.check()


def test_a_frozen_writer_that_publishes_late_changes_no_output_and_stops(day):
    day.send(100)
    day.start(run_worker)
    frozen = day.start(run_writer, int(signal.SIGSTOP), 0.5)
    await_freezing(frozen)
    day.await_jobs()
    day.check()
    frozen.thaw()
    assert frozen.hear() == "another writer has taken 'book-trades' over"
    day.check()


def test_after_a_checkpoint_a_restart_needs_nothing_from_before_it(day):
    day.admin.update_log("book-journal", max_size="1MiB")  # It then starts a file each 128 KiB.
    first = [day.start(run_worker), day.start(run_writer)]
    day.send(600)
    day.await_output()
    until(lambda: day.checkpoint_position() > 500)
    day.await_jobs()
    for child in first:
        child.kill()
    day.admin.update_log("book-journal", max_size="256KiB")
    until(lambda: day.exchange.entry(day.admin, "journal")["first_offset"] > 0)
    day.send(40)
    day.start(run_worker)
    assert day.start(run_writer, int(signal.SIGKILL), 0.5).wait() == -signal.SIGKILL
    day.await_jobs()
    day.check()


def test_books_that_are_too_large_for_a_checkpoint_stop_nothing(
    listen, make_config, tmp_path, own, spawn, monkeypatch, caplog
):
    small = make_config(broker={"data_dir": str(tmp_path / "data"), "max_message_size": "4KiB"})
    day = Day(Embedded(listen, small, own), spawn)
    messages = list(generator.messages(100, 5, 5, seed=1))
    day.send(0, *messages)
    day.start(run_worker)
    day.await_jobs()
    monkeypatch.setattr(writer, "CHECKPOINT_EVERY", 50_000)
    writer.write(day.exchange, to_end=True)
    assert "do not fit a checkpoint" in caplog.text
    assert day.exchange.results() == audit.match_directly(messages)


@pytest.mark.slow
@pytest.mark.tcp_only
@pytest.mark.parametrize("seed", range(2))
def test_kills_and_freezes_at_any_moment_change_no_output(listen, broker_config, own, spawn, seed):
    mq, chance = Separate(listen, broker_config, own, spawn), random.Random(seed)
    day = Day(mq, spawn)
    children = [(role, day.start(role)) for role in (run_worker, run_worker, run_writer)]
    everyone, frozen = [child for _, child in children], []
    for _ in range(15):
        goal = len(day.sent) + chance.randrange(1, 300)
        day.send(300)
        until(lambda goal=goal: day.end("journal") >= goal)
        role, victim = children.pop(chance.randrange(len(children)))
        if chance.random() < 0.5:
            victim.kill()
        else:
            victim.freeze()
            frozen.append(victim)
        if chance.random() < 0.2:
            mq.process.kill()
            mq = Separate(mq.address, broker_config, own, spawn)
        everyone.append(day.start(role))
        children.append((role, everyone[-1]))
        if len(frozen) > 2:
            frozen.pop(0).thaw()
    for child in frozen:
        child.thaw()
    until(lambda: (group := day.group())["waiting"] + group["in_hand"] == 0)
    for child in everyone:  # A writer that is still starting would replace that of the check.
        child.kill()
    day.check()


def demo(*arguments):
    command = [sys.executable, *arguments, "--symbols", "20", "--orders", "1500", "--batch", "10"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=4 * WAIT)


@pytest.mark.slow
def test_the_demo_agrees(config):
    run = demo("-m", "examples.market.book", "--config", config)
    assert (run.returncode, run.stderr) == (0, ""), run.stdout
    assert len(re.findall("agrees$", run.stdout, re.MULTILINE)) == 6


WITH_A_REPEATED_TRADE = """
from examples.market.book import __main__ as demo

results = demo.Exchange.results

def repeating(exchange):
    found = results(exchange)
    found["S1"].trades += found["S1"].trades[:1] * (exchange.name == "book")
    return found

demo.Exchange.results = repeating
demo.exit_after(demo.main)
"""


@pytest.mark.slow
def test_the_demo_fails_on_a_repeated_trade():
    run = demo("-c", WITH_A_REPEATED_TRADE)
    assert run.returncode == 1, run.stdout + run.stderr
    differing = re.findall(r"^(\w+) .*DIFFERS$", run.stdout, re.MULTILINE)
    assert differing == ["Volume", "Direct", "Replay", "Replay"]
