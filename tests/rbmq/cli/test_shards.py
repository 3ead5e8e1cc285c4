"""The command on a sharded log."""

import json

import pytest

from rbmq.broker._logs.keeper import shard_of
from tests.support.jobs import queue_jobs, take
from tests.support.waiting import WAIT

pytestmark = pytest.mark.tcp_only

TOPICS = [next(f"s.{n}" for n in range(99) if shard_of(f"s.{n}", 2) == shard) for shard in (0, 1)]
SUB = ("sub", ">", "--log", "s")


@pytest.fixture
def add(run, logged):
    """`add(numbers)` puts the even ones in shard 0 of the log "s", and the odd ones in shard 1."""
    assert run("log", "create", "s", "s.>", "--shards", "2", "--copies", "1") == (0, b"", "")
    return lambda numbers: queue_jobs(logged, numbers, lambda number: TOPICS[number % 2])


@pytest.fixture
def numbers(run):
    def numbers(*arguments):
        status, out, err = run(*SUB, *arguments)
        assert status == 0, err
        return sorted(map(int, out.split()))

    return numbers


def test_the_list_has_the_shards_and_their_sums(run, add):
    add(range(5))
    heading, sharded, plain = map(str.split, run("log", "list")[1].decode().splitlines())
    assert heading[-2:] == ["shards", "topics"]
    assert (sharded[:3], sharded[-2:], plain[-3]) == (["s", "0", "5"], ["2", "s.>"], "1")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["log", "create", "x", "x", "--shards", "65"], 2, "--shards"),
        (["log", "create", "x", "x", "--copies", "0"], 2, "--copies"),
        (["log", "create", "x", "x", "--copies", "2"], 1, "cop"),
        (["log", "update", "s", "--copies", "2"], 1, "cop"),
        ([*SUB, "--start", "0=1,0=2"], 2, "each shard once"),
        ([*SUB, "--end", "0=1,1"], 2, "as in 0=1500,1=1320"),
        ([*SUB, "--start", "2=0"], 2, "shards 0 to 1"),
        ([*SUB, "--start", "0"], 2, "such as --start 0=0,1=0"),
        (["cluster", "status"], 2, "in no cluster"),
    ],
)
def test_a_mistake_is_named(run, add, arguments, status, cause):
    ended, out, err = run(*arguments)
    assert (ended, out) == (status, b"")
    assert cause in err


def test_json_has_the_shard_of_a_sharded_log_and_can_be_published_again(run, add, logged, tmp_path):
    add(range(3))
    out = run(*SUB, "--end", "latest", "--json")[1]
    found = {(each["shard"], each["offset"], each["data"]) for each in map(json.loads, out.split())}
    assert found == {(0, 0, "0"), (1, 0, "1"), (0, 1, "2")}
    (saved := tmp_path / "saved.jsonl").write_bytes(out)
    assert run("pub", "t", "--json", "--file", saved)[0] == 0
    assert b"shard" not in run("sub", ">", "--log", "t", "--end", "latest", "--json")[1]
    assert len(logged.payloads()) == 3


def test_start_and_end_take_offsets_by_shard(add, numbers):
    add(range(8))
    assert numbers("--start", "0=1, 1=3", "--end", "0=3") == [2, 4, 7]
    assert numbers("--start", "1=3", "--end", "latest") == [0, 2, 4, 6, 7]


def test_a_consumer_is_committed_and_reset_in_every_shard(run, add, numbers):
    def new():
        return numbers("--consumer", "c", "--end", "latest")

    for more in (range(4), [5], []):
        add(more)
        assert new() == list(more)
    assert run("consumer", "reset", "s", "c", "1=1") == (0, b"", "")
    assert new() == [3, 5]
    assert run("consumer", "reset", "s", "c", "earliest") == (0, b"", "")
    assert sorted(numbers("--consumer", "c", "--count", "4") + new()) == [0, 1, 2, 3, 5]


def test_dead_jobs_are_listed_with_their_shard_and_redriven_from_all(run, add, logged):
    add(range(2))
    with logged.worker(log="s") as worker:
        for job in take(worker, 2):
            job.reject("no")
        worker.flush(WAIT)
    heading, *rows = map(str.split, run("queue", "dead", "s", "g")[1].decode().splitlines())
    assert heading[:2] == ["shard", "offset"]
    assert sorted((row[0], row[1], row[-1]) for row in rows) == [("0", "0", "0"), ("1", "0", "1")]
    objects = map(json.loads, run("queue", "dead", "s", "g", "--json")[1].splitlines())
    assert {each["shard"]: each["data"] for each in objects} == {0: "0", 1: "1"}
    assert run("queue", "redrive", "s", "g") == (0, b"2\n", "")
