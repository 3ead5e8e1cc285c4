"""Exactly-once batches for a lone broker's log with several shards."""

import random

import pytest

import rbmq
from tests.support.batches import LARGE, abandon_midway, count_rows, expect_rows, stage_rows
from tests.support.inboxes import numbers_of
from tests.support.log_files import files_of
from tests.support.waiting import WAIT, background, until

pytestmark = pytest.mark.tcp_only

SHARDED = {"t": {"shards": 4}, "u": {}}


def stop_midway(mq, received=1):
    """Returns a commit of LARGE rows that is decided, and the subscriber that holds it up."""
    live = mq.subscriber("t.>")
    stages = [stage_rows(mq, range(n, n + LARGE // 2)) for n in (0, LARGE // 2)]
    committing = background(mq.commit, 0, *stages)
    for _ in range(received):
        live.receive(WAIT)
    assert until(lambda: count_rows(mq)) < LARGE
    return committing, live


def test_a_batch_reaches_every_shard_and_live_subscribers(make_logged, data_dir):
    mq = make_logged(SHARDED)
    live = mq.subscriber(">")
    stage_rows(mq, range(100, 110))
    stages = [stage_rows(mq, range(n, n + 20)) for n in (0, 20)]
    assert count_rows(mq) == 0
    assert mq.commit(0, *stages) is True
    assert all(shard["next_offset"] for shard in mq.entry()["by_shard"])
    expect_rows(mq, range(40))
    assert numbers_of([live.receive(WAIT) for _ in range(40)]) == list(range(40))
    until(lambda: not any((data_dir / "stages").iterdir()))


def test_repeated_batches_are_known_after_a_restart(make_logged):
    mq = make_logged(SHARDED)
    mq.commit(3, stage_rows(mq, range(20)))
    mq.restart()
    for log in SHARDED:
        assert mq.commit(3, stage_rows(mq, range(20), log), run="second run") is False
    with pytest.raises(rbmq.LogError, match="in this run already"):
        mq.commit(3, stage_rows(mq, range(20)))
    with pytest.raises(rbmq.LogError, match="batch 2 is older than batch 3"):
        mq.commit(2, stage_rows(mq, range(20)), run="second run")
    assert mq.commit(4, stage_rows(mq, range(20, 40)), run="second run") is True
    expect_rows(mq, range(40))
    assert count_rows(mq, "u") == 0


def test_a_refused_batch_reaches_no_shard_and_no_subscriber(make_logged, data_dir):
    mq = make_logged(SHARDED)
    live = mq.subscriber(">")
    with pytest.raises(rbmq.LogError, match=r"does not keep the topic 'u\.0'"):
        mq.commit(0, stage_rows(mq, range(400)), stage_rows(mq, range(1), "u"))
    with pytest.raises(rbmq.LogError, match="21 rows were staged, and the broker has 20"):
        mq.commit(0, stage_rows(mq, range(20))._replace(messages=21))
    until(lambda: not any((data_dir / "stages").iterdir()))
    assert mq.commit(0, stage_rows(mq, [1000]))
    assert numbers_of([live.receive(WAIT)]) == [1000]
    expect_rows(mq, [1000])


def test_a_row_above_a_lowered_size_limit_fails_its_batch_whole(make_logged, log_config):
    mq = make_logged(SHARDED)
    stages = [stage_rows(mq, range(20)), mq.stage([b"x" * 100_000], "t.0")]
    mq.restart(config=log_config(SHARDED, max_message_size=70_000))
    with pytest.raises(rbmq.LogError, match="max_message_size is 70000"):
        mq.commit(0, *stages)
    assert count_rows(mq) == 0


def test_nothing_of_a_batch_shows_if_its_broker_dies_before_the_decision(disk, make_killable):
    mq = make_killable(SHARDED)
    stage = stage_rows(mq, range(600))
    with disk.suffering("held write") as struck:
        committing = background(mq.commit, 0, stage)
        struck()
        assert count_rows(mq) == 0
        mq.kill()
    mq.start()
    assert committing.result(WAIT) is True
    expect_rows(mq, range(600))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_a_commit_outlives_kills_while_it_is_applied(make_killable, seed):
    mq = make_killable(SHARDED)
    committing, live = stop_midway(mq, random.Random(seed).randrange(1, LARGE // 2))
    mq.crash()
    live.receive(WAIT)
    mq.crash()
    live.close()
    assert committing.result(WAIT) is True
    expect_rows(mq, range(LARGE))


@pytest.fixture
def interrupted(make_killable):
    """A broker that is down, with part of a batch in its log. Nobody will ask for that again."""
    mq = make_killable(SHARDED)
    live = mq.subscriber("t.>")
    abandon_midway(mq, stage_rows(mq, range(LARGE)))
    mq.kill()
    live.close()
    return mq


def test_a_decided_batch_is_finished_at_the_next_start_unasked(interrupted, data_dir):
    (mq := interrupted).start()
    until(lambda: not any((data_dir / "stages").iterdir()))
    expect_rows(mq, range(LARGE))
    assert mq.commit(0, stage_rows(mq, range(20)), run="second run") is False
    assert count_rows(mq) == LARGE


def test_a_damaged_decided_batch_stops_its_writer_and_says_how_to_go_on(interrupted, data_dir):
    (folder,) = (data_dir / "stages").glob("decided.*")
    (path,) = files_of(folder)
    path.write_bytes(path.read_bytes()[:100_000])
    (mq := interrupted).start()
    with pytest.raises(rbmq.LogError, match=f"may not be whole.*remove {folder}"):
        mq.commit(0, stage_rows(mq, range(20)), run="second run")


def test_a_backup_from_the_middle_of_a_commit_has_the_whole_batch(
    make_logged, make_config, tmp_path
):
    mq = make_logged(SHARDED)
    committing, live = stop_midway(mq)
    mq.admin().backup(tmp_path / "backup")
    live.close()
    committing.result(WAIT)
    mq.restart(config=make_config(broker={"data_dir": str(tmp_path / "backup")}))
    until(lambda: not any((tmp_path / "backup" / "stages").iterdir()))
    expect_rows(mq, range(LARGE))
