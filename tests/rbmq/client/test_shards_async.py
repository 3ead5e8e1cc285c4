"""A sharded log under asyncio and gevent."""

import asyncio

import gevent
import pytest

import rbmq
import rbmq.aio
from tests.support.children import say
from tests.support.shards import SHARDS, numbers_of, offsets_by_shard
from tests.support.tasks import collect, results, soon
from tests.support.waiting import BRIEF, WAIT
from tests.test_gevent import patch, times_out, waiting


def reader_of(mq, **options):
    options = {"log": "t", "start": "earliest", "config": mq.config, "timeout": WAIT} | options
    return rbmq.aio.Subscriber(mq.address, ">", **options)


@pytest.mark.asyncio
async def test_tasks_wait_for_any_shard_and_commit_it(sharded):
    async with reader_of(sharded, consumer="c") as reader:
        with pytest.raises(TimeoutError):
            await reader.receive(BRIEF)
        waits = [asyncio.create_task(reader.receive()) for _ in range(32)]
        await asyncio.to_thread(sharded.fill, range(32))
        messages = await results(*waits)
        assert numbers_of(messages) == list(range(32))
        await reader.commit({k: max(each) for k, each in offsets_by_shard(messages).items()})
        await reader.subscribe("t.*")
        rest = asyncio.create_task(collect(reader))
        await asyncio.sleep(0)
    assert await soon(rest) == []
    sharded.fill(range(32, 500))
    async with reader_of(sharded, consumer="c", end="latest") as reader:
        assert numbers_of(await soon(collect(reader))) == list(range(32, 500))
    async with reader_of(sharded, end="latest") as reader:
        table = await reader.read_all(timeout=WAIT)
    assert (table.num_rows, set(table["shard"].to_pylist())) == (500, set(range(SHARDS)))


@pytest.mark.asyncio
async def test_a_gap_on_any_shard_is_awaited(make_sharded):
    mq, gaps = make_sharded(max_size="16KiB"), []
    for first in range(0, 640, 32):
        mq.fill(range(first, first + 32), size=1000)

    async def on_gap(gap):
        await asyncio.sleep(0)
        gaps.append(gap)

    start = dict.fromkeys(range(SHARDS), 0)
    async with reader_of(mq, start=start, end="latest", on_gap=on_gap) as reader:
        messages = await soon(collect(reader))
    assert len(messages) + sum(gap.count for gap in gaps) == 640
    assert any(gap.shard for gap in gaps)


@pytest.mark.asyncio
async def test_a_shard_that_cannot_be_read_fails_the_connect_or_the_wait(sharded):
    with pytest.raises(rbmq.LogError, match="offset"):
        await reader_of(sharded, start={3: 99}).__aenter__()
    async with reader_of(sharded) as reader:
        wait = asyncio.create_task(reader.receive())
        await asyncio.to_thread(sharded.admin().delete_log, "t")
        with pytest.raises(rbmq.LogError):
            await soon(wait)


@pytest.mark.asyncio
async def test_a_worker_does_slow_and_quick_jobs_from_every_shard(sharded):
    sharded.fill(range(100))
    options = {"log": "t", "group": "g", "config": sharded.config}
    async with rbmq.aio.Worker(sharded.address, ">", **options) as worker:
        jobs = []
        while len(jobs) < 100:
            with await soon(worker.receive()) as job:
                jobs.append(job)
                await asyncio.sleep(0.08 if len(jobs) in (1, 98, 99) else 0)
        await worker.flush(WAIT)
        assert sharded.group()["done"] == 100
    assert numbers_of(jobs) == list(range(100))


def read_with_greenlets(address):
    patch()
    reader = rbmq.Subscriber(address, ">", log="t")
    worker = rbmq.Worker(address, ">", log="t", group="g")
    assert times_out(reader.receive)
    assert times_out(worker.receive)
    waits = [[gevent.spawn(each.receive) for _ in range(32)] for each in (reader, worker)]
    gevent.sleep(0.01)
    with rbmq.Publisher(address) as pub:
        pub.publish_batch((f"t.{number}", b"%d" % number) for number in range(32))
    say([numbers_of(each.get() for each in greenlets) for greenlets in waits])
    loop = waiting(list, reader)
    reader.close()
    worker.close()
    say(loop.get())


def test_greenlets_wait_for_any_shard(sharded, spawn):
    child = spawn(read_with_greenlets, sharded.address, config=sharded.config)
    assert child.hear() == [list(range(32))] * 2
    assert child.hear() == []
    assert child.wait() == 0
