"""What the service publishes, whatever happens to its subscriptions, slices and driver."""

import contextlib
import random
import time
from collections import defaultdict

import pytest

import rbmq
from spark_connector._serving import batch, cuts, parts, slices, store
from tests.spark_connector.serving.stand_ins import LOGS, everything, matches_by_id
from tests.support import nats
from tests.support.brokers import serve
from tests.support.disks import Disk, build_shim
from tests.support.filters import Judge, random_filter, random_headers
from tests.support.logs import LogClients, config_with_logs
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.tcp_only


class Crash(Exception):
    pass


def send(mq, *messages):
    with mq.publisher() as pub:
        for topic, data, *headers in messages:
            pub.publish(topic, data, *headers)
            pub.flush(WAIT)


def judged(mq, sql_of):
    """By SQLite, from the logs alone. For each id, the events of each shard are in order."""
    events = sorted(everything(mq, "events"), key=lambda each: (each.shard, each.offset))
    versions = defaultdict(list)
    for change in everything(mq, "subs"):
        versions[change.topic.rpartition(".")[2]].append(change)
    expected = defaultdict(list)
    with contextlib.closing(Judge([each.headers for each in events])) as judge:
        for id, changes in versions.items():
            numbers = [
                number
                for change, after in zip(changes, [*changes[1:], None], strict=True)
                if change.data in sql_of
                for number in judge.matches(sql_of[change.data])
                if change.timestamp <= events[number].timestamp
                and (after is None or events[number].timestamp < after.timestamp)
            ]
            if numbers:
                expected[id] = [events[number].data for number in sorted(numbers)]
    return expected, {each.data: each.shard for each in events}


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))]
)
def test_each_match_comes_once_and_in_order_through_changes_rescaling_and_crashes(
    start_broker, start_query, monkeypatch, seed
):
    dice = random.Random(seed)
    mq = start_broker(events={"shards": 1 + seed % 2 * 2}, subs={"shards": 1 + seed % 3})
    monkeypatch.setattr(cuts, "_FEWEST_EVENTS", 20)
    monkeypatch.setattr(cuts, "_MOST_EVENTS", 60)
    monkeypatch.setattr(cuts, "_MOST_CHANGES", 60)
    monkeypatch.setattr(store, "_MOST_FILES", 4)
    monkeypatch.setattr(batch, "MOST_PART_BYTES", 60_000)
    monkeypatch.setattr(batch, "_MOST_STAGED_PARTS", 2)
    monkeypatch.setattr(parts, "_PIECES", 2)
    commit = batch.commit

    def commit_or_crash(*arguments):
        if dice.random() < 0.1:
            raise Crash
        commit(*arguments)
        if dice.random() < 0.1:
            raise Crash

    monkeypatch.setattr(batch, "commit", commit_or_crash)
    query, pub, sql_of, sent = start_query(mq, seed, by_content=seed % 4 < 3), mq.publisher(), {}, 0
    query.executors.strays = 0.1

    def step():
        try:
            return query.step()
        except Crash:
            query.restart()
            return True

    for round in range(6):
        for _ in range(6):
            for _ in range(dice.choice([0, 1, 10]) if round else 20):
                where, sql = random_filter(dice, dice.choice([0, 0, 1, 2]))
                where = dice.choice([where] * 8 + ["", "bad =="])
                if where not in ("", "bad =="):
                    sql_of[where.encode()] = sql
                pub.publish(f"subs.{dice.randrange(100)}", where)
            if dice.random() < 0.5:
                pub.flush(WAIT)
            for _ in range(dice.choice([0, 2, 20])):
                pub.publish(
                    f"events.{dice.randrange(5)}", str(sent := sent + 1), random_headers(dice)
                )
            if dice.random() < 0.7:
                pub.flush(WAIT)
        query.executors.resize(dice.choice([1, 2, 3]))
        step()
    pub.flush(WAIT)
    while step():
        pass

    expected, shard_of = judged(mq, sql_of)
    found = {id: sorted(each, key=shard_of.get) for id, each in matches_by_id(mq).items()}
    assert sum(map(len, expected.values())) > 1000
    assert found == expected


def test_a_later_message_replaces_filter_and_context_in_one_step(mq, start_query):
    send(
        mq,
        ("events.x", "too early", {"delay": 99}),
        ("subs.eu.me", "delay > :limit", {"limit": 60}),
        ("events.x", "a", {"delay": 61}),
        ("subs.eu.me", "delay > :limit", {"limit": 90}),
        ("events.x", "under the new limit", {"delay": 61}),
        ("events.x", "b", {"delay": 91}),
        ("subs.us.me", "delay < :most", {"most": 0}),
        ("events.x", "c", {"delay": -1}),
        ("subs.eu.me", "\n"),
        ("events.x", "too late", {"delay": -1}),
    )
    start_query(mq).catch_up()
    assert matches_by_id(mq) == {"me": [b"a", b"b", b"c"]}


