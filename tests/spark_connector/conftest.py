import pytest

import rbmq
from tests.support.brokers import receive_until


@pytest.fixture
def broker():
    with rbmq.Broker("127.0.0.1:0") as broker:
        yield broker


@pytest.fixture
def arrived(broker):
    """`arrived()` is every message that the broker has routed since the last call."""
    with (
        rbmq.Subscriber(broker.address, ">") as subscriber,
        rbmq.Publisher(broker.address, name="marker") as publisher,
    ):

        def take():
            publisher.publish("marker", b"")
            return receive_until(subscriber, "marker")

        yield take
