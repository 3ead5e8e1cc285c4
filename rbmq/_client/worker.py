"""`Worker`: takes jobs from a log, as one of a group."""

import contextlib
import logging
import operator
import time
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from rbmq._client.channel import Channel
from rbmq._client.desk import Desk
from rbmq._client.inbox import Inbox
from rbmq._client.interest import Interest, Interests
from rbmq._client.reading import Start, Starts, request_for
from rbmq._client.shards import Places, ShardedClient
from rbmq._client.working import Working
from rbmq._filter import check_filter
from rbmq._wire.errors import LogError
from rbmq._wire.history import History, went_back
from rbmq._wire.protocol import (
    INBOX,
    LONGEST_DELAY,
    MOST_ATTEMPTS,
    Epochs,
    Flush,
    Join,
    Ready,
    check_name,
)
from rocketbufs._streams import ON_ARRIVALS
from rocketnet._core import (
    PATIENCE,
    ConfigLike,
    Deadline,
    Doorbell,
    Stage,
    Timeout,
    UsageError,
    resolve_config,
)

_log = logging.getLogger("rbmq")
# How often it has its answers confirmed unasked, so that it can forget them.
_CONFIRM_EVERY = 0.05


class Worker(Working, ShardedClient):
    """Receives jobs: the messages in `log` that match its patterns and `where`.

    Each is done at least once by each `group`. It stays with this worker until it is answered, or
    the worker is gone, or for `ack_timeout` seconds. After `max_attempts` it is dead. With
    `ordered`, the jobs of one topic are done one at a time and in order. A new group begins at
    `start`. Iterating yields jobs until it is closed.
    """

    _stage = Stage.RECEIVER
    _role = "subscriber"
    _kind = "worker"
    _raises_loss = True
    _desk: Desk | None = None

    def __init__(
        self,
        address: str,
        *patterns: str,
        log: str,
        group: str,
        where: str | None = None,
        start: Starts = "earliest",
        ordered: bool = False,
        max_attempts: int = 5,
        ack_timeout: float | None = None,
        config: ConfigLike = None,
        name: str | None = None,
        token: str | None = None,
        timeout: float | None = 10,
    ) -> None:
        join = request_to_join(group, ordered, max_attempts, ack_timeout)
        self._configure(address, patterns, log, where, start, join, config, name, token, None)
        self._connect(timeout)

    @property
    def expired(self) -> int:
        """How many jobs it has acknowledged unseen because their `ttl` was up."""
        return sum(each._gaps.passed["expired"] for each in self._all)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until all its answers so far are on the broker's disk."""
        self._start_flush()(timeout)

    def close(self, timeout: float | None = None) -> None:
        """End every wait and iteration, flush, and give its unanswered jobs to other workers.

        After `timeout`, or 10 s, it closes anyway, and raises if that leaves answers unstored.
        """
        self._close(timeout)

    def _configure(
        self,
        address: str,
        patterns: Sequence[str],
        log: str,
        where: str | None,
        start: Starts,
        join: Join,
        config: ConfigLike,
        name: str | None,
        token: str | None,
        doorbell: Doorbell | None,
    ) -> None:
        check_name(log, "a log's name", optional=False)
        self._starts = Places[Start]("start", start, "earliest", request_for)
        first = request_for(self._starts.of(0))
        join = msgspec.structs.replace(join, offset=first.offset, time=first.time, group_id=None)
        self._first_arguments = address, patterns, log, where
        check_filter(where)
        if not patterns:
            raise UsageError("a worker needs a pattern; pass '>' for all that the log keeps")
        self._interests = Interests(Interest.checked(each, None, where) for each in patterns)
        self._make_session(address, resolve_config(config), name, token, doorbell)
        self._hello.log, self._join = log, join
        self._history: History | None = None
        self._asks = 0  # How often the program has wanted its answers confirmed at once.
        self._refusal = 0, ""  # The last, and how many asks had come before its request.
        self._confirm_at = 0.0
        self._is_leaving = self._has_left = False
        self._prepare_to_work(self._session)

    def _check_places(self) -> None:
        self._starts.check(self._hello.log, self._shard_count)

    def _reader_of(self, shard: int) -> "Worker":
        hello, other = self._hello, Worker.__new__(Worker)
        terms = self._starts.of(shard), self._join
        other._configure(
            *self._first_arguments, *terms, self._config, hello.name, hello.token, None
        )
        return other

    def _make_merge(self) -> Desk:
        desk = Desk(self, list(self._others))
        for each in self._all:
            each._desk = desk
        return desk

    # On the session's thread

    def _restore(self, channel: Channel) -> None:
        inbox = Inbox(channel.link, INBOX, self._config.buffer_size, False, ON_ARRIVALS)
        self._note_shard(self._greet_shard(channel, *self._interests.requests()))
        channel.check_understood(self._join)
        self._check_history(msgspec.convert(channel.fetch(*channel.call([Epochs()])), History))
        (answer,) = channel.call([self._join])
        self._join.group_id = answer.group_id
        if answer.warning:
            _log.warning("%s", answer.warning)
        self._skew = channel.skew
        self._work_on(inbox)
        channel.call([Ready()])
        self._confirm_at = 0

    def _check_history(self, history: History) -> None:
        """In a log that has gone back, its answers would be taken for those to other jobs."""
        before, reach = self._history, self._jobs.reach
        epoch = before.epoch_before(reach) if before and before.log_id == history.log_id else None
        if not history.has(reach, epoch):
            raise LogError(f"the log {self._hello.log!r} {went_back(reach)}; make a new worker")
        self._history = history

    def _note_outage(self) -> None:
        self._jobs.give_back()

    def _tend(self, channel: Channel) -> float | None:
        if desk := self._desk:
            desk.tend()
        self._drop_given_back()
        self._gaps.report(channel)
        again = self._jobs.tend()
        if self._is_settled():
            return again
        if (early := self._confirm_at - time.monotonic()) > 0:
            return min(again, early)
        self._confirm(channel)
        return 0

    def _is_settled(self) -> bool:
        is_leaving = self._is_leaving and self._has_link and not self._has_left
        return not is_leaving and self._jobs.end() == self._jobs.confirmed

    def _confirm(self, channel: Channel) -> None:
        self._confirm_at = time.monotonic() + _CONFIRM_EVERY
        asks, leaving, end = self._asks, self._is_leaving, self._jobs.end()
        self._jobs.tell_last()
        try:
            (answer,) = channel.call([Flush(leaving)])
        except LogError as refusal:
            self._refusal = asks, str(refusal)
        else:
            if answer.count:
                _log.warning(
                    "%s has answered %d jobs too late, so they may be done again",
                    self._session.label,
                    answer.count,
                )
            self._jobs.confirm(end)  # Last, since a flush may return at once.
        self._has_left = leaving
        self._session.stir()

    # Flushing and closing

    def _start_flush(self) -> Callable[[float | None], None]:
        """Returns a call that waits for it."""
        waits = [each._start_own_flush() for each in self._all]

        def wait_for_all(timeout: float | None) -> None:
            deadline = Deadline(timeout)
            for wait in waits:
                wait(deadline.left())

        return wait_for_all

    def _start_own_flush(self) -> Callable[[float | None], None]:
        self._session.check_open()
        end = self._jobs.end()
        self._ask_to_confirm()
        return partial(self._await, self._asks, lambda: self._jobs.confirmed >= end)

    def _ask_to_confirm(self) -> None:
        self._asks += 1
        self._confirm_at = 0
        self._session.poke()

    def _await(self, ask: int, is_done: Callable[[], bool], timeout: float | None) -> None:
        """A request that was made before that ask says nothing of the disk as it is now."""
        deadline = Deadline(timeout)
        while not is_done():
            if self._refusal[0] >= ask:
                raise LogError(self._refusal[1])
            if deadline.left() == 0:
                self._session.check_open(to_flush=True)
                raise Timeout("timed out waiting for the broker to store the answers")
            with contextlib.suppress(Timeout):
                self._session.await_connection(
                    self._session.link,
                    deadline.left(),
                    to_flush=True,
                    unless=lambda: is_done() or self._refusal[0] >= ask,
                )

    def _begin_close(self) -> None:
        self._jobs.is_closed = True
        self._close_inboxes()  # which sends the last answers
        self._is_leaving = True
        self._ask_to_confirm()
        super()._begin_close()

    def _time_to_drain(self, deadline: Deadline) -> Deadline:
        return Deadline(PATIENCE) if deadline.left() is None else deadline

    def _drain(self, timeout: float | None) -> None:
        self._await(self._asks, self._is_settled, timeout)

    def _let_go(self) -> str | None:
        is_unconfirmed = self._is_open() and self._jobs.end() > self._jobs.confirmed
        self._jobs.is_closed = True
        self._close_inboxes()
        self._desk = None  # It refers to the hidden workers, which would never be freed at once.
        super()._let_go()
        if not is_unconfirmed:
            return None
        return (
            f"closed {self._session.label} with answers that are not known to be stored, "
            "so their jobs may be done again"
        )


def request_to_join(
    group: str, ordered: bool, max_attempts: int, ack_timeout: float | None
) -> Join:
    check_name(group, "a group", optional=False)
    if not group:
        raise UsageError("a group's name cannot be empty")
    if not isinstance(ordered, bool):
        raise TypeError(f"ordered is True or False, not {ordered!r}")
    if not 1 <= (attempts := operator.index(max_attempts)) <= MOST_ATTEMPTS:
        raise UsageError(f"max_attempts is from 1 to {MOST_ATTEMPTS:,}, not {max_attempts!r}")
    if ack_timeout is not None and not 0.001 <= ack_timeout <= LONGEST_DELAY:
        raise UsageError(
            f"ack_timeout is None or seconds, from 0.001 to 30 days, not {ack_timeout!r}"
        )
    seconds = None if ack_timeout is None else float(ack_timeout)
    return Join(group, ordered=ordered, max_attempts=attempts, ack_timeout=seconds)
