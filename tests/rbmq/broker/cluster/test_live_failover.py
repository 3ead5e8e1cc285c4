"""Live messages, while the brokers of their clients stop and die."""

import asyncio
import contextlib
import signal
import threading
import time

import pytest

import rbmq
from rbmq.broker._cluster.live.messages import Welcome
from rbmq.broker._cluster.wire import Wire
from tests.support.brokers import (
    Clients,
    expect_numbered,
    numbered,
    publish_numbered,
    receive_until,
)
from tests.support.children import pause, say
from tests.support.proxy import Gateway
from tests.support.replicas import SIZE, number_of
from tests.support.waiting import BRIEF, WAIT, background, until

pytestmark = pytest.mark.tcp_only


class Traffic:
    """Each broker has a publisher, a subscriber, a member of a group and a requester at first."""

    def __init__(self, cluster):
        self.gaps, self.plain, self.shared = [], [[] for _ in cluster.brokers], []
        self._stop, self._readers = threading.Event(), []
        for broker, received in zip(cluster.brokers, self.plain, strict=True):
            self._read(broker.subscriber("t.*", on_gap=self.gaps.append), received)
            self._read(broker.subscriber("t.*", group="g", on_gap=self.gaps.append), self.shared)
        self._publishing = [
            background(self._publish, broker.publisher(), f"t.{n}")
            for n, broker in enumerate(cluster.brokers)
        ]

    def await_more(self):
        """From every publisher, at every subscriber."""
        for received in self.plain:
            start = len(received)
            until(lambda r=received, s=start: len({topic for topic, _ in r[s + 100 :]}) == 3)

    def finish(self):
        """Returns all that was published, once that has arrived everywhere."""
        self._stop.set()
        counts = [each.result(WAIT) for each in self._publishing]
        sent = [(f"t.{n}", number) for n, count in enumerate(counts) for number in range(count)]
        everybody = *self.plain, self.shared
        with contextlib.suppress(AssertionError):  # The test says what is missing.
            until(lambda: all(len(set(received)) == len(sent) for received in everybody))
        return sent

    def _publish(self, pub, topic):
        count = 0
        while not self._stop.wait(0.003 * (count % 5 == 0)):
            pub.publish(topic, numbered(count, SIZE))
            count += 1
        pub.flush(WAIT)
        return count

    def _read(self, sub, received):
        def read():
            for message in sub:
                received.append((message.topic, number_of(message.data)))

        self._readers.append(background(read))


def by_publisher(received):
    return sorted(received, key=lambda each: each[0])


def test_a_rolling_restart_loses_and_repeats_no_live_message(make_cluster):
    cluster = make_cluster(in_process=True)
    traffic = Traffic(cluster)
    for broker in cluster.brokers:
        traffic.await_more()
        broker.stop()
        traffic.await_more()
        broker.start()
    traffic.await_more()
    sent = traffic.finish()
    assert [by_publisher(each) for each in traffic.plain] == [sent] * 3
    assert sorted(traffic.shared) == sent
    assert not traffic.gaps


@pytest.mark.slow
def test_brokers_that_are_killed_in_turn_lose_no_live_message(make_cluster):
    cluster = make_cluster()
    traffic = Traffic(cluster)
    for broker in cluster.brokers:
        traffic.await_more()
        broker.kill()
        traffic.await_more()
        broker.start()
    traffic.await_more()
    sent = traffic.finish()
    lost = [sorted(set(sent) - set(each)) for each in (*traffic.plain, traffic.shared)]
    assert (lost, traffic.gaps) == ([[]] * 4, [])


@pytest.mark.slow
def test_a_subscriber_that_comes_back_too_late_is_told_of_a_gap(make_cluster):
    cluster = make_cluster(2, broker={"resume_within": 0.5}, peer_timeout=2, cluster={"lease": 2})
    frozen, other = cluster.brokers
    gaps = []
    sub, pub = frozen.subscriber("t", on_gap=gaps.append), other.publisher()
    frozen.send(signal.SIGSTOP)
    pub.publish("t", b"missed")
    pub.flush(WAIT)
    until(lambda: sub.reconnects)
    pub.publish("t", b"next")
    received = [sub.receive(timeout=WAIT).data]
    assert received == [b"missed"] or [gap.reason for gap in gaps] == ["away"]


