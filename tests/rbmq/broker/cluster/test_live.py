"""Live messages between the clients of different brokers, while nothing fails."""

import random

import pytest

import rbmq
from tests.support.brokers import (
    SMALL_BUFFER,
    Clients,
    expect_numbered,
    numbered,
    publish_numbered,
    receive_until,
)
from tests.support.owner import Owner
from tests.support.replicas import create, number_of, read
from tests.support.waiting import BRIEF, WAIT, background, until


@pytest.fixture(scope="module")
def cluster(start_cluster):
    with Owner() as own:
        yield start_cluster(own, in_process=True)


@pytest.fixture
def brokers(cluster, own):
    """The clients of each."""
    return [Clients(each.address, cluster.config, own) for each in cluster.brokers]


@pytest.fixture
def small(make_config):
    return make_config(buffer_size=SMALL_BUFFER)


def crossed(clients):
    with clients.admin() as admin:
        return admin.stats()["cluster"]["messages_crossed"]


def drain(members, count):
    """Returns the numbers that each has received, once they are so many in all."""
    shares = [[] for _ in members]

    def have_all():
        for member, share in zip(members, shares, strict=True):
            try:
                share += (number_of(each.data) for each in member.receive_many(timeout=0.001))
            except TimeoutError:
                continue
        return sum(map(len, shares)) >= count

    until(have_all)
    return shares


@pytest.mark.every_transport
def test_every_subscriber_gets_each_publishers_messages_once_and_in_order(brokers):
    subs = [each.subscriber("t.*", "t.>") for each in brokers]
    pubs = [each.publisher() for each in brokers]
    sending = [
        background(publish_numbered, pub, range(2000), f"t.{n}", 104) for n, pub in enumerate(pubs)
    ]
    for sub in subs:
        messages = [sub.receive(timeout=WAIT) for _ in range(6000)]
        for n in range(3):
            assert [number_of(m.data) for m in messages if m.topic == f"t.{n}"] == [*range(2000)]
    for each in sending:
        each.result(WAIT)


@pytest.mark.every_transport
def test_messages_of_any_size_cross_whole(brokers):
    rng = random.Random(2)
    payloads = [rng.randbytes(size) for size in (0, 1, 17_000, (2 << 20) + 1, 9 << 20, 5)]
    subs, pub = [each.subscriber("t") for each in brokers[1:]], brokers[0].publisher()
    sending = background(lambda: [pub.publish("t", each, {"n": len(each)}) for each in payloads])
    for payload in payloads:
        for sub in subs:
            message = sub.receive(timeout=WAIT)
            assert (message.data, message.headers) == (payload, {"n": len(payload)})
    sending.result(WAIT)


def test_a_subscription_is_live_everywhere_when_its_call_returns(brokers):
    sub, pubs = brokers[0].subscriber(), [each.publisher() for each in brokers[1:]]
    for number in range(50):
        sub.subscribe(topic := f"t.{number}")
        pubs[number % 2].publish(topic, numbered(number))
        expect_numbered(sub, [number])
        sub.unsubscribe(topic)


def test_a_message_crosses_once_to_each_broker_that_wants_it_and_to_no_other(brokers):
    origin, near, far = brokers
    subs = [near.subscriber("wanted") for _ in range(5)]
    picky = far.subscriber("wanted", where="n >= 7")
    gone = far.subscriber("other")
    gone.unsubscribe("other")
    before, pub = crossed(origin), origin.publisher()
    for number in range(10):
        pub.publish("other", b"")
        pub.publish("wanted", numbered(number), {"n": number})
    for sub in subs:
        expect_numbered(sub, range(10))
    expect_numbered(picky, range(7, 10))
    assert crossed(origin) - before == 10 + 3


def test_a_slow_subscriber_holds_back_its_publisher_on_another_broker_and_nobody_else(
    brokers, small
):
    origin, other, _ = brokers
    slow, quick = other.subscriber("t", name="slow", config=small), other.subscriber("u")
    pub = origin.publisher(config=small)
    with pytest.raises(TimeoutError) as raised:
        pub.publish_many("t", map(numbered, range(20_000)), timeout=10 * BRIEF)
    assert raised.value.sent < 500
    admin = origin.admin()
    until(lambda: "slow" in [each["held_by"] for each in admin.stats()["publishers"]])
    publish_numbered(origin.publisher(), range(3), "u")
    expect_numbered(quick, range(3))
    expect_numbered(slow, range(raised.value.sent))
    pub.flush(WAIT)


