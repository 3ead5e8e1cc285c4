import asyncio

import nats
import pytest
import pytest_asyncio

from examples.local_cluster import free_ports
from tests.support.logs import SMALL_BUFFER
from tests.support.nats import NatsClients, WithNats, trusting
from tests.support.waiting import WAIT


def pytest_asyncio_loop_factories():
    return {"asyncio": asyncio.SelectorEventLoop}


@pytest.fixture
def start(listen, make_config, own, tmp_path):
    """`start(**settings)` is a broker whose NATS port stays the same through restarts."""

    def start(broker=None, **settings):
        host, data_dir = listen.rpartition(":")[0], tmp_path / "data"
        basics = {"nats": f"{host}:{free_ports(host)[0]}", "data_dir": str(data_dir)}
        chosen = {key: value for key, value in (basics | (broker or {})).items() if value}
        config = make_config(**{"buffer_size": SMALL_BUFFER} | settings, broker=chosen)
        return WithNats(listen, config, own, data_dir)

    return start


@pytest.fixture
def mq(start):
    return start()


@pytest_asyncio.fixture
async def dial():
    """`await dial(mq, **options)` is a connection of nats-py."""
    connections = []

    async def dial(mq, **options):
        options = {"tls": trusting(mq.config), "allow_reconnect": False} | options
        connections.append(await nats.connect(mq.nats_address, connect_timeout=WAIT, **options))
        return connections[-1]

    yield dial
    for connection in connections:
        await connection.close()


@pytest_asyncio.fixture
async def nc(mq, dial):
    return await dial(mq)


class Port(NatsClients):
    def __init__(self, broker, own):
        self.broker, self.config, self._own = broker, broker.config, own
        self.nats_address = broker.settings["broker"]["nats"]


@pytest.fixture
def make_ports(make_cluster, own, listen):
    def make(count, **options):
        cluster, host = make_cluster(0, **options), listen.rpartition(":")[0]
        for port in free_ports(host, count):
            cluster.brokers.append(
                cluster.make(broker={"nats": f"{host}:{port}"}).start(wait=False)
            )
        return cluster, [Port(broker.await_ready(), own) for broker in cluster.brokers]

    return make
