import os
import re
import signal
import time

import pytest

import rbmq
from rbmq.cli._terminal import unread_in
from tests.support.brokers import LIMIT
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
        (b"a\r\r\nb\r", [b"a\r", b"b\r"]),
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


@pytest.mark.parametrize("arguments", [["--file", "/dev/zero"], ["--file", "-"], []])
def test_input_without_end_is_refused_at_the_limit(start, limited, arguments):
    with open("/dev/zero", "rb") as zeros:
        command = start("pub", "t", "--address", limited.address, *arguments, stdin=zeros)
    status, _, err = command.finish()
    assert (status, limited.broker.stats()["messages_in"]) == (1, 0)
    assert f"limit of {LIMIT} bytes" in err


def test_a_line_of_just_the_limit_passes_with_its_mark_and_its_ending(start, limited):
    command = start("pub", "t", "--address", limited.address)
    rest = b"\xef\xbb\xbf" + bytes(LIMIT) + b"\r"
    while rest:  # A signal cuts a write short.
        rest = rest[command.stdin.write(rest) :]
    until(lambda: not unread_in(command.stdin.fileno()))
    assert command.finish(b"\n") == (0, b"", "")
    assert limited.broker.stats()["bytes_in"] == LIMIT


@pytest.mark.parametrize(("arguments", "payload"), [([], b"ab"), (["--file", "-"], b"ab\n")])
def test_a_pause_in_a_non_blocking_stdin_is_not_its_end(start, arrived, arguments, payload):
    command = start("pub", "t", *arguments, preexec_fn=lambda: os.set_blocking(0, False))
    command.stdin.write(b"a")
    until(lambda: not unread_in(command.stdin.fileno()))
    assert command.finish(b"b\n") == (0, b"", "")
    assert arrived() == [payload]


@pytest.fixture
def held_back(start, mq):
    """`held_back()` gives a `pub` with lines in its buffer, in hand and in its pipe; the
    subscriber that has yet to read them; and the lines."""

    def held_back(**options):
        subscriber = mq.subscriber("t")
        command = start("pub", "t", "--address", mq.address, "--config", mq.config, **options)
        os.set_blocking(command.stdin.fileno(), False)
        lines = []

        def is_held():
            while command.stdin.write((line := b"%0999d" % len(lines)) + b"\n"):
                lines.append(line)
            # More than the two buffers hold.
            return len(lines) > 150 and any(
                each["held_by"] for each in mq.broker.stats()["publishers"]
            )

        until(is_held)
        return command, subscriber, lines

    return held_back


def test_after_a_signal_it_sends_every_line_that_was_written_to_it(held_back):
    command, subscriber, lines = held_back()
    command.terminate()
    assert subscriber.receive(timeout=WAIT).data == lines[0]
    command.terminate()
    assert [subscriber.receive(timeout=WAIT).data for _ in lines[1:]] == lines[1:]
    assert command.wait(WAIT) == 130
    assert "rbmq:" not in command.finish()[2]


def test_after_a_signal_it_says_what_it_had_no_time_to_send(held_back):
    command, _, _ = held_back(constants={"rbmq.cli._pub.PATIENCE": 0.2})
    command.terminate()
    assert command.wait(WAIT) == 130
    assert re.search(r"from line \d+ on was not sent\n.* \d+ messages", command.finish()[2])


def test_a_line_that_a_signal_cuts_short_is_named_and_not_sent(start, broker, arrived):
    command = start("pub", "t")
    command.stdin.write(b"a\nhal")
    until(lambda: broker.stats()["messages_in"])
    command.send_signal(signal.SIGINT)
    assert command.finish() == (130, b"", "rbmq: interrupted; stdin from line 2 on was not sent\n")
    assert arrived() == [b"a"]


FORMS = {
    "argument": (["t", "x"], b""),
    "file": (["t", "--file", "-"], b"x"),
    "lines": (["t"], b"x\n"),
    "json": (["--json"], b'{"topic":"t","data":"x"}\n'),
}


@pytest.mark.parametrize(("arguments", "stdin"), FORMS.values(), ids=FORMS)
def test_each_form_takes_a_ttl(start, arrived, subscriber, arguments, stdin):
    assert start("pub", *arguments, "--ttl", "10ms").finish(stdin)[0] == 0
    time.sleep(0.02)
    assert (arrived(), subscriber.expired) == ([], 1)


def test_an_urgent_message_overtakes(run, publisher, subscriber):
    publisher.publish("t", b"usual")
    publisher.flush(WAIT)
    assert run("pub", "t", "urgent", "--urgent", "--ttl", "1h")[0] == 0
    assert [subscriber.receive(WAIT).data for _ in range(2)] == [b"urgent", b"usual"]


@pytest.mark.parametrize("command", ["pub", "request"])
@pytest.mark.parametrize(("ttl", "cause"), [("0", "above 0"), ("5 years", "unknown unit")])
def test_a_bad_ttl_is_refused(run, command, ttl, cause):
    status, _, err = run(command, "t", "x", "--ttl", ttl)
    assert (status, cause in err) == (2, True)
