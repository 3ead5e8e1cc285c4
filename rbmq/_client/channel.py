"""The control conversation on one connection to the broker. One thread uses it."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from rbmq._wire import protocol
from rbmq._wire.control import Request
from rbmq._wire.protocol import (
    INBOX,
    PART_SIZE,
    Closing,
    Held,
    Hello,
    Members,
    More,
    Ok,
    Refused,
    Reloaded,
    Roster,
    Waiting,
    Way,
)
from rocketbufs import Closed, ConnectionLost, Error
from rocketnet._core import OUT, Deadline, Link, Mailbox, Timeout, UsageError

_log = logging.getLogger("rbmq")
# Requests in flight: well inside the window for control messages.
_PIPELINE = 128


def _batches(requests: Iterable[Request]) -> Iterator[list[Request]]:
    """A request that needs a capability waits for the answer to a hello that is before it."""
    batch: list[Request] = []
    for request in requests:
        if len(batch) == _PIPELINE or (
            request.needs() is not None and any(isinstance(each, Hello) for each in batch)
        ):
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch


def why(held: Held) -> str:
    """What holds a publisher back, if that is a shard which does not commit."""
    return f"the log {held.subscriber!r} does not commit: {held.reason}" if held.reason else ""


class Channel:
    """Every call raises `ConnectionLost` once the connection is over, however it ended."""

    def __init__(self, link: Link, mailbox: Mailbox, label: str, deadline: Deadline) -> None:
        self.link = link
        self.mailbox = mailbox
        self.deadline = deadline
        self.capabilities: tuple[str, ...] = ()
        """The broker's, once it has answered the hello."""
        self.addresses: Sequence[str] = ()
        """Of all the brokers in its cluster."""
        self.bids = itertools.count(INBOX + 1)
        """For the subscriptions after its first."""
        self.has_vault = False
        self.skew = 0
        """By how many microseconds the broker's clock is surely ahead of this machine's."""
        # What the broker has said unasked.
        self.roster: Roster | None = None
        self.held: Held | None = None
        self.waiting: set[Way] = set()
        self.is_closing = self.is_reloaded = self.said_goodbye = False
        self.turned_away: ConnectionLost | None = None
        """The last refusal that another try, or another broker, may not repeat."""
        self._label = label
        self._ids = itertools.count(1)
        self._answers: list[Ok | Refused] = []
        link.bind(mailbox, OUT, 0)

    def call(self, requests: Iterable[Request]) -> list[Ok]:
        """Send the requests, and wait for their answers. Raises the first refusal."""
        answers = []
        for batch in _batches(requests):
            for request in batch:
                self.check_understood(request)
            sent_at = time.time_ns() // 1000
            for request, answer in zip(batch, self._exchange(batch), strict=False):
                if isinstance(answer, Refused):
                    raise self._error_for(answer)
                if isinstance(request, Hello):
                    self.capabilities, self.addresses = answer.capabilities, answer.addresses
                    then = min(max(answer.time, sent_at), time.time_ns() // 1000)
                    self.skew = answer.time and answer.time - then
                answers.append(answer)
        return answers

    def fetch(self, announcement: Ok) -> Any:
        """The JSON document that an answer has announced."""
        answers = self.call(More() for _ in range(0, announcement.size, PART_SIZE))
        return msgspec.json.decode(b"".join(answer.part for answer in answers))

    def hear(self) -> None:
        """Take in what the broker has said."""
        try:
            while (data := self.link.take_control(OUT)) is not None:
                self._take(data)
        except Closed as ending:
            self.said_goodbye = True
            raise ConnectionLost(str(ending)) from None

    def check_understood(self, request: Request) -> None:
        """A broker would hang up on an unknown request, or ignore an unknown key in silence."""
        if (needed := request.needs()) is not None and needed not in self.capabilities:
            raise UsageError(
                f"the broker at {self.link.peer} lacks the capability {needed!r}; upgrade it"
            )

    def _error_for(self, refusal: Refused) -> Error:
        if isinstance(error := refusal.as_error(), ConnectionLost):
            self.turned_away = error
        return error

    def _exchange(self, requests: list[Request]) -> list[Ok | Refused]:
        self._answers = []
        try:
            self._send(requests)
            answers = self._await_answers(len(requests))
            self.mailbox.post(0)  # The wait may have taken a poke that was for the session.
            return answers
        except ConnectionLost:
            # A broker that refuses a hello hangs up, and leaves the rest unanswered.
            if any(isinstance(answer, Refused) for answer in self._answers):
                return self._answers
            raise

    def _send(self, requests: list[Request]) -> None:
        # If the connection is over, `hear` says so, after the answers that came before.
        with contextlib.suppress(Closed, ConnectionLost):
            for request in requests:
                request.id = next(self._ids)
                self.link.send_control(OUT, protocol.encode(request))

    def _await_answers(self, count: int) -> list[Ok | Refused]:
        while True:
            self.hear()
            if len(self._answers) >= count:
                return self._answers
            if self.mailbox.wait(self.deadline.left()) is None:
                raise Timeout(
                    f"timed out waiting for {self.link.peer} to answer; is it an RBMQ broker?"
                )

    def _take(self, data: bytes) -> None:
        try:
            answer = protocol.decode_answer(data)
        except msgspec.DecodeError as error:
            _log.debug("ignored a message from the broker: %s", error)
            return
        match answer:
            case Ok() | Refused():
                self._answers.append(answer)
                return
            case Held(reason=reason) if reason:
                self.held = answer
                _log.warning(
                    "%s has been held back for %.0f s: %s", self._label, answer.seconds, why(answer)
                )
            case Held():
                self.held = answer
                _log.warning(
                    "%s has been held back for %.0f s by the slow subscriber %r",
                    self._label,
                    answer.seconds,
                    answer.subscriber,
                )
            case Roster():
                self.roster = answer
            case Waiting():
                self.waiting.add(answer.stream)
            case Members():
                self.addresses = answer.addresses
            case Closing():
                self.is_closing = True
            case Reloaded():
                self.is_reloaded = True
        self.mailbox.post(0)  # It may have come during a call, after the client last looked.
