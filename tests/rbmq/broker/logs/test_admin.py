"""`Admin`, and the lifetime of logs and their clients."""

import contextlib
import json
import os

import pytest

import rbmq
from tests.support.brokers import FLOOD
from tests.support.children import say
from tests.support.logs import Logged
from tests.support.outages import Remote, await_reconnect
from tests.support.owner import Owner
from tests.support.readers import expect_stored, offsets_until_failure, remote_reader, store
from tests.support.resources import leaks
from tests.support.waiting import BRIEF, WAIT, background, many


@pytest.fixture
def admin(logged):
    return logged.admin()


@pytest.mark.tcp_only
def test_a_log_keeps_what_follows_its_making_and_outlives_the_broker(logged, admin):
    pub = logged.publisher()
    store(pub, [7], "a.x")
    admin.create_log("a", ["a.*", "b"], max_age="7d", max_size="1MiB")
    store(pub, range(3), "a.x")
    made, configured = admin.logs()
    logged.restart(admin)
    assert admin.logs() == [made, configured]
    assert made.pop("id") != configured["id"]
    assert 3000 < made.pop("bytes") < 4000
    assert made == {
        "name": "a",
        "topics": ["a.*", "b"],
        "max_age": 7 * 86400,
        "max_size": 1 << 20,
        "until_done": False,
        "copies": 1,
        "shards": 1,
        "groups": [],
        "first_offset": 0,
        "next_offset": 3,
        "error": None,
        "consumers": [],
    }
    expect_stored(logged.reader(log="a"), range(3))


@pytest.mark.tcp_only
def test_making_the_same_log_again_changes_nothing_even_at_the_same_time(logged, admin):
    makers = [logged.admin() for _ in range(3)]
    for each in [background(maker.create_log, "a", ["a"], max_age=60) for maker in makers]:
        each.result(WAIT)
    store(logged.publisher(), [0], "a")
    before = admin.logs()
    admin.create_log("a", "a", max_age="1m")
    assert admin.logs() == before
    assert [log["next_offset"] for log in before] == [1, 0]


@pytest.mark.tcp_only
def test_the_order_of_its_patterns_does_not_make_another_log(admin):
    before = admin.logs()
    admin.create_log("t", ["t.>", "t"])
    assert admin.logs() == before


def test_results_far_larger_than_a_control_message_arrive_whole(logged, admin):
    patterns = [f"{number}.{'é' * 120}" for number in range(many(1500))]
    logged.subscriber(*patterns, name="live")
    logged.reader(name="reader")
    for stats in [background(admin.stats) for _ in range(2)]:
        assert stats.result(WAIT) == json.loads(json.dumps(logged.broker.stats()))
    live, reader = admin.stats()["subscribers"]
    assert (sorted(live["patterns"]), live["log"]) == (sorted(patterns), None)
    assert (reader["log"], reader["on_slow"]) == ("t", None)


@pytest.mark.tcp_only
def test_a_result_that_is_cut_off_is_fetched_again(logged, own):
    logged.subscriber(*(f"{number}.{'x' * 200}" for number in range(100)))
    remote = Remote(logged, own)
    admin = own(rbmq.Admin(remote.address, config=remote.config, timeout=WAIT))
    remote.gateway.cut_after(10_000, "server")
    assert admin.stats() == logged.broker.stats()
    await_reconnect(admin)


def impatient_admin(mq, timeout=BRIEF):
    """Its timeout bounds the connect too, so it gets the shortest that the machine allows."""
    while timeout < WAIT:
        with contextlib.suppress(TimeoutError):
            return rbmq.Admin(mq.address, config=mq.config, timeout=timeout)
        timeout *= 2
    raise AssertionError("no admin can connect")


@pytest.mark.tcp_only
def test_a_call_times_out_while_the_broker_is_gone_and_fails_once_closed(logged, own):
    admin = own(impatient_admin(logged))
    logged.broker.close()
    with pytest.raises(TimeoutError):
        admin.logs()
    admin.close()
    with pytest.raises(rbmq.Closed):
        admin.logs()


def test_deleting_a_log_ends_its_readers_and_leaves_live_traffic_alone(logged, admin):
    pub = logged.publisher()
    store(pub, range(2 * FLOOD))
    behind, waiting = logged.reader(consumer="c"), logged.reader(start="latest")
    live = logged.subscriber("t")
    admin.delete_log("t")
    assert offsets_until_failure(waiting, "the log 't' has been deleted") == []
    offsets = offsets_until_failure(behind, "the log 't' has been deleted")
    assert offsets == list(range(len(offsets)))
    with pytest.raises(rbmq.LogError, match="has been deleted"):
        behind.commit(0)
    pub.publish("t", b"live")
    assert live.receive(WAIT).data == b"live"
    assert admin.logs() == []
    logged.broker.close()
    assert os.listdir(logged.data_dir / "logs") == []


