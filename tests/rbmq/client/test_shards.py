"""One subscriber reads all the shards of a log."""

import gc
import os
import pickle
import random
import threading
from concurrent.futures import as_completed

import pytest

import rbmq
from tests.support.children import say
from tests.support.outages import await_outage
from tests.support.shards import SHARDS, TOPICS, numbers_of, offsets_by_shard, receive
from tests.support.waiting import BRIEF, WAIT, background, blocked, until


def client_threads():
    return sum(thread.name == "rbmq-client" for thread in threading.enumerate())


@pytest.mark.every_transport
@pytest.mark.parametrize("copy", [True, False])
def test_a_reader_gets_every_shard_in_its_own_order_and_then_what_is_appended(sharded, copy):
    sharded.fill(range(1000), size=300)
    reader, seen = sharded.reader(copy=copy), []
    for count in range(1100):
        if count == 1000:
            sharded.fill(range(1000, 1100), size=300)
        seen.append(pickle.loads(pickle.dumps(reader.receive(WAIT))))
    assert numbers_of(seen) == list(range(1100))
    assert offsets_by_shard(seen) == {k: list(range(end)) for k, end in sharded.ends().items()}
    assert len({(message.topic, message.shard) for message in seen}) == len(TOPICS)
    with pytest.raises(TimeoutError, match="waiting for a message"):
        reader.receive(BRIEF)


def test_a_log_with_one_shard_is_shard_0_and_a_live_message_has_none(make_sharded):
    mq = make_sharded(shards=1)
    live = mq.subscriber(">")
    mq.fill(range(3))
    assert live.receive(WAIT).shard is rbmq.Message("t", b"").shard is None
    assert [(m.shard, m.offset) for m in mq.reader(start={0: 1}, end=2)] == [(0, 1)]
    assert "shard" not in mq.reader(end="latest").read_all().column_names


def test_a_shard_with_a_backlog_does_not_keep_the_others_waiting(sharded):
    topics = sharded.topic_of_each_shard()
    start = sharded.ends()
    sharded.fill(range(2000), [topics[0]])
    sharded.fill(range(SHARDS - 1), [topics[k] for k in range(1, SHARDS)])
    reader = sharded.reader(start=start)
    least = [20_000] + [32] * (SHARDS - 1)  # More than the note of a place.
    inboxes = [each._inboxes[0] for each in reader._all]
    until(lambda: all(each.unread_size > size for each, size in zip(inboxes, least, strict=True)))
    assert {message.shard for message in receive(reader, 300)} == set(range(SHARDS))


def test_committing_the_last_of_each_batch_commits_all_that_was_received(sharded):
    sharded.fill(range(400))
    seen = []
    with sharded.reader(consumer="c") as reader:
        while len(seen) < 200:
            seen += (batch := reader.receive_many(30, timeout=WAIT))
            assert len({message.shard for message in batch}) == 1
            reader.commit(batch[-1])
    assert numbers_of([*seen, *sharded.reader(consumer="c", end="latest")]) == list(range(400))


def test_a_commit_moves_only_the_shards_that_it_names(sharded):
    sharded.fill(range(200))
    with sharded.reader(consumer="c") as reader:
        reader.commit(next(message for message in reader if message.shard == 2))
        reader.commit({0: 4, 3: 6})
        with pytest.raises(ValueError, match="has 4 shards, each with its own offsets"):
            reader.commit(1)
        with pytest.raises(ValueError, match=r"names shard 4, and the log 't' has shards 0 to 3"):
            reader.commit({1: 1, 4: 1})
    offsets = offsets_by_shard(sharded.reader(consumer="c", end="latest"))
    assert [offsets[k][0] for k in range(SHARDS)] == [5, 0, 1, 7]


def test_a_shard_that_a_dict_leaves_out_is_read_from_its_oldest_to_its_newest(sharded):
    sharded.fill(range(200))
    ends = sharded.ends()
    reader = sharded.reader(start={0: 3, 1: "latest"}, end={0: 5, 2: 2})
    assert offsets_by_shard(reader) == {0: [3, 4], 2: [0, 1], 3: list(range(ends[3]))}
    with pytest.raises(EOFError):
        reader.receive(WAIT)


