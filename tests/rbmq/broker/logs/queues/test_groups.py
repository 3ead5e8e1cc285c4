"""Which jobs a group has, and how its workers share them."""

import collections
import datetime
import logging
import threading
import time

import pytest

import rbmq
from tests.support.jobs import await_group, expect_no_job, finish, number_of, queue_jobs, take
from tests.support.logs import Logged
from tests.support.outages import Remote, await_reconnect
from tests.support.waiting import BRIEF, SILENCE, WAIT, background, blocked, until


def odd_or_even(number):
    return "t.odd" if number % 2 else "t.even"


def test_each_group_does_each_job(logged):
    queue_jobs(logged, range(50))
    for group in ("a", "b"):
        assert finish(logged.worker(group=group), 50) == list(range(50))


def test_patterns_and_where_choose_the_jobs(logged):
    with logged.publisher() as pub:
        for number in range(12):
            pub.publish(odd_or_even(number), str(number), {"n": number})
    worker = logged.worker("t.odd", where="n > 4")
    await_group(logged, waiting=4)
    assert finish(worker, 4) == [5, 7, 9, 11]
    await_group(logged, waiting=0, oldest_age=0)


@pytest.mark.parametrize(("start", "first"), [("earliest", 0), ("latest", 4), (1, 1), (None, 2)])
def test_start_counts_only_for_a_new_group(logged, start, first):
    queue_jobs(logged, range(2))
    time.sleep(0.002)
    start = datetime.datetime.now(datetime.UTC) if start is None else start
    queue_jobs(logged, range(2, 4))
    logged.worker(start=start).close()
    queue_jobs(logged, [4])
    assert finish(logged.worker(start=3), 5 - first) == list(range(first, 5))


def test_the_settings_of_the_last_to_join_hold(logged):
    queue_jobs(logged, [0])
    first = logged.worker(max_attempts=9)
    job = first.receive(WAIT)
    logged.worker(max_attempts=1)
    job.retry(0)
    await_group(logged, dead=1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_attempts": 0}, "max_attempts is from 1"),
        ({"max_attempts": 2.5}, "integer"),
        ({"ack_timeout": 0}, "ack_timeout is None or seconds"),
        ({"ack_timeout": float("nan")}, "ack_timeout is None or seconds"),
        ({"ordered": "yes"}, "ordered is True or False"),
        ({"group": ""}, "cannot be empty"),
        ({"group": None}, "a group"),
        ({"log": "nothing"}, "no log 'nothing'"),
        ({"start": 5}, "there is no offset 5"),
        ({"start": "soon"}, "earliest"),
        ({"where": "a ="}, "a ="),
    ],
)
def test_a_wrong_setting_is_named_and_makes_no_group(logged, options, words):
    with pytest.raises((rbmq.Error, TypeError), match=words):
        logged.worker(**options)
    assert logged.entry()["groups"] == []


def test_a_broker_whose_messages_could_not_be_kept_as_dead_jobs_has_no_workers(make_logged):
    with pytest.raises(rbmq.LogError, match="at most 950 MiB"):
        make_logged(max_message_size="1GiB").worker()


def test_a_pattern_that_the_log_cannot_match_is_refused(logged):
    with pytest.raises(rbmq.LogError, match="nothing in the log 't' can match"):
        logged.worker("other.>")


@pytest.mark.parametrize(("patterns", "where"), [(["t.even"], None), (["t.odd"], "a = 1")])
def test_a_worker_that_differs_is_refused_while_another_is_connected(logged, patterns, where):
    queue_jobs(logged, range(4), odd_or_even)
    worker = logged.worker("t.odd")
    with pytest.raises(rbmq.LogError, match="same patterns and `where`, or a group of its own"):
        logged.worker(*patterns, where=where)
    assert finish(worker, 2) == [1, 3]


def test_jobs_that_only_the_old_patterns_match_wait_and_are_logged(logged, caplog):
    queue_jobs(logged, range(4), odd_or_even)
    logged.worker("t.*").close()
    with logged.worker("t.odd") as worker:
        assert finish(worker, 2) == [1, 3]
        await_group(logged, waiting=2)
    assert "wait for a worker that they match" in caplog.text
    logged.restart()
    assert finish(logged.worker("t.even"), 2) == [0, 2]


def test_a_job_that_was_only_sent_ahead_spends_no_attempt(logged):
    queue_jobs(logged, range(1000))
    with logged.worker() as worker:
        finish(worker, 500)
        held = number_of(worker.receive(WAIT))
    attempts = {number_of(job): job.attempt for job in take(logged.worker(), 500)}
    assert attempts == dict.fromkeys(range(500, 1000), 1) | {held: 2}


def test_jobs_that_are_given_back_keep_their_turn(logged):
    queue_jobs(logged, range(3000))
    worker, numbers = logged.worker(), []
    for count in (1000, 100, 10):
        numbers += finish(worker, count)
        time.sleep(0.15)  # It gives back what was sent ahead.
    assert numbers + finish(worker, 1890) == list(range(3000))


def test_a_busy_worker_keeps_no_job_from_an_idle_one(logged):
    queue_jobs(logged, range(1000))
    busy = logged.worker()
    finish(busy, 500)
    busy.receive(WAIT)
    assert sorted(finish(logged.worker(), 499)) == list(range(501, 1000))


