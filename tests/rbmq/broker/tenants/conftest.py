import pytest

from examples.local_cluster import free_ports
from tests.support.tenants import As, Shared, tenants_in


@pytest.fixture
def host(listen):
    return listen.rpartition(":")[0]


@pytest.fixture
def start(listen, config, own, tmp_path):
    """`start(**settings)` is a `Shared` broker."""
    return lambda **settings: Shared(listen, config, own, tmp_path, **settings)


@pytest.fixture
def share(start, tmp_path):
    """`share(acme={limits})` is one with those tenants."""
    return lambda **limits: start(broker=tenants_in(tmp_path, **limits))


@pytest.fixture
def share_cluster(make_cluster, host, own, tmp_path):
    """The same in a cluster. It also returns, for each user, its clients at each broker."""

    def start(count=2, in_process=True, **limits):
        keys = tenants_in(tmp_path, **limits)
        cluster = make_cluster(0, in_process=in_process, broker=keys)
        ports = [f"{host}:{port}" for port in free_ports(host, count)]
        brokers = [cluster.add(broker={"nats": port}) for port in ports]
        return cluster, {
            user: [
                As(user, broker.address, cluster.config, own, port)
                for broker, port in zip(brokers, ports, strict=True)
            ]
            for user in keys["users"]
        }

    return start
