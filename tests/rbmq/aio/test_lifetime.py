"""The asyncio clients connect, reconnect, idle and close."""

import asyncio
import contextlib

import pyarrow as pa
import pytest
import uvloop

import rbmq
import rbmq.aio
import rocketbufs
from tests.support.brokers import FLOOD, Embedded, expect_numbered, numbered
from tests.support.children import say
from tests.support.proxy import Gateway
from tests.support.resources import LEAK_WAIT, leaks, sleeps
from tests.support.tasks import collect, echo, expect, expect_no_more, fill, results, soon
from tests.support.waiting import BRIEF, WAIT, blocked, until

AMOUNT = r"[1-9]\d* messages"
each_kind = pytest.mark.parametrize("kind", [rbmq.aio.Publisher, rbmq.aio.Subscriber])
each_loop = pytest.mark.parametrize("loop", ["asyncio", "uvloop"])


def every_call(client):
    if isinstance(client, rbmq.aio.Subscriber):
        receives = [client.receive(), client.receive_many(), client.receive_arrow()]
        return [*receives, client.subscribe("u"), client.unsubscribe("u")]
    large = bytes(50_000)
    return [
        client.publish("t", large),
        client.publish_many("t", [large]),
        client.publish_arrow(pa.table({"value": [large]}), topic="t"),
        client.request("t", large, timeout=None),
        client.flush(),
        client.create_topic("t"),
    ]


async def all_raise_closed(calls):
    errors = await results(*calls)
    assert [type(error) for error in errors] == [rbmq.Closed] * len(calls)
    return errors


@pytest.mark.asyncio
@each_kind
async def test_a_call_before_async_with_says_so_and_does_no_harm(mq, kind):
    client = kind(mq.address, config=mq.config)
    errors = await all_raise_closed(every_call(client))
    assert [str(error) for error in errors if "async with" not in str(error)] == []
    assert mq.names("publishers") == mq.names("subscribers") == []
    async with client as entered:
        assert entered is client
        assert len(mq.names("publishers") + mq.names("subscribers")) == 1


@pytest.mark.asyncio
@each_kind
async def test_a_closed_client_refuses_every_call_but_close(mq, kind):
    async with kind(mq.address, config=mq.config) as client:
        assert await results(client.close(), client.close()) == [None, None]
    await all_raise_closed(every_call(client))
    with pytest.raises(rbmq.Error, match="new one"):
        await client.__aenter__()


@pytest.mark.asyncio
@each_kind
async def test_no_broker_at_the_address_is_an_error_after_the_timeout(mq, kind):
    mq.broker.close()
    with pytest.raises(rbmq.ConnectionLost, match=mq.address):
        await soon(kind(mq.address, config=mq.config, timeout=BRIEF).__aenter__())


@pytest.mark.asyncio
@each_kind
async def test_connecting_ends_on_a_timeout_a_cancellation_or_close(aio, listen, config, own, kind):
    address = own(rocketbufs.Listener(listen, config=config)).address
    clients = [kind(address, config=config, timeout=each) for each in (BRIEF, None, None)]
    timed = aio.start(clients[0].__aenter__())
    cancelled, closed = await aio.blocked(*(client.__aenter__() for client in clients[1:]))
    cancelled.cancel()
    await soon(clients[2].close())
    errors = await results(timed, cancelled, closed)
    assert isinstance(errors[0], TimeoutError)
    assert [type(error) for error in errors[1:]] == [asyncio.CancelledError, rbmq.Closed]


@pytest.mark.asyncio
async def test_close_ends_an_iteration_and_every_receive_in_other_tasks(aio):
    sub = await aio.subscriber("t")
    iterating, *waiting = await aio.blocked(
        collect(sub), sub.receive(), sub.receive_many(), sub.receive_arrow()
    )
    await soon(sub.close())
    assert await soon(iterating) == await soon(collect(sub)) == []
    await all_raise_closed(waiting)


@pytest.mark.asyncio
async def test_a_close_that_times_out_says_what_was_not_sent_and_wakes_every_call(aio):
    await aio.subscriber("t")
    pub = await aio.publisher()
    asking = await aio.blocked(pub.request("t", b"", timeout=None))
    await fill(pub)
    waiting = await aio.blocked(*every_call(pub))
    with pytest.raises(TimeoutError, match=AMOUNT):
        await soon(pub.close(BRIEF))
    await all_raise_closed(asking + waiting)


