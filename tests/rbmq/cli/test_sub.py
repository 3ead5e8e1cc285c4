import io
import json
import os
import signal

import pytest

import rbmq
from rbmq.cli._terminal import unread_in
from tests.support.waiting import WAIT, background, until

UNRULY = "\x1b]0;title\x07\x9b2J\u202e\r\nZürich"


@pytest.fixture
def sub(start, broker):
    def sub(*arguments, **options):
        command = start("sub", *arguments, **options)
        assert command.err_line() == "subscribed\n"
        return command

    return sub


def test_it_prints_count_payloads_that_match_any_pattern(sub, publisher):
    command = sub("a.*", "b.>", "--count", "2")
    for topic in ["a.1", "c", "b.1.2", "a.2"]:
        publisher.publish(topic, topic)
    assert command.finish() == (0, b"a.1\nb.1.2\n", "")


def test_where_chooses_by_headers(sub, publisher):
    command = sub("t", "--where", "carrier = 'UA' AND delay > 60", "--count", "1")
    for carrier, delay in [("UA", 60), ("B6", 61), ("UA", 61)]:
        publisher.publish("t", f"{carrier} {delay}", {"carrier": carrier, "delay": delay})
    assert command.finish() == (0, b"UA 61\n", "")


def test_a_bad_filter_is_wrong_usage_and_is_pointed_at(start, broker):
    status, output, errors = start("sub", "t", "--where", "a == '\x1b'").finish()
    assert (status, output) == (2, b"")
    assert errors.splitlines()[1:] == ["    a == '?'", "       ^"]


def test_a_pipe_gets_each_payload_at_once_and_unchanged(sub, publisher):
    command = sub("t")
    for payload in [b"\xff\0\x1b[2J", b""]:
        publisher.publish("t", payload)
        assert command.out_line() == payload + b"\n"


@pytest.mark.every_transport
def test_a_flood_passes_from_pub_to_sub_whole_and_in_order(start, sub):
    lines = b"".join(b"%050d\n" % number for number in range(300_000))
    output = background(sub("t", "--count", "300000").finish)
    assert start("pub", "t").finish(lines) == (0, b"", "")
    assert output.result(WAIT) == (0, lines, "")


def test_json_keeps_text_binary_and_header_types_apart(sub, publisher):
    command = sub("t", "--json", "--count", "2")
    publisher.publish("t", "two\nlines", {"n": 75, "s": "75", "b": b"\0", "x": float("nan")})
    publisher.publish("t", b"\xff")
    assert [json.loads(line) for line in command.finish()[1].splitlines()] == [
        {
            "topic": "t",
            "data": "two\nlines",
            "headers": {"n": 75, "s": "75", "b": "AA==", "x": None},
            "exact_headers": {"b": "bytes", "x": "nan"},
        },
        {"topic": "t", "data_base64": "/w==", "headers": {}},
    ]


def test_a_terminal_is_shown_control_characters_and_does_not_obey_them(sub, publisher, terminal):
    device, next_line = terminal
    sub("t", stdout=device)
    publisher.publish("t", UNRULY.encode() + b"\xff")
    assert next_line() == r"\x1b]0;title\x07\x9b2J\u202e\r\nZürich\xff" + "\n"


def test_json_on_a_terminal_is_harmless_and_means_the_same(sub, publisher, terminal):
    device, next_line = terminal
    sub("t", "--json", stdout=device)
    publisher.publish("t", UNRULY, {"note": UNRULY})
    line = next_line().removesuffix("\n")
    assert line.isprintable()
    assert json.loads(line) == {"topic": "t", "data": UNRULY, "headers": {"note": UNRULY}}


def test_raw_adds_nothing_to_the_payloads(sub, publisher):
    command = sub("t", "--raw", "--count", "3")
    publisher.publish_many("t", [bytes(range(256)), b"", b"x"])
    assert command.finish() == (0, bytes(range(256)) + b"x", "")


def test_raw_is_still_harmless_on_a_terminal(sub, publisher, terminal):
    device, next_line = terminal
    command = sub("t", "--raw", "--count", "2", stdout=device)
    publisher.publish_many("t", [b"\x1b[2J\n", b"\xff"])
    assert command.finish()[0] == 0
    os.write(device, b"\n")
    assert next_line() == r"\x1b[2J\n\xff" + "\n"


def test_a_reader_that_leaves_ends_it_quietly(sub, publisher):
    command = sub("t")
    command.stdout.close()
    publisher.publish("t", b"x")
    assert (command.wait(WAIT), command.stderr.read()) == (0, b"")


def test_a_member_whose_reader_leaves_takes_no_more_of_the_groups_messages(sub):
    command = sub("t", "--group", "g")
    command.stdout.close()
    assert (command.wait(WAIT), command.stderr.read()) == (0, b"")


def test_a_member_fails_if_its_reader_leaves_messages_unread(sub, publisher):
    command = sub("t", "--group", "g")
    publisher.publish("t", b"job")
    until(lambda: unread_in(command.stdout.fileno()))
    command.stdout.close()
    assert command.wait(WAIT) == 1
    assert "unread" in command.err_line()


