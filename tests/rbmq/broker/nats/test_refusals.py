"""Bad input is refused quickly, in bounded memory, and publishes nothing."""

import contextlib
import socket
import time

import pytest

import rbmq
import rocketbufs
from tests.support.brokers import receive_until
from tests.support.children import pause, say
from tests.support.nats import PING, Err, Msg, Talker, connect, header_text, pub
from tests.support.proxy import endpoint
from tests.support.resources import leaks, peak_resident_bytes
from tests.support.waiting import SILENCE, WAIT, until

UNKNOWN, MALFORMED = "Unknown Protocol Operation", "Parser Error"
TOO_LONG = "maximum control line exceeded"
FATAL = {
    "an unknown verb": (b"SEND t 1\r\n", UNKNOWN),
    "the start of one": (b"X", UNKNOWN),
    "a long line": (b"PUB " + b"t" * 5000 + b" 1\r\nx\r\n", TOO_LONG),
    "a line that never ends": (b"SUB " + b"t" * 5000, TOO_LONG),
    "no size": (b"PUB t\r\n", MALFORMED),
    "a negative size": (b"PUB t -1\r\n", MALFORMED),
    "a size past 64 bits": (b"PUB t 18446744073709551617\r\nx\r\n", MALFORMED),
    "a size that is too small": (b"PUB t 3\r\nhello\r\n", UNKNOWN),
    "a size that is too large": (b"PUB t 7\r\nhello\r\nPING\r\n", UNKNOWN),
    "a wrong size on a large message": (b"PUB t 90000\r\n" + bytes(90_001) + b"\r\n", UNKNOWN),
    "a size past max_payload": (b"PUB t 100001\r\n", "Maximum Payload Violation"),
    "headers larger than their message": (b"HPUB t 9 3\r\n", MALFORMED),
    "too many words": (b"SUB a b c d\r\n", MALFORMED),
    "options that are not JSON": (b"CONNECT {verbose\r\n", MALFORMED),
    "options of the wrong type": (b'CONNECT {"verbose": "yes"}\r\n', MALFORMED),
    "options nested deeply": (b'CONNECT {"a":' + b"[" * 4000 + b"\r\n", MALFORMED),
}
HARMLESS = {
    "a wildcard": (pub("t.*"), "wildcard"),
    "an empty token": (pub("t..x"), "empty"),
    "a long subject": (pub("t" * 256), "255"),
    "a subject that is not UTF-8": (b"PUB \xff 0\r\n\r\n", "UTF-8"),
    "headers that are not NATS's": (pub("t", headers=b"HTTP/1.1\r\n\r\n"), "NATS/1.0"),
    "large headers": (pub("t", headers=header_text("A: " + "b" * 70_000)), "too large"),
    "many headers": (pub("t", headers=header_text(*["A: b"] * 1001)), "1,000"),
    "a long header name": (pub("t", headers=header_text("A" * 256 + ": b")), "255"),
}


@pytest.fixture
def mq(start):
    return start({"max_message_size": 100_000, "data_dir": None})


def published(mq, sub):
    with mq.publisher() as last:
        last.publish("end", b"")
    return [message.data for message in receive_until(sub, "end")]


@pytest.mark.parametrize(("bad", "error"), FATAL.values(), ids=FATAL)
def test_broken_framing_ends_the_connection_after_what_came_before(mq, caplog, bad, error):
    sub, talker = mq.subscriber(">"), mq.talker()
    assert talker.send(pub("t", b"before"), bad).until(None) == [Err(error)]
    talker.close()
    until(lambda: error in caplog.text)
    assert published(mq, sub) == [b"before"]


@pytest.mark.parametrize(("bad", "cause"), HARMLESS.values(), ids=HARMLESS)
def test_a_message_that_cannot_be_routed_is_refused_by_itself(mq, bad, cause):
    error, message = mq.talker(">").sync(bad, pub("t", b"after"))
    assert error.text.startswith("Permissions Violation for Publish to")
    assert cause in error.text
    assert message == Msg("t", "1", b"after")


@pytest.mark.parametrize("pattern", ["a..b", "a.>.b", "t" * 256])
def test_a_malformed_pattern_is_refused_by_itself(mq, pattern):
    assert mq.talker().sync(f"SUB {pattern} 1") == [Err("Invalid Subject")]


