"""The last release's clients, which know one broker and no cluster, against each of a cluster's."""

import pytest

import rbmq
from tests.support.brokers import SMALL_BUFFER
from tests.support.builds import say_which_build
from tests.support.children import pause, say
from tests.support.vantages import Vantages, away_from_the_leader
from tests.support.waiting import WAIT
from tests.test_released import HEADERS, SIZES, publisher, released, run_as, subscriber  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("released")]


def through_a_failover(address):
    say_which_build()
    with (
        rbmq.Subscriber(address, "t", log="t", timeout=WAIT) as reader,
        rbmq.Subscriber(address, "t", log="t", consumer="c", timeout=WAIT) as consumer,
        rbmq.Publisher(address, timeout=WAIT) as pub,
    ):
        pub.publish_many("t", [str(n) for n in range(500)])
        first = [int(consumer.receive(timeout=WAIT).data) for _ in range(100)]
        consumer.commit(49, timeout=WAIT)
        say("published")  # and not flushed
        pause()
        pub.publish_many("t", [str(n) for n in range(500, 1000)], timeout=WAIT)
        say([int(reader.receive(timeout=WAIT).data) for _ in range(1000)])
        say(first + [int(consumer.receive(timeout=WAIT).data) for _ in range(900)])
        consumer.commit(899, timeout=WAIT)
    with rbmq.Subscriber(address, "t", log="t", consumer="c", timeout=WAIT) as consumer:
        say(consumer.receive(timeout=WAIT).offset)


@away_from_the_leader
def test_they_miss_and_repeat_nothing_when_the_leader_dies(run_as, make_cluster, own, role):  # noqa: F811
    mq = Vantages(make_cluster(4), own, copies=3)
    script = run_as("released", through_a_failover, mq.at(role).address, config=mq.config)
    assert script.hear() == "published"
    mq.brokers["leader"].kill()
    script.resume()
    assert [script.hear() for _ in range(3)] == [list(range(1000)), list(range(1000)), 900]
    assert script.wait() == 0  # It has warned of the wait, and of its reconnects.


def members(address):
    say_which_build()
    with (
        rbmq.Subscriber(address, "jobs", group="g", where="n > 0", timeout=WAIT) as one,
        rbmq.Subscriber(address, "jobs", group="g", where="n < 0", timeout=WAIT) as other,
    ):
        say("subscribed")
        say([each.receive(timeout=WAIT).headers["n"] for each in (one, other)])


def test_their_live_messages_requests_and_groups_cross_between_brokers(run_as, make_cluster):  # noqa: F811
    cluster = make_cluster(2, buffer_size=SMALL_BUFFER)
    near, far = cluster.brokers
    sub = run_as("released", subscriber, far.address, config=cluster.config)
    group = run_as("released", members, far.address, config=cluster.config)
    assert (sub.hear(), group.hear()) == ("subscribed", "subscribed")
    pub = run_as("released", publisher, near.address, config=cluster.config)
    assert [sub.hear() for _ in SIZES] == [(f"live.{size}", True, HEADERS) for size in SIZES]
    assert pub.hear() == b"pong"
    near.publisher().publish_batch(("jobs", b"", {"n": n}) for n in (0, -1, 1))
    assert group.hear() == [1, -1]
