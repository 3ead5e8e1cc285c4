"""Clients written from the wire format, some of them wrongly."""

import json
import random
import socket
import struct

import pytest

import rbmq
from rbmq._wire.protocol import CAPABILITIES
from tests.support.brokers import FLOOD, LIMIT, expect_numbered, publish_numbered, receive_until
from tests.support.proxy import address_of, endpoint
from tests.support.raw_client import (
    BID,
    NO_RESPONDERS,
    PADDING,
    PLACE,
    PLAIN,
    REPLY,
    REQUEST,
    SIZE,
    STREAM,
    ask,
    header,
    open_stream,
    record,
    request,
    say_hello,
)
from tests.support.raw_peer import IN_END, OUT_END, VERSION, Kind, RawPeer, data, frame, hello
from tests.support.waiting import WAIT, background, until

pytestmark = pytest.mark.tcp_only


@pytest.fixture
def mq(limited):
    return limited


@pytest.fixture
def raw_client(mq, own):
    def connect(role=None, **more):
        peer = own(RawPeer.dial(mq.address)).greet()
        if role:
            welcome = say_hello(peer, role, **more)
            assert welcome == {"op": "ok", "capabilities": list(CAPABILITIES)}
        return peer

    return connect


@pytest.fixture
def raw_publisher(raw_client):
    def connect():
        peer = raw_client("publisher")
        assert open_stream(peer) == 0
        return peer

    return connect


@pytest.fixture
def raw_subscriber(raw_client):
    peer = raw_client("subscriber")
    assert ask(peer, op="subscribe", pattern="t", id=5) == {"op": "ok", "id": 5}
    return peer


HEADERS = {"s": "é", "b": b"\0", "i": -2, "f": 0.5, "yes": True}
ENCODED = record(
    headers=header(1, b"s", "é".encode())
    + header(2, b"b", b"\0")
    + header(3, b"i", struct.pack("<q", -2))
    + header(4, b"f", struct.pack("<d", 0.5))
    + header(5, b"yes", b"\1"),
    payload=b"hello",
)


def test_a_record_written_by_hand_arrives_and_is_acknowledged(mq, raw_publisher):
    sub, peer = mq.subscriber("t"), raw_publisher()
    peer.send(*(data(BID, bytes([byte])) for byte in ENCODED))
    message = sub.receive(timeout=WAIT)
    assert (message.topic, message.data, message.headers) == ("t", b"hello", HEADERS)
    assert peer.expect(Kind.CREDIT).value == len(ENCODED)


def test_a_published_message_has_the_documented_bytes(mq, raw_subscriber):
    mq.publisher().publish("t", b"hello", HEADERS)
    assert raw_subscriber.expect(Kind.DATA).body == ENCODED


def what_arrived(mq, sub):
    until(lambda: "raw" not in mq.names("publishers"))
    with mq.publisher() as pub:
        pub.publish("end", b"")
    return receive_until(sub, "end")


BAD_RECORDS = {
    "far over the limit": (record(payload=bytes(2 * LIMIT))[:64], "max_message_size"),
    "all lengths at their most": (b"\xff" * 7 + b"\0", "max_message_size"),
    "an unknown kind": (record(kind=200), "kind"),
    "a note from a log": (record(kind=PLACE), "kind"),
    "a reply": (record(kind=REPLY), "kind"),
    "the broker's own kind": (record(kind=NO_RESPONDERS), "kind"),
    "no topic": (record(b""), "topic"),
    "an empty token": (record(b"a..b"), "topic"),
    "a wildcard": (record(b"a.*"), "topic"),
    "a topic that is not UTF-8": (record(b"\xff"), "topic"),
    "a surrogate in the topic": (record(b"\xed\xa0\x80"), "topic"),
    "an unknown header type": (record(headers=header(9, b"k", b"")), "headers"),
    "a cut header": (record(headers=header(3, b"k", bytes(7))), "headers"),
    "a lying header length": (record(headers=b"\1\1k\xff\xff"), "headers"),
}


def test_padding_reaches_nobody(mq, raw_publisher):
    sub, peer = mq.subscriber(">"), raw_publisher()
    padding = record(b"", payload=bytes(40), kind=PADDING, envelope=(0, 0))
    peer.send(data(BID, record(payload=b"before") + padding + record(payload=b"after")))
    assert [sub.receive(timeout=WAIT).data for _ in range(2)] == [b"before", b"after"]
    assert mq.broker.stats()["messages_in"] == 2


@pytest.mark.parametrize(("bad", "cause"), BAD_RECORDS.values(), ids=BAD_RECORDS)
def test_a_malformed_record_cuts_off_its_publisher_alone(mq, raw_publisher, caplog, bad, cause):
    sub, peer = mq.subscriber(">"), raw_publisher()
    peer.send(data(BID, record(payload=b"before") + bad + record(payload=b"after")))
    assert cause in peer.expect_rejection()
    peer.close()
    assert [message.data for message in what_arrived(mq, sub)] == [b"before"]
    assert cause in caplog.text


