"""Any broker serves the readers and consumers of a log, with or without a copy of it."""

import datetime
import signal

import pytest

import rbmq
from tests.support.brokers import SMALL_BUFFER, numbered
from tests.support.logs import LogClients
from tests.support.outages import await_reconnect
from tests.support.owner import Owner
from tests.support.raw_client import ask, say_hello
from tests.support.raw_peer import RawPeer
from tests.support.readers import expect_stored, offsets_until_failure, store
from tests.support.users import token
from tests.support.vantages import ROLES, Vantages, away_from_the_leader, everywhere
from tests.support.waiting import BRIEF, WAIT, until

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(start_cluster):
    with Owner() as own:
        yield start_cluster(own, in_process=True, buffer_size=SMALL_BUFFER)


@pytest.fixture
def mq(cluster, own):
    return Vantages(cluster, own)


def add(mq, topic, count=1):
    first = mq.entry()["next_offset"]
    with mq.publisher() as pub:
        store(pub, range(first, first + count), topic)


def places(mq):
    return {each["name"]: each["next_offset"] for each in mq.entry()["consumers"]}


# Readers


@pytest.mark.every_transport
def test_a_follower_serves_from_its_copy_and_the_leader_for_a_broker_without_one(mq):
    add(mq, "t", 150)
    readers = [mq.at(role).reader(name=role) for role in ROLES]
    add(mq, "t", 150)
    for reader in readers:
        expect_stored(reader, range(300))
    assert [mq.serving(role) for role in ROLES] == [["leader"], ["follower"], ["leader"]]


@away_from_the_leader
def test_a_start_or_an_end_takes_in_all_that_was_acknowledged(mq, role):
    pub, there = mq.publisher(), mq.at(role)
    for number in range(0, 9, 3):
        store(pub, [number])
        with there.reader(end="latest") as whole:
            assert [message.offset for message in whole] == list(range(number + 1))
        store(pub, [number + 1])
        with there.reader(start="latest") as latest, there.reader(start=number + 2) as exact:
            store(pub, [number + 2])
            expect_stored(latest, [number + 2])
            expect_stored(exact, [number + 2])


