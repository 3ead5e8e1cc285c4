"""Reading a log: from where, what, and through which mishaps."""

import random
from datetime import UTC, datetime, timedelta, timezone

import pytest

import rbmq
from rbmq._connector.ranges import RangeReader
from tests.support.brokers import FLOOD, SMALL_BUFFER, numbered
from tests.support.inboxes import drain
from tests.support.logs import flush_each
from tests.support.outages import await_reconnect
from tests.support.readers import expect_stored, offsets_until_failure, remote_reader, store
from tests.support.waiting import BRIEF, WAIT, background, blocked, many, until

TICK = timedelta(microseconds=1)


@pytest.fixture
def pub(logged):
    return logged.publisher()


def take(reader, count):
    return [reader.receive(WAIT) for _ in range(count)]


def test_each_start_gives_its_first_message_and_runs_on_into_new_ones(logged, pub):
    for number in range(3):
        store(pub, [number])
    times = [message.timestamp for message in take(logged.reader(), 3)]
    firsts = [
        ("earliest", 0),
        ("latest", 3),
        (0, 0),
        (2, 2),
        (3, 3),
        (datetime.min.replace(tzinfo=UTC), 0),
        (times[1].astimezone(timezone(timedelta(hours=9))), 1),
        (times[1] + TICK, 2),
        (times[2] + TICK, 3),
    ]
    readers = [(logged.reader(start=start), first) for start, first in firsts]
    readers.append((logged.subscriber("t", log="t"), 3))
    store(pub, [3, 4])
    for reader, first in readers:
        expect_stored(reader, range(first, 5))


@pytest.mark.tcp_only
def test_a_start_that_lies_ahead_leaves_out_all_before_it_through_a_restart_too(logged, pub):
    store(pub, [0])
    reader = logged.reader(start=datetime.max.replace(tzinfo=UTC))
    logged.restart(reader, pub)
    store(pub, [1])
    with pytest.raises(TimeoutError):
        reader.receive(BRIEF)


@pytest.mark.tcp_only
def test_only_a_message_from_a_log_has_an_offset_and_a_time(logged, pub):
    live, before = logged.subscriber("t.x"), datetime.now(UTC)
    headers = {"n": 1, "raw": b"\0"}
    pub.publish("t.x", b"", headers)
    kept, passing = logged.reader().receive(WAIT), live.receive(WAIT)
    assert (kept.topic, kept.data, kept.headers, kept.offset) == ("t.x", b"", headers, 0)
    assert before <= kept.timestamp <= datetime.now(UTC)
    assert kept.timestamp.tzinfo is UTC
    assert (passing.offset, passing.timestamp) == (None, None)


@pytest.mark.tcp_only
def test_a_request_is_read_as_a_plain_message_and_a_reader_is_no_responder(logged, pub):
    reader = logged.reader()
    with pytest.raises(rbmq.NoResponders):
        pub.request("t", "in vain", timeout=WAIT)
    logged.subscriber("t")
    with pytest.raises(TimeoutError):
        pub.request("t", "anyone?", timeout=0)
    message = reader.receive(WAIT)
    assert (message.data, message.expects_reply) == (b"anyone?", False)


@pytest.mark.tcp_only
def test_patterns_choose_among_the_kept_topics_and_can_change(logged, pub):
    def one_on_each():
        for topic in ["t.a", "not.kept", "t.b"]:
            pub.publish(topic, b"")

    reader = logged.reader("t.a", "*.a", "not.kept")
    one_on_each()
    pub.publish("t.a", b"")
    assert [message.offset for message in take(reader, 2)] == [0, 2]
    reader.subscribe("t.b")
    reader.unsubscribe("t.a")
    reader.unsubscribe("*.a")
    one_on_each()
    one_on_each()
    assert [message.offset for message in take(reader, 2)] == [4, 6]


@pytest.mark.every_transport
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("size", [1000, 2 * SMALL_BUFFER])
def test_a_pattern_that_is_added_applies_from_where_the_program_is(logged, pub, copy, size):
    for number in range(12):
        store(pub, [number], f"t.{number % 4}", size)
    reader = logged.reader("t.0", copy=copy)
    until(lambda: logged.broker.stats()["subscribers"][0]["messages"])
    reader.subscribe("t.1")
    reader.subscribe("t.2")
    expect_stored(reader, [0, 1, 2, 4], size)
    reader.subscribe("t.3")
    expect_stored(reader, range(5, 12), size)
    assert reader.reconnects == 0


