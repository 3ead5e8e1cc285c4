"""A constructor keeps trying for its timeout, so a program may start before its broker."""

import asyncio
import signal

import pytest

import rbmq
import rbmq.aio
import rocketbufs
from rbmq._client.channel import Channel
from tests.support.brokers import Embedded
from tests.support.children import say
from tests.support.waiting import BRIEF, WAIT, background, blocked, until

each_kind = pytest.mark.parametrize("kind", [rbmq.Publisher, rbmq.Subscriber, rbmq.Admin])


@pytest.fixture
def vacant(mq):
    """An address at which no broker listens."""
    mq.broker.close()
    return mq.address


@pytest.mark.every_transport
@pytest.mark.parametrize("timeout", [WAIT, None])
def test_clients_that_start_before_their_broker_connect_once_it_is_there(mq, vacant, own, timeout):
    starting = [blocked(mq.subscriber, "t", timeout=timeout), background(mq.admin)]
    starting.append(background(mq.publisher, timeout=timeout))
    broker = own(rbmq.Broker(vacant, config=mq.config))
    sub, _, pub = clients = [each.result(WAIT) for each in starting]
    assert [(each.connected, each.reconnects) for each in clients] == [(True, 0)] * 3
    pub.publish("t", b"first")
    assert sub.receive(WAIT).data == b"first"
    broker.close()
    until(lambda: not any(each.connected for each in clients))


@pytest.mark.asyncio
async def test_an_asyncio_client_waits_for_its_broker_until_it_is_cancelled(aio, mq, vacant, own):
    clients = [rbmq.aio.Publisher(vacant, config=mq.config, timeout=None) for _ in range(2)]
    patient, cancelled = await aio.blocked(*(client.__aenter__() for client in clients))
    cancelled.cancel()
    own(rbmq.Broker(vacant, config=mq.config))
    await asyncio.wait_for(patient, WAIT)
    assert cancelled.cancelled()
    assert [client.connected for client in clients] == [True, False]
    await clients[0].close()


@each_kind
@pytest.mark.parametrize("timeout", [0, BRIEF])
def test_when_the_time_is_up_the_error_has_the_last_cause(mq, vacant, kind, timeout):
    with pytest.raises(rbmq.ConnectionLost, match=f"{vacant}.*Connection refused"):
        kind(vacant, config=mq.config, timeout=timeout)


def test_a_publisher_that_gives_up_sooner_does_so_here_too(mq, vacant):
    with pytest.raises(rbmq.ConnectionLost, match="Connection refused"):
        background(mq.publisher, timeout=None, give_up_after=BRIEF).result(WAIT)


def test_a_peer_that_never_answers_is_a_lost_connection_and_a_timeout(listen, config, own):
    listener = own(rocketbufs.Listener(listen, config=config))
    with pytest.raises(rbmq.ConnectionLost, match="is it an RBMQ broker") as raised:
        rbmq.Publisher(listener.address, config=config, timeout=4 * BRIEF)
    assert isinstance(raised.value, TimeoutError)


@each_kind
def test_a_goodbye_before_the_hello_is_a_lost_connection(listen, config, own, monkeypatch, kind):
    listener = own(rocketbufs.Listener(listen, config=config))

    def after_goodbye(link, *rest):
        listener.accept(WAIT).close()
        until(lambda: link.is_over)
        return Channel(link, *rest)

    monkeypatch.setattr("rbmq._client.session.Channel", after_goodbye)
    with pytest.raises(rbmq.ConnectionLost, match="closed the connection"):
        kind(listener.address, config=config, timeout=BRIEF)


def test_a_single_try_leaves_an_admin_time_for_its_calls(mq):
    with rbmq.Admin(mq.address, config=mq.config, timeout=0) as admin:
        assert admin.stats()["connections"] == 1


def test_a_client_waits_for_a_place_on_a_full_broker(listen, make_config, own):
    mq = Embedded(listen, make_config(broker={"max_connections": 1}), own)
    first = mq.publisher()
    second = blocked(mq.subscriber, "t")
    first.close()
    assert second.result(WAIT).connected


@pytest.mark.parametrize(
    ("served", "dialled", "cause"),
    [
        ("elsewhere.example", True, "is not for the name"),
        ("127.0.0.1", "no ca", "is not trusted"),
        ("127.0.0.1", False, "it uses TLS"),
        (None, True, "it does not use TLS"),
    ],
)
def test_a_refused_certificate_raises_at_once(own, authority, served, dialled, cause):
    broker = own(
        rbmq.Broker("127.0.0.1:0", config=rbmq.Config(tls=served and authority.issue(served)))
    )
    config = rbmq.Config(tls={True: {"ca": authority.ca}, "no ca": {}, False: None}[dialled])
    with pytest.raises(rbmq.ConnectionLost, match=cause):
        background(rbmq.Publisher, broker.address, config=config, timeout=None).result(WAIT)


def test_a_refused_token_raises_at_once(own, tmp_path):
    (tmp_path / "token").write_text("right")
    config = rbmq.Config(broker={"users": {"u": {"token_file": tmp_path / "token"}}})
    address = own(rbmq.Broker("127.0.0.1:0", config=config)).address
    with pytest.raises(rbmq.NotAuthorized):
        background(rbmq.Admin, address, config=config, token="wrong", timeout=None).result(WAIT)


def wait_for_ever(address):
    try:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, BRIEF)
        rbmq.Subscriber(address, timeout=None)
    except KeyboardInterrupt:
        say("interrupted")


def test_ctrl_c_ends_the_wait(spawn, vacant):
    child = spawn(wait_for_ever, vacant)
    assert child.hear() == "interrupted"
    assert child.wait() == 0
