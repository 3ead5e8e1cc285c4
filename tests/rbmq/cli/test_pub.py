import os
import signal

import pytest

import rbmq
from tests.support.waiting import WAIT, until


@pytest.fixture
def arrived(publisher, subscriber):
    """`arrived()` gives the payloads that the broker has routed so far."""

    def arrived():
        publisher.publish("end", b"")
        payloads = []
        while (message := subscriber.receive(timeout=WAIT)).topic != "end":
            payloads.append(message.data)
        return payloads

    return arrived


@pytest.mark.parametrize("payload", [b"", "Zürich".encode(), b"\xff\r\n"])
def test_an_argument_is_sent_byte_for_byte(start, arrived, payload):
    assert start("pub", "t", payload).finish(b"unread") == (0, b"", "")
    assert arrived() == [payload]


def test_headers_are_strings_unless_marked_as_json(start, subscriber):
    given = ["a=75", "b:=75", "c:=1.0", "d:=true", 'e:="x"', "f=", "g=x:=y", "h:i=j"]
    assert start("pub", "t", "x", *(f"--header={each}" for each in given)).finish()[0] == 0
    expected = {"a": "75", "b": 75, "c": 1.0, "d": True, "e": "x", "f": "", "g": "x:=y", "h:i": "j"}
    assert repr(subscriber.receive(timeout=WAIT).headers) == repr(expected)


def test_a_file_is_one_message_byte_for_byte(start, arrived, tmp_path):
    content = b"\xef\xbb\xbf" + bytes(range(256)) + b"\r\n"
    (tmp_path / "blob").write_bytes(content)
    assert start("pub", "t", "--file", tmp_path / "blob").finish()[0] == 0
    assert start("pub", "t", "--file", "-").finish(content)[0] == 0
    assert arrived() == [content, content]


@pytest.mark.parametrize(
    ("stdin", "payloads"),
    [
        (b"", []),
        (b"a\nb\n", [b"a", b"b"]),
        (b"a\nb", [b"a", b"b"]),
        (b"\xef\xbb\xbfa\r\nb\r\n", [b"a", b"b"]),
        (b"\n a \n\n", [b"", b" a ", b""]),
        (b"\xff\0\ra\n", [b"\xff\0\ra"]),
    ],
)
def test_each_line_of_stdin_is_a_message(start, arrived, stdin, payloads):
    assert start("pub", "t").finish(stdin) == (0, b"", "")
    assert arrived() == payloads


def test_a_closed_stdin_is_an_empty_one(start, arrived):
    assert start("pub", "t", preexec_fn=lambda: os.close(0)).finish() == (0, b"", "")
    assert arrived() == []


def test_utf_16_is_refused_rather_than_split_wrongly(start, arrived):
    status, _, err = start("pub", "t").finish("a\nb\n".encode("utf-16"))
    assert (status, arrived()) == (1, [])
    assert "iconv" in err


def test_a_line_leaves_as_soon_as_it_is_whole(start, subscriber):
    command = start("pub", "t")
    command.stdin.write(b"first\nsec")
    assert subscriber.receive(timeout=WAIT).data == b"first"
    command.stdin.write(b"ond\n")
    assert subscriber.receive(timeout=WAIT).data == b"second"


def test_a_line_may_be_larger_than_the_buffer(start, arrived, make_config):
    lines = [b"a", b"x" * 50_000, b"b"]
    command = start("pub", "t", "--config", make_config(buffer_size="4KiB"))
    assert command.finish(b"\n".join(lines)) == (0, b"", "")
    assert arrived() == lines


def test_an_oversize_line_is_named_and_the_earlier_ones_arrive(start, listen, make_config):
    with rbmq.Broker(listen, config=make_config(broker={"max_message_size": 4999})) as strict:
        command = start("pub", "t", "--address", strict.address)
        status, _, err = command.finish(b"a\nb\n" + b"x" * 5000 + b"\nc\n")
        stats = strict.stats()
    assert (status, stats["messages_in"], stats["bytes_in"]) == (1, 2, 2)
    assert "line 3" in err
    assert "max_message_size" in err


def test_it_carries_on_after_a_restart_of_the_broker(start, broker, restart):
    command = start("pub", "t")
    command.stdin.write(b"a\n")
    until(lambda: broker.stats()["messages_in"])
    second = restart()
    assert command.finish(b"later\n")[0] == 0
    assert second.stats()["bytes_in"] == len(b"later")


def test_it_gives_up_on_a_broker_that_stays_away(start, broker):
    command = start("pub", "t", constants={"rbmq.cli._pub.PATIENCE": 0.2})
    command.stdin.write(b"a\n")
    until(lambda: broker.stats()["messages_in"])
    broker.close()
    status, _, err = command.finish(b"b\n")
    assert status == 1
    assert broker.address in err.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_wait_for_stdin(start, broker, arrived, number):
    command = start("pub", "t")
    command.stdin.write(b"a\n")
    until(lambda: broker.stats()["messages_in"])
    command.send_signal(number)
    assert command.wait(WAIT) == 130
    assert command.finish()[2].strip() == ""
    assert arrived() == [b"a"]
