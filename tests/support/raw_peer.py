"""A peer that writes the wire protocol by hand, so that it can also get it wrong."""

import contextlib
import enum
import socket
import struct
from typing import NamedTuple

from tests.support.proxy import endpoint
from tests.support.waiting import WAIT

MAGIC = b"RKTBUFS\n"
# It speaks the oldest version, unless a test is about what a later one adds.
VERSION, NEWEST_VERSION = 1, 2
HELLO = struct.Struct("<8sHHIII")
FRAME = struct.Struct("<BBHIQ")
OUT_END, IN_END = 0, 1

Kind = enum.IntEnum(
    "Kind",
    "HEARTBEAT BYE DATA SUBSCRIBE SUBSCRIBED UNSUBSCRIBE END CREDIT ASK LOSSY SYNC SYNCED "
    "MESSAGE HANDLED DETACH SKIPPED FAULT POLL TAKEN WANT WINDOW ECHO BYPASS POOL FORGET LOAN "
    "RETURN RECALL MAPPED",
)


class Frame(NamedTuple):
    kind: int
    flags: int
    bid: int
    value: int
    body: bytes


def hello(newest=VERSION, oldest=VERSION):
    return HELLO.pack(MAGIC, newest, oldest, int(WAIT * 1000), 65536, 2**30)


def frame(kind, bid=0, value=0, *, flags=0, body=b""):
    return FRAME.pack(kind, flags, len(body), bid, value) + body


def data(bid, payload):
    return frame(Kind.DATA, bid, len(payload)) + payload


class RawPeer:
    def __init__(self, connected):
        connected.settimeout(WAIT)
        self._socket = connected
        self._reader = connected.makefile("rb")

    @classmethod
    def dial(cls, address):
        return cls(socket.create_connection(endpoint(address), WAIT))

    @classmethod
    def dial_shm(cls, address):
        """Descriptors that come to it are closed unseen, so it can send loans, but no DATA."""
        connected = socket.socket(socket.AF_UNIX)
        connected.connect(f"\0rocketbufs/{endpoint(address)[1]}")
        return cls(connected)

    def send_with(self, descriptor, sent):
        socket.send_fds(self._socket, [sent], [descriptor])

    def close(self):
        self._reader.close()
        self._socket.close()

    def send(self, *parts):
        # The other side may hang up at the first byte that it dislikes.
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(b"".join(parts))

    def stop_sending(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def greet(self, version=VERSION):
        self.send(hello(version))
        assert HELLO.unpack(self._reader.read(HELLO.size))[:3] == (MAGIC, NEWEST_VERSION, VERSION)
        return self

    def expect(self, wanted):
        """The next frame of this kind. The body of a DATA frame is its payload."""
        while header := self._reader.read(FRAME.size):
            kind, flags, size, bid, value = FRAME.unpack(header)
            body = self._reader.read(value if kind == Kind.DATA else size)
            if kind == wanted:
                return Frame(kind, flags, bid, value, body)
            assert kind != Kind.BYE, body
        raise AssertionError(f"the connection ended before {wanted.name}")

    def expect_rejection(self):
        bye = self.expect(Kind.BYE)
        assert bye.flags == 1
        return bye.body.decode()

    def read_to_the_end(self):
        """Returns when the other side hangs up, with what it sent."""
        received = b""
        with contextlib.suppress(ConnectionResetError):
            while part := self._reader.read1():
                received += part
        return received
