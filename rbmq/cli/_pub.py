"""`rbmq pub`"""

import abc
import contextlib
import os
from collections.abc import Iterator
from typing import Annotated, TypeAlias

import msgspec
import typer

import rbmq
from rbmq._wire.encoding import check_topic
from rbmq.cli._handling import Handling, TtlOption, UrgentOption
from rbmq.cli._input import Lines, read_whole, too_large
from rbmq.cli._json_form import Headers, Parts, parts_of
from rbmq.cli._options import ONE_TRY, AddressOption, ConfigOption, token
from rbmq.cli._signals import GLANCE, noting_signals
from rbmq.cli._terminal import STDIN, say
from rocketnet._core import DEFAULT_ADDRESS, PATIENCE, Deadline, Timeout, UsageError, quote

_JsonValue: TypeAlias = str | Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | float | bool
# JSON takes up to six characters for a byte, and a line also has a topic and headers.
_MOST_GROWTH, _MOST_BESIDE_DATA = 6, 1 << 20


def pub(
    topic: Annotated[
        str | None,
        typer.Argument(
            metavar="TOPIC",
            help="Such as flights.JFK.B6. With --json, it replaces each line's own.",
        ),
    ] = None,
    message: Annotated[str | None, typer.Argument(metavar="MESSAGE", help="The payload.")] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="K=V", help="K=V is a string; K:=75 is JSON. May be repeated."),
    ] = None,
    file: Annotated[
        typer.FileBinaryRead | None,
        typer.Option("--file", metavar="FILE", help="Send a file, or - for stdin, as one message."),
    ] = None,
    json: Annotated[
        bool,
        typer.Option(
            "--json", help="Each line of stdin, or of --file, is an object as from `sub --json`."
        ),
    ] = False,
    ttl: TtlOption = None,
    urgent: UrgentOption = False,
    address: AddressOption = DEFAULT_ADDRESS,
    config: ConfigOption = None,
) -> None:
    """Publish a message, a file, or each line of stdin.

    It exits with 0 once the broker has routed everything, and with 1 if the broker is gone for
    10 seconds.
    """
    if message is not None and file is not None:
        raise UsageError("give a MESSAGE or --file, not both")
    if message is not None and json:
        raise UsageError("--json reads stdin or --file; leave the MESSAGE out")
    if topic is not None:
        check_topic(topic)
    elif not json:
        raise UsageError("give a TOPIC, or --json for lines that have their own")
    headers, handling = _parse_headers(header or []), Handling(ttl=ttl, urgent=urgent)
    with _impatient_publisher(address, config) as publisher:
        if json or topic is None:
            _JsonSender(publisher, file.fileno() if file else STDIN, topic, headers, handling).run()
        elif message is not None:
            publisher.publish(topic, os.fsencode(message), headers, **handling)
        elif file is not None:
            publisher.publish(topic, read_whole(file.fileno(), publisher), headers, **handling)
        else:
            _PayloadSender(publisher, topic, headers, handling).run()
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


def _parse_headers(arguments: list[str]) -> Headers | None:
    headers: Headers = {}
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


class _LineSender(abc.ABC):
    """A signal ends its reading, and it still sends every whole line that it has read."""

    def __init__(self, publisher: rbmq.Publisher, descriptor: int, handling: Handling) -> None:
        self._publisher, self._handling = publisher, handling
        self._done = 0
        """How many lines are queued in the publisher, or have nothing to send."""
        self._last_moment: Deadline | None = None
        self._lines = Lines(descriptor, self._check_size, lambda: bool(self._last_moment))

    def run(self) -> None:
        try:
            with noting_signals(self._stop):
                is_whole = all(map(self._send, self._lines))
        except (rbmq.MessageTooLarge, rbmq.InvalidTopic, rbmq.NotAuthorized, UsageError) as error:
            self._publisher.flush()
            raise rbmq.Error(
                f"stopped at line {self._done + 1}, with every earlier line sent: {error}"
            ) from None
        if self._last_moment:
            if not is_whole or self._lines.has_more:
                source = self._lines.source
                say(f"rbmq: interrupted; {source} from line {self._done + 1} on was not sent")
            try:
                self._publisher.close(self._last_moment.left())
            except rbmq.Error as loss:
                say(f"rbmq: {loss}")
            raise KeyboardInterrupt

    @abc.abstractmethod
    def _check_size(self, size: int) -> None: ...

    @abc.abstractmethod
    def _publish(self, lines: list[bytes]) -> None:
        """Adds to `_done`, and raises `Timeout` if it has had to wait."""

    def _stop(self) -> None:
        self._last_moment = Deadline(PATIENCE)

    def _send(self, lines: list[bytes]) -> bool:
        """False if the time after a signal has run out first."""
        while lines and (not self._last_moment or self._last_moment.left()):
            before = self._done
            with contextlib.suppress(Timeout):
                self._publish(lines)
            lines = lines[self._done - before :]
        return not lines


class _PayloadSender(_LineSender):
    def __init__(
        self, publisher: rbmq.Publisher, topic: str, headers: Headers | None, handling: Handling
    ) -> None:
        super().__init__(publisher, STDIN, handling)
        self._topic, self._headers = topic, headers

    def _check_size(self, size: int) -> None:
        if size > self._publisher._max_message_size:
            raise too_large("it", self._publisher)

    def _publish(self, lines: list[bytes]) -> None:
        try:
            self._publisher.publish_many(
                self._topic, lines, self._headers, timeout=GLANCE, **self._handling
            )
        except rbmq.Error as error:
            self._done += getattr(error, "sent", 0)
            raise
        self._done += len(lines)


class _JsonSender(_LineSender):
    def __init__(
        self,
        publisher: rbmq.Publisher,
        descriptor: int,
        topic: str | None,
        headers: Headers | None,
        handling: Handling,
    ) -> None:
        super().__init__(publisher, descriptor, handling)
        self._topic, self._headers = topic, headers or {}

    def _check_size(self, size: int) -> None:
        limit = self._publisher._max_message_size
        if size > _MOST_GROWTH * limit + _MOST_BESIDE_DATA:
            raise too_large("it", self._publisher)

    def _publish(self, lines: list[bytes]) -> None:
        self._publisher.publish_batch(self._messages_in(lines), timeout=GLANCE, **self._handling)

    def _messages_in(self, lines: list[bytes]) -> Iterator[Parts]:
        """The publisher asks for the next one only once it has queued the last."""
        for line in lines:
            if line and not line.isspace():
                topic, data, headers = parts_of(line, self._topic)
                yield topic, data, headers | self._headers
            self._done += 1
