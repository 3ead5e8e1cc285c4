"""NATS clients with our own."""

import math

import pytest

import rbmq
from tests.support.nats import Msg, header_text, pub
from tests.support.waiting import WAIT, background

INBOX = "_INBOX.0123456789abcdefghijkl"


@pytest.mark.every_transport
@pytest.mark.parametrize("size", [0, 100, 200_000])
def test_each_side_receives_what_the_other_publishes(mq, size):
    talker, sub, payload = mq.talker("ours"), mq.subscriber("theirs"), b"x" * size
    mq.publisher().publish("ours", payload)
    assert talker.read() == Msg("ours", "1", payload)
    talker.send(pub("theirs", payload))
    message = sub.receive(timeout=WAIT)
    assert (message.data, message.headers, message.expects_reply) == (payload, {}, False)


def test_both_share_one_group(mq):
    talker, sub, publisher = mq.talker("t g"), mq.subscriber("t", group="g"), mq.publisher()
    for number in range(40):
        publisher.publish("t", bytes([number]))
        publisher.flush(WAIT)
    theirs = [message.payload[0] for message in talker.sync()]
    ours = [sub.receive(timeout=WAIT).data[0] for _ in range(40 - len(theirs))]
    assert ours
    assert theirs
    assert sorted(ours + theirs) == list(range(40))


@pytest.mark.every_transport
def test_a_nats_client_answers_our_request(mq):
    service = mq.talker("ask")
    asked = background(mq.publisher().request, "ask", b"?", headers={"n": 1}, timeout=WAIT)
    request = service.read()
    assert (request.payload, request.headers) == (b"?", header_text("n: 1"))
    service.send(pub(request.reply, b"!", headers=header_text("By: nats")))
    reply = asked.result(WAIT)
    assert (reply.topic, reply.data, reply.headers) == ("ask", b"!", {"By": "nats"})


@pytest.mark.every_transport
@pytest.mark.parametrize("inbox", [f"{INBOX}.1", "plain.subject"])
def test_our_subscriber_answers_a_nats_request(mq, inbox):
    service, asker = mq.subscriber("ask"), mq.talker(inbox)
    asker.send(pub("ask", b"?", inbox, header_text("A: b")))
    request = service.receive(timeout=WAIT)
    assert (request.expects_reply, request.headers) == (True, {"A": "b"})
    request.reply(b"!", headers={"ok": True})
    assert asker.read() == Msg(inbox, "1", b"!", headers=header_text("ok: true"))


def test_our_request_has_no_responders_once_the_nats_client_has_left(mq):
    mq.talker("ask").sync("UNSUB 1")
    with pytest.raises(rbmq.NoResponders):
        mq.publisher().request("ask", b"?", timeout=WAIT)


def test_their_headers_reach_ours_as_text(mq):
    sub = mq.subscriber("t")
    lines = "Count: 7", "Tag: a", "Tag: b", "Empty:", "Name:  Zoë "
    mq.talker().send(pub("t", headers=header_text(*lines, status="404 Not here")))
    assert sub.receive(timeout=WAIT).headers == {
        "Status": "404",
        "Description": "Not here",
        "Count": "7",
        "Tag": "a, b",
        "Empty": "",
        "Name": "Zoë",
    }


@pytest.mark.parametrize(
    ("where", "passing", "others"),
    [
        ("v > 5", ["6", "5.5", "1e3"], ["5", "-7", "six", "", "6 apples", "0x10"]),
        ("v = 7", ["7", "7.0"], ["70", "true"]),
        ("v IN (1, 2)", ["1", "2"], ["3"]),
        ("v BETWEEN 1 AND 2", ["1.5"], ["2.5"]),
        ("v = TRUE", ["true"], ["false", "1", "yes"]),
        ("v = '7'", ["7"], ["7.0"]),
        ("v LIKE '1%'", ["12"], ["21"]),
    ],
)
def test_a_filter_compares_text_as_what_it_spells(mq, where, passing, others):
    live, admin = mq.subscriber("t", where=where), mq.admin()
    admin.create_log("t", ["t"])
    values = [*others, *passing]
    mq.talker().sync(*(pub("t", headers=header_text(f"v: {value}")) for value in values))
    for sub in live, mq.reader(where=where):
        assert [sub.receive(timeout=WAIT).headers["v"] for _ in passing] == passing


def test_text_from_our_own_clients_is_still_only_text(mq):
    sub, publisher = mq.subscriber("t", where="v > 5"), mq.publisher()
    publisher.publish("t", b"text", headers={"v": "6"})
    publisher.publish("t", b"number", headers={"v": 6})
    assert sub.receive(timeout=WAIT).data == b"number"


@pytest.mark.parametrize(
    ("headers", "line"),
    [
        ({"n": -(2**63)}, "n: -9223372036854775808"),
        ({"x": 0.1}, "x: 0.1"),
        ({"x": -math.inf}, "x: -inf"),
        ({"b": False}, "b: false"),
        ({"raw": b"\r\n\0\xff"}, "raw: DQoA/w=="),
        ({"s": "a\r\n\r\nMSG t 1 0"}, "s: a%0D%0A%0D%0AMSG t 1 0"),
        ({"a b:\n": "é"}, "a%20b%3A%0A: é"),
    ],
)
def test_our_headers_go_out_as_text_that_keeps_the_framing(mq, headers, line):
    talker = mq.talker("t")
    mq.publisher().publish("t", b"x", headers=headers)
    assert talker.read() == Msg("t", "1", b"x", headers=header_text(line))


def test_a_topic_that_nats_cannot_spell_is_escaped(mq):
    talker = mq.talker("city.*")
    mq.publisher().publish("city.New York\r\n", b"x")
    assert talker.read() == Msg("city.New%20York%0D%0A", "1", b"x")


def test_arrow_shows_only_the_senders_headers(mq):
    sub = mq.subscriber("t")
    mq.talker().sync(pub("t", b"x", "reply", header_text("A:b")))
    assert sub.receive_arrow(timeout=WAIT)["headers"].to_pylist() == ['{"A":"b"}']