def test_a_match_has_the_payload_and_the_very_headers_of_its_event(mq, start_query):
    headers = {"raw": b"\xff", "big": 2**63 - 1, "real": 1.0, "no": False, "key": "é"}
    events = [(bytes(range(256)) * 12_000, headers), (b"", {})]
    send(mq, ("subs.all", "TRUE"), *(("events.x", *each) for each in events))
    start_query(mq).catch_up()
    found = [(each.data, each.headers) for each in everything(mq, "out")]
    assert repr(found) == repr(events)


def test_a_nats_client_spells_the_numbers_of_its_events_and_of_its_context(
    start_broker, start_query
):
    mq = start_broker({"nats": "127.0.0.1:0"})
    talker = mq.talker()
    talker.sync(nats.pub("subs.me", b"delay > :limit", headers=nats.header_text("limit: +060")))
    until(lambda: mq.entry("subs")["next_offset"])
    for delay in (b"7", b"100"):
        talker.sync(nats.pub("events.x", delay, headers=nats.header_text(f"delay: {int(delay)}")))
    until(lambda: mq.entry("events")["next_offset"] == 2)
    send(mq, ("events.x", "native", {"delay": 61}), ("events.x", "text", {"delay": "61"}))
    start_query(mq).catch_up()
    assert matches_by_id(mq) == {"me": [b"100", b"native"]}
    with mq.reader(log="out", end="latest", where="delay > 60") as reader:
        assert [each.headers for each in reader] == [{"delay": "100"}, {"delay": 61}]


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        ("delay == 1", "write one = for equality"),
        ("delay > :absent", "the context has no header of this name"),
        (b"city = '\xff'", "not UTF-8"),
        pytest.param(
            f"{'a' * 250} = 1 AND b IN {tuple(range(10_000))}", "more than 2 MiB", id="multiplied"
        ),
        pytest.param("a" * 1_000_000, "at most 100,000 characters", id="long"),
    ],
)
def test_a_bad_filter_is_reported_for_its_id_and_ends_only_that_subscription(
    mq, start_query, caplog, where, problem
):
    errors = mq.subscriber("out-errors.*")
    send(mq, ("subs.good", "TRUE"), ("subs.bad", "TRUE"), ("subs.bad", where), ("events.x", "a"))
    start_query(mq).catch_up()
    assert matches_by_id(mq) == {"good": [b"a"]}
    report = errors.receive(WAIT)
    assert (report.topic, problem in report.data.decode()) == ("out-errors.bad", True)
    assert "the subscription 'bad' matches nothing" in caplog.text


def test_an_id_that_is_too_long_for_a_topic_stops_nothing(start_broker, start_query, caplog):
    mq = start_broker(subs={"topics": ["s.>"]})
    send(mq, ("s." + "x" * 253, "TRUE"), ("s.good", "TRUE"), ("events.x", "a"))
    start_query(mq).catch_up()
    assert matches_by_id(mq) == {"good": [b"a"]}
    assert "its matches can have no topic" in caplog.text


def test_slices_stay_in_the_executors_and_get_only_their_events(mq, start_query, reports):
    query = start_query(mq)
    with mq.publisher() as pub:
        pub.publish_batch((f"subs.{n}", f"symbol = 'S{n % 200:03}'") for n in range(800))

    def run_batch():
        with mq.publisher() as pub:
            for number in range(400):
                pub.publish("events.x", "", {"symbol": f"S{number:03}"})
        query.catch_up()
        assert reports()[-1]["matches"] == 800
        assert 200 <= reports()[-1]["visits"] < 220
        return reports()[-1]["slices"], reports()[-1]["sent"]

    assert run_batch() == (4, 800)
    assert [run_batch() for _ in range(3)] == [(4, 0)] * 3
    send(mq, ("subs.7", "symbol = :mine", {"mine": "S007"}))
    assert run_batch() == (4, 1)
    query.executors.resize(3)
    count, sent = run_batch()
    assert count == 6
    assert sent / 2 == pytest.approx(800 / 3, rel=0.15)  # Each leaves one slice and joins another.


def test_a_slice_that_has_been_let_go_is_sent_again(mq, start_query, tmp_path, monkeypatch):
    query = start_query(mq)
    send(mq, ("subs.me", "TRUE"), ("events.x", "a"))
    query.catch_up()
    assert list(tmp_path.glob("*/rbmq-slice-*"))
    for worker in (each for workers in query.executors.workers.values() for each in workers):
        monkeypatch.setattr(slices, "_idle", worker)
        slices.sweep(-1)
        assert not worker
    assert not list(tmp_path.glob("*/rbmq-slice-*"))
    send(mq, ("events.x", "b"))
    query.catch_up()
    assert matches_by_id(mq) == {"me": [b"a", b"b"]}