def test_a_bad_place_is_refused_before_it_makes_a_consumer(sharded):
    before = client_threads()
    for options, kind, words in [
        ({"start": 0}, ValueError, r"4 shards.*give start a dict of shard to offset"),
        ({"end": 7}, ValueError, r"give end a dict of shard to offset, such as \{0: 7\}"),
        ({"start": {4: 0}}, ValueError, "start names shard 4, and the log 't' has shards 0 to 3"),
        ({"end": {-1: 0}}, ValueError, "shards are from 0 to 63"),
        ({"start": {"1": 0}}, TypeError, "numbers of shards, not str"),
        ({"start": {3: -1}}, ValueError, "there is no offset -1"),
        ({"start": {3: ""}}, ValueError, "start is 'earliest'"),
        ({"end": {3: None}}, TypeError, "end has None for a shard"),
    ]:
        with pytest.raises(kind, match=words):
            sharded.reader(consumer="c", **options)
    assert sharded.entry()["consumers"] == []
    with pytest.raises(rbmq.LogError, match="offset"):
        sharded.reader(start={2: 99})
    until(lambda: client_threads() <= before)


def test_arrow_rows_have_their_shard(sharded):
    assert sharded.reader(end="latest").read_all().column_names[-1] == "shard"
    sharded.fill(range(500))
    table = sharded.reader(end="latest").read_all(timeout=WAIT)
    rows = zip(*(table[name].to_pylist() for name in ("shard", "offset", "value")), strict=True)
    expected = [(m.shard, m.offset, m.data) for m in sharded.reader(end="latest")]
    assert sorted(rows) == sorted(expected)
    assert len(expected) == 500


def test_patterns_change_on_every_shard(sharded):
    sharded.fill(range(64))
    reader = sharded.subscriber(log="t", start="earliest")
    reader.subscribe("t.*")
    assert numbers_of(receive(reader, 64)) == list(range(64))
    reader.subscribe("t")
    reader.unsubscribe("t.*")
    sharded.fill(range(64))
    sharded.fill([99], ["t"])
    assert reader.receive(WAIT).data == b"99"
    with pytest.raises(TimeoutError):
        reader.receive(BRIEF)


def test_a_gap_names_its_shard(make_sharded):
    mq = make_sharded(max_size="16KiB")
    for first in range(0, 640, 32):
        mq.fill(range(first, first + 32), size=1000)
    until(lambda: all(each["first_offset"] for each in mq.entry()["by_shard"]))
    gaps, start = [], dict.fromkeys(range(SHARDS), 0)
    offsets = offsets_by_shard(mq.reader(start=start, end="latest", on_gap=gaps.append))
    for gap in gaps:
        offsets[gap.shard] += range(gap.first, gap.last + 1)
    assert {gap.shard for gap in gaps} == set(range(SHARDS))
    assert {k: sorted(each) for k, each in offsets.items()} == {
        k: list(range(end)) for k, end in mq.ends().items()
    }


def test_a_consumer_is_reset_in_the_shards_that_are_named(sharded):
    sharded.fill(range(200))
    reader, admin = sharded.reader(consumer="c", start="latest"), sharded.admin()
    before = sharded.ends()
    with pytest.raises(rbmq.LogError, match="shard"):
        admin.reset_consumer("t", "c", {0: 0, 9: 0})
    with pytest.raises(rbmq.Error, match="shard"):
        admin.reset_consumer("t", "c", 0)
    admin.reset_consumer("t", "c", {2: 5})
    for _ in range(2):
        sharded.fill(range(32))
        with pytest.raises(rbmq.LogError):  # and it does not read on without that shard
            receive(reader, 64)
    offsets = offsets_by_shard(sharded.reader(consumer="c", end="latest"))
    assert {k: each[0] for k, each in offsets.items()} == before | {2: 5}


def test_a_reader_carries_on_across_a_restart(sharded):
    sharded.fill(range(100))
    reader = sharded.reader()
    seen = receive(reader, 50)
    assert (reader.connected, reader.reconnects) == (True, 0)
    sharded.restart()
    sharded.fill(range(100, 200))
    assert numbers_of(seen + receive(reader, 150)) == list(range(200))
    until(lambda: reader.connected)
    assert reader.reconnects == SHARDS
    sharded.broker.close()
    await_outage(reader)


