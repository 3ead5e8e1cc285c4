"""`rbmq sub`"""

import contextlib
import os
import threading
from collections.abc import Callable
from datetime import datetime
from typing import Annotated

import msgspec
import typer

import rbmq
from rbmq._client.reading import Start
from rbmq._wire.protocol import OnSlow
from rbmq.cli._options import ONE_TRY, AddressOption, ConfigOption, token
from rbmq.cli._signals import GLANCE, on_stop
from rbmq.cli._terminal import (
    STDOUT,
    printable_bytes,
    printable_json,
    reader_has_left,
    say,
    unread_in,
    write,
)
from rocketnet._core import DEFAULT_ADDRESS, quote

_BATCH = 4096
_SECONDS_TO_FINISH_WRITING = 10


def sub(
    patterns: Annotated[
        list[str],
        typer.Argument(
            metavar="PATTERN",
            help="A topic, where * is any one token and a final > is the rest. "
            "Quote it for the shell: 'flights.>'.",
        ),
    ],
    count: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Exit after N messages.")
    ] = None,
    json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print topic, data and headers as a JSON object; "
            "with --log, also offset and timestamp.",
        ),
    ] = False,
    group: Annotated[
        str | None,
        typer.Option(metavar="G", help="Share the messages with the other members of this group."),
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(
            metavar="W",
            help="A SQL condition on headers, such as \"carrier = 'UA' AND delay > 60\".",
        ),
    ] = None,
    on_slow: Annotated[
        OnSlow | None,
        typer.Option(
            case_sensitive=False,
            help="When it falls behind: hold the publishers back, skip messages, or exit with 1. "
            "Default: block, or drop if the config turns flow_control off.",
        ),
    ] = None,
    log: Annotated[
        str | None,
        typer.Option(metavar="L", help="Read this log, and then what is appended to it."),
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            metavar="S",
            help="Where in the log: earliest, latest, an offset, or a time with its zone, such as "
            "2026-01-31T09:00Z. Default: latest.",
        ),
    ] = None,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Print the messages that match, one per line.

    Once it says "subscribed" on stderr, every later message reaches it. If the broker goes away,
    it waits for it. If it misses messages meanwhile, it says so, and exits with 1 in the end.
    """
    if log is None and start is not None:
        raise typer.BadParameter("only a log has a start; add --log", param_hint="--start")
    if log is not None and on_slow is not None:
        raise typer.BadParameter(
            "the reader of a log holds nobody back and misses nothing; leave it out",
            param_hint="--on-slow",
        )
    printer = _Printer(_json_lines if json else _payload_lines, count, in_group=group is not None)
    name = f"rbmq-sub-{os.getpid()}"
    with rbmq.Subscriber(
        address,
        *patterns,
        group=group,
        where=where,
        on_slow=on_slow,
        log=log,
        start="latest" if start is None else _parse_start(start),
        # Without it, the reader of a log fails at a gap.
        on_gap=printer.note_gap if log is None else None,
        config=config,
        token=token(),
        timeout=ONE_TRY,
        name=name,
    ) as subscriber:
        on_stop(lambda: printer.stop(subscriber, patterns if log is None else None))
        say("subscribed")
        printer.run(subscriber)


def _parse_start(typed: str) -> Start:
    text = typed.strip().upper()
    if text in ("EARLIEST", "LATEST"):
        return "earliest" if text == "EARLIEST" else "latest"
    try:
        start = int(text) if text.isdecimal() else datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(
            f"expected earliest, latest, an offset or a time such as 2026-01-31T09:00Z, "
            f"not {quote(typed)}",
            param_hint="--start",
        ) from None
    if isinstance(start, datetime) and start.tzinfo is None:
        raise typer.BadParameter(
            f"{typed!r} has no time zone; write {start.isoformat()}Z for UTC, "
            f"or a zone such as +02:00 in place of the Z",
            param_hint="--start",
        )
    return start


class _Printer:
    """Writes a subscriber's messages to stdout, and fails in the end if any went missing."""

    def __init__(
        self,
        lines_of: Callable[[list[rbmq.Message], bool], list[bytes]],
        count: int | None,
        *,
        in_group: bool,
    ) -> None:
        self._lines_of, self._count, self._in_group = lines_of, count, in_group
        self._terminal = os.isatty(STDOUT)
        self._no_more_is_routed = threading.Event()
        self._written = 0
        self._has_missed = False

    def note_gap(self, gap: rbmq.Gap) -> None:
        if gap.reason != "dropped":  # The user chose that, and a warning has the count.
            self._has_missed = True
            amount = "an unknown number of" if gap.count is None else gap.count
            say(f"rbmq: missed {amount} messages after line {self._written} ({gap.reason})")

    def stop(self, subscriber: rbmq.Subscriber, live_patterns: list[str] | None) -> None:
        """On another thread. It ends `run` between two batches, so that no line is cut short."""
        give_up = threading.Timer(_SECONDS_TO_FINISH_WRITING, _give_up)
        give_up.daemon = True
        give_up.start()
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
            with contextlib.suppress(rbmq.Closed):
                self._print_all(subscriber)
        except BrokenPipeError:
            # A reader that has seen enough, such as head(1), is no failure.
            if self._in_group and unread_in(STDOUT):
                raise _unread_jobs() from None
        else:
            if self._count not in (None, self._written):
                raise rbmq.Error(f"stopped after {self._written} of {self._count} messages")
        if self._has_missed:
            raise rbmq.Error("the output has gaps; to miss nothing, read a log with --log")

    def _print_all(self, subscriber: rbmq.Subscriber) -> None:
        # Whatever has arrived: a lone message is written at once, and a flood in few writes.
        # A member takes one at a time, since its group can take back only what it has not.
        most = 1 if self._in_group else _BATCH
        while self._written != self._count:
            if reader_has_left():
                raise BrokenPipeError
            is_last_look = self._no_more_is_routed.is_set()
            wanted = min(most, self._count - self._written) if self._count else most
            try:
                batch = subscriber.receive_many(wanted, timeout=GLANCE)
            except TimeoutError:
                if is_last_look:
                    return
            else:
                self._write(batch)

    def _write(self, batch: list[rbmq.Message]) -> None:
        try:
            write(b"\n".join([*self._lines_of(batch, self._terminal), b""]))
        except BrokenPipeError:
            if self._in_group:
                raise _unread_jobs() from None
            raise
        self._written += len(batch)