def test_a_subscriber_that_drops_holds_nobody_back_and_is_told_how_many(brokers, small):
    gaps = []
    sub = brokers[1].subscriber("t", on_slow="drop", on_gap=gaps.append, config=small)
    pub = brokers[0].publisher(config=small)
    publish_numbered(pub, range(3000))
    pub.flush(WAIT)
    numbers = []

    def all_are_accounted_for():
        numbers.extend(drain([sub], 0)[0])
        return len(numbers) + sum(gap.count for gap in gaps) == 3000

    until(all_are_accounted_for)
    assert gaps
    assert numbers == sorted(set(numbers))


def test_a_group_gets_each_message_once_in_the_whole_cluster(brokers):
    members = [each.subscriber("t", group="g") for each in brokers]
    others = [each.subscriber("t", group="h") for each in brokers[1:]]
    plain = brokers[2].subscriber("t")
    for n, clients in enumerate(brokers):
        with clients.publisher() as pub:
            publish_numbered(pub, range(300 * n, 300 * n + 300), size=16)
            pub.flush(WAIT)
    for group in (members, others, [plain]):
        assert sorted(n for share in drain(group, 900) for n in share) == [*range(900)]


def test_an_idle_member_takes_over_the_backlog_of_another_broker(brokers):
    busy = brokers[0].subscriber("t", group="g")
    with brokers[0].publisher() as pub:
        publish_numbered(pub, range(100), size=16)
    idle = brokers[1].subscriber("t", group="g")
    (taken,) = drain([idle], 90)
    shares = drain([busy, idle], 100 - len(taken))
    assert sorted(taken + shares[0] + shares[1]) == [*range(100)]


def test_what_a_member_leaves_goes_to_a_member_on_another_broker(brokers):
    first = brokers[1].subscriber("t", group="g")
    pub = brokers[0].publisher()
    publish_numbered(pub, range(100), size=16)
    pub.flush(WAIT)
    expect_numbered(first, [0], size=16)
    first.close()
    assert sorted(drain([brokers[2].subscriber("t", group="g")], 99)[0]) == [*range(1, 100)]


@pytest.mark.every_transport
def test_requests_find_their_responder_and_replies_their_requester(brokers):
    responder = brokers[0].subscriber("shout", group="g")

    def serve():
        for message in responder:
            message.reply(message.data.upper())

    background(serve)
    for clients in brokers:
        pub = clients.publisher()
        assert [pub.request("shout", f"a{n}", timeout=WAIT).data for n in range(20)] == [
            b"A%d" % n for n in range(20)
        ]


def test_a_request_that_no_broker_has_a_responder_for_fails_and_is_not_logged(cluster, brokers):
    create(cluster, "asked")
    pub = brokers[0].publisher()
    for _ in range(10):
        brokers[1].subscriber("asked").close()
        with pytest.raises(rbmq.NoResponders):
            pub.request("asked", numbered(0), timeout=WAIT)
    pub.flush(WAIT)
    assert read(brokers[0], "asked") == []


def test_a_logged_message_is_kept_once_and_is_live_on_every_broker(cluster, brokers):
    create(cluster, "kept")
    subs = [each.subscriber("kept", "end") for each in brokers]
    for n, clients in enumerate(brokers):
        with clients.publisher() as pub:
            pub.publish("kept", numbered(n))
    with brokers[0].publisher() as pub:
        pub.publish("end", b"")
    for sub in subs:
        assert [number_of(each.data) for each in receive_until(sub, "end")] == [0, 1, 2]
    assert read(brokers[1], "kept") == [0, 1, 2]


def test_a_new_broker_sends_to_the_subscribers_that_there_are(make_cluster):
    cluster = make_cluster(2, in_process=True)
    gaps = []
    sub = cluster.brokers[0].subscriber("t", on_gap=gaps.append)
    publish_numbered(cluster.add().publisher(), range(10))
    expect_numbered(sub, range(10))
    assert not gaps