def test_a_non_blocking_stdout_is_waited_for(sub, publisher):
    command = sub("t", "--count", "1", preexec_fn=lambda: os.set_blocking(1, False))
    publisher.publish("t", payload := b"x" * (2 << 20))
    assert command.finish() == (0, payload + b"\n", "")


def test_after_a_signal_it_writes_all_that_was_routed_to_it(sub, publisher):
    command = sub("t")
    lines = [b"%099d" % number for number in range(20_000)]
    publisher.publish_many("t", lines)
    publisher.flush(WAIT)
    command.terminate()
    assert command.finish() == (0, b"\n".join([*lines, b""]), "")


def test_a_full_disk_exits_1(sub, publisher):
    with open("/dev/full", "wb") as full:
        command = sub("t", stdout=full)
    publisher.publish("t", b"x")
    status, _, err = command.finish()
    assert status == 1
    assert "No space left" in err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_line_being_written_end_and_exits_0(sub, publisher, number):
    command = sub("t")
    more_than_a_pipe_holds = b"x" * (2 << 20)
    publisher.publish("t", more_than_a_pipe_holds)
    first = background(command.stdout.read, 1).result(WAIT)
    command.send_signal(number)
    status, rest, err = command.finish()
    assert (status, first + rest, err) == (0, more_than_a_pipe_holds + b"\n", "")


def test_sigterm_ends_it_even_if_nobody_reads(sub, publisher):
    command = sub("t", constants={"rbmq.cli._printer._SECONDS_TO_FINISH_WRITING": 0.2})
    publisher.publish("t", b"x" * (2 << 20))
    background(command.stdout.read, 1).result(WAIT)
    command.terminate()
    assert command.wait(WAIT) == 1
    assert "nothing reads stdout" in command.err_line()


def test_a_signal_before_the_count_is_reached_exits_1(sub):
    command = sub("t", "--count", "5")
    command.terminate()
    assert command.finish() == (1, b"", "rbmq: stopped after 0 of 5 messages\n")


def test_it_carries_on_after_a_restart_of_the_broker(sub, publisher, restart, config):
    command = sub("t", "--count", "2")
    publisher.publish("t", b"before")
    publisher.close()
    broker = restart()
    assert any("has reconnected" in line for line in iter(command.err_line, ""))
    with rbmq.Publisher(broker.address, config=config) as later:
        later.publish("t", b"after")
    assert command.finish()[:2] == (0, b"before\nafter\n")


def test_after_a_gap_it_says_so_carries_on_and_exits_1(run, publisher, monkeypatch):
    class Returning(rbmq.Subscriber):
        def __init__(self, *arguments, on_gap, **options):
            super().__init__(*arguments, on_gap=on_gap, **options)
            on_gap(rbmq.Gap("away", 7))
            publisher.publish("t", b"after")

    monkeypatch.setattr(rbmq, "Subscriber", Returning)
    status, out, err = run("sub", "t", "--count", "1")
    assert (status, out) == (1, b"after\n")
    assert "missed 7 messages after line 0 (away)" in err


def test_a_signal_ends_the_wait_for_a_broker_that_has_gone(sub, broker):
    command = sub("t")
    broker.close()
    assert "trying to reconnect" in command.err_line()
    command.terminate()
    assert command.finish()[:2] == (0, b"")


def test_the_members_of_a_group_share_the_messages(sub, publisher):
    members = [sub("t", "--group", "g", "--count", "2") for _ in range(2)]
    publisher.publish_many("t", ["1", "2", "3", "4"])
    ends = [member.finish() for member in members]
    assert [(status, len(out.split()), err) for status, out, err in ends] == [(0, 2, "")] * 2
    assert sorted(line for _, out, _ in ends for line in out.split()) == [b"1", b"2", b"3", b"4"]


@pytest.fixture
def overrun(sub, publisher, make_config):
    """`overrun(policy)` floods a `sub` whose output nobody has read yet."""

    def overrun(policy):
        command = sub("t", "--on-slow", policy, "--config", make_config(buffer_size="4KiB"))
        publisher.publish_many("t", [b"x" * 999] * 1000)
        publisher.flush(WAIT)
        return command

    return overrun


def test_on_slow_drop_holds_nobody_back_and_warns(overrun, broker):
    command = overrun("Drop")
    assert "has dropped" in command.err_line()
    (entry,) = broker.stats()["subscribers"]
    size = (1000 - entry["dropped"]) * 1000
    printed = background(io.BufferedReader(command.stdout).read, size).result(WAIT)
    assert printed == (b"x" * 999 + b"\n") * entry["messages"]


def test_on_slow_drop_oldest_ends_with_the_newest(overrun, publisher):
    command = overrun("drop_oldest")
    publisher.publish("t", b"newest")
    assert "has dropped" in command.err_line()
    lines = iter(io.BufferedReader(command.stdout).readline, b"newest\n")
    assert len(background(list, lines).result(WAIT)) < 1000


def test_on_slow_disconnect_exits_1_after_whole_lines(overrun):
    status, out, err = overrun("disconnect").finish()
    assert (status, set(out.splitlines())) == (1, {b"x" * 999})
    assert "cut this subscriber off" in err