@pytest.mark.tcp_only
def test_a_log_that_is_made_again_shares_nothing_with_the_old_one(logged, admin, own):
    pub = logged.publisher()
    away, gateway = remote_reader(logged, own)
    gateway.go_down()
    store(pub, [5, 6])
    logged.reader(consumer="c").commit(1)
    (old,) = admin.logs()
    admin.delete_log("t")
    admin.create_log("t", ["t"])
    store(pub, range(3))
    gateway.is_open = True
    assert offsets_until_failure(away, "has been deleted, and this one is new") == []
    expect_stored(logged.reader(consumer="c"), range(3))
    assert admin.logs()[0]["id"] != old["id"]


@pytest.mark.tcp_only
def test_each_refusal_names_its_cause_and_changes_nothing(logged, admin):
    before = admin.logs()
    for name, topics, limits, kind, complaint in [
        ("t", ["t"], {}, rbmq.LogError, "there is a log 't' already, with other settings"),
        ("a", ["*.x"], {}, rbmq.LogError, "'*.x' of the log 'a' overlaps 't.>' of the log 't'"),
        ("a", [], {}, ValueError, "keeps nothing; give it topics"),
        ("a", ["a..b"], {}, rbmq.InvalidTopic, "a..b"),
        ("a", [b"a"], {}, TypeError, "str"),
        ("a", [f"a.{n}" for n in range(1000)], {}, ValueError, "use wildcards"),
        ("a", ["a"], {"max_age": "1w"}, rbmq.ConfigError, "max_age: unknown unit 'w'"),
        ("a", ["a"], {"max_size": 1}, rbmq.ConfigError, "max_size: must be from 4KiB"),
        (5, ["a"], {}, TypeError, "a log's name is a str, not int"),
        (None, ["a"], {}, TypeError, "a log's name is a str, not NoneType"),
        *(
            (name, ["a"], {}, ValueError, "cannot name a log; use up to 100 ASCII letters")
            for name in ["", "..", "../a", "a/b", ".a", "-a", "a\n", "é", "a" * 101]
        ),
    ]:
        with pytest.raises(kind) as refusal:
            admin.create_log(name, topics, **limits)
        assert complaint in str(refusal.value)
    with pytest.raises(rbmq.LogError, match="there is no log 'tt'; did you mean 't'"):
        admin.delete_log("tt")
    assert (admin.logs(), admin.reconnects) == (before, 0)
    assert os.listdir(logged.data_dir / "logs") == ["t"]


@pytest.mark.tcp_only
def test_a_broker_without_a_data_directory_says_how_to_give_it_one(mq, own):
    admin = own(rbmq.Admin(mq.address, config=mq.config))
    with pytest.raises(rbmq.LogError, match=r"set data_dir under \[broker\], or pass --data-dir"):
        admin.create_log("t", ["t"])
    with pytest.raises(rbmq.LogError, match="there is no log 't'; the broker has none"):
        mq.subscriber("t", log="t")
    assert admin.logs() == []


def test_logs_and_their_clients_leak_no_descriptor_thread_or_mapping(spawn, listen, log_config):
    def repeat(listen):
        def visit():
            with Owner() as own:
                admin = own(rbmq.Admin(logged.address))
                admin.create_log("a", ["a"])
                own(rbmq.Publisher(logged.address)).publish("a", bytes(100_000))
                for _ in range(2):
                    reader = rbmq.Subscriber(logged.address, "a", log="a", start=0, consumer="c")
                    own(reader).receive(WAIT)
                reader.commit(0)
                with contextlib.suppress(rbmq.LogError):
                    logged.reader(start=99)
                with logged.reader(consumer="c"):
                    admin.delete_log("a")

        with Owner() as own:
            logged = Logged(listen, None, own, None)
            say(leaks(visit, times=many(10)))
            say(leaks(lambda: (logged.restart(), visit()), times=many(5)))

    child = spawn(repeat, listen, config=log_config())
    assert (child.hear(), child.hear()) == ({}, {})


@pytest.mark.forks
def test_a_forked_child_leaves_the_parents_log_and_clients_alone(spawn, listen, log_config):
    def fork(listen):
        with Owner() as own:
            logged = Logged(listen, None, own, None)
            pub, reader = logged.publisher(), logged.reader(consumer="c")
            admin = own(rbmq.Admin(logged.address))
            pub.publish_many("t", ["a", "b"])
            reader.commit(reader.receive(WAIT))
            if os.fork() == 0:
                for call, *args in [(reader.receive,), (reader.commit, 1), (admin.logs,)]:
                    with contextlib.suppress(rbmq.Closed):
                        say(f"{call.__name__} returned {call(*args)}")
                with contextlib.suppress(rbmq.LogError):
                    say(f"{rbmq.Broker(listen)} shares the data directory")
                say(logged.reader().receive(WAIT).data)
                return
            say(os.wait()[1])
            pub.publish("t", "c")
            say([reader.receive(WAIT).data for _ in range(2)])
            reader.commit(2)
            logged.restart(admin)
            say(admin.logs()[0]["consumers"])

    child = spawn(fork, listen, config=log_config())
    consumers = [{"name": "c", "next_offset": 3, "lag": 0}]
    assert [child.hear() for _ in range(4)] == [b"a", 0, [b"b", b"c"], consumers]
    assert child.wait() == 0
    assert "Traceback" not in child.stderr
