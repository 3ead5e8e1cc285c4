import itertools

import pytest

import rbmq
from tests.support.brokers import (
    FLOOD,
    SMALL_BUFFER,
    Clients,
    Embedded,
    Separate,
    await_holder,
    expect_numbered,
    numbered,
    publish_numbered,
    publish_until_held,
    receive_until,
    serve,
)
from tests.support.children import hold_the_gil, pause, say
from tests.support.proxy import Proxy
from tests.support.waiting import BRIEF, SILENCE, WAIT, background, blocked, until

pytestmark = pytest.mark.every_transport


@pytest.fixture
def impatient(make_config):
    hasty = {"resume_within": SILENCE / 2}
    return make_config(buffer_size=SMALL_BUFFER, peer_timeout=SILENCE, broker=hasty)


@pytest.mark.parametrize("fate", ["kill", "freeze"])
@pytest.mark.parametrize("size", [1000, 40_000])
def test_a_lost_subscriber_frees_the_publisher(listen, impatient, own, spawn, fate, size):
    def stall(address):
        with rbmq.Subscriber(address, "t", name="doomed", timeout=WAIT):
            say("subscribed")
            pause()

    mq = Embedded(listen, impatient, own)
    child = spawn(stall, mq.address, config=impatient)
    child.hear()
    sub, numbers = mq.subscriber("t", name="survivor"), range(FLOOD * 1000 // size)
    background(publish_numbered, mq.publisher(), numbers, size=size)
    reading = blocked(expect_numbered, sub, numbers, size)
    getattr(child, fate)()
    reading.result(WAIT)
    until(lambda: mq.names("subscribers") == ["survivor"])


@pytest.mark.parametrize("size", [1000, 1_000_000])
def test_a_publisher_killed_mid_stream_leaves_whole_messages(listen, config, own, spawn, size):
    def stream(address, size):
        publish_numbered(rbmq.Publisher(address, timeout=WAIT), itertools.count(), size=size)

    mq = Embedded(listen, config, own)
    sub = mq.subscriber("t", "end")
    child = spawn(stream, mq.address, size)
    expect_numbered(sub, range(5), size)
    child.kill()
    reading = background(receive_until, sub, "end")
    until(lambda: mq.names("publishers") == [])
    mq.publisher().publish("end", b"")
    for number, message in enumerate(reading.result(WAIT), 5):
        assert message.data == numbered(number, size)


@pytest.mark.tcp_only
@pytest.mark.parametrize("passed", [3, 20, 500, 30_000])
def test_half_a_message_reaches_nobody(mq, own, passed):
    sub, proxy = mq.subscriber("t", "end"), own(Proxy(mq.address))
    pub = Clients(proxy.address, mq.config, own).publisher()
    publish_numbered(pub, [0])
    pub.flush(timeout=WAIT)
    proxy.cut_after(passed)
    pub.publish("t", bytes(40_000))
    until(lambda: mq.names("publishers") == [])
    with pytest.raises(TimeoutError):
        pub.flush(timeout=BRIEF)
    mq.publisher().publish("end", b"")
    assert [message.data for message in receive_until(sub, "end")] == [numbered(0)]


@pytest.mark.tcp_only
def test_records_may_arrive_cut_anywhere(mq, own):
    sub = Clients(own(Proxy(mq.address, piece=3)).address, mq.config, own).subscriber("t")
    pub = Clients(own(Proxy(mq.address, piece=5)).address, mq.config, own).publisher()
    publish_numbered(pub, range(100), size=40)
    expect_numbered(sub, range(100), 40)


@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_every_blocked_call_outlasts_a_lost_broker(listen, impatient, own, spawn, caplog, fate):
    mq = Separate(listen, impatient, own, spawn)
    stalled, idle, pub = mq.subscriber("t"), mq.subscriber("u"), mq.publisher()
    publish_until_held(pub)
    with mq.admin() as admin:
        await_holder(admin)
    # The answer follows the messages that the broker has sent it.
    stalled.unsubscribe("other")
    receiving, iterating = background(idle.receive), background(next, idle)
    sending = [background(pub.flush), blocked(publish_numbered, pub, range(FLOOD), "unheard")]
    getattr(mq.process, fate)()
    until(lambda: caplog.text.count("trying to reconnect") >= 3)
    subscribing = blocked(idle.subscribe, "v")
    assert not any(call.done() for call in [receiving, iterating, *sending])
    expect_numbered(stalled, range(30))
    stalled.close()
    mq.process.kill()
    assert spawn(serve, mq.address, config=impatient).hear() == mq.address
    for call in [subscribing, *sending]:
        call.result(WAIT)
    pub.publish("u", b"")
    pub.publish("v", b"")
    assert {call.result(WAIT).topic for call in (receiving, iterating)} == {"u", "v"}


def test_without_a_broker_a_publish_waits_and_close_counts_the_loss(
    listen, config, small_config, own, spawn
):
    mq = Separate(listen, config, own, spawn)
    pub = mq.publisher()
    mq.subscriber("t", config=small_config)
    publish_numbered(pub, range(1000))
    mq.process.kill()
    # Far less than fills the buffer.
    with pytest.raises(TimeoutError, match="reconnect"):
        until(lambda: pub.publish("t", b"x", timeout=BRIEF))
    with pytest.raises(TimeoutError, match=r"[1-9][\d,]* (bytes|messages)"):
        pub.close(timeout=BRIEF)


def test_an_embedded_broker_keeps_routing_while_its_host_holds_the_gil(
    listen, impatient, own, spawn
):
    def host(listen):
        with rbmq.Broker(listen) as broker:
            say(broker.address)
            pause()
            hold_the_gil()

    child = spawn(host, listen, config=impatient)
    mq = Clients(child.hear(), impatient, own)
    sub, pub = mq.subscriber("t"), mq.publisher()
    child.resume()
    child.hear()
    publishing = background(publish_numbered, pub, range(FLOOD))
    with pytest.raises(TimeoutError):
        publishing.result(2 * SILENCE)
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)
    pub.flush(timeout=WAIT)
