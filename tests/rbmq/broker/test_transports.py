"""One broker on several transports, and clients on the wrong one."""

import itertools

import pytest

import rbmq
from tests.support.brokers import (
    FLOOD,
    SMALL_BUFFER,
    Embedded,
    expect_numbered,
    publish_numbered,
    publish_until_held,
)
from tests.support.waiting import WAIT, background, until

pytestmark = pytest.mark.every_transport


def over(*transports):
    """A parameter that runs in the part of the suite which has all of these transports."""
    mark = pytest.mark.rdma_only if "rdma" in transports else pytest.mark.shm_only
    return pytest.param(transports, id="-".join(transports), marks=mark)


PAIRS = [over(*pair) for pair in itertools.permutations(["tcp", "shm", "rdma"], 2)]


def config_of(transport, **settings):
    config = rbmq.Config(transport=transport, buffer_size=SMALL_BUFFER, **settings)
    return config.replace(broker={"anonymous": True})  # RDMA has no loopback.


@pytest.fixture
def mq(listen, own, transports):
    return Embedded(listen, config_of(transports[0], broker={"transports": transports}), own)


@pytest.mark.parametrize("transports", [over("tcp", "shm"), over("rdma", "tcp", "shm")])
def test_messages_cross_from_each_transport_to_each(mq, transports):
    subscribers = [mq.subscriber("t", name=name, config=config_of(name)) for name in transports]
    for name in transports:
        with mq.publisher(name=name, config=config_of(name)) as pub:
            readers = [background(expect_numbered, sub, range(300)) for sub in subscribers]
            publish_numbered(pub, range(300))
            for reader in readers:
                reader.result(WAIT)
    entries = mq.broker.stats()["subscribers"]
    assert {entry["name"]: entry["transport"] for entry in entries} == {t: t for t in transports}


@pytest.mark.parametrize("transports", PAIRS)
def test_back_pressure_crosses_transports(mq, transports):
    pub = mq.publisher(config=config_of(transports[0]))
    sub = mq.subscriber("t", name="slow", config=config_of(transports[1]))
    count = publish_until_held(pub)
    until(lambda: mq.broker.stats()["publishers"][0]["held_by"] == "slow")
    publishing = background(publish_numbered, pub, range(count, FLOOD))
    expect_numbered(sub, range(FLOOD))
    publishing.result(WAIT)


@pytest.mark.parametrize("transports", PAIRS)
def test_a_client_on_another_transport_is_told_both_and_does_not_fall_back(listen, own, transports):
    served, wanted = transports
    mq = Embedded(listen, config_of(served), own)
    for kind in (mq.publisher, mq.subscriber):
        with pytest.raises(rbmq.ConnectionLost, match=f"over {wanted}") as caught:
            kind(config=config_of(wanted), timeout=0)
        assert f'set transport = "{served}"' in str(caught.value)
        assert f'add "{wanted}" to transports under [broker]' in str(caught.value)
    assert mq.names("publishers") == mq.names("subscribers") == []
    assert mq.still_serves()


@pytest.mark.parametrize("transports", [over("tcp", "shm"), over("tcp", "rdma")])
def test_a_broker_that_cannot_have_one_transport_keeps_none(listen, own, transports):
    first, second = transports
    holder = own(rbmq.Broker(listen, config=config_of(second)))
    with pytest.raises(OSError, match="in use"):
        rbmq.Broker(holder.address, config=config_of(first, broker={"transports": transports}))
    assert Embedded(holder.address, config_of(first), own).still_serves()
