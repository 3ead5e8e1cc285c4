"""Exit, Ctrl-C, fork, leaks and sleep."""

import contextlib
import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest

import rbmq
from tests.support.brokers import (
    FLOOD,
    Embedded,
    Separate,
    expect_numbered,
    numbered,
    publish_numbered,
    publish_until_held,
)
from tests.support.children import pause, say
from tests.support.owner import Owner, abandon
from tests.support.resources import LEAK_WAIT, await_blocked, holdings, leaks, sleeps
from tests.support.waiting import BRIEF, WAIT, background, many, until

KEPT = []


def publish_and_return(address, kept):
    """Leaves most of a flood in the publisher's buffer, which is larger than the broker's."""
    pub = rbmq.Publisher(address, timeout=WAIT)
    publish_numbered(pub, range(FLOOD))
    say("published")
    if kept:
        KEPT.append(pub)


def expect_everything_late(child, sub):
    assert child.hear() == "published"
    time.sleep(3 * BRIEF)
    assert child.running, "it did not wait for the reader"
    expect_numbered(sub, range(FLOOD))
    child.ends_cleanly()


@pytest.mark.every_transport
@pytest.mark.parametrize("kept", [True, False], ids=["kept until exit", "dropped"])
def test_a_script_that_ends_without_flush_delivers_everything(mq, spawn, kept):
    sub = mq.subscriber("t")
    expect_everything_late(spawn(publish_and_return, mq.address, kept), sub)


def test_sys_exit_and_a_thread_that_outlives_main_deliver_everything(mq, spawn):
    def leave_early(address):
        def late():
            threading.main_thread().join()
            publish_and_return(address, kept=True)

        threading.Thread(target=late).start()
        sys.exit()

    sub = mq.subscriber("t")
    expect_everything_late(spawn(leave_early, mq.address), sub)


@pytest.mark.parametrize("kept", [True, False], ids=["kept until exit", "dropped"])
@pytest.mark.parametrize(
    "method",
    [
        pytest.param("spawn", marks=pytest.mark.slow_start),
        pytest.param("fork", marks=pytest.mark.forks),
        pytest.param("forkserver", marks=[pytest.mark.forks, pytest.mark.slow_start]),
    ],
)
def test_a_multiprocessing_child_that_ends_without_flush_delivers_everything(
    mq, spawn, method, kept
):
    def parent(address, method, kept):
        with rbmq.Publisher(address, timeout=WAIT):
            context = multiprocessing.get_context(method)
            worker = context.Process(target=publish_and_return, args=(address, kept))
            worker.start()
            worker.join()
        sys.exit(worker.exitcode)

    sub = mq.subscriber("t")
    expect_everything_late(spawn(parent, mq.address, method, kept), sub)


def test_a_publisher_dropped_without_close_delivers_everything_and_disconnects(mq, config):
    def publish_and_drop():
        publish_numbered(rbmq.Publisher(mq.address, config=config, timeout=WAIT), range(FLOOD))
        gc.collect()

    sub = mq.subscriber("t")
    background(publish_and_drop).result(WAIT)
    time.sleep(3 * BRIEF)
    assert len(mq.names("publishers")) == 1, "it did not wait for the reader"
    expect_numbered(sub, range(FLOOD))
    until(lambda: mq.names("publishers") == [])


def test_a_subscriber_dropped_without_close_holds_nobody(mq):
    rbmq.Subscriber(mq.address, "t", config=mq.config, timeout=WAIT)
    background(publish_numbered, mq.publisher(), range(FLOOD)).result(WAIT)
    until(lambda: mq.names("subscribers") == [])


def test_a_script_with_its_own_broker_delivers_everything_at_exit(spawn, listen, small_config, own):
    def host(listen):
        KEPT.append(rbmq.Broker(listen))
        say(KEPT[0].address)
        pause()
        publish_and_return(KEPT[0].address, kept=True)

    child = spawn(host, listen)
    sub = own(rbmq.Subscriber(child.hear(), "t", config=small_config, timeout=WAIT))
    child.resume()
    expect_everything_late(child, sub)


