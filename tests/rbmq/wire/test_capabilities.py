"""Each side names its additions to the protocol, and uses only those that the other has named.

The tests add one of their own, "tidy", as a later release would.
"""

import json
import socket

import pytest

import rbmq
from rbmq._wire import protocol
from rbmq._wire.admin_requests import DeleteLog
from tests.support.brokers import publish_until_held
from tests.support.proxy import address_of, endpoint
from tests.support.raw_client import ask, open_stream, record, say_hello
from tests.support.raw_peer import OUT_END, Kind, RawPeer, data, frame
from tests.support.waiting import WAIT, background

pytestmark = pytest.mark.tcp_only


@pytest.fixture
def later_release(monkeypatch):
    monkeypatch.setattr(protocol, "CAPABILITIES", ("tidy", *protocol.CAPABILITIES))


def test_a_broker_serves_a_client_whose_capabilities_it_does_not_know(mq, own):
    peer = own(RawPeer.dial(mq.address)).greet()
    assert say_hello(peer, "admin", capabilities=["unheard-of"])["op"] == "ok"
    assert ask(peer, op="query", what="logs") == {"op": "ok", "size": len("[]")}


@pytest.mark.usefixtures("later_release")
def test_a_broker_names_its_capabilities_even_to_a_client_that_names_none(mq, own):
    peer = own(RawPeer.dial(mq.address)).greet()
    assert say_hello(peer, "admin") == {"op": "ok", "capabilities": [*protocol.CAPABILITIES]}


def test_a_broker_tells_news_that_needs_a_capability_only_to_clients_that_have_it(
    limited, own, monkeypatch
):
    monkeypatch.setattr(protocol.Held, "needs", lambda _: "tidy")
    monkeypatch.setattr("rbmq.broker._inlets._WARN_AFTER", 0.05)
    limited.subscriber("t", name="stuck")
    publish_until_held(limited.publisher())
    older, newer = peers = [own(RawPeer.dial(limited.address)).greet() for _ in range(2)]
    for peer, capabilities in zip(peers, ([], ["tidy"]), strict=True):
        say_hello(peer, "publisher", capabilities=capabilities)
        open_stream(peer)
        peer.send(data(0, record(payload=bytes(1000))))
    assert json.loads(newer.expect(Kind.MESSAGE).body)["op"] == "held"
    # The older one was held first, so its warning would have come before this answer.
    assert ask(older, op="more", id=9) == {"op": "ok", "id": 9}


@pytest.mark.usefixtures("later_release")
def test_what_a_client_sends_with_its_hello_may_need_a_capability(mq, monkeypatch):
    for request in (protocol.Open, protocol.Subscribe):
        monkeypatch.setattr(request, "needs", lambda _: "tidy")
    assert mq.still_serves()


@pytest.fixture
def answer_hello(listen, config, own):
    """Plays a broker that has these capabilities. Returns an admin, its hello, and the socket."""

    def answer(capabilities):
        server = own(socket.create_server(endpoint(listen)))
        server.settimeout(WAIT)
        connecting = background(rbmq.Admin, address_of(server), config=config, timeout=WAIT)
        peer = own(RawPeer(server.accept()[0])).greet()
        hello = json.loads(peer.expect(Kind.MESSAGE).body)
        welcome = {"op": "ok", "id": hello["id"], "capabilities": capabilities}
        peer.send(frame(Kind.MESSAGE, flags=OUT_END, body=json.dumps(welcome).encode()))
        return own(connecting.result(WAIT)), hello, peer

    return answer


@pytest.mark.usefixtures("later_release")
def test_a_client_names_its_capabilities_and_keeps_the_version_that_every_broker_takes(
    answer_hello,
):
    _, hello, _ = answer_hello(["unheard-of"])
    assert (hello["version"], hello["capabilities"]) == (1, [*protocol.CAPABILITIES])


def test_a_client_sends_a_request_whose_capability_the_broker_has(answer_hello, monkeypatch):
    monkeypatch.setattr(DeleteLog, "needs", lambda _: "tidy")
    admin, _, peer = answer_hello(["tidy"])
    background(admin.delete_log, "old")
    assert json.loads(peer.expect(Kind.MESSAGE).body)["op"] == "deletelog"


def test_a_client_refuses_a_request_whose_capability_the_broker_lacks(answer_hello, monkeypatch):
    monkeypatch.setattr(DeleteLog, "needs", lambda _: "tidy")
    admin, _, peer = answer_hello([])
    with pytest.raises(ValueError, match="lacks the capability 'tidy'; upgrade it"):
        admin.delete_log("old")
    background(admin.logs)
    assert json.loads(peer.expect(Kind.MESSAGE).body)["op"] == "query"
