"""A client takes several addresses, learns more, and moves on from a broker that cannot serve."""

import asyncio
import contextlib
import json
import logging
import socket
import threading

import pytest

import rbmq
import rbmq.aio
import rocketbufs
from rbmq._client.brokers import Brokers
from rbmq._wire import protocol
from rocketnet._core import IN, Mailbox, parse_addresses
from tests.support.brokers import Embedded, publish_until_held
from tests.support.jobs import queue_jobs
from tests.support.outages import await_reconnect
from tests.support.proxy import Gateway, address_of, endpoint
from tests.support.waiting import BRIEF, WAIT, background, blocked, until

pytestmark = pytest.mark.tcp_only
NO_LEADER = {"op": "refused", "error": "ConnectionLost", "message": "shard 0 has no leader"}


class StandIn:
    """Plays a cluster's broker for admins. `answer(request)` may return one that is not "ok"."""

    def __init__(self, listen, config, answer=lambda request: None, addresses=()):
        self._listener = rocketbufs.Listener(listen, config=config)
        self._answer, self._addresses = answer, list(addresses)
        self._connections = []
        self._is_closed = threading.Event()
        self.address, self.asked = self._listener.address, []
        self._done = background(self._accept)

    def close(self):
        self._is_closed.set()
        self._listener.close()
        for connection in self._connections:
            connection.close()
        self._done.result(WAIT)

    def _accept(self):
        with contextlib.suppress(rbmq.Closed):
            while True:
                self._connections.append(connection := self._listener.accept())
                background(self._serve, connection._link)

    def _serve(self, link):
        mailbox = Mailbox()
        link.bind(mailbox, IN, 0)
        with contextlib.suppress(rbmq.Closed, rbmq.ConnectionLost):
            while not self._is_closed.is_set():
                while (data := link.take_control(IN)) is not None:
                    self.asked.append((request := json.loads(data))["op"])
                    ok = {"capabilities": protocol.CAPABILITIES, "addresses": self._addresses}
                    answer = self._answer(request) or {"op": "ok", **ok}
                    if answer != "silence":
                        link.send_control(IN, json.dumps(answer).encode())
                mailbox.wait(BRIEF)


@pytest.fixture
def stand_in(listen, config, own):
    return lambda *args, **options: own(StandIn(listen, config, *args, **options))


@pytest.fixture
def spare(listen, mq, own):
    """A second broker."""
    return Embedded(listen, mq.config, own)


@pytest.fixture
def vacant(listen, own):
    """Nothing listens there, and nothing else can take the port."""
    held = own(socket.socket())
    held.bind(endpoint(listen))
    return address_of(held)


@pytest.fixture
def admin_at(mq, own):
    def connect(*addresses, timeout=WAIT):
        return own(rbmq.Admin(",".join(addresses), config=mq.config, timeout=timeout))

    return connect


def test_addresses_are_joined_by_commas():
    addresses = parse_addresses(" a:1, rdma://[::1]:2 ,,a:1,b,")
    assert [each.with_scheme() for each in addresses] == ["a:1", "rdma://[::1]:2", "b:7420"]
    for text in ("", " , ", "a:1,b:c"):
        with pytest.raises(ValueError, match="bad address"):
            parse_addresses(text)
    with pytest.raises(TypeError, match="an address is a str"):
        parse_addresses(["a:1"])


def test_what_is_learnt_has_the_given_scheme_and_replaces_only_what_was_learnt():
    brokers = Brokers("rdma://a:1,b:2")
    brokers.learn(["c:3", "a:1", "not an address"])
    assert str(brokers) == "rdma://a:1,b:2,rdma://c:3"
    brokers.learn(["d:4"])
    assert str(brokers) == "rdma://a:1,b:2,rdma://d:4"


@pytest.mark.parametrize("timeout", [0, WAIT])
def test_the_first_connection_passes_over_a_broker_that_is_gone(mq, vacant, admin_at, timeout):
    assert admin_at(vacant, mq.address, timeout=timeout).stats()["connections"] == 1