@pytest.mark.tcp_only
def test_patterns_that_are_added_during_a_replay_leave_no_gap_and_no_repeat(logged, pub):
    store(pub, range(FLOOD))
    reader = logged.reader("t")
    for first in range(0, 400, 20):
        reader.subscribe(f"t.{first}")
        if first == 200:
            logged.restart(reader)
        expect_stored(reader, range(first, first + 20))


@pytest.mark.tcp_only
def test_patterns_that_could_only_wait_for_ever_are_refused(logged, pub):
    with pytest.raises(rbmq.LogError, match=r"can match 'tt\.>', 'u': it keeps 't', 't\.>'"):
        logged.reader("tt.>", "u")
    reader = logged.reader("*")
    with pytest.raises(rbmq.LogError, match="nothing in the log 't' can match 'u'"):
        reader.subscribe("u")
    logged.restart(reader, pub)
    store(pub, [0])
    expect_stored(reader, [0])


@pytest.mark.tcp_only
def test_a_topic_that_is_no_longer_kept_can_be_read_while_it_has_messages(logged, pub, log_config):
    store(pub, [0])
    changed = log_config({"t": {"topics": ["u"], "max_size": "4KiB"}})
    for _ in range(2):
        logged.restart(config=changed)
        with logged.reader("t") as reader:
            expect_stored(reader, [0])
    flush_each(pub, range(1, 6), "u")
    until(lambda: logged.entry()["first_offset"])
    with pytest.raises(rbmq.LogError, match="can match 't': it keeps 'u'"):
        logged.reader("t")


@pytest.mark.tcp_only
def test_a_reader_without_patterns_waits_where_it_is(logged, pub):
    store(pub, range(3))
    reader = logged.subscriber(log="t", start=1)
    waiting = blocked(expect_stored, reader, [1, 2])
    reader.subscribe("t")
    waiting.result(WAIT)
    reader.unsubscribe("t")
    store(pub, [3])
    waiting = blocked(expect_stored, reader, [3])
    reader.subscribe("t")
    waiting.result(WAIT)


@pytest.mark.every_transport
def test_a_replay_catches_up_with_a_running_publisher(logged, pub):
    store(pub, range(FLOOD))
    publishing = background(store, pub, range(FLOOD, 3 * FLOOD))
    expect_stored(logged.reader(), range(3 * FLOOD))
    publishing.result(WAIT)


def by_receive(reader):
    return by_receive_many(reader, [reader.receive(WAIT)])


def by_receive_many(reader, messages=None):
    return [
        (each.offset, each.topic, bytes(each.data), each.timestamp)
        for each in messages or reader.receive_many(timeout=WAIT)
    ]


def by_receive_arrow(reader):
    rows = reader.receive_arrow(7, timeout=WAIT).to_pylist()
    return [(row["offset"], row["topic"], row["value"], row["timestamp"]) for row in rows]


