"""What retention removes, and what a log must remember of it all the same."""

import datetime

import pytest

import rbmq
from tests.support.brokers import LIMIT, SMALL_BUFFER, expect_numbered, numbered
from tests.support.log_files import files_of
from tests.support.logs import flush_each
from tests.support.outages import Remote
from tests.support.waiting import WAIT, until

pytestmark = pytest.mark.tcp_only

MAX_SIZE = 16 * 1024
SMALL_LOG = {"t": {"max_size": MAX_SIZE}}


def overfill(mq):
    """Publishes until retention has removed all that the log had before. Returns its entry."""
    end = mq.entry()["next_offset"]
    with mq.publisher() as pub:
        flush_each(pub, range(end, end + 40))
    until(lambda: mq.entry()["bytes"] <= MAX_SIZE)
    entry = mq.entry()
    assert entry["first_offset"] > end
    return entry


def unacknowledged(mq, remote, pub, payloads):
    """Has the log keep these while the publisher hears nothing of it, and then cuts it off."""
    end = mq.entry()["next_offset"] + len(payloads)
    remote.gateway.go_silent(["server"])
    pub.publish_many("t", payloads, timeout=WAIT)
    until(lambda: mq.entry()["next_offset"] == end)
    remote.gateway.go_down()


def test_a_log_stays_within_its_size_and_keeps_the_newest(make_logged, data_dir):
    mq = make_logged(SMALL_LOG)
    entry = overfill(mq)
    assert entry["bytes"] > MAX_SIZE * 3 / 4
    mq.restart()
    assert mq.entry() == entry
    assert mq.payloads() == [numbered(n) for n in range(entry["first_offset"], 40)]
    folder = data_dir / "logs" / "t"
    assert sum(path.stat().st_size for path in folder.iterdir()) < MAX_SIZE * 1.1
    assert {path.stem for path in folder.glob("*.index")} == {p.stem for p in files_of(folder)}


def test_the_newest_message_stays_though_it_is_over_the_size(make_logged):
    mq = make_logged(SMALL_LOG)
    flush_each(mq.publisher(), range(3), size=2 * MAX_SIZE)
    until(lambda: mq.entry()["first_offset"] == 2)
    mq.restart()
    assert mq.payloads() == [numbered(2, 2 * MAX_SIZE)]


def test_bursts_larger_than_the_log_do_not_overtake_a_reader_that_has_room(make_logged):
    mq = make_logged(SMALL_LOG, buffer_size="4MiB")
    readers, pub = [mq.reader("t.rare", start=0) for _ in range(8)], mq.publisher()
    for number in range(5):
        pub.publish_many("t", [bytes(8)] * 100_000, timeout=WAIT)
        pub.publish("t.rare", numbered(number))
        pub.flush(WAIT)
        for reader in readers:
            expect_numbered(reader, [number])
    flush_each(pub, range(40))
    until(lambda: mq.entry()["bytes"] <= MAX_SIZE)


def test_a_lower_max_size_applies_to_what_is_stored(make_logged, log_config):
    mq = make_logged({"t": {"max_size": 4 * MAX_SIZE}})
    flush_each(mq.publisher(), range(40))
    assert mq.entry()["first_offset"] == 0
    mq.restart(config=log_config(SMALL_LOG))
    until(lambda: mq.entry()["bytes"] <= MAX_SIZE)
    assert mq.payloads()[-1] == numbered(39)


def test_an_idle_log_empties_with_age_and_its_offsets_go_on(make_logged, log_config, data_dir):
    max_age = datetime.timedelta(seconds=0.4)
    mq = make_logged({"t": {"max_age": max_age.total_seconds()}})
    began, admin = datetime.datetime.now(datetime.UTC), mq.admin()
    flush_each(mq.publisher(), range(3))
    until(lambda: admin.logs()[0]["first_offset"])
    assert datetime.datetime.now(datetime.UTC) - began >= max_age
    until(lambda: admin.logs()[0]["first_offset"] == 3)
    mq.restart(config=log_config())
    assert [path.name for path in files_of(data_dir / "logs" / "t")] == [f"{3:020}.log"]
    flush_each(mq.publisher(), [3])
    assert [(each.offset, each.data) for each in mq.messages()] == [(3, numbered(3))]


