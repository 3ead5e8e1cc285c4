"""Pools, loans and bypasses from a publisher that writes the protocol by hand."""

import ctypes
import fcntl
import json
import os
import struct

import pytest

from tests.support.raw_client import BID, SIZE, record, request, say_hello
from tests.support.raw_peer import NEWEST_VERSION, Kind, RawPeer, frame
from tests.support.waiting import WAIT

pytestmark = pytest.mark.shm_only

POOL, POOL_SIZE = 7, 1 << 16
# Some builds of Python lack these names, and `os.memfd_create`.
MFD_ALLOW_SEALING, F_ADD_SEALS = 2, 1033
F_SEAL_SHRINK, F_SEAL_GROW, F_SEAL_FUTURE_WRITE = 0x2, 0x4, 0x10
SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE
PAYLOAD = b"x" * 20_000
RECORD = record(payload=PAYLOAD)


def loan(size=None, offset=0, pool=POOL):
    size = len(RECORD) if size is None else size
    return frame(Kind.LOAN, BID, size, body=struct.pack("<QQ", pool, offset))


def show(peer, content=RECORD, *, name=POOL, seals=SEALS, size=POOL_SIZE, said_size=None):
    with os.fdopen(ctypes.CDLL(None).memfd_create(b"pool", MFD_ALLOW_SEALING), "wb", 0) as memory:
        memory.write(content)
        memory.truncate(size)
        fcntl.fcntl(memory, F_ADD_SEALS, seals)
        body = struct.pack("<Q", said_size or size)
        peer.send_with(memory.fileno(), frame(Kind.POOL, BID, name, body=body))
    return peer.expect(Kind.MAPPED).flags == 0


def open_peer(mq, own, version=NEWEST_VERSION):
    peer = own(RawPeer.dial_shm(mq.address)).greet(version)
    say_hello(peer, "publisher")
    peer.send(request(op="open", bid=BID, size=SIZE))
    assert peer.expect(Kind.SUBSCRIBE).flags == (1 if version == 1 else 5)
    peer.send(frame(Kind.SUBSCRIBED, BID))
    assert json.loads(peer.expect(Kind.MESSAGE).body)["op"] == "ok"
    return peer


@pytest.fixture
def peer(mq, own):
    return open_peer(mq, own)


def test_a_loan_is_returned_once_it_is_read_and_its_pool_recalled_when_a_reader_leaves(mq, peer):
    sub = mq.subscriber("t", copy=False)
    show(peer)
    peer.send(loan())
    assert sub.receive(timeout=WAIT).data == PAYLOAD
    assert peer.expect(Kind.RETURN).body == struct.pack("<Q", 0)
    sub.close()
    assert peer.expect(Kind.RECALL).value == POOL


def test_a_loan_may_hold_several_records(sub, peer):
    show(peer, RECORD * 2)
    peer.send(loan(2 * len(RECORD)))
    assert [sub.receive(timeout=WAIT).data for _ in range(2)] == [PAYLOAD] * 2


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (loan(pool=8), "lies in no pool"),
        (loan(offset=4), "malformed"),
        (loan(offset=POOL_SIZE - 8), "lies in no pool"),
        (loan(offset=2**64 - 8), "lies in no pool"),
        (loan(2**63), "lies in no pool"),
        (loan(8), "malformed"),
        (frame(Kind.LOAN, BID, len(RECORD)), "malformed"),
        (loan(len(RECORD) - 8), "partly in a loan"),
        (loan() + loan(), "no credit"),
        (loan() + frame(Kind.FORGET, BID, POOL), "still lent"),
        (frame(Kind.POOL, BID, 8, body=struct.pack("<Q", 4096)), "without its descriptor"),
        (frame(Kind.POOL, BID, POOL, body=struct.pack("<Q", 4096)), "out of place"),
        (frame(Kind.BYPASS), "without its descriptor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_ends_the_connection_and_says_why(mq, peer, sent, cause):
    show(peer)
    peer.send(sent)
    assert cause in peer.expect_rejection()
    assert mq.still_serves()


@pytest.mark.parametrize(
    "fault",
    [
        {"seals": SEALS - F_SEAL_FUTURE_WRITE},
        {"seals": SEALS - F_SEAL_SHRINK},
        {"said_size": 2 * POOL_SIZE},
    ],
)
def test_a_pool_that_a_subscriber_could_write_or_fall_off_is_refused(peer, fault):
    assert not show(peer, **fault)
    peer.send(loan())
    assert "lies in no pool" in peer.expect_rejection()


def test_the_number_of_pools_has_a_limit(peer):
    assert [show(peer, b"", name=name) for name in range(257)] == [True] * 256 + [False]
    peer.send(frame(Kind.FORGET, BID, 256), frame(Kind.FORGET, BID, 0))
    assert show(peer, name=300)


def test_so_do_the_addresses_that_they_take(peer):
    assert not show(peer, size=1 << 37)
    assert show(peer, size=1 << 30)


def test_version_1_has_no_loans(mq, own):
    peer = open_peer(mq, own, 1)
    peer.send(loan())
    assert "unknown frame type" in peer.expect_rejection()