@pytest.mark.parametrize(
    "headers",
    [header(1, b"k", b"\xff"), header(3, b"\xff", bytes(8)), header(5, b"k", b"\7")],
    ids=["value not UTF-8", "name not UTF-8", "bool of 7"],
)
def test_odd_bytes_within_a_header_make_no_subscriber_raise(mq, raw_publisher, headers):
    sub, arrow_sub, peer = mq.subscriber(">"), mq.subscriber(">"), raw_publisher()
    peer.send(data(BID, record() + record(headers=headers)))
    peer.stop_sending()
    messages = what_arrived(mq, sub)
    assert all(type(message.headers) is dict for message in messages)
    for _ in messages:
        arrow_sub.receive_arrow(1, timeout=WAIT).validate(full=True)


def test_damaged_records_reach_subscribers_readable_or_not_at_all(mq, raw_publisher):
    sub, rng = mq.subscriber(">"), random.Random(1)
    arrived = 0
    for _ in range(150):
        damaged = bytearray(ENCODED * 2)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 5, 46, 255])
        peer = raw_publisher()
        peer.send(data(BID, damaged))
        peer.stop_sending()
        peer.read_to_the_end()
        peer.close()
        arrived += sum(type(message.headers) is dict for message in what_arrived(mq, sub))
    assert 0 < arrived < 300


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff", b"[]", b'{"op": "explode"}', b"[" * 4000, b'{"op":"open","bid":0,"size":1}'],
    ids=["empty", "noise", "array", "unknown op", "deep", "size out of range"],
)
def test_a_malformed_request_cuts_off_its_client_alone(mq, raw_client, body):
    peer = raw_client("publisher")
    peer.send(frame(Kind.MESSAGE, flags=IN_END, body=body))
    assert "malformed" in peer.expect_rejection()
    peer.close()
    assert mq.still_serves()


@pytest.mark.parametrize(
    ("role", "fields", "cause"),
    [
        (None, {"op": "hello", "version": 99, "role": "publisher"}, "version 99"),
        (None, {"op": "subscribe", "pattern": ">"}, "hello"),
        ("publisher", {"op": "subscribe", "pattern": ">"}, "publisher"),
        ("publisher", {"op": "hello", "version": 1, "role": "subscriber"}, "hello"),
        (None, {"op": "open", "bid": 1, "size": SIZE}, "hello"),
        ("subscriber", {"op": "subscribe", "pattern": "a..b"}, "empty"),
        ("subscriber", {"op": "subscribe", "pattern": "x" * 4000}, "255"),
    ],
)
def test_a_request_out_of_place_is_refused_with_its_cause(mq, raw_client, role, fields, cause):
    answer = ask(raw_client(role), **fields, id=3)
    assert (answer["op"], answer["id"]) == ("refused", 3)
    assert cause in answer["message"]
    assert mq.still_serves()


def test_a_subscriber_that_claims_unsent_data_is_cut_off_and_frees_the_rest(mq, raw_subscriber):
    sub = mq.subscriber("t")
    background(publish_numbered, mq.publisher(), range(FLOOD))
    raw_subscriber.expect(Kind.DATA)
    raw_subscriber.send(frame(Kind.CREDIT, BID, SIZE + 1))
    assert "never sent" in raw_subscriber.expect_rejection()
    raw_subscriber.close()
    expect_numbered(sub, range(FLOOD))


def test_strangers_on_the_port_do_not_disturb_a_stream(mq, own):
    sub = mq.subscriber("t")
    background(publish_numbered, mq.publisher(), range(FLOOD))
    for greeting in (b"GET / HTTP/1.1\r\n\r\n", hello(VERSION + 1, VERSION + 1), hello() * 9, b""):
        stranger = own(RawPeer.dial(mq.address))
        stranger.send(greeting)
        stranger.stop_sending()
        stranger.read_to_the_end()
    expect_numbered(sub, range(FLOOD))
    assert (len(mq.names("publishers")), len(mq.names("subscribers"))) == (1, 1)


def send_in_pieces(peer, stream):
    """Within the broker's credit, for a stream that is longer than the buffer."""
    sent = credit = 0
    while sent < len(stream):
        if sent == credit + SIZE:
            credit = peer.expect(Kind.CREDIT).value
        piece = stream[sent : credit + SIZE]
        peer.send(data(BID, piece))
        sent += len(piece)


def test_a_record_of_the_largest_size_arrives_and_one_byte_more_reaches_nobody(mq, raw_publisher):
    sub, peer, payload = mq.subscriber(">"), raw_publisher(), random.Random(1).randbytes(LIMIT)
    receiving = background(sub.receive)
    with pytest.raises(AssertionError, match="max_message_size"):  # from the BYE, before the end
        send_in_pieces(peer, record(payload=payload) + record(payload=payload + b"!"))
    assert receiving.result(WAIT).data == payload
    peer.close()
    assert what_arrived(mq, sub) == []


