"""Strangers on the port, and other versions of the protocol."""

import random
import socket

import pytest

from rocketnet import Connection, ConnectionLost, Listener
from tests.support.proxy import address_of, endpoint
from tests.support.raw_peer import HELLO, MAGIC, NEWEST_VERSION, RawPeer, hello
from tests.support.waiting import SILENCE, WAIT, background

pytestmark = pytest.mark.tcp_only

STRANGERS = {
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "redis": b"PING\r\n",
    "one byte": b"\n",
    "zeros": bytes(100_000),
    "noise": random.Random(1).randbytes(100_000),
    "newer version": hello(NEWEST_VERSION + 1, NEWEST_VERSION + 1),
    "older version": hello(0, 0),
}


def only_a_real_peer_is_accepted(listener, config):
    with Connection(listener.address, config=config, timeout=WAIT):
        listener.accept(timeout=WAIT).close()
        with pytest.raises(TimeoutError):
            listener.accept(timeout=0)


def test_strangers_are_turned_away_before_peer_timeout_and_harm_nobody(listen, make_config, own):
    config = make_config(peer_timeout=10 * WAIT)
    listener = own(Listener(listen, config=config))
    strangers = {name: own(RawPeer.dial(listener.address)) for name in STRANGERS}
    for name, stranger in strangers.items():
        stranger.send(STRANGERS[name])
    for name, stranger in strangers.items():
        assert len(stranger.read_to_the_end()) <= HELLO.size, name
    only_a_real_peer_is_accepted(listener, config)


def test_peer_timeout_bounds_a_handshake_and_others_pass_meanwhile(listen, make_config, own):
    config = make_config(peer_timeout=SILENCE)
    listener = own(Listener(listen, config=config))
    mute, halting = (own(RawPeer.dial(listener.address)) for _ in range(2))
    halting.send(hello()[:10])
    only_a_real_peer_is_accepted(listener, config)
    assert mute.read_to_the_end().startswith(MAGIC)
    assert halting.read_to_the_end().startswith(MAGIC)


def test_a_newer_peer_that_still_knows_this_version_is_accepted(listen, config, own):
    listener = own(Listener(listen, config=config))
    own(RawPeer.dial(listener.address)).send(hello(NEWEST_VERSION + 5, NEWEST_VERSION))
    assert own(listener.accept(timeout=WAIT)).transport == "tcp"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak the RocketBufs protocol"),
        (hello(9, 8), rf"version 9.*version {NEWEST_VERSION}.*upgrade"),
        (b"", "handshake"),
    ],
    ids=["another service", "another version", "hangs up"],
)
def test_a_client_says_what_is_wrong_with_the_server(listen, config, own, answer, cause):
    server = own(socket.create_server(endpoint(listen)))
    server.settimeout(WAIT)
    connecting = background(Connection, address_of(server), config=config, timeout=None)
    peer = own(RawPeer(server.accept()[0]))
    peer.send(answer)
    peer.stop_sending()
    with pytest.raises(ConnectionLost, match=cause) as caught:
        connecting.result(WAIT)
    assert address_of(server) in str(caught.value)
