"""A client's standing with the broker, across any number of connections.

A thread of its own connects, reconnects, and makes every control call. So what the client has asked
for changes on one thread only, and a new connection restores exactly that.
"""

import contextlib
import logging
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeAlias

from rbmq._client.brokers import Brokers
from rbmq._client.channel import Channel
from rbmq._wire.errors import BROKER_IS_CLOSING, LogError
from rocketbufs import Closed, Config, Connection, ConnectionLost, Error, NotAuthorized
from rocketnet._core import (
    PATIENCE,
    Daemon,
    Deadline,
    Doorbell,
    Link,
    Mailbox,
    NoAnswer,
    Timeout,
    is_vacant,
    may_pass,
)

Job: TypeAlias = Callable[[Channel], object]

_log = logging.getLogger("rbmq")
# A broker that has been restarted waits twice the longest pause for its first client.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
# A connection that lasts this long resets the pause; an outage that does is logged.
_A_WHILE = 1.0
# A try with less time would end in a timeout, and hide why the tries before it failed.
_SHORTEST_TRY = 0.25
_jitter = random.SystemRandom().uniform


class Member(Protocol):
    """What a session asks of its client, always on its own thread."""

    def _restore(self, channel: Channel) -> None:
        """Set up all that the client has, on a new connection."""

    def _tend(self, channel: Channel) -> float | None:
        """Attend to any news. Returns how soon it wants to be called again."""

    def _note_outage(self) -> None:
        """A connection has ended, or a try to make one has failed."""

    def _was_evicted(self) -> bool: ...

    def _has_session(self) -> bool:
        """Whether its last broker keeps things for it, which no other has."""


@dataclass
class _Call:
    job: Job
    future: Future[None] = field(default_factory=Future)
    was_sent: bool = False
    refused_at: float | None = None
    """When a broker first turned it away."""

    def fail(self, error: Error) -> None:
        if self.was_sent:
            error = type(error)(f"{error}; the outcome of this call is unknown")
        _settle(self.future, error)