def test_a_silent_address_does_not_use_up_the_timeout(mq, listen, own, admin_at):
    silent = own(socket.create_server(endpoint(listen)))
    connecting = background(admin_at, address_of(silent), mq.address, timeout=100 * WAIT)
    assert connecting.result(WAIT).connected


def test_when_the_time_is_up_the_error_has_the_cause_of_each(vacant, stand_in, admin_at):
    refusing = stand_in(lambda request: NO_LEADER)
    with pytest.raises(rbmq.ConnectionLost, match=f"no leader; and .*{vacant}.*refused"):
        admin_at(refusing.address, vacant, timeout=0)


def test_a_last_try_that_is_cut_short_does_not_hide_a_refusal(stand_in, admin_at):
    broker = stand_in(lambda request: "silence" if len(broker.asked) > 1 else NO_LEADER)
    with pytest.raises(rbmq.ConnectionLost, match="has no leader"):
        admin_at(broker.address, timeout=10 * BRIEF)


def test_clients_leave_a_broker_that_stops_without_a_pause(mq, spare, vacant, own, monkeypatch):
    monkeypatch.setattr("rbmq._client.session._FIRST_PAUSE", 100 * WAIT)
    address = f"{mq.address}, {vacant}, {spare.address},"
    pub = own(rbmq.Publisher(address, config=mq.config))
    sub = own(rbmq.Subscriber(address, "t", config=mq.config))
    mq.broker.close()
    for client in (pub, sub):
        await_reconnect(client)
    pub.publish("t", b"moved")
    assert sub.receive(WAIT).data == b"moved"


def test_a_client_with_a_session_first_tries_its_own_broker_again(mq, spare, own):
    gateway = own(Gateway(mq.address))
    gaps, address = [], f"{gateway.address},{spare.address}"
    sub = own(rbmq.Subscriber(address, "t", config=mq.config, on_gap=gaps.append))
    gateway.cut()
    mq.publisher().publish("t", b"kept")
    assert (sub.receive(WAIT).data, gaps) == (b"kept", [])
    gateway.go_down()
    until(lambda: spare.broker.stats()["subscribers"])


def test_a_client_moves_to_a_broker_that_it_has_learnt_of_and_back(mq, stand_in, admin_at, own):
    first = stand_in(addresses=[mq.address])
    admin = admin_at(first.address)
    first.close()
    assert admin.stats()["connections"] == 1
    own(rbmq.Broker(first.address, config=mq.config))
    mq.broker.close()
    assert admin.stats()["connections"] == 1
    assert admin.reconnects == 2


def test_a_call_that_is_turned_away_goes_to_another_broker(stand_in, admin_at):
    cut_off = stand_in(lambda request: NO_LEADER if request["op"] != "hello" else None)
    sound = stand_in()
    admin_at(cut_off.address, sound.address).delete_log("t")
    assert cut_off.asked == sound.asked == ["hello", "deletelog"]


def test_a_call_that_is_always_turned_away_times_out_with_the_cause(stand_in, admin_at):
    broker = stand_in(lambda request: NO_LEADER if request["op"] != "hello" else None)
    admin = admin_at(broker.address)
    admin._timeout = 10 * BRIEF
    with pytest.raises(TimeoutError, match="the outcome is unknown: shard 0 has no leader"):
        admin.delete_log("t")
    assert broker.asked.count("deletelog") > 1


def test_a_call_that_a_close_cuts_off_says_that_its_outcome_is_unknown(stand_in, admin_at):
    broker = stand_in(lambda request: "silence" if request["op"] != "hello" else None)
    admin = admin_at(broker.address)
    deleting = background(admin.delete_log, "t")
    until(lambda: "deletelog" in broker.asked)
    admin.close()
    with pytest.raises(rbmq.Closed, match="the outcome of this call is unknown"):
        deleting.result(WAIT)


