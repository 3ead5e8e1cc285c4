"""RBMQ's records and requests, written by hand for a `RawPeer`."""

import json
import struct

from tests.support.brokers import LIMIT
from tests.support.raw_peer import IN_END, Kind, frame

BID = 0
SIZE = 4096
STREAM = 1
PLAIN, REQUEST, REPLY, NO_RESPONDERS, PADDING, PLACE = range(6)
ADDRESS = 1 << 40


def padded(part):
    return part + bytes(-len(part) % 8)


def record(topic=b"t", headers=b"", payload=b"", kind=PLAIN, envelope=(ADDRESS, 7)):
    prefix = struct.pack("<IHBB", len(payload), len(headers), len(topic), kind)
    prefix += struct.pack("<QQ", *envelope) if kind else b""
    return prefix + padded(topic + headers) + padded(payload)


def header(kind, name, value):
    length = struct.pack("<H", len(value)) if kind <= 2 else b""
    return bytes([kind, len(name)]) + name + length + value


def request(**fields):
    return frame(Kind.MESSAGE, flags=IN_END, body=json.dumps(fields).encode())


def ask(peer, **fields):
    peer.send(request(**fields))
    return json.loads(peer.expect(Kind.MESSAGE).body)


def say_hello(peer, role, **more):
    if role == "subscriber" or "reply_to" in more:
        peer.send(frame(Kind.SUBSCRIBE, BID, SIZE, flags=STREAM))
    return ask(peer, op="hello", version=1, role=role, name="raw", **more)


def open_stream(peer, position=0, limit=LIMIT):
    """Returns the position from which the broker wants it."""
    peer.send(request(op="open", bid=BID, size=SIZE, position=position))
    assert peer.expect(Kind.SUBSCRIBE)[1:4] == (STREAM, BID, SIZE)
    peer.send(frame(Kind.SUBSCRIBED, BID))
    answer = json.loads(peer.expect(Kind.MESSAGE).body)
    assert (answer["op"], answer["max_message_size"]) == ("ok", limit)
    return answer.get("position", 0)