def test_a_relay_passes_messages_of_any_size_around_that_of_the_buffer(mq):
    sizes = [0, 8, SMALL_BUFFER // 2, SMALL_BUFFER - 64, SMALL_BUFFER, 5 * SMALL_BUFFER, 8]
    with mq.publisher() as pub:
        for number, size in enumerate(sizes):
            store(pub, [number], size=size)
    reader = mq.at("outsider").reader()
    for number, size in enumerate(sizes):
        expect_stored(reader, [number], size)


def test_a_relayed_reader_that_stands_still_holds_the_leader_to_its_own_buffer(mq):
    add(mq, "t", 2000)
    reader = mq.at("outsider").reader(name="idle")

    def sent():
        (entry,) = (each for each in mq.stats("leader")["subscribers"] if each["name"] == "idle")
        return entry

    until(lambda: sent()["backlog"] > SMALL_BUFFER)
    assert sent()["bytes"] - sent()["backlog"] <= 0
    expect_stored(reader, range(2000))
    until(lambda: sent()["backlog"] == 0)


@slow
@away_from_the_leader
def test_only_the_leader_can_end_a_reading_at_a_time_that_is_to_come(mq, role):
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
    # Too long for one request.
    where = f"n IN (1, {', '.join(map(str, range(1000, 2000)))})"
    reader = mq.at(role).reader("t", end=end, where=where, name="timed")
    with mq.publisher() as pub:
        pub.publish_batch([("t", b"", {"n": n}) for n in range(3)])
    assert reader.receive(WAIT).offset == 1
    assert mq.serving("timed") == ["leader"]


@away_from_the_leader
def test_refusals_are_those_of_a_lone_broker(mq, role):
    there = mq.at(role)
    for consumer in (None, "c"):
        with pytest.raises(rbmq.LogError, match="there is no offset 5"):
            there.reader(start=5, consumer=consumer)
        with pytest.raises(rbmq.LogError, match=r"nothing in the log 't' can match"):
            there.reader("other", consumer=consumer)
    assert places(mq) == {}


@slow
@pytest.mark.tcp_only
@everywhere
@pytest.mark.parametrize("consumer", [None, "c"])
def test_a_reading_starts_once_and_never_becomes_a_worker(mq, own, role, consumer):
    peer = own(RawPeer.dial(mq.at(role).address))
    peer.greet()
    assert say_hello(peer, "subscriber", log="t")["op"] == "ok"
    assert ask(peer, op="subscribe", pattern="t")["op"] == "ok"
    assert "only a named consumer" in ask(peer, op="commit", offset=0)["message"]
    assert ask(peer, op="read", consumer=consumer)["op"] == "ok"
    for again in (None, "c", "d"):
        assert "a reading starts once" in ask(peer, op="read", consumer=again)["message"]
    assert "cannot become a worker" in ask(peer, op="join", group="g")["message"]
    assert list(places(mq)) == ([consumer] if consumer else [])


@slow
@everywhere
@pytest.mark.parametrize("consumer", [None, "c"])
def test_a_reader_learns_that_its_log_is_deleted(mq, role, consumer):
    reader = mq.at(role).reader(consumer=consumer)
    mq.admin().delete_log("t")
    offsets_until_failure(reader, "has been deleted|there is no log")


# Consumers


def test_a_consumer_has_one_place_whichever_broker_it_uses(mq):
    add(mq, "t", 6)
    for number, role in enumerate(2 * ROLES):
        with mq.at(role).reader(consumer="c", name="c") as reader:
            expect_stored(reader, range(number, 6))
            reader.commit(number, timeout=WAIT)
            assert places(mq) == {"c": number + 1}
            assert ("follower" in mq.serving("c")) == (role == "follower")
        until(lambda: not mq.serving("c"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("follower", "leader"),
        ("leader", "follower"),
        pytest.param("follower", "follower", marks=slow),
        pytest.param("outsider", "follower", marks=slow),
    ],
)
def test_a_reader_takes_a_consumer_over_from_any_broker(mq, first, second):
    add(mq, "t", 2)
    earlier = mq.at(first).reader(consumer="c")
    earlier.commit(earlier.receive(WAIT), timeout=WAIT)
    expect_stored(mq.at(second).reader(consumer="c"), [1])
    with pytest.raises(rbmq.LogError, match="taken over"):
        earlier.commit(1, timeout=WAIT)
    offsets_until_failure(earlier, "taken over")
    assert places(mq) == {"c": 1}


def test_a_consumer_on_a_follower_is_reset_and_deleted(mq):
    add(mq, "t", 3)
    there, admin = mq.at("follower"), mq.at("outsider").admin()
    reader = there.reader(consumer="c")
    admin.reset_consumer("t", "c", 2)
    offsets_until_failure(reader, "has been reset")
    expect_stored(reader := there.reader(consumer="c"), [2])
    admin.delete_consumer("t", "c")
    offsets_until_failure(reader, "has been deleted")
    assert places(mq) == {}


def test_a_place_follows_past_what_a_consumer_on_a_follower_does_not_want(mq):
    for topic, count in [("t.quiet", 1), ("t.busy", 5)]:
        add(mq, topic, count)
    with mq.at("follower").reader("t.quiet", consumer="c") as reader:
        expect_stored(reader, [0])
        assert places(mq) == {"c": 0}
        reader.commit(0, timeout=WAIT)
        add(mq, "t.busy", 4)
        until(lambda: places(mq) == {"c": 10})
        add(mq, "t.quiet")
        add(mq, "t.busy", 4)
        expect_stored(reader, [10])
    expect_stored(mq.reader("t.quiet", consumer="c"), [10])


@slow
@away_from_the_leader
def test_a_place_goes_back_for_a_pattern_that_is_added(mq, role):
    add(mq, "t.busy", 3)
    with mq.at(role).reader("t.quiet", consumer="c") as reader:
        until(lambda: places(mq) == {"c": 3})
        reader.subscribe("t.busy")
        assert places(mq) == {"c": 0}
        expect_stored(reader, range(3))
    expect_stored(mq.reader(consumer="c"), range(3))


@slow
@pytest.mark.tcp_only
@pytest.mark.parametrize("second", ROLES)
@pytest.mark.parametrize("first", ROLES)
def test_a_consumer_that_moves_replaces_its_earlier_connection(mq, own, first, second):
    def connect(role):
        peer = own(RawPeer.dial(mq.at(role).address))
        peer.greet()
        assert say_hello(peer, "subscriber", log="t", identity="mover")["op"] == "ok"
        assert ask(peer, op="read", consumer="c")["op"] == "ok"
        return peer

    earlier, later = connect(first), connect(second)
    earlier.read_to_the_end()
    assert ask(later, op="commit", offset=0)["op"] == "ok"


@slow
def test_users_have_the_same_rights_through_every_broker(make_cluster, own, tmp_path):
    users = {
        "root": {"admin": True, "publish": [">"], "subscribe": [">"]},
        "ann": {"subscribe": ["t.ann"]},
        "bob": {"subscribe": ["t.>"]},
        "eve": {"subscribe": ["other"]},
    }
    for name, settings in users.items():
        settings["token_file"] = tmp_path / f"{name}.token"
        settings["token_file"].write_text(token(name))
    cluster = make_cluster(in_process=True, broker={"users": users})
    cluster.status = rbmq.Admin(cluster.address, config=cluster.config, token=token("root")).cluster
    own(cluster.status.__self__)
    mq = Vantages(cluster, own, token=token("root"))
    for role in ROLES:
        there = mq.at(role)
        with pytest.raises(rbmq.NotAuthorized, match="may not read the log"):
            there.reader("other", token=token("eve"))
        with pytest.raises(rbmq.NotAuthorized, match="may not subscribe to"):
            there.reader("t.>", token=token("ann"))
        reader = there.reader("t.ann", consumer=role, token=token("ann"))
        with pytest.raises(rbmq.NotAuthorized, match="may not subscribe to"):
            reader.subscribe("t.bob")
        there.worker("t.ann", group=role, token=token("ann"))
        with pytest.raises(rbmq.NotAuthorized, match="belongs to another user"):
            there.reader("t.ann", consumer=role, token=token("bob"))
        with pytest.raises(rbmq.NotAuthorized, match="belongs to another user"):
            there.worker("t.ann", group=role, token=token("bob"))
        there.reader("t.ann", consumer=role, token=token("root"))
        offsets_until_failure(reader, "taken over")


# Cost


@slow
@pytest.mark.tcp_only
@pytest.mark.timeout(600)
@pytest.mark.parametrize("are_named", [False, True])
def test_a_thousand_readers_on_a_follower_cost_the_leader_one_read(make_cluster, own, are_named):
    mq = Vantages(make_cluster(buffer_size=SMALL_BUFFER), own)
    there = mq.at("follower")
    readers = [there.reader(consumer=f"c{n}" if are_named else None) for n in range(1000)]
    before = mq.stats("leader")
    add(mq, "t", 50)
    for reader in readers:
        expect_stored(reader, range(50))
    after = mq.stats("leader")
    assert after["messages_out"] == 0
    assert after["connections"] < 10
    assert 50_000 < after["cluster"]["bytes_fed"] - before["cluster"]["bytes_fed"] < 100_000
    assert mq.stats("follower")["messages_out"] == 50_000


# Failures


@slow
@pytest.mark.parametrize("failure", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=str)
def test_nothing_is_lost_or_repeated_when_the_leader_fails(make_cluster, own, failure):
    # So long that only the news of another leader can end a connection to a frozen one.
    cluster = make_cluster(4, buffer_size=SMALL_BUFFER, peer_timeout=10 * WAIT)
    mq = Vantages(cluster, own, copies=3)
    others = [each for each in cluster.brokers if each is not mq.brokers["leader"]]
    clients = [LogClients(each.address, mq.config, own) for each in others]
    readers = [each.reader() for each in clients]
    consumers = [each.reader(consumer=f"c{n}") for n, each in enumerate(clients)]
    store(pub := clients[0].publisher(), range(300))
    for reader in readers + consumers:
        expect_stored(reader, range(100))
    for consumer in consumers:
        consumer.commit(49, timeout=WAIT)
    mq.brokers["leader"].send(failure)
    consumers[0].commit(99, timeout=WAIT)
    store(pub, range(300, 400))
    for reader in readers + consumers:
        expect_stored(reader, range(100, 400))
        with pytest.raises(TimeoutError):
            reader.receive(BRIEF)
    consumers[1].commit(399, timeout=WAIT)
    assert places(clients[2]) == {"c0": 100, "c1": 400, "c2": 50}


@slow
@away_from_the_leader
def test_a_consumer_moves_on_when_its_own_broker_dies(make_cluster, own, role):
    mq = Vantages(make_cluster(4, buffer_size=SMALL_BUFFER), own, copies=3)
    reader = mq.at(role).reader(consumer="c")
    add(mq, "t", 300)
    expect_stored(reader, range(100))
    mq.brokers[role].kill()
    reader.commit(99, timeout=WAIT)
    expect_stored(reader, range(100, 300))
    assert (reader.reconnects, places(mq)) == (1, {"c": 100})


@slow
def test_without_a_leader_a_new_reader_is_told_why_and_an_old_one_waits(make_cluster, own):
    mq = Vantages(make_cluster(2), own, copies=1)
    there = mq.at("outsider")
    reader = there.reader()
    mq.brokers["leader"].kill()
    until(lambda: mq.cluster.shards("t")[0]["leader"] is None)
    with pytest.raises(rbmq.ConnectionLost, match="the log 't' has 0 of its copies in sync"):
        there.reader(timeout=0)
    mq.brokers["leader"].start()
    await_reconnect(reader)
    add(mq, "t")
    assert reader.receive(WAIT).data == numbered(0)