def test_a_backlog_without_members_outlives_the_stop_of_its_broker(make_cluster):
    origin, other = make_cluster(2, in_process=True, broker={"resume_within": WAIT}).brokers
    with other.subscriber("t", group="g"), origin.publisher() as pub:
        publish_numbered(pub, range(20))
    until(lambda: [each["members"] for each in other.broker.stats()["groups"]] == [0])
    other.stop()
    expect_numbered(origin.subscriber("t", group="g"), range(20))


def test_a_stopping_broker_is_not_held_by_a_job_that_is_to_come_back_to_it(
    make_cluster, spawn, monkeypatch
):
    def idle_member(address):
        with rbmq.Subscriber(address, "t", group="g"):
            say("joined")
            pause()

    # So that the job changes cohorts before its pledge can lapse for want of members.
    monkeypatch.setattr("rbmq.broker._groups._SETTLING_TIME", 0)
    cluster = make_cluster(2, in_process=True, broker={"resume_within": 1})
    leaving, staying = cluster.brokers
    doomed, pub = spawn(idle_member, staying.address, config=cluster.config), leaving.publisher()
    assert doomed.hear() == "joined"
    doomed.kill()
    until(lambda: not staying.broker.stats()["subscribers"])
    publish_numbered(pub, [0])
    pub.flush(WAIT)
    # With a pattern outside the group, it draws nothing from the other broker.
    member = leaving.subscriber("u")
    member.subscribe("t", group="g")
    monkeypatch.setattr("rbmq.broker._cluster.live.crossing.PATIENCE", 2 * WAIT)
    background(leaving.stop).result(WAIT)
    expect_numbered(member, [0])


@pytest.mark.slow
def test_a_message_that_waits_behind_a_groups_backlog_outlives_its_broker(make_cluster):
    origin, other = make_cluster(2).brokers
    member, pub = other.subscriber("jobs", group="g"), origin.publisher()
    member.subscribe("stop")
    publish_numbered(pub, range(20), "jobs")
    pub.publish("stop", b"")
    pub.flush(WAIT)
    time.sleep(5 * BRIEF)
    other.kill()
    receive_until(member, "stop")


@pytest.mark.slow
def test_those_who_drop_behind_a_frozen_broker_keep_their_order_and_hear_of_the_gap(
    make_cluster, own
):
    cluster = make_cluster(2, peer_timeout=WAIT, cluster={"lease": WAIT}, buffer_size="128MiB")
    origin, frozen = cluster.brokers
    gaps, way = [], own(Gateway(origin.address))
    member = frozen.subscriber("t", group="g", on_slow="drop", on_gap=gaps.append)
    pub = Clients(way.address, cluster.config, own).publisher()
    frozen.send(signal.SIGSTOP)
    for start in (0, 400):
        publish_numbered(pub, range(start, start + 400), size=100_000)
        pub.flush(WAIT)
        way.cut()
    frozen.send(signal.SIGCONT)
    expect_numbered(member, range(600), size=100_000)

    def is_told():
        with contextlib.suppress(TimeoutError):
            member.receive_many(timeout=BRIEF)
        return "away" in [gap.reason for gap in gaps]

    until(is_told)


def test_a_client_that_is_cut_off_goes_back_to_its_broker_and_misses_nothing(make_cluster, own):
    cluster = make_cluster(0, in_process=True, broker={"resume_within": WAIT})
    origin, home = cluster.add(), cluster.make()
    way = own(Gateway(home.address))
    home.settings["cluster"]["advertise"] = way.address
    home.start()
    sub, pub = Clients(way.address, cluster.config, own).subscriber("t"), origin.publisher()
    way.is_open = False
    way.cut()
    publish_numbered(pub, range(3))
    tries = len(way.dialled_at)
    until(lambda: len(way.dialled_at) > tries + 2 or sub.reconnects)
    way.is_open = True
    expect_numbered(sub, range(3))


