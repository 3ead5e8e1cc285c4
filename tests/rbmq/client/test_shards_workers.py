"""One worker takes jobs from all the shards of a log."""

import os
import pickle
import time

import pytest

import rbmq
from tests.support.children import pause
from tests.support.jobs import await_group, expect_no_job, finish, number_of, take
from tests.support.shards import SHARDS, numbers_of, offsets_by_shard
from tests.support.waiting import WAIT, background, blocked, until


@pytest.mark.every_transport
def test_a_worker_does_the_jobs_of_every_shard_and_a_flush_stores_all_its_answers(sharded):
    sharded.fill(range(300))
    worker = sharded.worker()
    numbers = finish(worker, 100)
    while len(numbers) < 300:
        for job in worker.receive_many(timeout=WAIT):
            numbers.append(number_of(job))
            job.ack()
    worker.flush(WAIT)
    assert sorted(numbers) == list(range(300))
    assert [sharded.group()[key] for key in ("done", "waiting", "in_hand")] == [300, 0, 0]
    expect_no_job(worker)


def test_a_new_group_starts_where_a_dict_says(sharded):
    sharded.fill(range(100))
    ends = sharded.ends()
    with pytest.raises(ValueError, match="give start a dict of shard to offset"):
        sharded.worker(start=0)
    worker = sharded.worker(start={0: "latest", 1: ends[1] - 1, 2: ends[2]})
    jobs = take(worker, 1 + ends[3])
    assert offsets_by_shard(jobs) == {1: [ends[1] - 1], 3: list(range(ends[3]))}
    expect_no_job(worker)


def test_a_worker_at_a_slow_job_keeps_none_from_the_others(sharded):
    sharded.fill(range(64))
    slow = sharded.worker()
    kept = slow.receive(WAIT)
    with sharded.worker() as other:
        assert sorted([number_of(kept), *finish(other, 63)]) == list(range(64))
    sent = sharded.broker.stats()["messages_out"]
    sharded.fill(range(64, 96))
    expect_no_job(sharded.worker(group="other", start="latest"))
    assert sharded.broker.stats()["messages_out"] == sent
    assert sorted(finish(slow, 32)) == list(range(64, 96))


def test_a_slow_worker_serves_every_shard(sharded):
    sharded.fill(range(400))
    worker, shards = sharded.worker(), set()
    for _ in range(15 * SHARDS):
        with worker.receive(WAIT) as job:
            shards.add(job.shard)
            if len(shards) == SHARDS:
                return
            time.sleep(0.08)  # The work, which is long enough for all else to be given back.
    raise AssertionError(f"it has served only {shards}")


def test_dead_jobs_are_those_of_all_shards(sharded):
    sharded.fill(range(40))
    with sharded.worker() as worker:
        jobs = take(worker, 40)
        for job in jobs:
            job.reject("no")
    await_group(sharded, dead=40)
    dead = pickle.loads(pickle.dumps(sharded.dead_jobs()))
    assert offsets_by_shard(dead) == offsets_by_shard(jobs)
    assert numbers_of(dead) == list(range(40))
    assert sharded.dead_jobs(limit=25) == dead[:25]
    assert sharded.admin().redrive("t", "g") == 40
    assert sorted(finish(sharded.worker(), 40)) == list(range(40))


def test_a_close_wakes_a_wait_stores_the_answers_and_gives_back_the_rest(sharded):
    sharded.fill(range(32))
    worker = sharded.worker()
    jobs = take(worker, 32)
    for job in jobs[::2]:
        job.ack()
    waiting = blocked(worker.receive_many)
    worker.close()
    with pytest.raises(rbmq.Closed, match="the worker is closed"):
        waiting.result(WAIT)
    assert numbers_of(take(sharded.worker(), 16)) == numbers_of(jobs[1::2])


def test_a_close_without_a_broker_raises_for_an_answer_on_any_shard(sharded):
    sharded.fill(range(32))
    worker = sharded.worker()
    job = next(job for job in worker if job.shard == SHARDS - 1)
    sharded.broker.close()
    until(lambda: not any(each._has_link for each in worker._all))
    job.ack()
    with pytest.raises(TimeoutError):
        worker.flush(0)
    with pytest.raises(TimeoutError, match="answers that are not known to be stored"):
        worker.close(0)


def test_a_worker_keeps_its_jobs_across_a_restart(sharded):
    sharded.fill(range(64))
    worker = sharded.worker()
    jobs = take(worker, 32)
    sharded.restart()
    for job in jobs:
        job.ack()
    numbers = background(finish, worker, 32).result(WAIT)
    assert sorted(numbers + numbers_of(jobs)) == list(range(64))
    await_group(sharded, waiting=0, in_hand=0)


def work_until_poisoned(address):
    worker = rbmq.Worker(address, ">", log="t", group="g", max_attempts=1)
    jobs = take(worker, 20)
    pause()
    for job in jobs[1:]:  # While it has the first, it sends its answers in batches.
        job.ack()
    os._exit(worker.receive(WAIT).shard)


def test_a_job_that_kills_its_worker_takes_no_job_of_another_shard_with_it(sharded, spawn):
    topics = sharded.topic_of_each_shard()
    sharded.worker(start="latest", max_attempts=1).close()
    sharded.fill(range(20), [topics[0], topics[1]])
    child = spawn(work_until_poisoned, sharded.address, config=sharded.config)
    await_group(sharded, in_hand=20)
    sharded.fill([99], [topics[3]])
    until(lambda: sharded.group()["waiting"] == 1)
    child.resume()
    assert child.wait() == 3
    until(lambda: sharded.group()["workers"] == 0)
    assert sharded.group()["done"] == 19


def answer_both_shards_and_die(address):
    worker = rbmq.Worker(address, ">", log="t", group="g")
    jobs = take(worker, 19)
    kept = {job.shard: job for job in jobs}  # so that it sends its answers to each in batches
    for job in jobs:
        if job is not kept[job.shard]:
            job.ack()
    worker.receive(WAIT)
    os._exit(0)


def test_answers_to_a_shard_that_it_has_turned_from_are_sent_before_the_next_job(sharded, spawn):
    topics = sharded.topic_of_each_shard()
    sharded.worker(start="latest").close()
    sharded.fill(range(20), [topics[0], topics[1]])
    assert spawn(answer_both_shards_and_die, sharded.address, config=sharded.config).wait() == 0
    await_group(sharded, workers=0)
    assert sharded.group()["done"] == 17