def test_removing_a_broker_waits_until_the_cluster_lacks_it(stand_in, admin_at):
    ids = ["a", "b"]

    def answer(request):
        document = json.dumps({"brokers": [{"id": each} for each in ids]}).ljust(99).encode()
        ok = protocol.Ok(size=len(document), part=document)
        return json.loads(protocol.encode(ok)) if request["op"] in ("query", "more") else None

    admin = admin_at(stand_in(answer).address)
    with pytest.raises(TimeoutError, match="'b' to leave; its removal goes on"):
        admin.remove_broker("b", timeout=0)
    removing = blocked(admin.remove_broker, "b")
    ids.remove("b")
    removing.result(WAIT)
    assert admin.cluster() == {"brokers": [{"id": "a"}]}


def test_a_call_whose_answer_is_lost_reports_no_false_failure(make_sharded, own):
    mq = make_sharded(shards=1)
    mq.admin().create_log("u", ["u"])
    queue_jobs(mq, range(1), "u")
    mq.worker(log="u").close()
    gateway = own(Gateway(mq.address))

    def lose_answer(client, call, *arguments):
        count = client.reconnects
        gateway.cut_after(1, "server")
        call(*arguments)
        assert client.reconnects == count + 1

    options = {"log": "u", "consumer": "c", "start": "earliest", "config": mq.config}
    with rbmq.Subscriber(gateway.address, "u", **options) as reader:
        lose_answer(reader, reader.commit, reader.receive(WAIT))
    admin = own(rbmq.Admin(gateway.address, config=mq.config, timeout=WAIT))
    lose_answer(admin, admin.create_log, "v", ["v"])
    lose_answer(admin, admin.delete_consumer, "u", "c")
    lose_answer(admin, admin.delete_group, "u", "g")
    assert (mq.entry("u")["consumers"], mq.entry("u")["groups"]) == ([], [])
    lose_answer(admin, admin.delete_log, "u")
    with pytest.raises(rbmq.LogError, match="there is no log 'u'"):
        admin.delete_log("u")
    with pytest.raises(rbmq.LogError, match="there is no log 'u'"):
        lose_answer(admin, admin.delete_group, "u", "g")


def test_a_publisher_that_a_log_holds_back_is_told_why(mq, monkeypatch, caplog):
    def with_reason(holder, seconds, reason=""):
        return protocol.Held("orders", seconds, "only one copy is in sync")

    monkeypatch.setattr("rbmq.broker._inlets.Held", with_reason)
    monkeypatch.setattr("rbmq.broker._inlets._WARN_AFTER", 0.05)
    why = "the log 'orders' does not commit: only one copy is in sync"
    stuck, pub, closing = mq.subscriber("t"), mq.publisher(), mq.publisher()

    def is_told(call, *arguments):
        with pytest.raises(TimeoutError) as raised:
            call(*arguments, timeout=0)
        return why in str(raised.value)

    publish_until_held(pub)
    closing.publish("t", bytes(1000))
    until(lambda: is_told(pub.flush) and is_told(closing.flush))
    assert is_told(pub.publish, "t", bytes(10_000))
    assert is_told(closing.close)
    assert any(why in each.message for each in caplog.records if each.levelno == logging.WARNING)

    monkeypatch.setattr("rbmq.broker._inlets._WARN_AFTER", 100 * WAIT)
    stuck.close()
    pub.flush(WAIT)
    stuck = mq.subscriber("t")
    publish_until_held(pub)
    assert not is_told(pub.flush)
    stuck.close()


@pytest.mark.asyncio
async def test_an_asyncio_client_moves_on_too(aio, mq, spare, vacant):
    sub = await aio.subscriber("t", address=f"{vacant},{mq.address},{spare.address}")
    await asyncio.to_thread(mq.broker.close)
    await asyncio.to_thread(await_reconnect, sub)
    spare.publisher().publish("t", b"moved")
    assert (await sub.receive(WAIT)).data == b"moved"