@pytest.mark.every_transport
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("receive", [by_receive, by_receive_many, by_receive_arrow])
def test_any_reader_gets_what_a_list_would_give(make_logged, receive, copy):
    logged = make_logged({"t": {"max_size": "16MiB"}})
    rng = random.Random(f"{receive.__name__} {copy}")
    pub, model = logged.publisher(), []
    sizes = [rng.choice([0, 1, 100, 5000]) for _ in range(200)]
    sizes += [SMALL_BUFFER + step for step in range(-64, 9, 8)] + [SMALL_BUFFER // 2, 2 << 20]
    rng.shuffle(sizes)
    for offset, size in enumerate(sizes):
        topic, data = rng.choice(["t.a", "t.b", "t.c"]), rng.randbytes(size)
        pub.publish(topic, data)
        model.append((offset, topic, data))
        if rng.random() < 0.1:
            pub.flush(WAIT)
    pub.publish("t", b"end")
    model.append((len(model), "t", b"end"))
    with logged.reader() as reader:
        times = [message.timestamp for message in take(reader, len(model))]
    assert times == sorted(times)
    for _ in range(many(6)):
        topics = ["t", *rng.sample(["t.a", "t.b", "t.c"], rng.randint(1, 3))]
        first = start = rng.randrange(len(model))
        if rng.random() < 0.5:
            start, first = times[first], times.index(times[first])
        wanted = [(*row, times[row[0]]) for row in model[first:] if row[1] in topics]
        got = []
        with logged.reader(*topics, start=start, copy=copy) as reader:
            while not got or got[-1][1] != "t":
                got += receive(reader)
        assert [row[0] for row in got] == [row[0] for row in wanted]
        assert all(mine == theirs for mine, theirs in zip(got, wanted, strict=True))


@pytest.mark.every_transport
@pytest.mark.parametrize("on_slow", ["block", "drop", "disconnect"])
def test_a_stalled_reader_holds_nobody_back_and_misses_nothing(make_logged, on_slow):
    logged = make_logged(max_stall="10ms")
    reader, other = logged.reader(on_slow=on_slow), logged.reader()
    background(store, logged.publisher(), range(400), size=10_000).result(WAIT)
    expect_stored(other, range(400), 10_000)
    expect_stored(reader, range(400), 10_000)
    assert (reader.dropped, reader.reconnects) == (0, 0)


@pytest.mark.tcp_only
@pytest.mark.parametrize("size", [1000, 2 * SMALL_BUFFER])
def test_cuts_at_any_byte_leave_no_gap_and_no_repeat(logged, pub, own, size):
    rng, step = random.Random(size), 4 * SMALL_BUFFER // size
    reader, gateway = remote_reader(logged, own)
    for turn in range(3):
        gateway.cut_after(rng.randrange(1, 3 * SMALL_BUFFER), "server")
        store(pub, offsets := range(turn * step, (turn + 1) * step), size=size)
        expect_stored(reader, offsets, size)
        await_reconnect(reader, turn + 1)


@pytest.mark.tcp_only
def test_latest_is_fixed_by_the_first_connection(logged, pub, own):
    store(pub, [0])
    reader, gateway = remote_reader(logged, own, start="latest")
    gateway.go_down()
    store(pub, [1, 2])
    gateway.is_open = True
    expect_stored(reader, [1, 2])


@pytest.mark.every_transport
def test_restarts_leave_no_gap_and_no_repeat_and_views_as_they_were(logged, pub):
    store(pub, range(300))
    reader, idle = logged.reader(copy=False), logged.reader()
    for first in [0, 100, 200]:
        expect_stored(reader, range(first, first + 99))
        view = reader.receive(WAIT).data
        logged.restart(reader, idle, pub)
        assert view == numbered(first + 99)
        del view
    store(pub, [300])
    expect_stored(reader, [300])
    expect_stored(idle, range(301))


@pytest.mark.tcp_only
def test_a_message_above_a_lowered_limit_can_still_be_read(logged, pub, log_config):
    store(pub, [0], size=2 * SMALL_BUFFER)
    logged.restart(config=log_config(max_message_size=100))
    expect_stored(logged.reader(), [0], 2 * SMALL_BUFFER)


@pytest.fixture
def brief(make_logged):
    """A broker whose log keeps the last few hundred numbered messages."""
    return make_logged({"t": {"max_size": "512KiB"}})


def settled_first_offset(brief):
    until(lambda: brief.broker.stats()["logs"][0]["bytes"] <= 512 << 10)
    return brief.broker.stats()["logs"][0]["first_offset"]


@pytest.mark.tcp_only
def test_a_start_that_retention_has_removed_is_refused(brief):
    before = datetime.now(UTC)
    store(brief.publisher(), range(FLOOD))
    first = settled_first_offset(brief)
    with pytest.raises(rbmq.LogError, match=f"removed offset {first - 1}, .* starts at {first};"):
        brief.reader(start=first - 1)
    with pytest.raises(rbmq.LogError, match="retention has removed messages from that time on"):
        brief.reader(start=before)
    for start in ["earliest", first]:
        expect_stored(brief.reader(start=start), range(first, FLOOD))


def test_a_reader_that_retention_overtakes_fails_and_skips_nothing(brief):
    reader, pub = brief.reader(), brief.publisher()
    store(pub, [0])
    expect_stored(reader, [0])
    store(pub, range(1, 4000))
    settled_first_offset(brief)
    offsets = offsets_until_failure(reader, "retention has removed offset")
    assert offsets == list(range(1, len(offsets) + 1))


@pytest.mark.tcp_only
def test_a_reader_that_retention_overtakes_while_it_is_away_fails(brief, own):
    reader, gateway = remote_reader(brief, own)
    gateway.go_down()
    store(brief.publisher(), range(FLOOD))
    settled_first_offset(brief)
    gateway.is_open = True
    assert offsets_until_failure(reader, "retention has removed offset 0,") == []


@pytest.mark.tcp_only
@pytest.mark.parametrize("receives", [True, False])
def test_the_reader_of_a_rare_topic_resumes_after_what_it_did_not_want(brief, receives):
    reader, pacer, pub = brief.reader("t.rare", start=0), brief.reader(), brief.publisher()
    for first in range(0, FLOOD, 100):
        store(pub, range(first, first + 100))
        expect_stored(pacer, range(first, first + 100))
        if receives:
            assert drain(reader) == []
    assert settled_first_offset(brief) > 0
    brief.restart(reader, pub)
    store(pub, [FLOOD], "t.rare")
    expect_stored(reader, [FLOOD])


@pytest.mark.tcp_only
def test_each_refusal_names_its_cause(logged):
    for options, kind, complaint in [
        ({"log": "tt"}, rbmq.LogError, "there is no log 'tt'; did you mean 't'"),
        ({"log": 5}, TypeError, "a log's name is a str, not int"),
        ({"log": None}, ValueError, "add log="),
        ({"log": None, "start": "latest", "consumer": "c"}, ValueError, "add log="),
        ({"group": "g"}, ValueError, "a group cannot read a log"),
        ({"consumer": ""}, ValueError, "cannot be empty"),
        ({"consumer": "c" * 256}, ValueError, "at most 255 characters"),
        ({"start": 1}, rbmq.LogError, "there is no offset 1: the next one will be 0"),
        ({"start": -1}, ValueError, "numbers its messages from 0"),
        ({"start": 1 << 64}, ValueError, "there is no offset"),
        ({"start": "first"}, ValueError, "'earliest', 'latest', an offset or a datetime"),
        ({"start": 1.5}, TypeError, "not float"),
        ({"start": True}, TypeError, "not bool"),
        ({"start": datetime.fromisoformat("2026-01-31")}, ValueError, "no time zone"),
    ]:
        with pytest.raises(kind, match=complaint):
            logged.reader(**options)
    with pytest.raises(ValueError, match="a group cannot read a log"):
        logged.reader(name="good").subscribe("t", group="g")
    until(lambda: logged.names("subscribers") == ["good"])


def test_keeping_the_last_view_works_however_much_the_reader_passes_over(logged, pub, make_config):
    reader = logged.reader("t.rare", copy=False, config=make_config(buffer_size=4096))
    store(pub, [0], "t.rare")
    kept = reader.receive(WAIT)
    waiting = background(lambda: reader.receive(WAIT))
    # Each sync sends a reader that has caught up a note of 24 bytes, for what it passes over.
    for number in range(1, 400):
        store(pub, [number], "t.other")
    store(pub, [400], "t.rare")
    assert waiting.result(WAIT).offset == 400
    assert kept.data == numbered(0, len(kept.data))


def test_a_range_from_a_time_after_the_last_message_ends(make_logged):
    logged = make_logged({"t": {"max_size": "64KiB"}})
    flush_each(logged.publisher(), [0], size=9000)
    until(lambda: len(list(logged.data_dir.rglob("*.log"))) == 2)
    later = datetime.now(UTC) + timedelta(hours=1)
    options = {"patience": WAIT, "config": logged.config}
    with RangeReader(logged.address, [">"], "t", later, 1, **options) as reader:
        assert background(lambda: list(reader.batches())).result(WAIT) == []
