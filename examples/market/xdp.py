"""XDP packets. The fields of the two headers are the exchange's; the bodies are our own."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

MAX_PACKET = 1400
MARKET_DATA = 501
# PacketLength, PacketType, PacketSeqNum, SendTime, ServiceID, DeliveryFlag, NumberMsgEntries
PACKET_HEADER = struct.Struct(">HHIIHBB")
# MsgSize, which counts this header, MsgType, and the SymbolIndex with which every body starts.
_MESSAGE_START = struct.Struct(">HHI")
# The same, then milliseconds since midnight, a price in ten-thousandths, and a volume.
MESSAGE = struct.Struct(">HHIIII")


class Malformed(ValueError):
    """A datagram is too short, or its lengths and counts disagree."""


class Packet(NamedTuple):
    """Each service numbers its packets from 1. A message comes with its topic."""

    service: int
    number: int
    messages: list[tuple[str, bytes]]


def topic_of(service: int, symbol: int) -> str:
    return f"xdp.{service}.{symbol}"


def pack(service: int, number: int, send_time: int, messages: Sequence[bytes]) -> bytes:
    body = b"".join(messages)
    length = PACKET_HEADER.size + len(body)
    return (
        PACKET_HEADER.pack(length, MARKET_DATA, number, send_time, service, 0, len(messages)) + body
    )


def identify(datagram: bytes) -> tuple[int, int]:
    """The service and the number: all that it takes to tell a duplicate."""
    if not PACKET_HEADER.size <= len(datagram) <= MAX_PACKET:
        raise Malformed(f"a datagram of {len(datagram)} bytes")
    length, _, number, _, service, _, _ = PACKET_HEADER.unpack_from(datagram)
    if length != len(datagram):
        raise Malformed(f"a packet says that it has {length} bytes, and has {len(datagram)}")
    return service, number


def unpack(datagram: bytes) -> Packet:
    """All of a packet's messages, or `Malformed` and none."""
    service, number = identify(datagram)
    messages, start = [], PACKET_HEADER.size
    while start + MESSAGE.size <= len(datagram):
        size, _, symbol = _MESSAGE_START.unpack_from(datagram, start)
        if size < MESSAGE.size:
            raise Malformed(f"a message says that it has {size} bytes")
        messages.append((topic_of(service, symbol), datagram[start : start + size]))
        start += size
    if start != len(datagram) or len(messages) != datagram[PACKET_HEADER.size - 1]:
        raise Malformed("a packet's messages do not add up to its length and its count")
    return Packet(service, number, messages)