def _unread_jobs() -> rbmq.Error:
    return rbmq.Error("the reader of stdout left messages of the group unread, which are lost")


def _unsubscribe(subscriber: rbmq.Subscriber, patterns: list[str]) -> None:
    with contextlib.suppress(rbmq.Error):
        for pattern in patterns:
            subscriber.unsubscribe(pattern)


def _give_up() -> None:
    say("rbmq: nothing reads stdout, or too slowly; the last messages were not written")
    os._exit(1)


def _payload_lines(batch: list[rbmq.Message], terminal: bool) -> list[bytes]:
    lines = [message.data for message in batch]
    return list(map(printable_bytes, lines)) if terminal else lines


def _json_lines(batch: list[rbmq.Message], terminal: bool) -> list[bytes]:
    lines = [_to_json(message) for message in batch]
    if terminal:
        return [printable_json(line.decode()).encode() for line in lines]
    return lines


def _to_json(message: rbmq.Message) -> bytes:
    data: str | bytes
    try:
        key, data = "data", message.data.decode()
    except UnicodeDecodeError:
        key, data = "data_base64", message.data
    fields: dict[str, object] = {"topic": message.topic, key: data, "headers": message.headers}
    if message.offset is not None:
        fields |= {"offset": message.offset, "timestamp": message.timestamp}
    return msgspec.json.encode(fields)
