"""Queues on a disk that is full or damaged, and with workers that talk nonsense."""

import contextlib
import random
import shutil
import sqlite3
import struct
import threading

import pytest

import rbmq
from rbmq._client.channel import Channel
from tests.support.jobs import await_group, finish, number_of, queue_jobs, take
from tests.support.log_files import files_of
from tests.support.logs import contents
from tests.support.raw_client import BID, ask, say_hello
from tests.support.raw_peer import Kind, RawPeer, frame
from tests.support.waiting import BRIEF, WAIT, until

pytestmark = pytest.mark.tcp_only
HOLD, ACK, RETRY, REJECT = range(1, 5)
BUSY = 8


def test_a_full_disk_fails_a_flush_and_loses_no_job(disk, make_killable):
    mq = make_killable(resume_within=BRIEF)
    queue_jobs(mq, range(3))
    worker = mq.worker()
    with disk.suffering("no room for groups"):
        first, second = take(worker, 2)
        first.ack()
        second.reject("why")
        with pytest.raises(rbmq.LogError, match=r"groups\.db.*disk is full"):
            worker.flush(WAIT)
        assert "disk is full" in mq.entry()["error"]
        with pytest.raises(rbmq.LogError, match="disk is full"):
            mq.worker(group="new")
    until(lambda: mq.entry()["error"] is None)
    worker.close()
    mq.crash()
    assert [(number_of(job), job.reason) for job in mq.dead_jobs()] == [(1, "why")]
    assert finish(mq.worker(), 1) == [2]
    assert [each["name"] for each in mq.entry()["groups"]] == ["g"]


def test_a_save_whose_sync_has_failed_counts_once(disk, make_killable):
    mq = make_killable()
    queue_jobs(mq, range(2))
    worker = mq.worker()
    job = worker.receive(WAIT)
    with disk.suffering("failed sync of groups"):
        job.reject()
        with pytest.raises(rbmq.LogError):
            worker.flush(WAIT)
        with pytest.raises(rbmq.LogError):
            mq.worker(group="refused")
    worker.close()
    mq.crash()
    assert [(each["name"], each["waiting"], each["dead"]) for each in mq.entry()["groups"]] == [
        ("g", 1, 1)
    ]


@pytest.mark.parametrize("call", ["flush", "close"])
def test_a_refusal_that_was_on_its_way_fails_no_later_call(disk, make_killable, monkeypatch, call):
    mq = make_killable()
    queue_jobs(mq, [0])
    worker, refused, error_for = mq.worker(), threading.Event(), Channel._error_for

    def arrive_late(channel, refusal):
        refused.set()
        until(lambda: worker._confirm_at == 0)  # The program has asked again.
        return error_for(channel, refusal)

    monkeypatch.setattr(Channel, "_error_for", arrive_late)
    with disk.suffering("failed sync of groups"):
        worker.receive(WAIT).reject()
        assert refused.wait(WAIT)
    getattr(worker, call)(WAIT)
    mq.crash()
    assert [number_of(job) for job in mq.dead_jobs()] == [0]


def test_a_close_that_cannot_store_its_answers_says_so(disk, make_killable):
    mq = make_killable(resume_within=BRIEF)
    queue_jobs(mq, [0])
    worker = mq.worker()
    with disk.suffering("no room for groups"):
        worker.receive(WAIT).reject()
        with pytest.raises(rbmq.LogError, match=r"may be done again.*disk is full"):
            worker.close()
        mq.kill()
    mq.start()
    assert finish(mq.worker(), 1) == [0]


@pytest.fixture
def stopped(logged):
    """A stopped broker whose group has done the odd jobs below 3,000, and has job 0 dead."""
    queue_jobs(logged, range(3100))
    with logged.worker() as worker:
        for job in take(worker, 3000):
            if not job.offset:
                job.reject()
            elif job.offset % 2:
                job.ack()
    logged.broker.close()
    return logged


@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM sheets WHERE number = 1",
        "UPDATE sheets SET number = 7 WHERE number = 1",
        "UPDATE sheets SET value = zeroblob(length(value))",
        "DELETE FROM graves",
        "DELETE FROM progress",
        "DELETE FROM terms",
        "UPDATE progress SET value = 5",
        "DROP TABLE sheets",
        "PRAGMA user_version = 99",
    ],
)
def test_a_damaged_queue_file_is_named_and_left_as_it_is(stopped, data_dir, change):
    path = data_dir / "logs/t/groups.db"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(change)
    before = contents(data_dir)[path]
    with pytest.raises(rbmq.LogError, match=r"groups\.db"):
        stopped.restart()
    assert path.read_bytes() == before


@pytest.mark.parametrize("seed", range(3))
def test_random_damage_to_the_queue_file_is_refused_or_harmless(stopped, data_dir, seed):
    path, chance = data_dir / "logs/t/groups.db", random.Random(seed)
    whole = path.read_bytes()
    for _ in range(15):
        at = chance.randrange(len(whole))
        hole = whole[:at] + chance.randbytes(200) + whole[at + 200 :]
        path.write_bytes(chance.choice([whole[:at], hole, hole, whole[: at % 100]]))
        try:
            stopped.restart()
            dead = stopped.dead_jobs()
        except rbmq.LogError as error:
            assert "groups.db" in str(error)  # noqa: PT017
        else:
            assert [job.offset for job in dead] == [0]
            await_group(stopped, waiting=1599)
        stopped.broker.close()


