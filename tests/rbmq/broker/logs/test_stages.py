"""Stages and commits, which are the broker's half of Spark's exactly-once sink."""

import resource

import pytest

import rbmq
from rbmq._connector import staging
from rbmq._connector.staging import Committer, Staged, id_of
from tests.support.brokers import FLOOD, SMALL_BUFFER, expect_numbered, numbered, publish_numbered
from tests.support.inboxes import drain, numbers_of
from tests.support.log_files import files_of
from tests.support.logs import WRITER
from tests.support.resources import thread_ids
from tests.support.waiting import WAIT, background, until

OTHER = id_of("query", "other")


def rows(numbers):
    return [numbered(number) for number in numbers]


def stages_in(data_dir):
    return {path.name for path in (data_dir / "stages").iterdir()}


@pytest.mark.every_transport
def test_rows_reach_readers_and_live_subscribers_at_the_commit(logged, data_dir):
    listeners = [logged.reader(), logged.subscriber("t")]
    large = b"x" * 3 * SMALL_BUFFER
    stages = [logged.stage(rows(range(100))), logged.stage([large]), logged.stage(rows([100]))]
    logged.publisher().publish("t", b"plain")
    for listener in listeners:
        assert listener.receive(timeout=WAIT).data == b"plain"
    committing = background(logged.commit, 0, *stages)
    for listener in reversed(listeners):
        expect_numbered(listener, range(100))
        assert listener.receive(timeout=WAIT).data == large
        expect_numbered(listener, [100])
    assert committing.result(WAIT) is True
    assert logged.entry()["next_offset"] == 103
    until(lambda: not stages_in(data_dir))


@pytest.mark.tcp_only
def test_no_other_message_comes_between_the_rows_of_a_commit(logged):
    stages = [logged.stage(rows(range(n, n + 300))) for n in (0, 300)]
    pub = logged.publisher()
    committing = background(logged.commit, 0, *stages)
    while not committing.done():
        pub.publish("t", b"plain")
        pub.flush(WAIT)
    assert committing.result()
    payloads = logged.payloads()
    start = payloads.index(numbered(0))
    assert payloads[start : start + 600] == rows(range(600))


@pytest.mark.tcp_only
def test_a_commit_discards_its_writers_failed_attempts_and_no_one_elses(logged, data_dir):
    logged.stage([b"failed attempt"])
    other = logged.stage([b"other"], writer=OTHER)
    logged.commit(0, logged.stage([b"retry"]))
    until(lambda: stages_in(data_dir) == {other.stage})
    assert logged.commit(0, other, writer=OTHER)
    assert logged.payloads() == [b"retry", b"other"]


@pytest.mark.tcp_only
@pytest.mark.parametrize("topic", ["t", "u"])
def test_a_replay_of_the_last_batch_does_nothing_whichever_log_it_is_for(make_logged, topic):
    mq = make_logged({"t": {}, "u": {}})
    mq.commit(3, mq.stage([b"first"]))
    mq.restart()
    live = mq.subscriber(">")
    assert mq.commit(3, mq.stage([b"replayed"], topic), run="second run") is False
    assert mq.commit(4, mq.stage([b"next"]), run="second run") is True
    assert (mq.payloads("t"), mq.payloads("u")) == ([b"first", b"next"], [])
    assert live.receive(timeout=WAIT).data == b"next"


@pytest.mark.tcp_only
@pytest.mark.parametrize(
    ("batch", "run", "words"),
    [
        (2, "second run", "batch 2 is older than batch 3"),
        (3, "first run", "give each writer in one query a name of its own"),
    ],
)
def test_an_older_batch_or_a_second_commit_in_one_run_is_an_error(logged, batch, run, words):
    logged.commit(3, logged.stage([b"first"]))
    logged.restart()
    with pytest.raises(rbmq.LogError, match=words):
        logged.commit(batch, logged.stage([b"refused"]), run=run)
    assert logged.payloads() == [b"first"]


@pytest.mark.tcp_only
def test_a_batch_planned_after_its_commit_is_refused_if_that_commit_told_its_time(
    logged, monkeypatch
):
    def commit_again(batch):
        with Committer(logged.address, WAIT, config=logged.config) as committer:
            stages = [logged.stage([b"again"])]
            return committer.commit(WRITER, id_of("second run"), batch, stages, lambda: 1 << 62)

    logged.commit(0, logged.stage([b"timed"]))
    logged.restart()
    with pytest.raises(rbmq.LogError, match="batch 0 was planned after"):
        commit_again(0)
    monkeypatch.setattr(staging, "_new_attempt", lambda: "0123456789abcdef")
    logged.commit(1, logged.stage([b"random"]))
    assert commit_again(1) is False
    assert logged.payloads() == [b"timed", b"random"]


