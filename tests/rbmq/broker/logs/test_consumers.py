"""Named consumers: where they resume, and who holds the name."""

from datetime import UTC, datetime

import numpy as np
import pytest

import rbmq
from tests.support.brokers import FLOOD
from tests.support.outages import await_reconnect
from tests.support.readers import expect_stored, offsets_until_failure, remote_reader, store
from tests.support.waiting import BRIEF, WAIT, blocked, until

pytestmark = pytest.mark.tcp_only

EVICTED = "another reader has taken over the consumer 'c'"


@pytest.fixture(autouse=True)
def pub(logged):
    """It has stored ten messages."""
    store(pub := logged.publisher(), range(10))
    return pub


def resumes_at(logged, start="earliest", consumer="c"):
    with logged.reader(consumer=consumer, start=start) as reader:
        return reader.receive(WAIT).offset


def test_a_consumer_resumes_after_its_commit_whatever_the_start(logged):
    with logged.reader(consumer="c", start=3) as reader:
        reader.commit(message := reader.receive(WAIT))
        expect_stored(reader, range(4, 10))
    for start in ["earliest", "latest", 8, 99, message.timestamp.replace(year=9000, day=1)]:
        assert resumes_at(logged, start) == 4
    assert resumes_at(logged, consumer="other") == 0


def test_nothing_commits_by_itself(logged):
    with logged.reader(consumer="c") as reader:
        expect_stored(reader, range(10))
        logged.restart(reader)
    assert (resumes_at(logged), resumes_at(logged, 7)) == (0, 0)
    assert logged.admin().logs()[0]["consumers"] == [{"name": "c", "next_offset": 0, "lag": 10}]


@pytest.mark.parametrize("start", ["latest", 10, "now"])
def test_a_consumer_keeps_its_start_until_it_commits(logged, pub, start):
    with logged.reader(consumer="c", start=datetime.now(UTC) if start == "now" else start):
        store(pub, range(10, 13))
    logged.restart()
    expect_stored(logged.subscriber("t", log="t", consumer="c"), range(10, 13))


def test_a_consumer_keeps_a_start_that_lies_ahead(logged, pub):
    logged.reader(consumer="c", start=datetime.max.replace(tzinfo=UTC)).close()
    store(pub, [10])
    logged.restart()
    with pytest.raises(TimeoutError):
        logged.reader(consumer="c").receive(BRIEF)


def test_the_last_commit_counts_and_outlives_the_broker(logged):
    name = "Zürich'); DROP TABLE consumers; --\0\n"
    with logged.reader(consumer=name) as reader:
        reader.commit(9)
        reader.commit(np.int64(2))
    logged.restart()
    assert logged.admin().logs()[0]["consumers"] == [{"name": name, "next_offset": 3, "lag": 7}]
    assert resumes_at(logged, consumer=name) == 3


def test_a_name_belongs_to_one_log(logged):
    logged.admin().create_log("u", ["u"])
    reader = logged.reader(consumer="c")
    logged.reader(consumer="c", log="u")
    reader.commit(0)
    assert [log["consumers"][0]["next_offset"] for log in logged.admin().logs()] == [1, 0]


def test_a_reconnect_goes_on_from_what_was_received_and_not_from_the_commit(logged):
    reader = logged.reader(consumer="c")
    expect_stored(reader, range(5))
    reader.commit(1)
    logged.restart(reader)
    expect_stored(reader, range(5, 10))
    reader.commit(8)
    assert resumes_at(logged) == 9


def test_a_commit_passes_a_full_buffer(logged, pub):
    reader = logged.reader(consumer="c")
    store(pub, range(10, FLOOD))
    reader.commit(0, timeout=WAIT)
    assert resumes_at(logged) == 1


def test_a_commit_waits_for_the_broker_within_its_timeout(logged, own):
    reader, gateway = remote_reader(logged, own, consumer="c")
    gateway.go_down()
    with pytest.raises(TimeoutError):
        reader.commit(7, timeout=BRIEF)
    committing = blocked(reader.commit, 4)
    gateway.is_open = True
    committing.result(WAIT)
    assert resumes_at(logged) == 5


def test_a_second_reader_evicts_the_first(logged, pub):
    first = logged.reader(consumer="c")
    expect_stored(first, range(10))
    first.commit(4)
    waiting = blocked(offsets_until_failure, first, EVICTED)
    second = logged.reader(consumer="c")
    store(pub, [10])
    assert waiting.result(WAIT) == []
    with pytest.raises(rbmq.LogError, match=EVICTED):
        first.commit(9)
    first.close()
    expect_stored(second, range(5, 11))
    second.commit(10)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_reader_that_was_away_when_it_was_evicted_does_not_come_back(logged, own, pub, restarts):
    first, gateway = remote_reader(logged, own, consumer="c")
    gateway.go_down()
    second = logged.reader(consumer="c")
    if restarts:
        logged.restart(second)
    gateway.is_open = True
    assert offsets_until_failure(first, EVICTED) == []
    with pytest.raises(rbmq.LogError, match=EVICTED):
        first.commit(9)
    store(pub, [10])
    expect_stored(second, [10])
    second.commit(10)


def test_a_reader_does_not_evict_itself_when_the_broker_missed_its_leaving(logged, own, pub):
    reader, gateway = remote_reader(logged, own, consumer="c")
    gateway.go_silent(["client"])
    gateway.cut_after(1, "server")
    store(pub, [10])
    await_reconnect(reader)
    expect_stored(reader, [10])
    reader.commit(10)


def test_a_reader_that_is_refused_evicts_nobody(logged):
    reader = logged.reader(consumer="c")
    with pytest.raises(rbmq.LogError, match="nothing in the log 't' can match"):
        logged.reader("u", consumer="c")
    expect_stored(reader, range(10))
    reader.commit(0)
    assert resumes_at(logged) == 1


def test_a_commit_that_retention_has_overtaken_is_an_error_and_no_skip(logged, pub, log_config):
    with logged.reader(consumer="c") as reader:
        reader.commit(0)
    logged.restart(pub, config=log_config({"t": {"max_size": "4KiB"}}))
    store(pub, range(10, 100))
    until(lambda: logged.broker.stats()["logs"][0]["first_offset"] > 1)
    with pytest.raises(rbmq.LogError, match="retention has removed offset 1,"):
        logged.reader(consumer="c")


def test_each_refused_commit_names_its_cause_and_changes_nothing(logged, pub):
    reader, live = logged.reader(consumer="c"), logged.subscriber("t")
    reader.commit(2)
    store(pub, [10])
    for who, what, kind, complaint in [
        (live, 0, ValueError, "only the reader of a log commits"),
        (logged.reader(), 0, ValueError, "only a named consumer commits"),
        (reader, live.receive(WAIT), ValueError, "this message is live"),
        (reader, 11, rbmq.LogError, "there is no offset 11: the next will be 11"),
        (reader, -1, ValueError, "there is no offset -1"),
        (reader, "3", TypeError, "a message or its offset, not str"),
    ]:
        with pytest.raises(kind, match=complaint):
            who.commit(what)
    expect_stored(reader, range(11))
    reader.close()
    with pytest.raises(rbmq.Closed):
        reader.commit(5)
    assert resumes_at(logged) == 3
