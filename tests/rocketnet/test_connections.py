import os
import socket
import struct
import threading

import pytest

import rocketnet
from rocketnet import Closed, Connection, ConnectionLost, Listener
from tests.support.proxy import address_of, endpoint
from tests.support.waiting import BRIEF, WAIT, Calls, blocked, until

pytestmark = pytest.mark.every_transport


@pytest.fixture
def listener(listen, config, own):
    return own(Listener(listen, config=config))


@pytest.fixture
def connect(config, own):
    return lambda address, timeout=WAIT: own(Connection(address, config=config, timeout=timeout))


def test_a_listener_given_port_zero_tells_which_port_it_picked(listener, listen, connect, own):
    host, port = endpoint(listener.address)
    assert host == endpoint(listen)[0]
    dialled = connect(f"{host}:{port}")
    assert own(listener.accept(timeout=WAIT)).transport == dialled.transport


def test_connecting_succeeds_before_accept_is_called(listener, connect, own, active_transport):
    for _ in range(3):
        connect(listener.address)
    accepted = [own(listener.accept(timeout=WAIT)) for _ in range(3)]
    # Shared memory has no ports, and knows a peer by its process.
    peers = {connection.peer for connection in accepted}
    assert peers == {f"process {os.getpid()}"} if active_transport == "shm" else len(peers) == 3


def test_a_connection_tells_its_transport_and_peer(listener, connect, own, active_transport):
    dialled = connect(listener.address)
    accepted = own(listener.accept(timeout=WAIT))
    assert dialled.transport == accepted.transport == active_transport
    assert dialled.peer == (
        f"process {os.getpid()}" if active_transport == "shm" else listener.address
    )


def test_an_address_may_name_its_transport(listen, active_transport, own):
    listener = own(Listener(f"{active_transport}://{listen}", config=rocketnet.Config()))
    address = listener.address.rpartition("://")[2]
    dialled = own(Connection(f"{active_transport}://{address}", config=rocketnet.Config()))
    assert dialled.transport == active_transport


@pytest.mark.parametrize("timeout", [0, BRIEF])
def test_an_accept_that_times_out_leaves_the_listener_usable(listener, connect, own, timeout):
    with pytest.raises(TimeoutError):
        listener.accept(timeout=timeout)
    connect(listener.address)
    assert isinstance(own(listener.accept(timeout=WAIT)), Connection)


def test_a_waiting_accept_returns_when_a_peer_connects(listener, connect, own):
    accepting = blocked(listener.accept)
    connect(listener.address)
    assert isinstance(own(accepting.result(WAIT)), Connection)


def test_the_callback_gets_connections_made_before_and_after_it_was_set(listener, connect, own):
    calls = Calls()
    connect(listener.address)
    listener.set_conn_cb(lambda connection: calls(connection, threading.current_thread()))
    connect(listener.address)
    for connection, thread in calls.take(2):
        assert isinstance(own(connection), Connection)
        assert thread is not threading.current_thread()


def test_an_exception_in_the_callback_is_logged_and_stops_nothing(listener, connect, own, caplog):
    calls = Calls()

    def fail(connection):
        calls(connection)
        raise RuntimeError("the callback's own fault")

    listener.set_conn_cb(fail)
    for _ in range(2):
        connect(listener.address)
        own(calls.next())
    assert "the callback's own fault" in caplog.text


def test_closing_a_listener_wakes_accept_and_may_be_repeated(listener):
    accepting = blocked(listener.accept)
    listener.close()
    listener.close()
    assert isinstance(accepting.exception(WAIT), Closed)
    with pytest.raises(Closed):
        listener.accept(timeout=0)


def test_a_port_is_free_again_as_soon_as_its_listener_is_closed(listen, config):
    address = listen
    for _ in range(5):
        with (
            Listener(address, config=config) as listener,
            Connection(listener.address, config=config, timeout=WAIT),
            listener.accept(timeout=WAIT),
        ):
            assert address in (listen, listener.address)
            address = listener.address


def test_an_address_where_nobody_listens_is_named_in_the_error(listener, connect):
    address = listener.address
    listener.close()
    with pytest.raises(ConnectionLost, match=address):
        connect(address, timeout=None)


def test_a_port_in_use_is_named_and_its_holder_is_unharmed(listener, connect, config, own):
    with pytest.raises(OSError, match="in use") as caught:
        Listener(listener.address, config=config)
    assert isinstance(caught.value, rocketnet.Error)
    assert listener.address in str(caught.value)
    connect(listener.address)
    own(listener.accept(timeout=WAIT))


@pytest.mark.parametrize("kind", [Listener, Connection])
@pytest.mark.parametrize("address", ["127.0.0.1:port", "127.0.0.1:70000", "udp://127.0.0.1:0"])
def test_a_bad_address_is_refused(kind, address, config):
    with pytest.raises(ValueError, match=r"port|udp") as caught:
        kind(address, config=config)
    assert isinstance(caught.value, rocketnet.Error)


def test_a_misspelt_key_in_the_file_of_the_environment_is_named(make_config, listen, monkeypatch):
    monkeypatch.setenv("ROCKETBUFS_CONFIG", str(make_config(tcp={"num_thread": 2})))
    with pytest.raises(rocketnet.ConfigError, match=r"num_thread\b.*num_threads"):
        Listener(listen)


@pytest.mark.tcp_only
def test_the_timeout_bounds_connecting_to_a_server_that_never_answers(listen, connect):
    with socket.create_server(endpoint(listen)) as mute, pytest.raises(TimeoutError):
        connect(address_of(mute), timeout=BRIEF)


@pytest.mark.tcp_only
def test_ipv6_addresses_are_written_in_brackets(config, connect, own):
    listener = own(Listener("[::1]:0", config=config))
    assert listener.address.startswith("[::1]:")
    assert connect(listener.address).peer == listener.address
    assert own(listener.accept(timeout=WAIT)).peer.startswith("[::1]:")


@pytest.mark.tcp_only
@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_a_client_tries_every_address_of_localhost(host, config, connect, own, monkeypatch):
    listener = own(Listener(f"{host}:0", config=config))
    resolve = socket.getaddrinfo
    asked = []

    def ipv6_first(name, *args, **kwargs):
        asked.append(name)
        return resolve("::1", *args, **kwargs) + resolve("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", ipv6_first)
    connect(f"localhost:{endpoint(listener.address)[1]}")
    own(listener.accept(timeout=WAIT))
    assert asked == ["localhost"]


@pytest.mark.tcp_only
def test_a_name_that_does_not_resolve_is_named_in_the_error(connect, monkeypatch):
    def unknown(*_args, **_kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(ConnectionLost, match=r"broker\.invalid"):
        connect("broker.invalid:7420")


@pytest.mark.tcp_only
@pytest.mark.tls_only
@pytest.mark.parametrize("resets", [False, True])
def test_a_knock_at_the_port_is_not_logged_and_a_stranger_who_speaks_is(
    listener, connect, own, caplog, resets
):
    def logged():
        with pytest.raises(TimeoutError):
            listener.accept(0)
        return caplog.text

    for _ in range(20):
        with socket.create_connection(endpoint(listener.address), WAIT) as knock:
            knock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
    connect(listener.address)
    own(listener.accept(WAIT))
    assert not logged()
    with socket.create_connection(endpoint(listener.address), WAIT) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n")
        assert "refused a connection" in until(logged)