@pytest.mark.every_transport
def test_exit_with_live_objects_and_daemon_threads_is_clean(spawn, listen, small_config):
    def leave_a_mess(listen):
        def repeat(call, *args):
            with contextlib.suppress(rbmq.Error):
                while True:
                    call(*args)

        broker = rbmq.Broker(listen)
        idle, busy = (rbmq.Subscriber(broker.address, topic) for topic in "ut")
        pub = rbmq.Publisher(broker.address)
        for call in [(idle.receive,), (busy.receive_many,), (pub.publish, "t", bytes(100))]:
            threading.Thread(target=repeat, args=call, daemon=True).start()
        until(lambda: broker.stats()["messages_out"] > 1000)
        return broker, idle, busy, pub

    for child in [spawn(leave_a_mess, listen, config=small_config) for _ in range(4)]:
        assert child.wait() == 0, child.stderr
        assert "Traceback" not in child.stderr


def test_a_script_that_leaves_its_own_messages_unread_still_exits(spawn, listen, small_config):
    def leave_unread(listen):
        broker = rbmq.Broker(listen)
        sub, pub = rbmq.Subscriber(broker.address, "t"), rbmq.Publisher(broker.address)
        publish_until_held(pub)
        return broker, sub, pub

    assert spawn(leave_unread, listen, config=small_config).wait() == 0


def block_in(name, address):
    idle, stalled = rbmq.Subscriber(address, "u"), rbmq.Subscriber(address, "t")
    pub = rbmq.Publisher(address)
    publish_until_held(pub)
    call, *args = {
        "receive": (idle.receive,),
        "receive_many": (idle.receive_many,),
        "receive_arrow": (idle.receive_arrow,),
        "iteration": (list, idle),
        "publish": (publish_numbered, pub, itertools.count()),
        "publish_many": (pub.publish_many, "t", itertools.repeat(numbered(0))),
        "publish_arrow": (pub.publish_arrow,),
        "flush": (pub.flush,),
        "close": (pub.close,),
        "subscribe": (idle.subscribe, "v"),
        "Publisher": (rbmq.Publisher, address),
        "Subscriber": (rbmq.Subscriber, address, "v"),
    }[name]
    if name.endswith("arrow"):
        pa = importlib.import_module("pyarrow")
        if name == "publish_arrow":
            args = [pa.table({"topic": ["t"] * FLOOD, "value": [numbered(0)] * FLOOD})]
    say("ready")
    pause()
    try:
        say("calling")
        call(*args)
    except KeyboardInterrupt:
        say("interrupted")
    abandon(pub)
    stalled.close()


WAITS_FOR_DATA = ["receive", "receive_many", "receive_arrow", "iteration"]
WAITS_FOR_ROOM = ["publish", "publish_many", "publish_arrow", "flush", "close"]
WAITS_FOR_BROKER = ["subscribe", "Publisher", "Subscriber"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow_start] * name.endswith("arrow"))
        for name in WAITS_FOR_DATA + WAITS_FOR_ROOM + WAITS_FOR_BROKER
    ],
)
def test_ctrl_c_ends_a_blocked_call(request, spawn, listen, small_config, own, name):
    frozen = name in WAITS_FOR_BROKER
    mq = Separate(listen, small_config, own, spawn) if frozen else request.getfixturevalue("mq")
    child = spawn(block_in, name, mq.address, config=small_config)
    child.hear()
    if frozen:
        mq.process.freeze()
    child.resume()
    child.hear()
    await_blocked(child.pid)
    child.signal(signal.SIGINT)
    assert child.hear() == "interrupted"


def test_ctrl_c_ends_an_endless_batch_that_never_waits(mq, spawn):
    def publish_for_ever(address):
        with contextlib.suppress(KeyboardInterrupt):
            rbmq.Publisher(address).publish_many("t", itertools.repeat(b""))
        say("interrupted")

    child = spawn(publish_for_ever, mq.address)
    until(lambda: mq.broker.stats()["messages_in"])
    child.signal(signal.SIGINT)
    assert child.hear() == "interrupted"


def test_ctrl_c_ends_the_wait_at_exit(mq, spawn):
    mq.subscriber("t")
    child = spawn(publish_and_return, mq.address, True)
    child.hear()
    await_blocked(child.pid)
    child.signal(signal.SIGINT)
    assert child.wait() in (0, 1, -signal.SIGINT)


