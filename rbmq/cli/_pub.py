"""`rbmq pub`"""

import codecs
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, BinaryIO, TypeAlias

import msgspec
import typer

import rbmq
from rbmq._wire.encoding import check_topic
from rbmq.cli._options import ONE_TRY, AddressOption, ConfigOption, token
from rocketnet._core import DEFAULT_ADDRESS, PATIENCE, UsageError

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
            publisher.publish(topic, file.read(), headers)
        else:
            _publish_lines(publisher, topic, _lines(sys.stdin.buffer), headers)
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
            raise UsageError(f"bad header {argument!r}: write K=V for a string, or K:=75 for JSON")
        if key in headers:
            raise UsageError(f"the header {key!r} is given twice; keep one")
        try:
            argument.encode()
            headers[key] = text if key == left else msgspec.json.decode(text, type=_JsonValue)
        except UnicodeEncodeError:
            raise UsageError(f"bad header {argument!r}: it is not UTF-8 text") from None
        except msgspec.DecodeError:
            raise UsageError(
                f"bad header {argument!r}: after := comes a 64-bit number, true, false or a "
                f'"quoted" string; for plain text write {key}={text}'
            ) from None
    return headers or None


def _lines(stream: BinaryIO) -> Iterable[bytes]:
    """The lines with their ends, less the byte-order mark that some editors put first."""
    first = stream.readline().removeprefix(codecs.BOM_UTF8)
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise rbmq.Error(
            "stdin is UTF-16, whose lines cannot be split as bytes; pipe it through "
            "`iconv -f UTF-16 -t UTF-8`, or send it whole with --file -"
        )
    return itertools.chain([first], stream) if first else ()


def _publish_lines(
    publisher: rbmq.Publisher, topic: str, lines: Iterable[bytes], headers: _Headers | None
) -> None:
    for number, line in enumerate(lines, 1):
        try:
            publisher.publish(topic, line.removesuffix(b"\n").removesuffix(b"\r"), headers)
        except rbmq.MessageTooLarge as error:
            publisher.flush()
            raise rbmq.MessageTooLarge(
                f"stopped at line {number}, with every earlier line sent: {error}"
            ) from None
