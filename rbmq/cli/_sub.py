"""`rbmq sub`"""

import contextlib
import os
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import msgspec
import typer

import rbmq
from rbmq._client.reading import Start
from rbmq._wire.protocol import OnSlow
from rbmq.cli._options import ONE_TRY, AddressOption, ConfigOption, token
from rbmq.cli._signals import on_stop
from rbmq.cli._terminal import STDOUT, printable_bytes, printable_json, say, write
from rocketnet._core import DEFAULT_ADDRESS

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
    it waits for it and subscribes again.
    """
    if log is None and start is not None:
        raise typer.BadParameter("only a log has a start; add --log", param_hint="--start")
    if log is not None and on_slow is not None:
        raise typer.BadParameter(
            "the reader of a log holds nobody back and misses nothing; leave it out",
            param_hint="--on-slow",
        )
    terminal = os.isatty(STDOUT)
    name = f"rbmq-sub-{os.getpid()}"
    with rbmq.Subscriber(
        address,
        *patterns,
        group=group,
        where=where,
        on_slow=on_slow,
        log=log,
        start="latest" if start is None else _parse_start(start),
        config=config,
        token=token(),
        timeout=ONE_TRY,
        name=name,
    ) as subscriber:
        on_stop(lambda: _stop(subscriber))
        say("subscribed")
        # A reader that has seen enough, such as head(1), is no failure.
        with contextlib.suppress(BrokenPipeError):
            for batch in _batches(subscriber, count):
                lines = _json_lines(batch, terminal) if json else _payload_lines(batch, terminal)
                write(b"\n".join([*lines, b""]))


def _parse_start(typed: str) -> Start:
    text = typed.strip().upper()
    if text in ("EARLIEST", "LATEST"):
        return "earliest" if text == "EARLIEST" else "latest"
    try:
        start = int(text) if text.isdecimal() else datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(
            f"expected earliest, latest, an offset or a time such as 2026-01-31T09:00Z, "
            f"not {typed!r}",
            param_hint="--start",
        ) from None
    if isinstance(start, datetime) and start.tzinfo is None:
        raise typer.BadParameter(
            f"{typed!r} has no time zone; write {start.isoformat()}Z for UTC, "
            f"or a zone such as +02:00 in place of the Z",
            param_hint="--start",
        )
    return start


def _stop(subscriber: rbmq.Subscriber) -> None:
    """End the main thread's loop between two batches, so that no line is cut short."""
    subscriber.close()
    time.sleep(_SECONDS_TO_FINISH_WRITING)
    say("rbmq: nothing reads stdout; the last messages were not written")
    os._exit(1)


def _batches(subscriber: rbmq.Subscriber, count: int | None) -> Iterator[list[rbmq.Message]]:
    """Whatever has arrived: a lone message is written at once, and a flood in few writes."""
    received = 0
    try:
        while received != count:
            batch = subscriber.receive_many(min(_BATCH, count - received) if count else _BATCH)
            received += len(batch)
            yield batch
    except rbmq.Closed:
        if count:
            raise rbmq.Error(f"stopped after {received} of {count} messages") from None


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