@pytest.mark.every_transport
@pytest.mark.forks
def test_a_forked_child_finds_objects_closed_and_leaves_the_parent_alone(
    spawn, listen, small_config
):
    def fork(listen):
        with Owner() as own:
            mq = Embedded(listen, None, own)
            sub, pub = mq.subscriber("t"), mq.publisher()
            count = publish_until_held(pub)
            expect_numbered(sub, [0])
            if os.fork() == 0:
                for call, *args in [
                    (pub.publish, "t", b"x"),
                    (pub.publish_many, "t", [b"x"]),
                    (pub.flush,),
                    (sub.receive,),
                    (sub.receive_many,),
                    (sub.subscribe, "u"),
                    (mq.broker.stats,),
                ]:
                    with contextlib.suppress(rbmq.Closed):
                        say(f"{call.__name__} returned {call(*args)}")
                say(mq.still_serves() and Embedded(listen, None, own).still_serves())
                return
            say(os.wait()[1])
            expect_numbered(sub, range(1, count))
            publish_numbered(pub, [count])
            expect_numbered(sub, [count])
            say(mq.still_serves())

    child = spawn(fork, listen, config=small_config)
    assert [child.hear() for _ in range(3)] == [True, 0, True]
    child.ends_cleanly()


@pytest.mark.every_transport
@pytest.mark.forks
def test_forking_in_the_middle_of_a_stream_disturbs_nothing(spawn, listen, small_config):
    def fork_often(listen):
        with Owner() as own:
            mq = Embedded(listen, None, own)
            sub = mq.subscriber("t")
            background(publish_numbered, mq.publisher(), range(many(20) * 200))
            for start in range(0, many(20) * 200, 200):
                expect_numbered(sub, range(start, start + 200))
                if os.fork() == 0:
                    os._exit(0 if mq.still_serves() else 1)
                say(os.wait()[1])

    child = spawn(fork_often, listen, config=small_config)
    assert [child.hear() for _ in range(many(20))] == [0] * many(20)
    child.ends_cleanly()


@pytest.mark.every_transport
def test_brokers_and_clients_leak_no_descriptor_thread_or_mapping(spawn, listen):
    def repeat(listen):
        def use():
            with Owner() as own:
                mq = Embedded(listen, None, own)
                sub, pub = mq.subscriber("t"), mq.publisher()
                pub.create_topic("t")
                publish_numbered(pub, range(2), size=40_000)
                expect_numbered(sub, [0], 40_000)
                assert holdings()["ring mappings"] > 0
                with contextlib.suppress(OSError):
                    rbmq.Broker(mq.address)
            with contextlib.suppress(rbmq.ConnectionLost):
                mq.publisher(timeout=0.01)

        say(leaks(use))

    assert spawn(repeat, listen).hear(LEAK_WAIT) == {}


@pytest.mark.every_transport
def test_a_broker_keeps_nothing_of_clients_that_have_left(spawn, listen, small_config, own):
    mq = Separate(listen, small_config, own, spawn)

    def visit():
        sub, pub = mq.subscriber("t"), mq.publisher()
        with contextlib.suppress(TimeoutError):
            pub.publish_many("t", [bytes(20_000), bytes(100)] * 20, timeout=0)
        sub.receive(timeout=WAIT)
        abandon(pub)
        sub.close()

    assert leaks(visit, mq.process.pid) == {}


@pytest.mark.every_transport
@pytest.mark.sleeps_soundly
def test_an_idle_broker_and_idle_clients_sleep(spawn, listen, small_config, own):
    # They wait on other threads, since a main thread wakes now and then to look for signals.
    def wait_for_a_message(address):
        with rbmq.Subscriber(address, "u") as sub, rbmq.Publisher(address) as pub:
            for number in range(100):
                publish_numbered(pub, [number], "u")
                expect_numbered(sub, [number])
            say("idle")
            background(sub.receive).result()

    def wait_for_room(address):
        with rbmq.Subscriber(address, "t"), rbmq.Publisher(address) as pub:
            publish_until_held(pub)
            say("held")
            background(publish_numbered, pub, range(FLOOD)).result()

    mq = Separate(listen, small_config, own, spawn)
    clients = [
        spawn(script, mq.address, config=small_config)
        for script in (wait_for_a_message, wait_for_room)
    ]
    assert [client.hear() for client in clients] == ["idle", "held"]
    for child in [mq.process, *clients]:
        until(lambda pid=child.pid: sleeps(pid))