def test_workers_share_the_jobs_and_do_each_once(logged):
    workers, done = [logged.worker() for _ in range(4)], []

    def work(worker):
        for job in worker:
            with job:
                done.append((number_of(job), worker))
                time.sleep(0.001)

    working = [background(work, worker) for worker in workers]
    queue_jobs(logged, range(400))
    await_group(logged, done=400)
    for worker, future in zip(workers, working, strict=True):
        worker.close()
        future.result(WAIT)
    assert sorted(number for number, _ in done) == list(range(400))
    assert len(collections.Counter(worker for _, worker in done)) == 4


def test_a_job_that_outlasts_peer_timeout_is_not_given_out_twice(
    listen, make_config, own, data_dir
):
    logs = {"data_dir": str(data_dir), "logs.t.topics": ["t"], "resume_within": BRIEF}
    config = make_config(peer_timeout=SILENCE, broker=logs)
    mq = Logged(listen, config, own, data_dir)
    queue_jobs(mq, [0])
    worker = mq.worker()
    with worker.receive(WAIT), pytest.raises(TimeoutError):
        mq.worker().receive(3 * SILENCE)
    worker.flush(WAIT)
    await_group(mq, done=1, retries=0, waiting=0)


@pytest.mark.tcp_only
def test_a_worker_keeps_its_jobs_through_a_cut(make_logged, own):
    mq = make_logged(resume_within=10 * WAIT)
    remote = Remote(mq, own)
    queue_jobs(mq, range(3))
    worker = own(rbmq.Worker(remote.address, ">", log="t", group="g", config=mq.config))
    first, second = take(worker, 2)
    remote.gateway.go_down()
    first.ack()
    flushing = blocked(worker.flush)
    remote.gateway.is_open = True
    flushing.result(WAIT)
    second.ack()
    assert finish(worker, 1) == [2]
    await_group(mq, done=3, retries=0)


@pytest.mark.tcp_only
def test_the_jobs_of_a_worker_that_stays_away_go_to_another(make_logged, own, caplog):
    mq = make_logged(resume_within=BRIEF)
    remote = Remote(mq, own)
    queue_jobs(mq, [0])
    worker = own(rbmq.Worker(remote.address, ">", log="t", group="g", config=mq.config))
    job = worker.receive(WAIT)
    remote.gateway.go_down()
    again = mq.worker().receive(WAIT)
    job.ack()
    remote.gateway.is_open = True
    await_reconnect(worker)
    worker.flush(WAIT)
    assert "too late" in caplog.text
    await_group(mq, in_hand=1, done=0)
    again.ack()
    await_group(mq, in_hand=0, done=1)


@pytest.mark.tcp_only
def test_a_flush_returns_only_after_the_warning_of_a_late_answer(logged, monkeypatch):
    is_warning, may_warn = threading.Event(), threading.Event()

    def hold(record):
        if "too late" in record.msg:
            is_warning.set()
            may_warn.wait(WAIT)
        return True

    monkeypatch.setattr(logging.getLogger("rbmq"), "filters", [hold])
    queue_jobs(logged, [0])
    worker = logged.worker(ack_timeout=0.05, max_attempts=1)
    job = worker.receive(WAIT)
    await_group(logged, dead=1)
    job.ack()
    assert is_warning.wait(WAIT)
    flush = blocked(worker.flush, WAIT)
    may_warn.set()
    flush.result(WAIT)


@pytest.mark.parametrize("what", ["group", "log"])
def test_a_worker_is_told_that_its_group_or_log_is_deleted(make_logged, what):
    mq = make_logged({})
    admin = mq.admin()
    admin.create_log("t", ["t"])
    receiving = blocked(mq.worker().receive)
    admin.delete_group("t", "g") if what == "group" else admin.delete_log("t")
    with pytest.raises(rbmq.LogError, match="has been deleted"):
        receiving.result(WAIT)


def test_a_deleted_group_starts_afresh(logged):
    queue_jobs(logged, range(2))
    with logged.worker() as worker:
        finish(worker, 1)
        worker.receive(WAIT).reject()
    logged.admin().delete_group("t", "g")
    logged.restart()
    assert logged.entry()["groups"] == []
    assert finish(logged.worker(), 2) == [0, 1]
    assert logged.dead_jobs() == []


def test_jobs_that_retention_takes_are_counted_and_logged(make_logged, caplog):
    mq = make_logged({"t": {"max_size": 1 << 20}})
    mq.worker().close()
    queue_jobs(mq, range(5000), size=1000)
    until(lambda: mq.entry()["bytes"] <= 1 << 20)
    first = mq.entry()["first_offset"]
    await_group(mq, lost=first, waiting=5000 - first)
    assert "jobs that the group 'g' of the log 't' had not done" in caplog.text
    worker = mq.worker()
    assert finish(worker, 5000 - first) == list(range(first, 5000))
    expect_no_job(worker)


def test_the_age_of_the_oldest_waiting_job_is_told(logged):
    logged.worker().close()
    before = time.time()
    queue_jobs(logged, [0])
    time.sleep(BRIEF)
    assert BRIEF <= until(lambda: logged.group()["oldest_age"]) <= time.time() - before
