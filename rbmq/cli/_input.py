"""What `rbmq pub` reads: a whole file, or lines. It holds little more than one message."""

import codecs
import os
import select
import stat
from collections.abc import Callable, Iterator

import rbmq
from rbmq.cli._signals import GLANCE
from rbmq.cli._terminal import STDIN, unread_in

_CHUNK = 1 << 16


def too_large(what: str, publisher: rbmq.Publisher) -> rbmq.MessageTooLarge:
    limit, way_out = publisher._max_message_size, publisher._way_out
    return rbmq.MessageTooLarge(f"{what} is over the broker's limit of {limit} bytes; {way_out}")


def read_whole(descriptor: int, publisher: rbmq.Publisher) -> bytearray:
    content = bytearray()
    while (chunk := _read(descriptor, None)) != b"":
        content += chunk or b""
        if len(content) > publisher._max_message_size:
            raise too_large("the file", publisher)
    return content


def _read(descriptor: int, timeout: float | None) -> bytes | None:
    """None if nothing has come. The parent may have made the descriptor non-blocking."""
    try:
        ready, _, _ = select.select([descriptor], [], [], timeout)
        return os.read(descriptor, _CHUNK) if ready else None
    except BlockingIOError:
        return None


class Lines:
    """The lines of a descriptor, without their ends, in the batches in which they come.

    `check_size` raises for a line that is too long, which it may be asked before that is whole.
    """

    def __init__(
        self, descriptor: int, check_size: Callable[[int], None], is_stopping: Callable[[], bool]
    ) -> None:
        self.source = "stdin" if descriptor == STDIN else "the file"
        self._descriptor, self._check_size, self._is_stopping = descriptor, check_size, is_stopping
        self._unfinished = bytearray()
        self._is_first = True

    @property
    def has_more(self) -> bool:
        """Whether a stop has left something behind."""
        return bool(self._unfinished or unread_in(self._descriptor))

    def __iter__(self) -> Iterator[list[bytes]]:
        descriptor = self._descriptor
        while not self._is_stopping() and (chunk := _read(descriptor, GLANCE)) != b"":
            yield from self._split(chunk or b"")
        if not self._is_stopping():
            self._pass_mark()
            if self._unfinished:
                yield [bytes(self._unfinished)]
                self._unfinished.clear()
        # The writer of a pipe takes what it has written for sent.
        elif stat.S_ISFIFO(os.fstat(descriptor).st_mode) and (size := unread_in(descriptor)):
            yield from self._split(os.read(descriptor, size))

    def _split(self, chunk: bytes) -> Iterator[list[bytes]]:
        self._unfinished += chunk
        if b"\n" in chunk or len(self._unfinished) >= len(codecs.BOM_UTF8):
            self._pass_mark()
        if b"\n" in chunk:
            *lines, rest = bytes(self._unfinished).replace(b"\r\n", b"\n").split(b"\n")
            self._unfinished = bytearray(rest)
            yield lines
        self._check_size(len(self._unfinished) - len(b"\r"))

    def _pass_mark(self) -> None:
        """Some editors put a byte-order mark first."""
        if not self._is_first:
            return
        self._is_first = False
        self._unfinished = self._unfinished.removeprefix(codecs.BOM_UTF8)
        if self._unfinished.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise rbmq.Error(
                f"{self.source} is UTF-16, whose lines cannot be split as bytes; pipe it through "
                "`iconv -f UTF-16 -t UTF-8`, or send it as one message with --file"
            )