def test_a_group_that_is_ahead_of_its_restored_log_is_refused(logged, data_dir, tmp_path):
    queue_jobs(logged, [0])
    logged.broker.close()
    shutil.copytree(data_dir, tmp_path / "old")
    logged.restart()
    queue_jobs(logged, [1])
    with logged.worker() as worker:
        finish(worker, 2)
    logged.broker.close()
    shutil.copy(data_dir / "logs/t/groups.db", tmp_path / "old/logs/t")
    shutil.rmtree(data_dir)
    shutil.copytree(tmp_path / "old", data_dir)
    logged.restart()
    queue_jobs(logged, [2])
    with pytest.raises(rbmq.LogError, match=r"has gone back.*delete the group"):
        logged.worker()
    logged.admin().delete_group("t", "g")
    assert finish(logged.worker(), 2) == [0, 2]


def test_a_damaged_job_stops_its_workers_and_is_not_skipped(logged, data_dir):
    queue_jobs(logged, [0], size=1000)
    (path,) = files_of(data_dir / "logs/t")
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b" " * 900, b"x" * 900))
    with pytest.raises(rbmq.LogError, match="cannot read offset 0"):
        logged.worker().receive(WAIT)
    path.write_bytes(whole)
    assert finish(logged.worker(), 1) == [0]


def test_the_jobs_before_damage_are_done(logged, data_dir):
    for start in range(0, 300, 10):
        queue_jobs(logged, range(start, start + 10), size=50_000)
    (path,) = files_of(data_dir / "logs/t")
    with path.open("r+b") as file:
        file.seek(295 * 50_000)
        file.write(b"x" * 100)
    worker = logged.worker()
    assert finish(worker, 290) == list(range(290))
    with pytest.raises(rbmq.LogError, match="damaged"):
        finish(worker, 10)


@pytest.mark.parametrize("is_redriven", [False, True])
def test_a_job_that_cannot_move_hides_no_damage_from_an_ordered_group(
    make_logged, data_dir, is_redriven
):
    mq = make_logged({"t": {"max_size": 80_000}})
    queue_jobs(mq, range(2), lambda number: f"t.{number}")
    queue_jobs(mq, [2], "t.2", size=12_000)
    queue_jobs(mq, [3], "t.3")
    with mq.worker(ordered=True) as worker:
        job = take(worker, 4)[0]
        job.reject() if is_redriven else job.retry(10 * WAIT)
    mq.admin().redrive("t", "g")
    mq.broker.close()
    for path in files_of(data_dir / "logs/t")[:-1]:
        path.write_bytes(path.read_bytes().replace(b" " * 900, b"x" * 900))
    mq.restart()
    with pytest.raises(rbmq.LogError, match="damaged"):
        finish(mq.worker(ordered=True), 3)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_damaged_dead_job_is_told_and_stops_only_an_ordered_group(logged, data_dir, ordered):
    queue_jobs(logged, range(2))
    with logged.worker() as worker:
        worker.receive(WAIT).reject()
    logged.broker.close()
    with contextlib.closing(sqlite3.connect(data_dir / "logs/t/groups.db")) as database, database:
        database.execute("UPDATE graves SET value = zeroblob(length(value))")
    logged.restart()
    with pytest.raises(rbmq.LogError, match="damaged"):
        logged.dead_jobs()
    logged.admin().redrive("t", "g")
    assert "damaged" in until(lambda: logged.entry()["error"])
    if ordered:
        with pytest.raises(rbmq.LogError, match="damaged"):
            take(logged.worker(ordered=True), 2)
    else:
        assert finish(logged.worker(), 1) == [1]


def answer(offset=0, attempt=1, count=1, verdict=ACK, reason=b"", reason_size=None):
    size = len(reason) if reason_size is None else reason_size
    return struct.pack("<QIIHHI", offset, attempt, 0, count, size, verdict) + reason


def want(received, *answers, flags=0):
    body = struct.pack("<III", 1, 0, 0) + b"".join(answers)
    return frame(Kind.WANT, BID, received, flags=flags, body=body)


@pytest.fixture
def raw_worker(make_logged, own):
    """It has received the first of two jobs."""
    mq = make_logged(resume_within=BRIEF)
    queue_jobs(mq, range(2))
    peer = own(RawPeer.dial(mq.address))
    peer.greet()
    assert say_hello(peer, "subscriber", log="t", identity="raw")["op"] == "ok"
    assert ask(peer, op="subscribe", pattern=">")["op"] == "ok"
    assert ask(peer, op="join", group="g")["op"] == "ok"
    peer.send(want(0, flags=BUSY))  # `ask` would pass over a job that came before its answer.
    assert ask(peer, op="ready")["op"] == "ok"
    peer.send(want(0))
    peer.expect(Kind.DATA)
    peer.send(want(1))
    await_group(mq, in_hand=1)
    return mq, peer


def test_answers_for_jobs_that_it_does_not_have_do_nothing(raw_worker):
    mq, peer = raw_worker
    strays = [answer(1), answer(attempt=2), answer(10**15, count=1024, verdict=REJECT)]
    peer.send(want(1, *strays, answer(verdict=RETRY), answer()))
    assert ask(peer, op="flush", leaving=True)["count"] == 1027
    assert sorted(finish(mq.worker(), 2)) == [0, 1]


@pytest.mark.parametrize(
    ("malformed", "words"),
    [
        (answer()[:-1], "is cut short"),
        (answer(verdict=9), "unknown verdict"),
        (answer(count=0), "for no job"),
        (answer(count=1025), "too many"),
        (answer(attempt=0), "cannot be"),
        (answer(reason=b"ab", reason_size=3), "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_answer_ends_the_connection_and_loses_no_job(raw_worker, malformed, words):
    mq, peer = raw_worker
    peer.send(want(1, malformed))
    assert words in peer.expect_rejection()
    assert sorted(finish(mq.worker(), 2)) == [0, 1]