@pytest.mark.parametrize("size", [10, 90_000])
def test_a_message_that_is_cut_short_is_not_published(mq, size):
    sub, talker = mq.subscriber(">"), mq.talker()
    talker.send(pub("t", bytes(size))[:-2]).close()
    until(lambda: mq.broker.stats()["connections"] == 1)
    assert published(mq, sub) == []


def answer_to(address, request):
    with socket.create_connection(endpoint(address), WAIT) as raw, raw.makefile("rb") as stream:
        raw.sendall(request)
        assert stream.readline().startswith(b"INFO ")
        with contextlib.suppress(ConnectionResetError):
            return stream.read()


@pytest.mark.tcp_only
@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "CONNECT"])
def test_a_web_request_cannot_publish(mq, method):
    sub = mq.subscriber(">")
    request = f"{method} / HTTP/1.1\r\nHost: x\r\n\r\n".encode() + connect() + pub("t", b"smuggled")
    assert answer_to(mq.nats_address, request).startswith(b"-ERR")
    assert published(mq, sub) == []


@pytest.mark.tcp_only
@pytest.mark.parametrize(
    ("said", "error"),
    [
        (b"", b"Authentication Timeout"),
        (b"CONN", b"Authentication Timeout"),
        (connect() + b"PUB t 100\r\nshort\r\n", b"Stale Connection"),
    ],
)
def test_a_client_that_falls_silent_is_cut_off(start, said, error):
    mq = start(peer_timeout=SILENCE / 4)
    assert answer_to(mq.nats_address, said) == b"-ERR '%s'\r\n" % error
    assert mq.broker.stats()["messages_in"] == 0


@pytest.mark.tcp_only
def test_a_client_of_our_own_is_told_that_this_is_not_its_port(mq):
    with pytest.raises(rbmq.ConnectionLost, match="NATS"):
        rocketbufs.Connection(mq.nats_address, timeout=WAIT)


def serve(listen):
    with rbmq.Broker(
        listen, config=rbmq.Config(broker={"nats": listen, "max_message_size": "1MiB"})
    ) as broker:
        say(broker.nats_address)
        pause()


def flood(address, start, more):
    """Sends without reading, until it is cut off or held back."""
    with contextlib.closing(Talker(address)) as talker:
        talker.send(connect(), start).socket.settimeout(SILENCE / 2)
        deadline = time.monotonic() + WAIT
        with contextlib.suppress(OSError):
            while True:
                talker.send(more)
                assert time.monotonic() < deadline


@pytest.mark.slow
@pytest.mark.tcp_only
@pytest.mark.memory_figures
@pytest.mark.parametrize(
    ("start", "more"),
    [
        (b"PUB ", b"t" * 65536),
        (b"PUB t 999999999999\r\n", bytes(65536)),
        (b"", b"PING\r\n" * 10_000),
        (b"", pub("*") * 5000),
        (b"SUB t 1\r\n", pub("t", bytes(1000)) * 64),
        (
            b"".join(b"SUB t %d\r\nUNSUB %d 1\r\n" % (n, n) for n in range(200)),
            pub("t", bytes(900_000)),
        ),
        (b"".join(b"SUB r %d\r\n" % n for n in range(1000)), pub("t", reply="r") * 4000),
    ],
    ids=[
        "a line",
        "a payload",
        "pings",
        "refused messages",
        "messages to itself",
        "counts",
        "answers",
    ],
)
def test_a_flood_from_a_client_that_never_reads_takes_bounded_memory(spawn, listen, start, more):
    broker = spawn(serve, listen)
    address = broker.hear()
    before = peak_resident_bytes(broker.pid)
    flood(address, start, more)
    assert peak_resident_bytes(broker.pid) - before < 48 << 20
    with contextlib.closing(Talker(address)) as talker:
        assert talker.send(PING).read() == "PONG"


@pytest.mark.tcp_only
def test_connections_leave_nothing_behind(mq):
    def visit():
        with contextlib.closing(Talker(mq.nats_address)) as talker:
            talker.sync(connect(), "SUB t 1", "SUB t g 2", pub("t", b"x"))

    assert not leaks(visit)
