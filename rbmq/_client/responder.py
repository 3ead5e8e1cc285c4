"""Sends a subscriber's replies, without ever making it wait."""

import logging
from collections import deque
from typing import TYPE_CHECKING

from rbmq._client.session import Session
from rbmq._client.stream import Stream
from rbmq._wire.message import Message
from rocketbufs import BufferFull, MessageTooLarge, NotAuthorized
from rocketnet._core import Deadline, Timeout

if TYPE_CHECKING:
    from rbmq._wire.arguments import Headers
    from rocketnet._core import BytesLike

_log = logging.getLogger("rbmq")
_MOST_WAITING = 256 << 20
_LEAST_CHARGE = 256


class Responder:
    """A reply that finds no room in the stream waits here, for the session's thread."""

    def __init__(self, session: Session, stream: Stream) -> None:
        self._session = session
        self._stream = stream
        self.waiting: deque[tuple[int, int, int, str, bytes, Headers]] = deque()
        # Each has one writer at a time, under the GIL.
        self._added = self._sent = 0

    def __call__(
        self,
        kind: int,
        address: int,
        token: int,
        topic: str,
        data: "BytesLike | str",
        headers: "Headers",
    ) -> None:
        try:
            self._stream.send(kind, address, token, topic, data, headers, 0)
        except Timeout:
            if self._added - self._sent > _MOST_WAITING:
                raise BufferFull(
                    "256 MiB of replies are waiting for the broker; it is gone, or too slow"
                ) from None
            copy = Message(topic, data).data
            self._added += max(len(copy), _LEAST_CHARGE)
            self.waiting.append((kind, address, token, topic, copy, headers and dict(headers)))
            self._session.poke()

    def send_waiting(self, timeout: float) -> None:
        """Only the session's thread calls this. It stops when the time is up."""
        deadline = Deadline(timeout)
        while self.waiting:
            kind, address, token, topic, data, headers = self.waiting[0]
            try:
                self._stream.send(kind, address, token, topic, data, headers, deadline.left())
            except Timeout:
                return
            except (MessageTooLarge, NotAuthorized) as error:
                _log.error("dropped a reply: %s", error)
            self._sent += max(len(data), _LEAST_CHARGE)
            self.waiting.popleft()
