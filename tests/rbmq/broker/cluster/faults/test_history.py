"""The fault test's checker notices each kind of violation."""

import pytest

from tests.rbmq.broker.cluster.faults.history import Entry, History, Moment, Step, violations

A0, A1, A2, B0 = LOG = [
    Entry(0, 0, 10, "t.x", b"a 0"),
    Entry(0, 1, 11, "t.x", b"a 1"),
    Entry(1, 0, 10, "t.y", b"a 2"),
    Entry(1, 1, 12, "t.y", b"b 0"),
]


def history_of(log):
    """All agree on this log. The consumer and the workers do all that they may."""
    return History(
        acknowledged={entry.data: entry.topic for entry in (A0, A1, A2)},
        unknown={b"b 0": "t.y", b"b 1": "t.y"},
        reads={"reader": log[:2]},
        steps=[
            Step("asked", 0, 0),
            Step("confirmed", 0, 0),
            Step("asked", 0, 1),
            Step("resumed", 0, 1),
            Step("resumed", 0, 2),
            Step("resumed", 1, 0),
        ],
        jobs=[Moment(entry.shard, entry.offset, when) for entry in log for when in (1, 2)],
        answers=[Moment(0, 0, 5), Moment(0, 0, 3)],
        final={"one": list(log), "two": list(log)},
        copies={
            shard: {name: [(each,) for each in log if each.shard == shard] for name in "xyz"}
            for shard in (0, 1)
        },
    )


def kinds(history):
    return {line.partition(":")[0] for line in violations(history)}


@pytest.mark.parametrize("log", [LOG, [A0, A1, A2], [A2, A0, B0, A1]])
def test_unknown_outcomes_and_the_order_between_shards_are_free(log):
    assert violations(history_of(log)) == []


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        ("lost", [A0, A2, B0]),
        ("repeated", [*LOG, A1._replace(offset=2)]),
        ("reordered", [A1._replace(offset=0), A0._replace(offset=1), A2, B0]),
        ("invented", [*LOG, Entry(0, 2, 13, "t.x", b"c 0")]),
        ("invented", [A0, A1._replace(topic="t.z"), A2, B0]),
        ("out of turn", [A0, A1._replace(offset=2), A2, B0]),
    ],
)
def test_a_wrong_log_is_noticed_even_if_all_agree_on_it(kind, log):
    assert kinds(history_of(log)) == {kind}


@pytest.mark.parametrize(
    ("kind", "entries"),
    [
        ("out of turn", [A1]),
        ("out of turn", [A0, A0, A1]),
        ("uncommitted", [A2, B0, Entry(1, 2, 13, "t.y", b"b 1")]),
        ("two values", [A2, B0._replace(data=b"b 1")]),
        ("two values", [A0._replace(time=9)]),
    ],
)
def test_a_wrong_read_is_noticed(kind, entries):
    history = history_of(LOG)
    history.reads["another"] = entries
    assert kinds(history) == {kind}


@pytest.mark.parametrize(
    ("broker", "entries", "expected"),
    [
        ("two", [A0, A1, A2], {"incomplete"}),
        ("two", [A0, A2, B0], {"incomplete", "lost"}),
        ("one", [A0, A1, A2], {"uncommitted", "copy is not the log"}),
    ],
)
def test_a_broker_that_shows_less_than_another_is_noticed(broker, entries, expected):
    history = history_of(LOG)
    history.final[broker] = entries
    assert kinds(history) == expected


@pytest.mark.parametrize(
    ("kind", "part", "event"),
    [
        ("commit undone", "steps", Step("resumed", 0, 0)),
        ("consumer skipped", "steps", Step("resumed", 0, 3)),
        ("consumer skipped", "steps", Step("resumed", 1, 1)),
        ("answer undone", "jobs", Moment(0, 0, 4)),
        ("error", "errors", "a: LogError"),
    ],
)
def test_a_wrong_event_is_noticed(kind, part, event):
    history = history_of(LOG)
    getattr(history, part).append(event)
    assert kinds(history) == {kind}


def test_a_job_that_no_worker_received_is_noticed():
    history = history_of(LOG)
    del history.jobs[-2:]
    assert kinds(history) == {"job skipped"}


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([(A0, A1)], {"copies differ"}),
        ([(A0,)], {"copies differ", "copy is not the log"}),
        ([(A0,), (A1._replace(time=12),)], {"copies differ", "copy is not the log"}),
    ],
)
def test_a_copy_that_differs_is_noticed(batches, expected):
    history = history_of(LOG)
    history.copies[0]["z"] = batches
    assert kinds(history) == expected


def test_a_shard_without_copies_is_noticed():
    history = history_of(LOG)
    del history.copies[1]
    assert kinds(history) == {"no copy"}
