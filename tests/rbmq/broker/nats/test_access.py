"""Tokens, permissions and TLS on the NATS port."""

import contextlib

import pytest

import rbmq
from tests.support.nats import Err, Msg, Talker, connect, pub
from tests.support.users import token, user_keys
from tests.support.waiting import WAIT, background

USERS = {
    "root": {"publish": [">"], "subscribe": [">"], "admin": True},
    "ann": {"publish": ["a.>", "ask"], "subscribe": ["a.>"]},
    "bob": {"subscribe": ["ask"]},
}
ROOT, ANN, BOB = ({"auth_token": token(name)} for name in USERS)
INBOX = "_INBOX.0123456789abcdefghijkl"
REFUSED = [Err("Authorization Violation")]


@pytest.fixture
def mq(start, tmp_path):
    logs = {"logs.a.topics": ["a.>"], "logs.b.topics": ["b.>"]}
    return start(user_keys(tmp_path, **USERS) | logs)


@pytest.mark.parametrize(
    "start_with",
    [
        b"",
        connect(),
        connect(auth_token="wrong"),
        connect(**{"user": "root", "pass": token("ann")}),
        connect(**ANN) + connect(**ROOT),
    ],
)
def test_a_client_without_its_token_is_refused_and_publishes_nothing(mq, start_with, caplog):
    stranger = mq.stranger()
    assert stranger.info["auth_required"]
    assert stranger.send(start_with, pub("a.x", b"x")).until(None) == REFUSED
    assert mq.broker.stats()["messages_in"] == 0
    assert "s3cret" not in caplog.text


def test_a_token_may_be_the_password_of_its_user(mq):
    mq.talker(**{"user": "ann", "pass": token("ann")})
    assert mq.broker.stats()["publishers"][0]["user"] == "ann"


def test_what_is_forbidden_is_refused_and_the_connection_goes_on(mq):
    root, ann = mq.talker(">", **ROOT), mq.talker(**ANN)
    assert ann.sync(pub("b.x"), "SUB > 1", "SUB b.x g 2", pub("a.x")) == [
        Err('Permissions Violation for Publish to "b.x"'),
        Err('Permissions Violation for Subscription to ">"'),
        Err('Permissions Violation for Subscription to "b.x" using queue "g"'),
    ]
    assert root.sync() == [Msg("a.x", "1")]


def test_requests_and_replies_need_no_permission_for_inboxes(mq):
    ann, bob = mq.talker(f"{INBOX}.*", **ANN), mq.talker("ask", **BOB)
    ann.send(pub("ask", b"?", f"{INBOX}.1"))
    bob.send(pub(bob.read().reply, b"!"))
    assert ann.read() == Msg(f"{INBOX}.1", "1", b"!")
    asked = background(mq.publisher(token=token("ann")).request, "ask", b"?", timeout=WAIT)
    bob.send(pub(bob.read().reply, b"!"))
    assert asked.result(WAIT).data == b"!"


@pytest.mark.parametrize("pattern", ["_INBOX.>", "_INBOX.*.*", "_INBOX.*.0123456789abcdefgh"])
def test_the_inboxes_of_others_cannot_be_overheard(mq, pattern):
    (error,) = mq.talker(**BOB).sync(f"SUB {pattern} 1")
    assert error.text.startswith("Permissions Violation")


def test_a_reply_subject_does_not_let_a_responder_publish_where_it_may_not(mq):
    root, service = mq.talker("b.x", **ROOT), mq.subscriber("ask", token=token("bob"))
    ann = mq.talker(INBOX, **ANN).send(pub("ask", b"", "b.x"), pub("ask", b"", INBOX))
    for _ in range(2):
        service.receive(timeout=WAIT).reply(b"!")
    assert ann.read() == Msg(INBOX, "1", b"!")
    assert root.sync() == []


def test_jetstream_keeps_to_the_same_permissions(mq):
    ann, root = mq.stranger(), mq.talker(**ROOT)
    ann.sync(connect(**ANN), f"SUB {INBOX} 1")

    def ask(subject, body=b""):
        return ann.send(pub(f"$JS.API.{subject}", body, INBOX)).read()

    consumer = b'{"config": {"durable_name": "c", "ack_policy": "explicit"}}'
    assert b'"streams":["a"]' in ask("STREAM.NAMES").payload
    for subject in "STREAM.CREATE.new", "STREAM.DELETE.a", "STREAM.INFO.b", "CONSUMER.NAMES.b":
        assert b'"code":403' in ask(subject).payload
    assert b'"code":403' in ask("CONSUMER.DURABLE.CREATE.b.c", consumer).payload
    assert "error" not in root.ask("$JS.API.CONSUMER.DURABLE.CREATE.a.c", consumer)
    root.sync(pub("a.x", b"for root"))
    assert ask("CONSUMER.MSG.NEXT.a.c", b"1").headers.startswith(b"NATS/1.0 403")
    assert ask("CONSUMER.MSG.NEXT.b.c", b"1").headers.startswith(b"NATS/1.0 403")
    assert (
        b'"error"'
        not in ask("CONSUMER.DURABLE.CREATE.a.d", consumer.replace(b'"c"', b'"d"')).payload
    )
    assert ask("CONSUMER.MSG.NEXT.a.d", b"1").payload == b"for root"


def test_max_connections_counts_both_kinds(start):
    mq = start({"max_connections": 2})
    mq.talker(), mq.publisher()
    assert mq.stranger().send(connect()).until(None) == [Err("maximum connections exceeded")]


@pytest.mark.tcp_only
def test_a_broker_without_users_keeps_the_port_on_loopback(start):
    with pytest.raises(rbmq.ConfigError, match="anonymous"):
        start({"nats": "0.0.0.0:0"})


@pytest.mark.tls_only
def test_a_client_that_skips_tls_publishes_nothing(mq):
    with contextlib.closing(Talker(mq.nats_address)) as plain:
        assert plain.info["tls_required"]
        plain.send(connect(**ROOT), pub("a.x"))
        with contextlib.suppress(ConnectionResetError):
            while plain.socket.recv(1000):
                pass
    assert mq.broker.stats()["messages_in"] == 0