@pytest.mark.asyncio
async def test_leaving_async_with_waits_for_a_slow_reader_on_the_same_loop(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    count = await fill(pub)
    (closing,) = await aio.blocked(pub.__aexit__(None, None, None))
    await expect(sub, range(count))
    await soon(closing)


@pytest.mark.asyncio
async def test_a_cancelled_close_closes_and_logs_what_was_not_sent(aio, caplog):
    await aio.subscriber("t")
    pub = await aio.publisher()
    await fill(pub)
    (closing,) = await aio.blocked(pub.close())
    closing.cancel()
    assert isinstance((await results(closing))[0], asyncio.CancelledError)
    assert "not sent" in caplog.text
    await all_raise_closed(every_call(pub))


@pytest.mark.asyncio
async def test_a_task_cancelled_inside_async_with_still_delivers(mq, aio):
    async def publish_and_stop():
        async with rbmq.aio.Publisher(mq.address, config=mq.config) as pub:
            await pub.publish_many("t", map(numbered, range(100)))
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    sub = await aio.subscriber("t")
    task = aio.start(publish_and_stop())
    await expect(sub, range(100))
    assert isinstance((await results(task))[0], asyncio.CancelledError)


@pytest.mark.asyncio
async def test_closing_a_subscriber_first_sends_its_replies(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    asking = [aio.start(pub.request("t", b"", timeout=WAIT)) for _ in range(20)]
    for number, message in enumerate([await sub.receive(WAIT) for _ in asking]):
        message.reply(numbered(number, 100_000))
    await soon(sub.close())
    assert [(await each).data for each in asking] == [numbered(n, 100_000) for n in range(20)]


@pytest.mark.every_transport
@pytest.mark.asyncio
async def test_waiting_calls_and_subscriptions_outlast_a_restart_of_the_broker(mq, aio, own):
    sub, service, pub = await aio.subscriber("t"), await aio.subscriber(), await aio.publisher()
    (receiving,) = await aio.blocked(anext(sub))
    aio.start(echo(service))
    await asyncio.to_thread(mq.broker.close)
    waiting = await aio.blocked(
        sub.subscribe("u"), service.subscribe("echo"), pub.create_topic("u")
    )
    own(rbmq.Broker(mq.address, config=mq.config))
    assert await results(*waiting) == [None] * 3
    await pub.publish("t", b"again", timeout=WAIT)
    assert (await soon(receiving)).data == b"again"
    assert (await soon(pub.request("echo", b"back", timeout=None))).data == b"back"
    assert [client.reconnects for client in (sub, service, pub)] == [1, 1, 1]


@pytest.mark.asyncio
@pytest.mark.parametrize("group", [None, "pool"])
async def test_a_subscriber_that_is_behind_misses_nothing_in_a_restart(mq, aio, own, group):
    sub, pub = await aio.subscriber("t", group=group), await aio.publisher()
    await pub.publish_many("t", map(numbered, range(100)), timeout=WAIT)
    await asyncio.to_thread(mq.broker.close)
    own(rbmq.Broker(mq.address, config=mq.config))
    received = [(await sub.receive(WAIT)).data for _ in range(100)]
    assert sorted(received) == list(map(numbered, range(100)))


@pytest.mark.asyncio
@pytest.mark.tcp_only
async def test_a_subscriber_that_was_away_too_long_awaits_its_callback_at_the_gap(
    listen, make_config, own
):
    mq, events = Embedded(listen, make_config(broker={"resume_within": 0}), own), []
    gateway = own(Gateway(mq.address))

    async def on_gap(gap):
        events.append(gap)

    async with rbmq.aio.Subscriber(gateway.address, "t", on_gap=on_gap, config=mq.config) as sub:
        receiving = asyncio.create_task(sub.receive(WAIT))
        gateway.cut()
        await asyncio.to_thread(until, lambda: sub.reconnects)
        mq.publisher().publish("t", b"after")
        events.append((await receiving).data)
    assert events == [rbmq.Gap("away"), b"after"]


@pytest.mark.asyncio
@pytest.mark.tcp_only
async def test_a_publisher_that_is_cut_off_mid_batch_loses_and_repeats_nothing(mq, aio, own):
    gateway = own(Gateway(mq.address))
    sub, pub = await aio.subscriber("t"), await aio.publisher(gateway.address)
    publishing = aio.start(pub.publish_many("t", [numbered(number) for number in range(FLOOD)]))
    for start in range(0, FLOOD, 500):
        await expect(sub, range(start, start + 1))
        gateway.cut()
        await expect(sub, range(start + 1, start + 500))
    await soon(publishing)
    await expect_no_more(pub, sub)
    assert pub.reconnects == 3


def run_on(loop, main):
    return uvloop.run(main) if loop == "uvloop" else asyncio.run(main)


@pytest.mark.every_transport
@pytest.mark.sleeps_soundly
@each_loop
def test_idle_and_held_clients_sleep(mq, spawn, loop):
    def wait_around(address, loop):
        async def main():
            async with (
                rbmq.aio.Subscriber(address, "idle") as idle,
                rbmq.aio.Subscriber(address, "t"),
                rbmq.aio.Publisher(address) as pub,
            ):
                await pub.publish("idle", b"")
                await idle.receive()
                asking = asyncio.create_task(pub.request("t", b"", timeout=None))
                await fill(pub)
                say("waiting")
                await asyncio.gather(asking, collect(idle), pub.publish("t", bytes(50_000)))

        run_on(loop, main())

    child = spawn(wait_around, mq.address, loop, config=mq.config)
    assert child.hear() == "waiting"
    until(lambda: sleeps(child.pid))
    assert child.running


@each_loop
def test_clients_leak_no_descriptor_thread_or_mapping(mq, spawn, loop):
    def repeat(address, loop):
        kept = []

        async def use():
            sub, pub = rbmq.aio.Subscriber(address, "t"), rbmq.aio.Publisher(address)
            async with sub, pub:
                serving = asyncio.create_task(echo(sub))
                await pub.request("t", b"", timeout=WAIT)
            await serving
            unused, cancelled = rbmq.aio.Publisher(address), rbmq.aio.Subscriber(address)
            await unused.close()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0), cancelled:
                    pass
            # Closing frees the descriptors and threads, and does not leave that to the collector.
            kept.extend([sub, pub, unused, cancelled])

        def use_and_keep():
            run_on(loop, use())

        def use_and_drop():
            use_and_keep()
            kept.clear()

        say(leaks(use_and_drop, times=10))
        say(leaks(use_and_keep, times=10, kinds=["descriptors", "threads"]))

    child = spawn(repeat, mq.address, loop)
    assert child.hear(LEAK_WAIT) == {}
    assert child.hear(LEAK_WAIT) == {}
    child.ends_cleanly()


async def errors_of_every_call(client):
    return await results(*every_call(client))


@each_kind
@each_loop
def test_a_second_asyncio_run_is_told_whose_client_it_is(mq, kind, loop):
    run = {"asyncio": asyncio.run, "uvloop": uvloop.run}[loop]
    client = kind(mq.address, config=mq.config, name="shared")
    run(client.__aenter__())
    for error in run(errors_of_every_call(client)):
        assert isinstance(error, rbmq.Error)
        assert "'shared' belongs to the event loop that entered it, which has ended" in str(error)
    run(client.close())
    assert {type(error) for error in run(errors_of_every_call(client))} == {rbmq.Closed}


def test_a_close_in_a_second_asyncio_run_delivers_what_the_first_queued(mq):
    async def enter_and_fill():
        return await fill(await pub.__aenter__())

    sub, pub = mq.subscriber("t"), rbmq.aio.Publisher(mq.address, config=mq.config)
    count = asyncio.run(enter_and_fill())
    closing = blocked(asyncio.run, pub.close())
    expect_numbered(sub, range(count))
    closing.result(WAIT)


@pytest.mark.asyncio
async def test_the_loop_of_another_thread_is_refused_and_does_no_harm(aio):
    sub, pub = await aio.subscriber("t"), await aio.publisher()
    for call in (sub.receive(), pub.flush(), pub.close()):
        with pytest.raises(ValueError, match="which is not this one"):
            await asyncio.to_thread(asyncio.run, call)
    await pub.publish("t", b"still")
    assert (await soon(sub.receive())).data == b"still"
