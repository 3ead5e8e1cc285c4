"""A consumer's place follows the log past the messages that it does not want, and no others."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.outages import await_reconnect
from tests.support.readers import expect_stored, remote_reader, store
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.tcp_only

SMALL_LOG = {"t": {"max_size": "256KiB"}}


@pytest.fixture
def mq(make_logged):
    return make_logged(SMALL_LOG)


def place(mq):
    (consumer,) = mq.entry()["consumers"]
    return consumer["next_offset"]


def add(mq, topic, count=1):
    """Returns the offset of the first."""
    first = mq.entry()["next_offset"]
    with mq.publisher() as pub:
        store(pub, range(first, first + count), topic)
    return first


def quiet(mq, **options):
    return mq.reader("t.quiet", consumer="c", **options)


@pytest.mark.parametrize("commits", [True, False])
def test_a_quiet_topic_neither_lags_nor_falls_to_retention(mq, commits):
    with quiet(mq, start="latest") as reader:
        if commits:
            add(mq, "t.quiet")
            reader.commit(reader.receive(WAIT))
        add(mq, "t.busy", 1000)
        until(lambda: mq.entry()["consumers"][0]["lag"] == 0 < mq.entry()["first_offset"])
    mq.restart()
    offset = add(mq, "t.quiet")
    expect_stored(quiet(mq), [offset])


def test_a_place_follows_although_nobody_asks_for_it(mq):
    add(mq, "t.quiet")
    with quiet(mq) as reader:
        reader.commit(reader.receive(WAIT))
        add(mq, "t.busy", 1000)
        with mq.publisher() as pub:
            store(pub, [1001], "t.quiet")
        expect_stored(reader, [1001])
    expect_stored(quiet(mq), [1001])


def test_a_commit_reaches_up_to_the_next_message_although_that_was_sent_long_ago(mq):
    reader = quiet(mq)
    for topic, count in [("t.quiet", 1), ("t.busy", 400)] * 2 + [("t.quiet", 1)]:
        add(mq, topic, count)
    expect_stored(reader, [0, 401, 802])
    reader.commit(401)
    assert place(mq) == 802


@pytest.mark.parametrize("receive", ["receive", "receive_arrow"])
def test_what_is_not_committed_holds_the_place_through_a_reconnect(logged, own, receive):
    reader, gateway = remote_reader(logged, own, "t.quiet", consumer="c")
    add(logged, "t.quiet")
    getattr(reader, receive)(timeout=WAIT)
    add(logged, "t.busy", 5)
    with pytest.raises(TimeoutError):
        reader.receive(0.05)
    gateway.go_down()
    gateway.is_open = True
    await_reconnect(reader)
    add(logged, "t.busy", 5)
    assert place(logged) == 0
    reader.commit(0)
    until(lambda: place(logged) == 11)


def test_a_place_goes_back_for_a_pattern_that_is_added(logged):
    add(logged, "t.busy", 3)
    with quiet(logged) as reader:
        until(lambda: place(logged) == 3)
        reader.subscribe("t.busy")
    expect_stored(logged.reader(consumer="c"), range(3))


def test_a_commit_of_an_earlier_offset_stays(logged):
    add(logged, "t.quiet", 3)
    with quiet(logged, start="latest") as reader:
        add(logged, "t.busy")
        until(lambda: place(logged) == 4)
        reader.commit(0)
        logged.restart(reader)
    expect_stored(quiet(logged), [1, 2])


def test_notes_do_not_fill_the_buffer_of_a_reader_that_is_not_receiving(logged, make_config):
    reader, pub = quiet(logged, config=make_config(buffer_size=4096)), logged.publisher()
    for number in range(200):
        store(pub, [number], "t.busy")
    until(lambda: place(logged) == 200)
    store(pub, [200], "t.quiet")
    expect_stored(reader, [200])


@pytest.mark.slow
def test_a_place_that_has_followed_outlives_a_crash(make_killable, data_dir, tmp_path):
    def saved():
        for path in (data_dir / "logs" / "t").glob("consumers.db*"):
            (tmp_path / path.name).write_bytes(path.read_bytes())
        with closing(sqlite3.connect(tmp_path / "consumers.db")) as database:
            return database.execute("SELECT next_offset FROM consumers").fetchone()[0]

    mq = make_killable(SMALL_LOG)
    with quiet(mq):
        add(mq, "t.busy", 1000)
        until(lambda: saved() == 1000)
        mq.kill()
    mq.start()
    offset = add(mq, "t.quiet")
    expect_stored(quiet(mq), [offset])