def test_a_reader_that_waits_hears_that_its_log_is_gone(sharded):
    waiting = blocked(sharded.reader().receive)
    sharded.admin().delete_log("t")
    with pytest.raises(rbmq.LogError):
        waiting.result(WAIT)


def test_threads_share_a_reader_and_a_close_wakes_them_all(sharded):
    reader = sharded.reader()
    waiting = [background(reader.receive) for _ in range(6)]
    sharded.fill(range(6), ["t"])
    assert numbers_of(each.result() for each in as_completed(waiting, WAIT)) == list(range(6))
    loops = [background(list, reader) for _ in range(3)] + [blocked(list, reader)]
    reader.close()
    assert [each.result(WAIT) for each in loops] == [[]] * 4
    with pytest.raises(rbmq.Closed):
        reader.receive(0)


def test_a_reader_that_is_dropped_leaves_no_connection(sharded):
    gc.disable()
    try:
        reader = rbmq.Subscriber(sharded.address, ">", log="t", config=sharded.config)
        assert sharded.broker.stats()["connections"] == SHARDS
        del reader
        until(lambda: sharded.broker.stats()["connections"] == 0)
    finally:
        gc.enable()


def read_across_a_fork(address):
    with rbmq.Subscriber(address, ">", log="t", start="earliest", end="latest") as reader:
        first = reader.receive(WAIT)
        if not (child := os.fork()):
            with pytest.raises(rbmq.Closed, match="forked"):
                reader.receive(WAIT)
            reader.close()
            os._exit(7)
        say((os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), numbers_of([first, *reader])))


def test_a_forked_child_cannot_use_a_reader_or_harm_it(sharded, spawn):
    sharded.fill(range(64))
    child = spawn(read_across_a_fork, sharded.address, config=sharded.config)
    assert list(child.hear()) == [7, list(range(64))]


def test_a_subclass_can_read_one_shard(sharded, own):
    class OneShard(rbmq.Subscriber):
        _reads_one_shard = True

        def _connect(self, timeout):
            self._hello.shard = 2
            super()._connect(timeout)

    sharded.fill(range(200))
    reader = own(OneShard(sharded.address, ">", log="t", start=1, end=4, config=sharded.config))
    assert offsets_by_shard(reader) == {2: [1, 2, 3]}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 20))]
)
def test_any_mix_of_calls_gives_each_message_once_and_in_its_shards_order(make_sharded, seed):
    chance = random.Random(seed)
    mq = make_sharded(shards=chance.choice([2, 3, 7]))
    reader, sent, seen = mq.reader(consumer="c"), 0, {}

    def receive_some():
        most = chance.choice([1, 5, 100, None])
        match chance.choice(["one", "many", "arrow"]):
            case "one":
                rows = [(m.shard, m.offset, m.data) for m in [next(iter(reader))]]
            case "many":
                rows = [
                    (m.shard, m.offset, m.data) for m in reader.receive_many(most, timeout=WAIT)
                ]
            case _:
                batch = reader.receive_arrow(most, timeout=WAIT).to_pydict()
                rows = zip(batch["shard"], batch["offset"], batch["value"], strict=True)
        for shard, offset, data in rows:
            assert offset == len(seen.setdefault(shard, []))
            seen[shard].append(int(data))

    for _ in range(60):
        step = chance.choices(["publish", "receive", "reopen", "restart"], [10, 40, 3, 1])[0]
        if step == "publish":
            size, count = chance.choice([(0, 300), (900, 100), (70_000, 3)])
            mq.fill(range(sent, sent := sent + count), chance.sample(TOPICS, 3), size)
        elif step == "reopen":
            reader.commit({shard: len(each) - 1 for shard, each in seen.items()}, timeout=WAIT)
            reader.close()
            reader = mq.reader(consumer="c")
        elif step == "restart":
            mq.restart()
        elif sum(map(len, seen.values())) < sent:
            receive_some()
    while sum(map(len, seen.values())) < sent:
        receive_some()
    assert all(each == sorted(each) for each in seen.values())
    assert sorted(number for each in seen.values() for number in each) == list(range(sent))