class Session:
    """It does not keep its client alive."""

    def __init__(
        self,
        member: Member,
        brokers: Brokers,
        config: Config,
        label: str,
        doorbell: Doorbell | None,
    ) -> None:
        self.label, self.brokers = label, brokers
        self.ready: Future[None] = Future()
        self.ended: Future[None] = Future()
        self.reconnects = 0
        self.fault: Error | None = None
        """Why it will not connect again, if it has given up."""
        self.news: Mailbox | None = None
        """Hears of all that the doorbell would, for a client that has other sessions too."""
        self._member = weakref.ref(member)
        self._config, self._doorbell = config, doorbell
        self._mailbox = Mailbox()
        self._jobs: deque[_Call] = deque()
        self._changed = threading.Condition()
        self._link: Link | None = None
        self._channel: Channel | None = None
        self._lost_at: float | None = time.monotonic()
        # When the outage began, or the address was last found to have no broker at work.
        self._vacant_at, self._longest_unseen = time.monotonic(), 0.0
        self._why_lost = self._why_not_back = self._why_refused = ""
        self._patience: tuple[float, float] | None = None
        self._first_tries = Deadline(0)
        self._closing = self._closed = False

    @property
    def link(self) -> Link | None:
        """The connection, once everything is restored on it."""
        return self._link if self._lost_at is None else None

    @property
    def away_for(self) -> float:
        """How long it has been without a connection."""
        lost_at = self._lost_at
        return 0 if lost_at is None else time.monotonic() - lost_at

    @property
    def unseen_for(self) -> float:
        """The longest time in this outage for which a broker could have run without the client."""
        return max(self._longest_unseen, time.monotonic() - self._vacant_at)

    @property
    def time_to_connect(self) -> float | None:
        """What is left of the timeout that it was started with."""
        return self._first_tries.left()

    def start(self, timeout: float | None) -> None:
        """Try for that long to make the first connection. With 0, each broker has one try."""
        self._first_tries = Deadline(timeout)
        deadline = Deadline(PATIENCE if timeout == 0 else timeout)
        for future in (self.ready, self.ended):
            future.set_running_or_notify_cancel()
        Daemon(partial(self._run, deadline), "rbmq-client").start()

    def submit(self, job: Job) -> Future[None]:
        """Run `job` on a connection, and again on the next if that one ends under it, or if the
        broker refuses it with `ConnectionLost`."""
        call = _Call(job)
        self.check_open()
        with self._changed:
            self._check(to_flush=False)
            if all(each.future.cancelled() for each in self._jobs):
                self._why_refused = ""
            self._jobs.append(call)
        self.poke()
        return call.future

    def unanswered(self) -> Timeout:
        """The error for a job whose caller's time is up."""
        cause = self._why_refused or ("" if self.link else self._why_not_back)
        return Timeout(
            "timed out waiting for the broker to answer, so the outcome is unknown"
            + (cause and f": {cause}")
        )

    def check_open(self, *, to_flush: bool = False) -> None:
        if self._mailbox._inherited:
            raise Closed(f"{self.label} belongs to the process that forked this one")
        self._check(to_flush)

    def poke(self) -> None:
        """Have the client's `_tend` called."""
        self._mailbox.post(0)

    def stir(self) -> None:
        """Have those who wait for a connection look at their `unless` again."""
        with self._telling():
            pass

    def await_connection(
        self,
        old: Link | None,
        timeout: float | None,
        to_flush: bool = False,
        unless: Callable[[], bool] = bool,
    ) -> None:
        """Wait for a connection that is not `old`. Only a flush goes on while it is closing."""
        deadline = Deadline(timeout)
        with self._changed:
            while True:
                self._check(to_flush)
                if self.link not in (None, old) or unless():
                    return
                patience, left = self._patience_left(), deadline.left()
                if patience == 0:
                    raise self._not_back()
                if left == 0:
                    cause = "" if self.link else self._why_not_back and f": {self._why_not_back}"
                    raise Timeout(f"timed out waiting to reconnect to {self.brokers}{cause}")
                self._changed.wait(min(filter(None, (patience, left)), default=None))

    def limit_patience(self, seconds: float) -> None:
        """From now on, a wait for a broker that has been gone this long raises `ConnectionLost`.
        A shorter limit that is in force stays."""
        with self._telling():
            shortest = min(seconds, self._patience[1]) if self._patience else seconds
            self._patience = time.monotonic(), shortest

    def begin_closing(self) -> None:
        with self._telling():
            self._closing = True
            self._fail_jobs()

    def close(self) -> None:
        """Returns at once. `ended` tells when the connection is gone."""
        with self._telling():
            self._closing = self._closed = True
            self._fail_jobs()
            if self._link:
                self._link.close()
        self.poke()

    def ring(self) -> None:
        if self._doorbell:
            self._doorbell.ring()
        if self.news:
            self.news.post(0)

    @contextlib.contextmanager
    def _telling(self) -> Iterator[None]:
        with self._changed:
            yield
            self._changed.notify_all()
        self.ring()

    def _check(self, to_flush: bool) -> None:
        if self._closed or (self._closing and not to_flush):
            raise Closed(f"{self.label} is closed")
        if self.fault:
            raise type(self.fault)(str(self.fault))

    def _patience_left(self) -> float | None:
        if self._patience is None or self._lost_at is None:
            return None
        since, seconds = self._patience
        return max(0, max(since, self._lost_at) + seconds - time.monotonic())

    def _not_back(self) -> ConnectionLost:
        return ConnectionLost(f"the broker has not come back: {self._why_not_back}")

    def _fail_jobs(self, error: Error | None = None) -> None:
        while self._jobs:
            self._jobs.popleft().fail(error or self.fault or Closed(f"{self.label} is closed"))

    # The rest runs on the session's thread.

    def _run(self, deadline: Deadline) -> None:
        try:
            self._keep_connected(deadline)
        except BaseException as error:
            if self.ready.done() and not self._closed:
                _log.warning("%s has given up: %s", self.label, error)
            with self._telling():
                self.fault = error if isinstance(error, Error) else ConnectionLost(repr(error))
                self._fail_jobs()
            _settle(self.ready, error)
        finally:
            self._mailbox.close()
            _settle(self.ready, Closed(f"{self.label} is closed"))
            self.ended.set_result(None)

    def _keep_connected(self, deadline: Deadline) -> None:
        pause, warned = _FIRST_PAUSE, False
        while not self._closed:
            started, self._channel = time.monotonic(), None
            try:
                turn = self._turn_within(deadline)
                with self._dial(turn) as connection, self._without_goodbye(connection._link):
                    channel = self._set_up(connection._link, turn)
                    warned = False
                    self._serve(channel)
            except Error as error:
                if self._closed:
                    return
                self._client()._note_outage()
                if self._is_final(error):
                    raise
                was_connected = self._lost_at is None
                if has_lasted := was_connected and time.monotonic() - started > _A_WHILE:
                    pause = _FIRST_PAUSE
                away_for = self._note_loss(error)
                if self._choose_next(was_connected, has_lasted):
                    continue
                if not self.ready.done() and 0 in (self._first_tries.left(), self._patience_left()):
                    kind = NoAnswer if isinstance(error, Timeout) else type(error)
                    raise kind(self._why_not_back) from None
                if away_for > _A_WHILE and not warned:
                    warned = True
                    aim = "reconnect" if self.ready.done() else "connect"
                    _log.warning("%s is trying to %s: %s", self.label, aim, self._why_not_back)
            deadline = self._await_next_try(_jitter(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _turn_within(self, deadline: Deadline) -> Deadline:
        """The time for one try. A broker that is silent must leave some to the others."""
        if len(self.brokers) == 1 and not self.ready.done():
            return deadline
        if self.ready.done() or (left := deadline.left()) is None:
            return Deadline(self._config.peer_timeout)
        return Deadline(max(self.brokers.share_of(left), _SHORTEST_TRY))

    def _dial(self, turn: Deadline) -> Connection:
        address, timeout = self.brokers.current, self.brokers.time_to_dial(turn.left())
        return Connection(address.with_scheme(), config=self._config, timeout=timeout)

    def _choose_next(self, was_connected: bool, has_lasted: bool) -> bool:
        """Turns to the broker for the next try. Returns whether that is due at once."""
        brokers, channel = self.brokers, self._channel
        if was_connected and channel:
            brokers.learn(channel.addresses)
        else:
            if brokers.move_on():
                return True
            brokers.start_round(stays=False)
            brokers.be_more_patient(self._config.peer_timeout)
            return False
        stays = self._client()._has_session() and not channel.said_goodbye
        brokers.start_round(stays=stays)
        # Brokers that all drop it, or turn a job away, must not make it spin.
        is_calm = (has_lasted or channel.is_closing) and not channel.turned_away
        return len(brokers) > 1 and not stays and is_calm

    @contextlib.contextmanager
    def _without_goodbye(self, link: Link) -> Iterator[None]:
        """A goodbye would tell the broker that the client will not be back."""
        try:
            yield
        except Error as error:
            if self.ready.done() and not self._closed and not self._is_final(error):
                link.close(f"it will connect again, after: {error}")
            raise

    def _await_next_try(self, pause: float) -> Deadline:
        if self.ready.done():
            self._rest(pause)
            return Deadline(None)
        left = self._first_tries.left()
        self._rest(pause if left is None else min(pause, left))
        left = self._first_tries.left()
        return Deadline(None if left is None else max(left, _SHORTEST_TRY))

    def _is_final(self, error: Error) -> bool:
        return (
            not (self.ready.done() or may_pass(error))
            or isinstance(error, NotAuthorized | LogError)
            or self._client()._was_evicted()
        )

    def _client(self) -> Member:
        # Under gevent, a fork copies this thread too.
        if (member := self._member()) is None or self._mailbox._inherited:
            self._closed = True
            raise Closed(f"{self.label} is gone")
        return member

    def _set_up(self, link: Link, deadline: Deadline) -> Channel:
        with self._changed:
            self._check(to_flush=True)
            self._link = link
        channel = self._channel = Channel(link, self._mailbox, self.label, deadline)
        try:
            self._client()._restore(channel)
        except Closed:
            channel.hear()  # If that was the broker's goodbye, it is a lost connection.
            raise
        self.brokers.note_success()
        self.brokers.learn(channel.addresses)
        channel.deadline = Deadline(None)
        if self._doorbell:
            self._doorbell.attach(link)
        again = self.ready.done()
        with self._telling():
            self.reconnects += again
            self._lost_at = None
        if again:
            _log.warning(
                "%s has reconnected (%d), after: %s", self.label, self.reconnects, self._why_lost
            )
        _settle(self.ready, None)
        return channel

    def _serve(self, channel: Channel) -> None:
        while True:
            channel.hear()
            while self._run_next_job(channel):
                pass
            self._mailbox.wait(self._client()._tend(channel))

    def _run_next_job(self, channel: Channel) -> bool:
        with self._changed:
            if not self._jobs:
                return False
            call = self._jobs[0]
        error = None
        try:
            if not call.future.cancelled():
                call.was_sent = True
                call.job(channel)
        except Error as refusal:
            if refusal is channel.turned_away:
                self._note_refusal(call, refusal)
                raise
            if channel.link.is_over:
                raise
            error = refusal
        with self._changed:
            if self._jobs and self._jobs[0] is call:
                self._jobs.popleft()
        _settle(call.future, error)
        return True

    def _note_refusal(self, call: _Call, refusal: Error) -> None:
        """Brokers that keep turning a job away are no better than none."""
        self._why_refused = str(refusal)
        call.refused_at = call.refused_at or time.monotonic()
        with self._changed:
            if self._patience and time.monotonic() - call.refused_at >= self._patience[1]:
                self._fail_jobs(refusal)

    def _note_loss(self, error: Error) -> float:
        """Returns how long the connection has been gone."""
        is_refusal = self._channel is not None and error is self._channel.turned_away
        self.brokers.note_failure(error, is_refusal=is_refusal)
        with self._telling():
            self._why_not_back = self.brokers.causes
            if self._lost_at is None:
                self._lost_at, self._why_lost = time.monotonic(), str(error)
                self._vacant_at, self._longest_unseen = self._lost_at, 0
            if is_vacant(error) or str(error) == BROKER_IS_CLOSING:
                self._longest_unseen, self._vacant_at = self.unseen_for, time.monotonic()
            if self._patience_left() == 0:
                self._fail_jobs(self._not_back())
            return time.monotonic() - self._lost_at

    def _rest(self, seconds: float) -> None:
        deadline = Deadline(seconds)
        while not self._closed and deadline.left():
            self._mailbox.wait(deadline.left())


Task: TypeAlias = tuple[Session, Job]


def submit(tasks: Iterable[Task]) -> list[Future[None]]:
    return [session.submit(job) for session, job in list(tasks)]


def withdraw(futures: list[Future[None]]) -> None:
    """Their caller has stopped waiting. One that is for several shards must not stop half-way."""
    if len(futures) == 1:
        futures[0].cancel()


def _settle(future: Future[None], error: BaseException | None) -> None:
    """Unless it was settled or cancelled already."""
    with contextlib.suppress(InvalidStateError):
        if error is None:
            future.set_result(None)
        else:
            future.set_exception(error)
