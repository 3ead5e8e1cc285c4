"""The promises that take five or ten seconds to show. Their scripts all run at once."""

import contextlib
import logging
import re
import time
from types import SimpleNamespace

import pytest

import rbmq
from tests.support.brokers import FLOOD, Embedded, expect_numbered, publish_numbered
from tests.support.children import Children, pause, say
from tests.support.owner import Owner
from tests.support.waiting import BRIEF, WAIT, until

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


def closes_its_broker(listen):
    logging.basicConfig(format="%(name)s %(levelname)s %(message)s")
    broker = rbmq.Broker(listen)
    say(broker.address)
    pause()
    pub = rbmq.Publisher(broker.address)
    publish_numbered(pub, range(500))
    with contextlib.suppress(TimeoutError):
        pub.close(timeout=3 * BRIEF)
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
        sub = own(rbmq.Subscriber(host.hear(), "t", config=small_config, timeout=WAIT))
        host.resume()
        runs[closes_its_broker] = SimpleNamespace(sub=sub, child=host)
        yield runs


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


def test_a_closing_broker_gives_up_on_a_stalled_subscriber_and_logs_what_is_left(stalled):
    child = stalled[closes_its_broker].child
    assert GIVE_UP - 1 < child.hear() < 2 * GIVE_UP
    assert child.wait() == 0
    assert AMOUNT.search(child.stderr)


def test_a_normal_exit_waits_however_slow_the_reader(stalled):
    run = stalled[ends_normally]
    ended = run.child.hear()
    time.sleep(max(0, ended + GIVE_UP + 1.5 - time.monotonic()))
    assert run.child.running
    expect_numbered(run.sub, range(FLOOD))
    assert run.child.wait() == 0
