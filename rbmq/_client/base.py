"""What a publisher and a subscriber share: a session, streams on it, and the steps of closing."""

import concurrent.futures
import logging
import os
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import ClassVar, Self

from rbmq._client.brokers import Brokers
from rbmq._client.channel import Channel, why
from rbmq._client.session import Job, Session, Task, submit, withdraw
from rbmq._client.standing import FIRST_RETURNS, Standing
from rbmq._client.stream import Stream
from rbmq._wire import protocol
from rbmq._wire.errors import LogError
from rbmq._wire.permit import Permit
from rbmq._wire.protocol import Hello, Ok, Open, Permitted, Role
from rbmq._wire.token import token_of
from rocketbufs import Closed, Config, ConnectionLost
from rocketbufs._streams import GROWS, SHRINKS
from rocketnet._core import Deadline, Doorbell, Mailbox, Resource, Timeout, fit_to_transport

_log = logging.getLogger("rbmq")
URGENT = FIRST_RETURNS - 1
"""The id of a publisher's buffer for urgent messages."""
# How long a close waits for its session's thread, which may be in the middle of dialling.
GOODBYE_TIME = 0.5
# What ends the wait of a close, which then goes on without the broker.
CUT_SHORT = (Timeout, ConnectionLost, Closed, LogError)
_FIRST_CLOSE_POLL, _LONGEST_CLOSE_POLL = 0.0001, 0.01


