"""The threads on which the control plane waits for the disk."""

import asyncio
import atexit
import os
import threading

import pytest

import rbmq
from rbmq.broker._logs.disk import DataDir
from tests.support.children import say
from tests.support.waiting import WAIT, blocked

pytestmark = pytest.mark.tcp_only


@pytest.fixture
def directory(data_dir, own):
    return own(DataDir(str(data_dir)))


@pytest.fixture
def released(directory):
    """An event for calls to hang on, which is set before the directory closes."""
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("when", ["after the main thread", "at exit"])
def test_a_broker_uses_its_disk_while_the_program_ends(spawn, listen, log_config, when):
    def leave_early(listen, when):
        def use():
            with rbmq.Admin(broker.address, timeout=WAIT) as admin:
                admin.create_log("late", ["late"])
                admin.delete_log("t")
                say([log["name"] for log in admin.logs()])

        def late():
            threading.main_thread().join()
            use()

        broker = rbmq.Broker(listen)
        if when == "at exit":
            atexit.register(use)
        else:
            threading.Thread(target=late).start()

    child = spawn(leave_early, listen, when, config=log_config())
    assert child.hear() == ["late"]
    child.ends_cleanly()


def test_calls_that_hang_hold_up_no_other(directory, released):
    async def call():
        hung = [asyncio.create_task(directory.wait_for(released.wait)) for _ in range(100)]
        last = asyncio.create_task(directory.wait_for(lambda: "done"))
        assert await asyncio.wait_for(last, WAIT) == "done"
        assert not any(task.done() for task in hung)

    asyncio.run(call())


def test_finish_waits_for_a_call_that_was_given_up_and_for_the_work_that_it_starts(
    directory, released
):
    folder = directory.logs / "old"
    (folder / "inner").mkdir(parents=True)

    def work():
        released.wait()
        directory.discard(folder)

    async def give_up():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await directory.wait_for(work)

    asyncio.run(give_up())
    finishing = blocked(directory.finish)
    released.set()
    finishing.result(WAIT)
    assert os.listdir(directory.logs) == []


def test_a_thread_that_cannot_start_is_a_log_error_and_no_lasting_one(directory, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(rbmq.LogError, match="can't start new thread; check `ulimit -u`"):
            asyncio.run(directory.wait_for(lambda: "done"))
    assert asyncio.run(directory.wait_for(lambda: "done")) == "done"