def test_a_replay_keeps_the_parts_of_its_batch_though_events_have_expired(
    mq, start_query, monkeypatch
):
    monkeypatch.setattr(batch, "MOST_PART_BYTES", 10_300)
    send(mq, ("subs.me", "TRUE"))
    with mq.publisher() as pub:
        pub.publish_many("events.x", [str(number) for number in range(16)])
        pub.publish("events.x", bytes(10_000), ttl=1)
    expiry, query = time.monotonic() + 1, start_query(mq)
    query.step(is_noted=False)
    before = matches_by_id(mq)
    time.sleep(max(0, expiry - time.monotonic()))
    query.restart()
    query.catch_up()
    assert before["me"][:16] == [b"%d" % number for number in range(16)]
    assert matches_by_id(mq) == before


def test_the_ttl_of_a_subscription_or_a_cancellation_makes_no_difference(mq, start_query):
    send(mq, ("subs.old", "TRUE"))
    with mq.publisher() as pub:
        pub.publish_batch([("subs.old", ""), ("subs.new", "TRUE")], ttl=0.001)
        pub.flush(WAIT)
        pub.publish("events.x", "a")
        pub.publish("events.x", "expired", ttl=0.001)
    until(lambda: len(everything(mq, "events")) == 1)
    start_query(mq).catch_up()
    assert matches_by_id(mq) == {"new": [b"a"]}


@pytest.mark.parametrize(("events", "size"), [(1, 100_000), (20, 5000)])
def test_however_many_matches_and_slices_there_are_their_stages_fit(
    start_broker, start_query, monkeypatch, events, size
):
    mq = start_broker({"max_staged": "3MiB"})
    monkeypatch.setattr(batch, "MOST_PART_BYTES", 1 << 20)
    monkeypatch.setattr(batch, "_MOST_STAGED_PARTS", 1)
    with mq.publisher() as pub:
        pub.publish_batch((f"subs.{id}", "TRUE") for id in range(40))
        pub.flush(WAIT)
        pub.publish_many("events.x", payloads := [bytes([n]) * size for n in range(events)])
    query = start_query(mq)
    query.executors.resize(3)
    query.step(is_noted=False)
    query.restart()
    query.catch_up()
    assert matches_by_id(mq) == {str(id): payloads for id in range(40)}


def overflow(mq, log, after_each=lambda: None):
    """Until retention has removed the log's first messages."""
    with mq.publisher() as pub:
        for _ in range(12):
            pub.publish(f"{log}.other", " " * 200_000)
            pub.flush(WAIT)
            after_each()
    until(lambda: mq.entry(log)["first_offset"] > 2)


def test_the_checkpoint_keeps_subscriptions_that_their_log_has_let_go(start_broker, start_query):
    mq = start_broker(subs={"max_size": "1MiB"})
    query = start_query(mq)
    send(mq, ("subs.me", "TRUE"))
    query.catch_up()
    overflow(mq, "subs", query.catch_up)
    query.restart()
    send(mq, ("events.x", "a"))
    query.catch_up()
    assert matches_by_id(mq) == {"me": [b"a"]}


@pytest.mark.parametrize("log", ["events", "subs"])
def test_what_retention_removes_before_it_is_read_is_an_error(start_broker, start_query, log):
    mq = start_broker(**{log: {"max_size": "1MiB"}})
    query = start_query(mq)
    send(mq, ("subs.me", "TRUE"))
    query.catch_up()
    overflow(mq, log)
    with pytest.raises(rbmq.LogError, match=f"data loss in the log '{log}': retention has removed"):
        query.step()


def test_an_event_with_a_time_that_has_yet_to_come_holds_nothing_up(
    make_config, tmp_path, spawn, own, start_query, monkeypatch
):
    disk = Disk(build_shim(tmp_path), tmp_path / "mishaps", monkeypatch)
    config = config_with_logs(make_config, tmp_path / "data", LOGS)
    mq = LogClients(spawn(serve, "127.0.0.1:0", config=config).hear(), config, own)
    send(mq, ("subs.me", "TRUE"))
    with disk.suffering("clock ahead"):
        send(mq, ("events.x", "a"))
    query = start_query(mq)
    query.catch_up()
    send(mq, ("events.x", "b"), ("subs.me", ""), ("events.x", "c"))
    query.catch_up()
    assert matches_by_id(mq) == {"me": [b"a", b"b"]}


@pytest.mark.slow
def test_a_cluster_of_brokers_keeps_the_order_of_each_subscriptions_matches(
    make_cluster, own, start_query
):
    cluster = make_cluster()
    mq = LogClients(cluster.address, cluster.config, own)
    for log, shards in {"events": 1, "subs": 3, "out": 3}.items():
        mq.admin().create_log(log, [f"{log}.>"], shards=shards)
    query = start_query(mq)
    for round in range(3):
        send(mq, *((f"subs.{id}", "k = :k", {"k": (id + round) % 30}) for id in range(30)))
        send(mq, *(("events.x", f"{round} {k}", {"k": k}) for k in range(30)))
        query.catch_up()
        if round == 1:
            cluster.await_in_sync()
            cluster.brokers[0].kill()
    assert matches_by_id(mq) == {
        str(id): [b"%d %d" % (round, (id + round) % 30) for round in range(3)] for id in range(30)
    }