def test_a_broker_that_has_yet_to_hear_from_the_others_takes_no_client_of_theirs(make_cluster, own):
    patience = {"broker": {"resume_within": WAIT}, "cluster": {"lease": WAIT}}
    cluster = make_cluster(0, in_process=True, **patience)
    cluster.brokers += (brokers := [cluster.make(), cluster.make()])
    ways = [own(Gateway(each.address)) for each in brokers]
    for broker, way in zip(brokers, ways, strict=True):
        broker.settings["cluster"]["advertise"] = way.address
    (home, newcomer), gaps = brokers, []
    home.start()
    side_door = own(Gateway(newcomer.address))
    both = Clients(f"{ways[0].address},{side_door.address}", cluster.config, own)
    sub, pub = both.subscriber("t", on_gap=gaps.append), home.publisher()
    ways[1].go_down()
    newcomer.start()
    tries = len(side_door.dialled_at)
    ways[0].go_down()
    publish_numbered(pub, range(3))
    until(lambda: len(side_door.dialled_at) > tries + 2 or sub.reconnects)
    assert not sub.reconnects
    ways[0].is_open = ways[1].is_open = True
    expect_numbered(sub, range(3))
    assert gaps == []


def test_a_publisher_that_came_during_a_cut_goes_back_to_its_broker_and_repeats_nothing(
    make_cluster, own
):
    cluster = make_cluster(0, in_process=True, broker={"resume_within": WAIT})
    home = cluster.add()
    cluster.brokers.append(other := cluster.make())
    way, door, side_door = (own(Gateway(each.address)) for each in (other, home, other))
    other.settings["cluster"]["advertise"] = way.address
    other.start().subscriber("other")
    sub = home.subscriber("t")
    way.go_down()
    side_door.is_open = False
    pub = Clients(f"{door.address},{side_door.address}", cluster.config, own).publisher()
    door.go_silent(["server"])
    publish_numbered(pub, [0])
    expect_numbered(sub, [0])
    tries, side_door.is_open = len(side_door.dialled_at), True
    door.go_down()
    until(lambda: len(side_door.dialled_at) > tries + 2 or pub.reconnects)
    door.is_open = way.is_open = True
    publish_numbered(pub, [1])
    expect_numbered(sub, [1])


@pytest.fixture
def late_welcomes(monkeypatch):
    """A broker's new connection is open at the far end well before it is at its own."""
    receive = Wire.receive

    async def receive_late(wire, kind):
        if kind is Welcome:
            await asyncio.sleep(3 * BRIEF)
        return await receive(wire, kind)

    monkeypatch.setattr(Wire, "receive", receive_late)


@pytest.mark.parametrize("hidden", [0, 1], ids=["the one that stays", "the one that stops"])
def test_a_broker_that_stops_amid_a_cut_waits_for_the_other_and_makes_no_gap(
    make_cluster, own, late_welcomes, hidden
):
    cluster = make_cluster(0, in_process=True, broker={"resume_within": WAIT})
    cluster.brokers += (brokers := [cluster.make(), cluster.make()])
    way = own(Gateway(brokers[hidden].address))
    brokers[hidden].settings["cluster"]["advertise"] = way.address
    staying, leaving = (each.start() for each in brokers)
    gaps, pub = [], staying.publisher()
    subs = [each.subscriber("t", on_slow="drop", on_gap=gaps.append) for each in brokers]
    publish_numbered(pub, [0])
    for sub in subs:
        expect_numbered(sub, [0])
    way.go_down()
    publish_numbered(pub, [1])
    stopping = background(leaving.stop)
    tries = len(way.dialled_at)
    until(lambda: len(way.dialled_at) > tries + 3)
    way.is_open = True
    stopping.result(WAIT)
    if brokers[hidden] is leaving:
        way.close()
    until(lambda: subs[1].reconnects)
    time.sleep(3 * BRIEF)
    publish_numbered(pub, [2])
    for sub in subs:
        expect_numbered(sub, [1, 2])
    assert gaps == []


def test_a_subscriber_that_is_quicker_than_the_news_of_its_brokers_death_misses_nothing(
    make_cluster, own
):
    cluster = make_cluster(0, in_process=True, peer_timeout=WAIT, broker={"resume_within": WAIT})
    origin = cluster.make()
    way = own(Gateway(origin.address))
    origin.settings["cluster"]["advertise"] = way.address
    origin.start()
    home, gaps = cluster.add(in_process=False), []
    sub, pub = home.subscriber("t", on_gap=gaps.append), origin.publisher()
    way.silence_all()
    publish_numbered(pub, range(3))
    time.sleep(BRIEF)
    home.kill()
    until(lambda: sub.reconnects)
    publish_numbered(pub, [3])
    expect_numbered(sub, range(4))
    assert gaps == []
