"""`rbmq cluster`, and what `rbmq top` shows of a cluster."""

import json
from datetime import UTC, datetime

import pytest

import rbmq
from rbmq.cli._top.frame import frame
from rbmq.cli._top.rates import rates_between
from rbmq.cli._top.samples import Sample
from tests.support.monitoring import ailing_cluster
from tests.support.waiting import until

pytestmark = pytest.mark.tcp_only


def words(out):
    return [" ".join(line.split()) for line in out.decode().splitlines()]


@pytest.fixture
def told(broker, monkeypatch):
    """The state that admins are told of, which no real cluster would stay in."""
    state = ailing_cluster()
    monkeypatch.setattr(rbmq.Admin, "cluster", lambda _: state)
    monkeypatch.setattr(rbmq.Admin, "stats", lambda _: broker.stats() | {"cluster": state})
    return state


def test_status_tells_each_state_apart_and_keeps_text_from_driving_the_terminal(run, told):
    status, out, err = run("cluster", "status")
    assert words(out) == [
        "broker address state leads in sync behind",
        "aaaaaaa1 a:1 alive 4 4 0",
        "aaaaaaa2 b:1 alive 0 3 1",
        r"c\x1b[2J[b] c\n:1 dead 0 0 3",
        "",
        "log shard epoch leader in sync behind state",
        r"odd\x1b 0 1 aaaaaaa1 aaaaaaa1 - ok",
        "t 0 1 aaaaaaa1 aaaaaaa1 aaaaaaa2 - ok",
        r"t 1 1 aaaaaaa1 aaaaaaa1 aaaaaaa2 c\x1b[2J[b] under-replicated",
        r"t 2 1 aaaaaaa1 aaaaaaa1 aaaaaaa2 c\x1b[2J[b] below two in sync",
        r"t 3 1 - aaaaaaa2 c\x1b[2J[b] no leader",
    ]
    assert status == 0
    assert "cannot reach etcd" in err
    status, _, err = run("cluster", "status", "--check")
    assert status == 1
    assert "1 of 3 brokers are dead, and 3 of 5 shards lack" in err


def test_remove_takes_an_id_its_start_or_an_address_and_never_guesses(run, told, monkeypatch):
    removed = []
    monkeypatch.setattr(rbmq.Admin, "remove_broker", lambda _, id: removed.append(id))
    for typed in ("aaaaaaa2", "c", "tcp://a:1"):
        assert run("cluster", "remove", typed) == (0, b"", "")
    for typed, cause in [("a", "aaaaaaa1 and aaaaaaa2"), ("b", "no broker has"), ("", "empty")]:
        status, _, err = run("cluster", "remove", typed)
        assert status == 2
        assert cause in err
    assert removed == ["aaaaaaa2", "c\x1b[2J[b]", "aaaaaaa1"]


def test_top_shows_the_dead_and_the_shards_that_take_nothing_first(broker):
    stats = broker.stats() | {"cluster": ailing_cluster()}
    lines = frame(Sample(datetime.now(UTC), "a:1", stats), 120, 40)
    assert words("\n".join(line.plain for line in lines[4:]).encode()) == [
        "to other brokers - live msg/s, -/s of copies etcd is unreachable",
        "",
        "BROKER leads in sync behind id",
        r"c\n:1 0 0 3 c\x1b[2J[b] is dead",
        "b:1 0 3 1 aaaaaaa2",
        "a:1 4 4 0 aaaaaaa1 (this one)",
        "",
        "SHARD OF shard in sync copies state",
        r"t 2 1 3 below two in sync; waits for b:1, c\n:1",
        r"t 3 1 2 no leader; waits for c\n:1",
        r"t 1 2 3 under-replicated; waits for c\n:1",
    ]


def test_a_shard_that_changes_its_leader_is_no_burst_of_messages(broker):
    def reading(ends, fed):
        shards = [{"id": id, "next_offset": end} for id, end in ends.items()]
        log = {"id": next(iter(ends)), "next_offset": sum(ends.values()), "by_shard": shards}
        return broker.stats() | {"logs": [log], "cluster": ailing_cluster() | {"bytes_fed": fed}}

    rates = rates_between(reading({"b": 10, "c": 70}, 100), reading({"a": 9000, "b": 16}, 300), 2)
    assert (rates["logs"][0]["next_offset"], rates["cluster"]["bytes_fed"]) == (3, 100)


@pytest.mark.slow
def test_a_cluster_is_shown_and_loses_and_removes_a_broker(run, start, make_cluster, monkeypatch):
    cluster = make_cluster(4)
    monkeypatch.setenv("RBMQ_ADDRESS", cluster.address)
    assert run("log", "create", "t", "t.>", "--shards", "2", "--copies", "2") == (0, b"", "")
    assert run("log", "update", "t", "--copies", "3") == (0, b"", "")
    heading, row = map(str.split, words(run("log", "list")[1]))
    assert (heading[-3:], row[-3:]) == (["shards", "copies", "topics"], ["2", "3", "t.>"])
    until(lambda: all(len(shard["in_sync"]) == 3 for shard in cluster.shards("t")))
    until(lambda: run("cluster", "status", "--check")[0] == 0)
    shown = json.loads(run("cluster", "status", "--json")[1])
    assert {each["id"] for each in shown["brokers"]} == {each.id for each in cluster.brokers}

    leader = cluster.leader_of("t")
    top = start("top", "--json", "--interval", "100ms", "--address", leader.address)
    assert json.loads(top.out_line())["stats"]["cluster"]["id"] == leader.id
    leader.kill()
    until(lambda: json.loads(top.out_line())["address"] != leader.address)
    top.kill()
    until(
        lambda: (
            f"{leader.id} {leader.address} dead" in "\n".join(words(run("cluster", "status")[1]))
        )
    )
    assert run("cluster", "status", "--check")[0] == 1
    assert f"{leader.id} is dead".encode() in run("top", "--count", "1", "--interval", "10ms")[1]

    assert run("cluster", "remove", leader.address)[:2] == (0, b"")
    until(lambda: run("cluster", "status", "--check")[0] == 0)
    assert leader.id.encode() not in run("cluster", "status")[1]