class Client(Resource):
    """A subclass is set up by `_configure`, and then `_start`ed. Neither waits, so that the
    asyncio clients can drive the same object."""

    _role: ClassVar[Role]
    _kind: ClassVar[str | None] = None
    """What it is called in messages, if that is not its role."""
    _raises_loss: ClassVar[bool] = False
    """Whether a close that was cut short raises, and does not only log."""
    _others: "tuple[Self, ...]" = ()
    """The clients that it has for the other shards of a log."""
    _is_hidden = False
    """It is one of those, and closes only together with its owner."""

    @property
    def connected(self) -> bool:
        """Whether it has a connection to the broker at this moment: one for each shard."""
        return all(each._has_link for each in self._all)

    @property
    def reconnects(self) -> int:
        """How often it has lost its connection and made a new one."""
        return sum(each._session.reconnects for each in self._all)

    @property
    def _all(self) -> "tuple[Self, ...]":
        return self, *self._others

    @property
    def _has_link(self) -> bool:
        link = self._session.link
        return link is not None and not link.is_over

    def _make_session(
        self,
        address: str,
        config: Config,
        name: str | None,
        token: str | None,
        doorbell: Doorbell | None,
    ) -> None:
        brokers = Brokers(address)
        for each in brokers.given:
            config = fit_to_transport(config, each.scheme)
        protocol.check_name(name, "a name")
        label = f"the {self._kind or self._role}" + ("" if name is None else f" {name!r}")
        self._config = config
        self._hello = Hello(protocol.VERSION, self._role, name, os.urandom(16).hex())
        self._hello.capabilities = protocol.CAPABILITIES
        self._hello.token = (secret := token_of(token)) and str(secret)
        self._permit: Permit | None = None
        self._session = Session(self, brokers, config, label, doorbell)
        self._streams: list[Stream] = []
        self._standing = Standing(self._session, self._hello, self._streams)
        self._max_message_size = self._largest_incoming = 0

    def _start(self, timeout: float | None) -> None:
        self._session.start(timeout)
        self._mark_open()

    def _connect(self, timeout: float | None) -> None:
        self._start(timeout)
        try:
            self._session.ready.result()
            for ready in self._start_others():
                ready.result()
            self._join_others()
        except BaseException:
            self._let_all_go()
            self._await_goodbye()
            raise

    def _start_others(self) -> list[Future[None]]:
        """Once it is connected. When all of those are ready, `_join_others` follows."""
        return []

    def _join_others(self) -> Mailbox | None:
        """Returns where their news goes, which no doorbell hears."""
        return None

    def _looks_again_in(self) -> float | None:
        """How soon a call that has timed out may succeed without any news."""
        return None

    def _run(self, job: Job, timeout: float | None = None) -> None:
        self._run_each([(self._session, job)], timeout)

    def _run_each(self, tasks: Iterable[Task], timeout: float | None = None) -> None:
        deadline, futures = Deadline(timeout), submit(tasks)
        try:
            for future in futures:
                future.result(deadline.left())
        except Timeout:
            raise  # The broker's own, which says more.
        except TimeoutError:
            raise self._unanswered() from None
        finally:
            withdraw(futures)

    def _unanswered(self) -> Timeout:
        errors = (each._session.unanswered() for each in self._all)
        return max(errors, key=lambda error: len(str(error)))  # One that knows a cause.

    def _greet(self, channel: Channel) -> Ok:
        """Say hello, and carry on with each stream where the broker left off."""
        self._standing.prepare_hello()
        streams = [each for each in self._streams.copy() if not each.is_dormant]
        welcome, *answers = channel.call([self._hello, *map(_open, streams)])
        self._take_permission(channel, welcome)
        self._resume(channel, streams, answers)
        return welcome

    def _take_permission(self, channel: Channel, announcement: Ok) -> None:
        self._permit = Permit(channel.fetch(announcement)) if announcement.size else None
        for stream in self._streams.copy():
            stream.permit = self._permit

    @property
    def _way_out(self) -> str:
        """For a message that is too large."""
        if self._max_message_size < self._largest_incoming:
            return "split it, or raise max_memory, of which one may take a quarter"
        return "split it, or raise max_message_size under [broker]"

    def _open_streams(self, channel: Channel, streams: list[Stream]) -> None:
        self._resume(channel, streams, channel.call(map(_open, streams)))

    def _resume(self, channel: Channel, streams: list[Stream], answers: list[Ok]) -> None:
        polls = "resume" in channel.capabilities
        for stream, answer in zip(streams, answers, strict=True):
            self._largest_incoming = answer.max_message_size
            most = self._max_message_size = answer.size or answer.max_message_size
            stream.way_out = self._way_out
            stream.is_handled = "handling" in channel.capabilities
            if lost := stream.resume(channel.link, answer.position, most, self._permit, polls):
                _log.error(
                    "%s dropped %d unsent messages: the broker's max_message_size, or a quarter of "
                    "its max_memory, is now %d",
                    self._session.label,
                    lost,
                    most,
                )

    def _restore(self, channel: Channel) -> None:
        raise TypeError(f"{type(self).__name__} does not say what it has on a connection")

    def _tend(self, channel: Channel) -> float | None:
        self._standing.tend(channel)
        if channel.is_reloaded:
            channel.is_reloaded = False
            (answer,) = channel.call([Permitted()])
            self._take_permission(channel, answer)
            self._max_message_size = answer.max_message_size
            for stream in self._streams.copy():
                if stream.has_been_opened():
                    stream.set_max_payload(answer.max_message_size)
                    stream.way_out = self._way_out
        if held := channel.held:
            channel.held = None
            for stream in self._streams.copy():
                stream.note_held(why(held))
        return None

    def _note_outage(self) -> None:
        pass

    def _was_evicted(self) -> bool:
        return False

    def _has_session(self) -> bool:
        return self._standing.has_session

    def _mark(self) -> list[tuple[Stream, int]]:
        """What a flush that starts now has to wait for."""
        return [(each, end) for each in self._streams.copy() if (end := each.end()) is not None]

    def _await_marks(self, marks: list[tuple[Stream, int]], timeout: float | None) -> None:
        deadline = Deadline(timeout)
        for stream, end in marks:
            stream.await_routed(end, deadline.left())

    # Closing: `_begin_closing_all`, `_drain_all`, and whatever that raises, `_finish_close`.

    def _begin_closing_all(self) -> None:
        for each in self._all:
            each._begin_close()

    def _drain_all(self, timeout: float | None) -> None:
        """A shard that has failed does not keep the others from finishing."""
        deadline, failures = Deadline(timeout), []
        for each in self._all:
            try:
                each._drain(deadline.left())
            except (ConnectionLost, Closed, LogError) as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _let_all_go(self) -> str | None:
        return next(filter(None, [each._let_go() for each in self._all]), None)

    def _begin_close(self) -> None:
        """Wake whoever waits, and take nothing more."""
        self._hello.leaving = True
        self._session.begin_closing()

    def _time_to_drain(self, deadline: Deadline) -> Deadline:
        return deadline

    def _owes_next_broker(self) -> bool:
        """Whether it may have the only copy of messages that a broker has accepted."""
        return self._standing.has_keepsakes()

    def _drain(self, timeout: float | None) -> None:
        """Flushes, and then stays until a crash of the broker could lose nothing of that."""
        deadline, pause = Deadline(timeout), _FIRST_CLOSE_POLL
        while True:
            if self._has_link:
                self._await_marks(self._mark(), deadline.left())
            if not self._must_stay():
                self._await_marks(self._mark(), deadline.left())
                return
            for stream in self._streams.copy():
                stream.hurry()
            if deadline.left() == 0:
                raise Timeout("timed out waiting for the broker to deliver what it has routed")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_CLOSE_POLL)

    def _must_stay(self) -> bool:
        return self._owes_next_broker() and self._standing.is_worth_staying()

    def _let_go(self) -> str | None:
        """Close at once. Says what that cut off, if anything."""
        owes = self._is_open() and not self._has_link and self._owes_next_broker()
        self._mark_closed()
        left = [stream.close() for stream in self._streams.copy()]
        self._session.close()
        if not (messages := sum(count for count, _ in left)):
            if owes:
                _log.warning(
                    "closed %s without a broker to give back messages that the last one had "
                    "accepted, and may not have delivered",
                    self._session.label,
                )
            return None
        return (
            f"closed {self._session.label} with {messages} messages "
            f"({sum(size for _, size in left)} bytes) not sent, or not known to be"
        )

    def _finish_close(self, cause: BaseException | None) -> None:
        """`cause` is what ended `_drain`, if it was cut short."""
        if not (loss := self._let_all_go()):
            return
        if cause and self._raises_loss:
            kind = LogError if isinstance(cause, LogError) else Timeout
            raise kind(f"{loss}: {cause}") from None
        _log.warning("%s", loss)

    def _await_goodbye(self) -> None:
        concurrent.futures.wait([each._session.ended for each in self._all], GOODBYE_TIME)

    def _close(self, timeout: float | None) -> None:
        if self._is_hidden or not self._is_open():
            return
        deadline = self._time_to_drain(Deadline(timeout))
        self._begin_closing_all()
        cause = None
        try:
            self._drain_all(deadline.left())
        except CUT_SHORT as error:
            cause = error
        finally:
            try:
                self._finish_close(cause)
            finally:
                self._await_goodbye()


def _open(stream: Stream) -> Open:
    return Open(
        stream.bid,
        stream.capacity,
        stream.suspend(),
        returns=stream.bid >= FIRST_RETURNS,
        grows=bool(stream.sizing & GROWS),
        shrinks=bool(stream.sizing & SHRINKS),
        urgent=stream.bid == URGENT,
    )
