"""The core features, through unchanged nats-py."""

import asyncio

import nats.errors
import pytest

from tests.support.users import token, user_keys
from tests.support.waiting import WAIT

pytestmark = pytest.mark.asyncio


async def payloads(subscription, count):
    return [(await subscription.next_msg(WAIT)).data for _ in range(count)]


@pytest.mark.every_transport
async def test_messages_with_headers_requests_and_no_responders(nc):
    async def serve(request):
        await nc.publish(request.reply, request.data.upper(), headers=request.headers)

    await nc.subscribe("shout.*", cb=serve)
    reply = await nc.request("shout.now", b"hi", WAIT, headers={"Key": "value"})
    assert (reply.data, reply.headers) == (b"HI", {"Key": "value"})
    assert (await nc.request("shout.now", b"old", WAIT, old_style=True)).data == b"OLD"
    with pytest.raises(nats.errors.NoRespondersError):
        await nc.request("nobody", b"", WAIT)


async def test_its_flush_covers_what_it_has_queued(mq, nc):
    """Its PING overtakes that on the wire."""
    publisher = mq.publisher()
    for number in range(100):
        subscription = await nc.subscribe(f"t.{number}")
        await nc.flush(WAIT)
        publisher.publish(f"t.{number}", b"after the flush")
        assert await payloads(subscription, 1) == [b"after the flush"]


async def test_groups_counts_and_draining(nc):
    got = []

    async def note(message):
        got.append(message.data)

    members = [await nc.subscribe("t", queue="g", cb=note) for _ in range(2)]
    brief = await nc.subscribe("t", max_msgs=2)
    await brief.unsubscribe(2)
    for number in range(100):
        await nc.publish("t", bytes([number]))
    await nc.flush(WAIT)
    assert [message.data async for message in brief.messages] == [b"\0", b"\1"]
    for member in members:
        await member.drain()
    assert sorted(got) == [bytes([number]) for number in range(100)]


async def test_no_echo_verbose_and_max_payload(start, dial):
    mq = start({"max_message_size": 1000})
    nc, other = await dial(mq, no_echo=True, verbose=True), await dial(mq)
    subscription = await nc.subscribe("t")
    await nc.publish("t", b"own")
    await nc.flush(WAIT)
    await other.publish("t", bytes(1000))
    assert await payloads(subscription, 1) == [bytes(1000)]
    with pytest.raises(nats.errors.MaxPayloadError):
        await nc.publish("t", bytes(1001))


async def test_tokens_and_permissions(start, dial, tmp_path):
    mq = start(user_keys(tmp_path, ann={"publish": ["a"], "subscribe": ["a"]}))
    errors = asyncio.Queue()
    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        await dial(mq, token="wrong")
    nc = await dial(mq, token=token("ann"), error_cb=errors.put)
    subscription = await nc.subscribe("a")
    await nc.publish("b", b"forbidden")
    await nc.publish("a", b"allowed")
    assert "permissions violation" in str(await errors.get())
    assert await payloads(subscription, 1) == [b"allowed"]


async def test_it_hears_of_a_stop_and_comes_back_after_the_restart(mq, dial):
    notice, back = asyncio.Event(), asyncio.Event()

    async def on_notice():
        notice.set()

    async def on_back():
        back.set()

    callbacks = {"lame_duck_mode_cb": on_notice, "reconnected_cb": on_back}
    patience = {"reconnect_time_wait": 0.02, "max_reconnect_attempts": -1}
    nc = await dial(mq, allow_reconnect=True, **patience, **callbacks)
    subscription = await nc.subscribe("t")
    await nc.flush(WAIT)
    await asyncio.to_thread(mq.restart)
    await asyncio.wait_for(back.wait(), WAIT)
    assert notice.is_set()
    await nc.publish("t", b"again")
    assert await payloads(subscription, 1) == [b"again"]