@pytest.mark.tcp_only
@pytest.mark.parametrize("topics", [("free", "t"), ("t", "free"), ("t", "u")])
def test_a_topic_outside_the_log_fails_the_whole_batch(make_logged, topics):
    mq = make_logged({"t": {}, "u": {}})
    live = mq.subscriber(">")
    # So many that some are in the log's file by the time the stray one is found.
    stages = [mq.stage(rows(range(400)), topics[0]), mq.stage([b"last"], topics[1])]
    with pytest.raises(rbmq.LogError, match=r"topic '(free|u)', and exactly once needs one log"):
        mq.commit(0, *stages)
    assert mq.commit(0, mq.stage([b"mended"]))
    assert live.receive(timeout=WAIT).data == b"mended"
    mq.restart()
    assert (mq.payloads("t"), mq.payloads("u")) == ([b"mended"], [])


@pytest.mark.tcp_only
def test_a_stage_that_lacks_rows_fails_the_batch(logged):
    with pytest.raises(rbmq.LogError, match="2 rows were staged, and the broker has 1"):
        logged.commit(0, logged.stage([b"row"])._replace(messages=2))
    assert logged.payloads() == []


@pytest.mark.tcp_only
def test_a_damaged_stage_fails_its_batch_and_not_the_broker(logged, data_dir):
    staged = logged.stage([b"some row"])
    logged.broker.close()
    (path,) = files_of(data_dir / "stages" / staged.stage)
    path.write_bytes(path.read_bytes().replace(b"some row", b"same row"))
    logged.restart()
    with pytest.raises(rbmq.LogError):
        logged.commit(0, staged)
    assert logged.payloads() == []


@pytest.mark.tcp_only
def test_stages_share_a_quota_that_a_commit_frees(make_logged):
    mq = make_logged(max_staged="1MiB")
    first = mq.stage(rows(range(700)))
    mq.restart()
    pub = mq.stager(OTHER)
    with pytest.raises(rbmq.LogError, match="raise max_staged"):
        pub.publish_many("t", rows(range(700)), timeout=WAIT) or pub.flush(WAIT)
    with pytest.raises(rbmq.LogError, match="raise max_staged"):
        pub.close()
    assert mq.commit(0, first)
    assert mq.commit(1, mq.stage(rows(range(700, 1200))))
    assert mq.payloads() == rows(range(1200))


@pytest.mark.tcp_only
def test_a_stage_expires_unless_its_publisher_is_there(make_logged, data_dir):
    mq = make_logged(stage_timeout="1s")
    pub = mq.stager(OTHER)
    pub.publish("t", b"in use")
    pub.flush(WAIT)
    forgotten = mq.stage([b"forgotten"])
    until(lambda: stages_in(data_dir) == {pub.stage})
    with pytest.raises(rbmq.LogError, match="stage_timeout"):
        mq.commit(0, forgotten)
    assert mq.commit(0, Staged(pub.stage, 1, "t"), writer=OTHER)
    assert mq.payloads() == [b"in use"]


@pytest.mark.every_transport
def test_a_stage_keeps_each_row_once_through_kills(make_killable):
    mq = make_killable()
    with mq.stager() as pub:
        for start in range(0, 300, 100):
            publish_numbered(pub, range(start, start + 100))
            mq.crash()
    mq.crash()
    assert mq.commit(0, Staged(pub.stage, 300, "t"))
    assert mq.payloads() == rows(range(300))


@pytest.mark.tcp_only
@pytest.mark.parametrize("mishap", ["held write", "held sync"])
def test_a_commit_outlives_a_kill_in_its_middle(disk, make_killable, data_dir, mishap):
    mq = make_killable()
    reader = mq.reader()
    stages = [mq.stage(rows(range(n, n + 300))) for n in (0, 300)]
    with disk.suffering(mishap) as struck:
        committing = background(mq.commit, 0, *stages)
        struck()
        assert files_of(data_dir / "logs" / "t")[0].stat().st_size > 100_000
        assert mq.entry()["next_offset"] == 0
        mq.kill()
    mq.start()
    assert committing.result(WAIT) is True
    # Without its mark the batch is cut off and written anew. With it, the commit is recognised.
    assert ("unfinished write" in mq.process.stderr) == (mishap == "held write")
    expect_numbered(reader, range(600))
    assert mq.entry()["next_offset"] == 600


@pytest.mark.tcp_only
def test_a_live_subscriber_misses_none_of_a_commit_whose_broker_is_killed(make_killable):
    mq, received = make_killable(), set()
    live, stage = mq.subscriber("t"), mq.stage(rows(range(FLOOD)))
    committing = background(mq.commit, 0, stage)
    received.update(numbers_of([live.receive(WAIT)]))
    mq.crash()
    until(lambda: received.update(numbers_of(drain(live))) or committing.done())
    assert committing.result() is True
    assert received | set(numbers_of(drain(live))) == set(range(FLOOD))
    assert mq.entry()["next_offset"] == FLOOD


@pytest.mark.tcp_only
def test_hundreds_of_stages_need_few_descriptors_and_threads(make_killable):
    mq = make_killable()
    resource.prlimit(mq.process.pid, resource.RLIMIT_NOFILE, (64, 64))
    mq.crash()
    stages = [mq.stage(rows([number])) for number in range(200)]
    until(lambda: len(thread_ids(mq.pid)) < 20)
    mq.crash()
    until(lambda: len(thread_ids(mq.pid)) < 20)
    assert mq.commit(0, *stages)
    assert mq.payloads() == rows(range(200))