@pytest.mark.parametrize("kind", [REQUEST, NO_RESPONDERS, 255])
def test_a_subscriber_may_send_nothing_but_replies(mq, raw_client, kind):
    sub, peer = mq.subscriber(">"), raw_client("subscriber")
    open_stream(peer)
    peer.send(data(BID, record(kind=kind)))
    assert "kind" in peer.expect_rejection()
    peer.close()
    assert what_arrived(mq, sub) == []


def test_a_reply_on_a_subject_is_an_ordinary_message(mq, raw_subscriber):
    sub = mq.subscriber(">")
    open_stream(raw_subscriber)
    raw_subscriber.send(data(BID, record(b"subject", b"", b"because", PLAIN)))
    message = sub.receive(timeout=WAIT)
    assert (message.topic, message.data) == ("subject", b"because")


def test_a_reply_written_by_hand_answers_the_request_in_its_envelope_alone(mq, raw_subscriber):
    open_stream(raw_subscriber)
    sub = mq.subscriber("answer", "end")
    asking = background(mq.publisher().request, "t", b"why", timeout=WAIT)
    asked = raw_subscriber.expect(Kind.DATA).body
    address, token = envelope = struct.unpack_from("<QQ", asked, 8)
    assert asked == record(payload=b"why", kind=REQUEST, envelope=envelope)
    for to in [(address + 1, token), (address, token ^ 1), *((id, token) for id in range(20))]:
        raw_subscriber.send(data(BID, record(b"t", b"", b"stray", REPLY, to)))
    raw_subscriber.send(data(BID, record(b"answer", b"", b"on another topic", REPLY, envelope)))
    raw_subscriber.send(data(BID, record(b"t", b"", b"because", REPLY, envelope)))
    assert asking.result(WAIT).data == b"because"
    assert what_arrived(mq, sub) == []


@pytest.mark.parametrize(("claimed", "wanted"), [(0, 32), (3, 32), (32, 32), (2**62 - 1,) * 2])
def test_whatever_position_a_publisher_claims_nothing_is_routed_twice(
    mq, raw_client, claimed, wanted
):
    sub, first = mq.subscriber(">"), raw_client("publisher", identity="same")
    open_stream(first)
    first.send(data(BID, record(b"one") + record(b"two") + record(b"half")[:12]))
    assert [sub.receive(timeout=WAIT).topic for _ in range(2)] == ["one", "two"]
    assert first.expect(Kind.CREDIT).value == 32
    assert open_stream(raw_client("publisher", identity="other")) == 0
    second = raw_client("publisher", identity="same")
    assert open_stream(second, claimed) == wanted
    second.send(data(BID, record(b"three")))
    assert sub.receive(timeout=WAIT).topic == "three"


@pytest.mark.parametrize("position", [-1, 2**62, 2**64, 0.5, "0"], ids=repr)
def test_a_position_out_of_range_cuts_off_its_client_alone(mq, raw_client, position):
    peer = raw_client("publisher")
    peer.send(request(op="open", bid=BID, size=SIZE, position=position))
    assert "malformed" in peer.expect_rejection()
    peer.close()
    assert mq.still_serves()


@pytest.fixture
def raw_broker(listen, make_config, own):
    """Returns a new client's future and its broker, which has answered hello and open."""

    def connect(kind, position=0):
        server = own(socket.create_server(endpoint(listen)))
        server.settimeout(WAIT)
        config = make_config(buffer_size=SIZE)
        connecting = background(kind, address_of(server), config=config, timeout=0)
        broker = own(RawPeer(server.accept()[0])).greet()
        broker.send(frame(Kind.SUBSCRIBE, BID, SIZE, flags=STREAM))
        for more in [{}, {"position": position, "max_message_size": LIMIT}]:
            id = json.loads(broker.expect(Kind.MESSAGE).body)["id"]
            answer = json.dumps({"op": "ok", "id": id, **more}).encode()
            broker.send(frame(Kind.MESSAGE, flags=OUT_END, body=answer))
        return connecting, broker

    return connect


@pytest.mark.parametrize("kind", [rbmq.Publisher, rbmq.Subscriber])
@pytest.mark.parametrize("position", [8, 2**62 - 1])
def test_a_client_does_not_trust_its_brokers_position(raw_broker, kind, position):
    connecting, _ = raw_broker(kind, position)
    with pytest.raises(rbmq.ConnectionLost, match="never sent"):
        connecting.result(WAIT)


@pytest.mark.parametrize("form", ["receive", "receive_many", "receive_arrow"])
@pytest.mark.parametrize("name", ["far over the limit", "all lengths at their most"])
def test_a_subscriber_does_not_trust_its_brokers_lengths(raw_broker, own, form, name):
    connecting, broker = raw_broker(rbmq.Subscriber)
    sub = own(connecting.result(WAIT))
    broker.send(frame(Kind.SUBSCRIBED, BID), data(BID, record() + BAD_RECORDS[name][0]))
    assert sub.receive(timeout=WAIT).topic == "t"
    with pytest.raises(rbmq.ConnectionLost, match="record"):
        getattr(sub, form)(timeout=WAIT)
