"""How `rbmq sub` writes messages to stdout, and how it stops."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

import rbmq
from rbmq.cli._consumer_output import ConsumerOutput
from rbmq.cli._json_form import object_of
from rbmq.cli._signals import GLANCE
from rbmq.cli._terminal import (
    STDOUT,
    printable_bytes,
    printable_json,
    reader_has_left,
    say,
    unread_in,
    write,
)

_BATCH = 4096
_SECONDS_TO_FINISH_WRITING = 10


class Form(NamedTuple):
    lines_of: Callable[[list[rbmq.Message], bool, bool], list[bytes]]
    """Is told whether they are for a terminal, and whether they are of a sharded log."""
    ending: bytes


class Printer:
    """Writes a subscriber's messages to stdout, and fails in the end if any went missing."""

    def __init__(
        self, form: Form, count: int | None, *, has_end: bool, in_group: bool, commits: bool
    ) -> None:
        self._form, self._count, self._has_end = form, count, has_end
        self._in_group, self._commits = in_group, commits
        self._terminal = os.isatty(STDOUT)
        self._no_more_is_routed = threading.Event()
        self._written = 0
        self._has_missed = self._is_at_end = self._is_stopping = self._has_written_all = False

    def note_gap(self, gap: rbmq.Gap) -> None:
        if gap.reason != "dropped":  # The user chose that, and a warning has the count.
            self._has_missed = True
            amount = "an unknown number of" if gap.count is None else gap.count
            say(f"rbmq: missed {amount} messages after line {self._written} ({gap.reason})")

    def stop(self, subscriber: rbmq.Subscriber, live_patterns: list[str] | None) -> None:
        """On another thread. It ends `run` between two batches, so that no line is cut short."""
        give_up = threading.Timer(_SECONDS_TO_FINISH_WRITING, self._give_up)
        give_up.daemon = True
        give_up.start()
        if self._commits:  # It still needs the subscriber.
            self._is_stopping = True
            return
        # A log keeps what has arrived, a group takes it back, and a person has seen enough.
        if live_patterns is None or self._in_group or self._terminal:
            subscriber.close()
            return
        leaving = threading.Thread(
            target=_unsubscribe, args=(subscriber, live_patterns), daemon=True
        )
        leaving.start()
        while leaving.is_alive() and subscriber.connected:
            leaving.join(GLANCE)
        self._no_more_is_routed.set()

    def run(self, subscriber: rbmq.Subscriber) -> None:
        try:
            with contextlib.suppress(rbmq.Closed), self._output_for(subscriber) as output:
                self._print_all(subscriber, output)
        except BrokenPipeError:
            # A reader that has seen enough, such as head(1), is no failure.
            if self._in_group and unread_in(STDOUT):
                raise _unread_jobs() from None
        else:
            self._check_complete()
        if self._has_missed:
            raise rbmq.Error("the output has gaps; to miss nothing, read a log with --log")

    def _check_complete(self) -> None:
        if self._is_at_end or self._written == self._count:
            return
        if self._count:
            raise rbmq.Error(f"stopped after {self._written} of {self._count} messages")
        if self._has_end:
            raise rbmq.Error(f"stopped after {self._written} messages, before the end")

    @contextlib.contextmanager
    def _output_for(self, subscriber: rbmq.Subscriber) -> Iterator[ConsumerOutput | None]:
        if not self._commits:
            yield None
            return
        output, has_failed = ConsumerOutput(subscriber), False
        try:
            yield output
        except (rbmq.Error, OSError) as error:
            has_failed = not isinstance(error, BrokenPipeError)
            raise
        finally:
            output.await_reader()
            self._has_written_all = True
            try:
                output.close()
            except rbmq.Error:
                if not has_failed:  # Otherwise the first failure is the one to tell of.
                    raise

    def _print_all(self, subscriber: rbmq.Subscriber, output: ConsumerOutput | None) -> None:
        # Whatever has arrived: a lone message is written at once, and a flood in few writes.
        # A member takes one at a time, since its group can take back only what it has not.
        most = 1 if self._in_group else _BATCH
        is_sharded = subscriber._shard_count > 1
        while self._written != self._count and not self._is_stopping:
            if reader_has_left():
                raise BrokenPipeError
            if output:
                output.check()
            is_last_look = self._no_more_is_routed.is_set()
            wanted = min(most, self._count - self._written) if self._count else most
            try:
                batch = subscriber.receive_many(wanted, timeout=GLANCE)
            except TimeoutError:
                if is_last_look:
                    return
            except EOFError:
                self._is_at_end = True
                return
            else:
                lines = self._form.lines_of(batch, self._terminal, is_sharded)
                if output:
                    self._write_in_pieces(output.write(lines, self._form.ending, batch))
                else:
                    self._write(lines)

    def _write_in_pieces(self, pieces: Iterator[int]) -> None:
        for count in pieces:
            self._written += count
            if self._is_stopping:
                return

    def _write(self, lines: list[bytes]) -> None:
        try:
            write(self._form.ending.join([*lines, b""]))
        except BrokenPipeError:
            if self._in_group:
                raise _unread_jobs() from None
            raise
        self._written += len(lines)

    def _give_up(self) -> None:
        if self._has_written_all:  # The last commit has a limit of its own.
            return
        outcome = "committed, and will be repeated" if self._commits else "written"
        say(f"rbmq: nothing reads stdout, or too slowly; the last messages were not {outcome}")
        os._exit(1)


def _unread_jobs() -> rbmq.Error:
    return rbmq.Error("the reader of stdout left messages of the group unread, which are lost")


def _unsubscribe(subscriber: rbmq.Subscriber, patterns: list[str]) -> None:
    with contextlib.suppress(rbmq.Error):
        for pattern in patterns:
            subscriber.unsubscribe(pattern)


def _payloads(batch: list[rbmq.Message], terminal: bool, is_sharded: bool) -> list[bytes]:
    payloads = [message.data for message in batch]
    return list(map(printable_bytes, payloads)) if terminal else payloads


def _objects(batch: list[rbmq.Message], terminal: bool, is_sharded: bool) -> list[bytes]:
    lines = [msgspec.json.encode(object_of(message, is_sharded)) for message in batch]
    if terminal:
        return [printable_json(line.decode()).encode() for line in lines]
    return lines


LINES, RAW, JSON = Form(_payloads, b"\n"), Form(_payloads, b""), Form(_objects, b"\n")
