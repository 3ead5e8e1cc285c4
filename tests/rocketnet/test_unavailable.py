"""A transport that cannot work says why and what to do, and nothing falls back to TCP."""

import select
import socket
import sys

import pytest

from rocketnet import Config, Connection, Listener, TransportUnavailable
from tests.support.proxy import address_of, endpoint
from tests.support.waiting import WAIT

RDMA = Config(transport="rdma")


@pytest.fixture
def over_tcp():
    """An address at which TCP would succeed. Nothing may try it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield address_of(server)
        assert select.select([server], [], [], 0)[0] == []


@pytest.mark.parametrize("kind", [Listener, Connection])
def test_no_device_is_named_with_the_way_out(kind, over_tcp, monkeypatch):
    import rocketnet._verbs as verbs

    if verbs.list_devices():
        monkeypatch.setattr(verbs, "list_devices", dict)
    with pytest.raises(TransportUnavailable, match=r'no RDMA device.*"tcp".*rbmq doctor'):
        kind(over_tcp, config=RDMA)


@pytest.mark.parametrize("kind", [Listener, Connection])
def test_a_module_that_was_not_built_is_named_with_the_packages(kind, over_tcp, monkeypatch):
    monkeypatch.setitem(sys.modules, "rocketnet._verbs", None)
    with pytest.raises(TransportUnavailable, match=r"without RDMA.*libibverbs-dev.*librdmacm-dev"):
        kind(f"rdma://{over_tcp}")


@pytest.mark.rdma_only
@pytest.mark.parametrize("kind", [Listener, Connection])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_a_loopback_address_for_rdma_is_named_with_one_that_works(kind, host, over_tcp, listen):
    with pytest.raises(TransportUnavailable, match=r'loopback.*transport = "shm"') as caught:
        kind(f"{host}:{endpoint(over_tcp)[1]}", config=RDMA)
    assert host.strip("[]") in str(caught.value)
    assert endpoint(listen)[0] in str(caught.value)


@pytest.mark.rdma_only
def test_an_rdma_listener_on_all_addresses_is_reached_there_and_at_the_devices(listen, own):
    listener = own(Listener("0.0.0.0:0", config=RDMA))
    for address in (listener.address, f"{endpoint(listen)[0]}:{endpoint(listener.address)[1]}"):
        own(Connection(address, config=RDMA, timeout=WAIT))
        assert own(listener.accept(timeout=WAIT)).transport == "rdma"


@pytest.mark.every_transport
@pytest.mark.parametrize(
    ("transport", "cause"),
    [
        pytest.param("shm", r'within one machine.*"tcp"', marks=pytest.mark.shm_only),
        pytest.param("rdma", r"no RDMA device serves.*doctor", marks=pytest.mark.rdma_only),
    ],
)
def test_listening_on_the_address_of_another_machine_is_refused(transport, cause):
    # This address is reserved for documentation, and listening sends nothing.
    with pytest.raises(TransportUnavailable, match=cause):
        Listener(f"{transport}://203.0.113.1:0")
