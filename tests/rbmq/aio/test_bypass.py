"""An event loop listens to the socket alone, so no frame may go past that while it waits."""

import asyncio
import ctypes
import time

import pytest

import rbmq
from tests.support.brokers import Separate
from tests.support.children import pause, say
from tests.support.resources import await_blocked, shared_memory
from tests.support.waiting import WAIT, many

pytestmark = [pytest.mark.shm_only, pytest.mark.asyncio]


def burst_on_request(address):
    with rbmq.Publisher(address) as pub:
        while True:
            pause()
            for _ in range(300):
                pub.publish("t", b"more")
                pub.flush()
            pub.publish("t", b"")
            say("sent")


def bypasses():
    return {each.inode: each.start for each in shared_memory() if each.size == 16 << 10}


async def test_a_task_that_waits_leaves_the_bypass_unwatched(listen, config, own, spawn):
    mq, before = Separate(listen, config, own, spawn), bypasses()
    child, deadline = spawn(burst_on_request, mq.address, config=config), time.monotonic() + WAIT
    async with rbmq.aio.Subscriber(mq.address, "t", config=config, timeout=WAIT) as sub:
        while not (inodes := bypasses().keys() - before):
            assert time.monotonic() < deadline, "no bypass was made"
            child.resume()
            while (await sub.receive(timeout=WAIT)).data:
                pass
            child.hear()
        # It makes its own first, since the broker has had little to read from it.
        watched = ctypes.c_uint64.from_address(bypasses()[min(inodes)])
        await_blocked(mq.process.pid)
        for _ in range(many(20)):
            waiting = asyncio.create_task(sub.receive(timeout=WAIT))
            for _ in range(3):
                await asyncio.sleep(0)
            assert not watched.value
            waiting.cancel()
