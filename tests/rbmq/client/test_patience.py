"""The promises that take five or ten seconds to show. Their scripts all run at once."""

import logging
import math
import re
import sys
import time
from types import SimpleNamespace

import pytest

import rbmq
import rocketbufs as rb
from rocketnet._core import PATIENCE
from tests.support.brokers import (
    FLOOD,
    Embedded,
    await_holder,
    expect_numbered,
    publish_numbered,
)
from tests.support.children import Children, hold_the_gil, pause, say
from tests.support.links import BID, CHUNK, SIZE, Net, expect_chunks, write_chunks
from tests.support.owner import Owner, abandon
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.xdist_group("patience")

GIVE_UP = 10
AMOUNT = re.compile(r"[1-9][\d,]* (bytes|messages)")


def connect(address):
    logging.basicConfig(format="%(name)s %(levelname)s %(message)s")
    return rbmq.Publisher(address, timeout=WAIT)


def start_flood(address):
    pub = connect(address)
    publish_numbered(pub, range(FLOOD))
    say(time.monotonic())
    return pub


def ends_normally(address):
    return start_flood(address)


def is_held(address):
    pub = connect(address)
    # The hold begins with the first few messages, long before its own buffer is full.
    say(time.monotonic())
    publish_numbered(pub, range(10 * FLOOD))


def fails_in_with(address):
    try:
        with start_flood(address):
            raise KeyError("the script's own fault")
    except KeyError:
        say(time.monotonic())


def fails_at_top_level(address):
    pub = start_flood(address)
    raise KeyError("the script's own fault", pub)


def exits_with_success_in_with(address):
    with rb.ROut(rb.Connection(address, timeout=WAIT)) as out:
        out.create_buffer(BID, 100 * CHUNK)
        out.wait_for_subscribers(BID)
        write_chunks(out, range(100))
        say(time.monotonic())
        sys.exit(0)


def hangs(address, count):
    """One that merely does not read would take what the broker has left, on its own thread."""
    crowd = [rbmq.Subscriber(address, "t", timeout=WAIT) for _ in range(count)]
    hold_the_gil()
    return crowd


def closes_its_broker(listen):
    logging.basicConfig(format="%(name)s %(levelname)s %(message)s")
    broker = rbmq.Broker(listen)
    say(broker.address)
    pause()
    pub = rbmq.Publisher(broker.address)
    publish_numbered(pub, range(500))
    await_holder(broker)
    abandon(pub)
    started = time.monotonic()
    broker.close()
    say(time.monotonic() - started)


@pytest.fixture(scope="module")
def stalled(listen, config, small_config, tmp_path_factory):
    """For each script, its process and the subscriber that does not read."""
    with Children(tmp_path_factory.mktemp("stalled"), config) as children, Owner() as own:
        runs = {}
        for script in (ends_normally, is_held, fails_in_with, fails_at_top_level):
            mq = Embedded(listen, small_config, own)
            mq.subscriber("other", name="innocent")
            sub = mq.subscriber("t", name="the-sluggard")
            runs[script] = SimpleNamespace(sub=sub, child=children.spawn(script, mq.address))
        host = children.spawn(closes_its_broker, listen)
        net = Net(listen, config, own)
        listener = net.listener()
        child = children.spawn(exits_with_success_in_with, listener.address)
        # A broker that had as much patience with each of these would outlast any wait for it.
        count = 2 * math.ceil(WAIT / GIVE_UP)
        crowd = children.spawn(hangs, host.hear(), count, config=small_config)
        crowd.hear()
        host.resume()
        runs[closes_its_broker] = SimpleNamespace(child=host, crowd=crowd)
        rin = net.rin(listener.accept(timeout=WAIT))
        rin.subscribe(BID, SIZE, timeout=WAIT)
        runs[exits_with_success_in_with] = SimpleNamespace(rin=rin, child=child)
        yield runs


def outlasts_patience(child):
    """Whether it still runs well after the time that it told, plus the time to give up."""
    time.sleep(max(0, child.hear() + GIVE_UP + 1.5 - time.monotonic()))
    return child.running


def test_patience_lasts_as_long_as_the_manual_says():
    assert PATIENCE == GIVE_UP


def test_a_publisher_held_for_five_seconds_logs_who_holds_it(stalled):
    run = stalled[is_held]
    started = run.child.hear()
    warning = until(lambda: run.child.stderr)
    assert time.monotonic() - started >= 5
    assert re.match(r"rbmq\S* WARNING .*the-sluggard", warning)
    assert "innocent" not in warning
    expect_numbered(run.sub, range(10 * FLOOD))
    assert run.child.wait() == 0
    assert len(run.child.stderr.splitlines()) <= 1 + (time.monotonic() - started) / 5


def test_leaving_a_with_block_by_an_exception_gives_up_and_logs_the_loss(stalled):
    child = stalled[fails_in_with].child
    started, ended = child.hear(), child.hear()
    assert ended - started > GIVE_UP - 1
    assert child.wait() == 0
    assert AMOUNT.search(child.stderr)


def test_exit_by_an_exception_gives_up_and_logs_the_loss(stalled):
    child = stalled[fails_at_top_level].child
    assert child.wait() == 1
    assert AMOUNT.search(child.stderr)


def test_a_closing_broker_gives_up_on_stalled_subscribers_and_logs_what_is_left(stalled):
    child = stalled[closes_its_broker].child
    assert child.hear() > GIVE_UP - 1
    assert child.wait() == 0
    assert AMOUNT.search(child.stderr)


def test_a_normal_exit_waits_however_slow_the_reader(stalled):
    run = stalled[ends_normally]
    assert outlasts_patience(run.child)
    expect_numbered(run.sub, range(FLOOD))
    assert run.child.wait() == 0


def test_a_successful_exit_inside_with_waits_however_slow_the_reader(stalled):
    run = stalled[exits_with_success_in_with]
    assert outlasts_patience(run.child)
    expect_chunks(run.rin, range(100))
    run.child.ends_cleanly()
