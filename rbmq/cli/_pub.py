"""`rbmq pub`"""

import contextlib
import os
from collections.abc import Iterator
from typing import Annotated, TypeAlias

import msgspec
import typer

import rbmq
from rbmq._wire.encoding import check_topic
from rbmq.cli._input import Lines, read_whole
from rbmq.cli._options import ONE_TRY, AddressOption, ConfigOption, token
from rbmq.cli._signals import GLANCE, noting_signals
from rbmq.cli._terminal import say
from rocketnet._core import DEFAULT_ADDRESS, PATIENCE, Deadline, Timeout, UsageError, quote

_Headers: TypeAlias = dict[str, str | bytes | int | float | bool]
_JsonValue: TypeAlias = str | Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | float | bool


def pub(
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="Such as flights.JFK.B6.")],
    message: Annotated[str | None, typer.Argument(metavar="MESSAGE", help="The payload.")] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="K=V", help="K=V is a string; K:=75 is JSON. May be repeated."),
    ] = None,
    file: Annotated[
        typer.FileBinaryRead | None,
        typer.Option("--file", metavar="FILE", help="Send a file, or - for stdin, as one message."),
    ] = None,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Publish a message, a file, or each line of stdin.

    It exits with 0 once the broker has routed everything, and with 1 if the broker is gone for
    10 seconds.
    """
    if message is not None and file is not None:
        raise UsageError("give a MESSAGE or --file, not both")
    check_topic(topic)
    headers = _parse_headers(header or [])
    with _impatient_publisher(address, config) as publisher:
        if message is not None:
            publisher.publish(topic, os.fsencode(message), headers)
        elif file is not None:
            publisher.publish(
                topic, read_whole(file.fileno(), publisher._max_message_size), headers
            )
        else:
            _LineSender(publisher, topic, headers).run()
        publisher.flush()


@contextlib.contextmanager
def _impatient_publisher(address: str, config: str | None) -> Iterator[rbmq.Publisher]:
    """It rides out a restart of the broker, but a script must not wait for ever."""
    with rbmq.Publisher(
        address,
        config=config,
        token=token(),
        timeout=ONE_TRY,
        name=f"rbmq-pub-{os.getpid()}",
        give_up_after=PATIENCE,
    ) as publisher:
        try:
            yield publisher
        except rbmq.ConnectionLost:
            # An ordinary close would wait as long again. This one raises if anything is unsent.
            publisher.close(timeout=0)
            raise


def _parse_headers(arguments: list[str]) -> _Headers | None:
    headers: _Headers = {}
    for argument in arguments:
        left, equals, text = argument.partition("=")
        key = left.removesuffix(":")
        if not key or not equals:
            raise UsageError(
                f"bad header {quote(argument)}: write K=V for a string, or K:=75 for JSON"
            )
        if key in headers:
            raise UsageError(f"the header {quote(key)} is given twice; keep one")
        try:
            argument.encode()
            headers[key] = text if key == left else msgspec.json.decode(text, type=_JsonValue)
        except UnicodeEncodeError:
            raise UsageError(f"bad header {quote(argument)}: it is not UTF-8 text") from None
        except msgspec.DecodeError:
            raise UsageError(
                f"bad header {quote(argument)}: after := comes a 64-bit number, true, false or a "
                f'"quoted" string; for plain text write {quote(f"{key}={text}")}'
            ) from None
    return headers or None


class _LineSender:
    """A signal ends its reading of stdin, and it still sends every whole line that it has read."""

    def __init__(self, publisher: rbmq.Publisher, topic: str, headers: _Headers | None) -> None:
        self._publisher, self._topic, self._headers = publisher, topic, headers
        self._queued = 0
        self._last_moment: Deadline | None = None
        self._lines = Lines(lambda: publisher._max_message_size, lambda: bool(self._last_moment))

    def run(self) -> None:
        try:
            with noting_signals(self._stop):
                is_whole = all(map(self._send, self._lines))
        except rbmq.MessageTooLarge as error:
            self._publisher.flush()
            raise rbmq.MessageTooLarge(
                f"stopped at line {self._queued + 1}, with every earlier line sent: {error}"
            ) from None
        if self._last_moment:
            if not is_whole or self._lines.has_more:
                say(f"rbmq: interrupted; stdin from line {self._queued + 1} on was not sent")
            try:
                self._publisher.close(self._last_moment.left())
            except rbmq.Error as loss:
                say(f"rbmq: {loss}")
            raise KeyboardInterrupt

    def _stop(self) -> None:
        self._last_moment = Deadline(PATIENCE)

    def _send(self, lines: list[bytes]) -> bool:
        """False if the time after a signal has run out first."""
        while lines and (not self._last_moment or self._last_moment.left()):
            sent = len(lines)
            try:
                self._publisher.publish_many(self._topic, lines, self._headers, timeout=GLANCE)
            except rbmq.Error as error:
                sent = getattr(error, "sent", 0)
                if not isinstance(error, Timeout):
                    raise
            finally:
                self._queued += sent
            lines = lines[sent:]
        return not lines