def test_messages_age_while_the_broker_is_down(make_logged, log_config):
    mq = make_logged({"t": {"max_age": "1d"}})
    flush_each(mq.publisher(), range(3))
    mq.restart()
    assert len(mq.messages()) == 3
    mq.restart(config=log_config({"t": {"max_age": "10ms"}}))
    until(lambda: mq.entry()["first_offset"] == 3)


def test_a_start_that_retention_has_removed_is_an_error(make_logged):
    mq = make_logged(SMALL_LOG)
    flush_each(mq.publisher(), [0])
    (removed,) = mq.messages()
    first = overfill(mq)["first_offset"]
    mq.restart()
    for start in (first - 1, removed.timestamp):
        with pytest.raises(rbmq.LogError, match="retention has removed"):
            mq.reader(start=start)
    expect_numbered(mq.reader(start=first), range(first, 41))


def test_a_file_that_cannot_be_removed_is_reported_and_kept(disk, make_killable, data_dir):
    mq = make_killable(SMALL_LOG)
    pub, oldest = mq.publisher(), data_dir / "logs" / "t" / f"{0:020}.log"
    with disk.suffering("failed removal"):
        flush_each(pub, range(30))
        assert f"cannot remove {oldest}" in mq.entry()["error"]
        until(lambda: "the log 't' is in trouble: cannot remove" in mq.process.stderr)
        # Each try hides the file from readers for a moment.
        until(lambda: mq.entry()["first_offset"] == 0)
        assert oldest.exists()
        assert mq.entry()["bytes"] > 30 * 1000
    flush_each(pub, [30])
    until(lambda: mq.entry()["bytes"] <= MAX_SIZE)
    assert (mq.entry()["error"], oldest.exists()) == (None, False)


def test_a_resend_is_recognised_after_retention_has_removed_the_original(make_logged, own):
    mq = make_logged(SMALL_LOG)
    remote = Remote(mq, own)
    pub = remote.publisher()
    unacknowledged(mq, remote, pub, [b"once"])
    end = overfill(mq)["next_offset"]
    mq.restart()
    remote.gateway.is_open = True
    pub.publish("t", b"after")
    pub.flush(WAIT)
    assert [each.data for each in mq.messages() if each.offset >= end] == [b"after"]


def test_a_replay_is_recognised_after_retention_has_removed_the_batch(make_logged):
    mq = make_logged(SMALL_LOG)
    mq.commit(7, mq.stage([b"row"]))
    end = overfill(mq)["next_offset"]
    mq.restart()
    assert mq.commit(7, mq.stage([b"row"]), run="second run") is False
    assert mq.entry()["next_offset"] == end


@pytest.fixture
def roomy(make_config):
    """The config of a publisher whose buffer holds a message of over `LIMIT` bytes."""
    return make_config(buffer_size=4 * SMALL_BUFFER)


def test_what_was_kept_is_not_kept_again_under_a_lower_max_message_size(
    logged, log_config, roomy, own
):
    remote, payloads = Remote(logged, own), [b"before", bytes(LIMIT + 1), b"between"]
    pub = remote.publisher(config=roomy)
    unacknowledged(logged, remote, pub, payloads)
    logged.restart(config=log_config(max_message_size=LIMIT))
    remote.gateway.is_open = True
    pub.publish("t", b"after")
    with pytest.raises(rbmq.MessageTooLarge):  # It cannot know that the log has the message.
        pub.flush(WAIT)
    assert logged.payloads() == [*payloads, b"after"]


def test_resends_are_still_recognised_after_one_was_too_large(logged, log_config, roomy, own):
    remote = Remote(logged, own)
    pub = remote.publisher(config=roomy)
    remote.gateway.go_silent()
    pub.publish_many("t", [b"before", bytes(LIMIT + 1), b"between"], timeout=WAIT)
    remote.gateway.go_down()
    logged.restart(config=log_config(max_message_size=LIMIT))
    remote.gateway.is_open = True
    with pytest.raises(rbmq.MessageTooLarge):
        pub.flush(WAIT)
    unacknowledged(logged, remote, pub, [b"once"])
    logged.restart()
    remote.gateway.is_open = True
    pub.publish("t", b"after")
    pub.flush(WAIT)
    assert logged.payloads() == [b"before", b"between", b"once", b"after"]
