"""One group of workers: who is in it, and the timers of its queue."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from rbmq._filter import compile_filter
from rbmq._filter.compiled import Filter
from rbmq._wire.errors import LogError
from rbmq._wire.history import History, went_back
from rbmq._wire.patterns import lies_within
from rbmq._wire.protocol import Join
from rbmq.broker._access.users import User
from rbmq.broker._alarm import Alarm
from rbmq.broker._client import Client
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._logs.queues.queue import MOST_JOBS, News, Queue
from rbmq.broker._logs.queues.store import Record, Save
from rbmq.broker._logs.queues.terms import Pulling, Selection, Terms, describe, takes_all
from rbmq.broker._routing import Outlet
from rbmq.broker._tenants import Tenants
from rocketbufs import NotAuthorized

_log = logging.getLogger("rbmq.broker")
# By the queue's urgency, how long its changes may wait to be saved with others.
_SAVE_WITHIN = (None, 1.0, 0.02, 0.0)


class Surroundings(NamedTuple):
    tenants: Tenants
    dispatcher: LoopDispatcher
    resume_within: float


class Group:
    """Up to `serve`, and in `close`, it needs no loop."""

    def __init__(
        self, log: str, history: History, record: Record, terms: Terms, queue: Queue
    ) -> None:
        self.record, self.terms, self.queue = record, terms, queue
        self._log_name = log
        self.label = f"the group {terms.name!r} of the log {log!r}"
        self.news = News(0, None, 0, 0, 0, 0, False, None)
        self.buried = 0
        """How many of `news.condemned` are on disk."""
        self.floor = record.progress.floor
        """The last that every copy has on disk."""
        self.fed_to = 0
        """The serial of the last redriven job that the queue has been given."""
        self._history = history
        self._lost_before = record.progress.lost
        self._present: dict[str, Client] = {}
        self._away: dict[str, asyncio.TimerHandle] = {}
        self._awaited: set[str] | None = None
        """The workers of an earlier broker that are not back yet, until it has stopped waiting."""
        self._selectors: list[Outlet] = []
        self._token: int | None = None
        self._alarm = Alarm(self.hear)
        self._refusal: str | None = None
        self._grave_fault: str | None = None
        if not history.has(reach := record.progress.reach, record.progress.epoch):
            self._refusal = (
                f"the log {log!r} {went_back(reach)}, which its group {terms.name!r} had "
                "come to; delete the group, and start it again"
            )

    @property
    def fault(self) -> str | None:
        return self._refusal or self.news.fault or self._grave_fault

    @property
    def is_refused(self) -> bool:
        return self._refusal is not None

    def note_grave_fault(self, fault: str | None) -> None:
        """Why its redriven jobs cannot be read. Only an unordered group goes on."""
        if fault and not self._grave_fault:
            _log.error("%s cannot have its redriven jobs: %s", self.label, fault)
        if fault and self.terms.ordered:
            self.queue.tell_fault(fault)
        self._grave_fault = fault

    @property
    def saved_floor(self) -> int:
        """A floor in a history that the log has lost says nothing of the messages that it has."""
        return 0 if self._refusal else self.floor

    def serve(self, surroundings: Surroundings, save_within: Callable[[float], None]) -> None:
        self._surroundings, self._save_within = surroundings, save_within
        self._token = token = surroundings.dispatcher.add(lambda _: self.hear())
        if not self._refusal:
            self._select()
            self.queue.bind(surroundings.dispatcher.mailbox, token)

    def entry(self) -> dict[str, Any]:
        stats, progress = self.queue.stats(), self.record.progress
        return {
            "name": self.terms.name,
            "waiting": max(0, stats.unfinished + progress.redriven - stats.in_hand),
            "in_hand": stats.in_hand,
            "dead": progress.dead,
            "workers": len(self._present),
            "delayed": stats.delayed,
            "oldest_age": max(0.0, time.time() - stats.oldest / 1e6) if stats.oldest else 0.0,
            "done": stats.done,
            "retries": stats.retries,
            "lost": self._lost_before + self.news.lost,
        }

    # Workers

    def admit(
        self, client: Client, outlet: Outlet, request: Join, end: int, topics: Sequence[str]
    ) -> str:
        """The last two are the log's. Returns a warning, if its jobs are now other messages."""
        if self._refusal:
            raise LogError(self._refusal)
        self.check_owner(client.user.name, client.user.is_admin)
        self.hear()
        before, selection, warning = self.terms, frozenset(outlet.selection), ""
        if request.pulls:
            selection = before.selection
            client.pulls = [pattern for pattern, _ in selection]
            for pattern in client.pulls:
                client.user.subscribe.check(pattern)
        elif before.pulling.created and self._is_same(selection, client.user, topics):
            selection = before.selection
        terms = replace(before, owner=before.owner or client.user.name)
        if selection != before.selection:
            warning = self._check_change(selection, end)
            terms = terms.selecting(selection, self.record.progress.floor, end)
        if warning or (request.group_id is None and not request.pulls):
            terms = terms.joined_by(request)
        self.terms = replace(terms, workers=terms.workers | {client.key})
        if warning:
            _log.warning("%s", warning)
            self._select()
        self._set_terms()
        if timer := self._away.pop(client.key, None):
            timer.cancel()
        self._present[client.key], client.group = client, terms.name
        client.needs_admin = terms.owner not in (None, client.user.name)
        self.queue.attach(client.key, outlet, request.pulls)
        return warning

    def check_owner(self, user: str | None, is_admin: bool) -> None:
        if self.terms.owner not in (None, user) and not is_admin:
            raise NotAuthorized(f"{self.label} belongs to another user; choose a name of your own")

    def define(self, pulling: Pulling, max_attempts: int | None) -> None:
        max_attempts = max_attempts or self.terms.max_attempts
        self.terms = replace(self.terms, pulling=pulling, max_attempts=max_attempts)
        if not self._refusal:
            self._set_terms()

    def _is_same(self, selection: Selection, user: User, topics: Sequence[str]) -> bool:
        """A pull consumer with no filter has no patterns that a worker could repeat."""
        own = self.terms.selection
        may_have = all(lies_within(pattern, user.subscribe.patterns) for pattern, _ in own)
        return may_have and takes_all(own, topics) and takes_all(selection, topics)

    def has(self, client: Client) -> bool:
        return self._present.get(client.key) is client

    def resume(self, client: Client) -> None:
        self.queue.resume(client.key)
        self._stop_awaiting(client.key)

    def leave(self, client: Client, *, for_good: bool) -> None:
        del self._present[client.key]
        if for_good:
            self._dismiss(client.key, has_died=False)
        else:
            self._wait_for(client.key)

    def dismiss_all(self, reason: str) -> None:
        for key in self._present:
            self.queue.dismiss(key, reason=reason)
        self.retire()

    def retire(self) -> None:
        """Its workers are not told: their connections end, and they find the next leader."""
        self._present.clear()
        if self._token is not None:
            self._surroundings.dispatcher.remove(self._token)
        self._stop_timers()

    def _check_change(self, selection: Selection, end: int) -> str:
        before, after = describe(self.terms.selection), describe(selection)
        if self._present:
            raise LogError(
                f"the workers of {self.label} take {before}, and this one {after}; "
                "give it the same patterns and `where`, or a group of its own"
            )
        return (
            f"{self.label} now takes {after}, and no longer {before}; before offset "
            f"{self.news.reach} it may have passed over messages that only match now, and its jobs "
            f"before offset {end} that do not match any more wait for a worker that they match"
        )

    def _wait_for(self, key: str) -> None:
        self._away[key] = asyncio.get_running_loop().call_later(
            self._surroundings.resume_within, lambda: self._dismiss(key, has_died=True)
        )

    def _dismiss(self, key: str, *, has_died: bool) -> None:
        self._away.pop(key, None)
        self.queue.dismiss(key, has_died=has_died)
        self.terms = replace(self.terms, workers=self.terms.workers - {key})
        self._save_within(0.02)
        self._stop_awaiting(key)

    def _stop_awaiting(self, *keys: str) -> None:
        if self._awaited is not None:
            self._awaited.difference_update(keys)
        if not self._awaited:
            self.queue.open()

    # Its queue

    def hear(self) -> None:
        """Has the queue do what is due, and acts on its news."""
        if self._refusal:
            return
        if self._awaited is None:
            self._awaited = set(self.terms.workers)
            for key in self._awaited:
                self.queue.expect(key)
                self._wait_for(key)
            self._stop_awaiting()
            self._save_within(0)  # which also brings the redriven jobs
        before, self.news = self.news, self.queue.tick()
        self._log_news(before, self.news)
        if (seconds := _SAVE_WITHIN[self.news.urgency]) is not None:
            self._save_within(seconds)
        if (due := self.news.wakes_at) is not None:
            self._alarm.ring_within(due - time.monotonic())

    def collect(self) -> Save | None:
        """What has changed since the last call, if anything has."""
        news = self.queue.tick()
        if self._refusal or not (news.urgency or self.terms != self.record.terms):
            return None
        changes = self.queue.collect()
        epoch = self._history.epoch_before(changes.reach)
        return Save(self.record, self.terms, changes, epoch, self._lost_before + news.lost)

    def prepare_to_close(self) -> None:
        """Once its workers are cut off. The next broker waits only for those that have jobs."""
        self._stop_timers()
        if self._awaited is not None:
            busy = frozenset(filter(self.queue.has_dealt_to, self.terms.workers))
            self.terms = replace(self.terms, workers=busy)

    def close(self) -> None:
        self._stop_timers()
        self.queue.close()
        for outlet in self._selectors:
            outlet.close()

    def _stop_timers(self) -> None:
        self._alarm.cancel()
        while self._away:
            self._away.popitem()[1].cancel()

    def _select(self) -> None:
        before = self._selectors
        self._selectors = [self._selector(self.terms.selection), self._selector(self.terms.former)]
        self._set_terms()
        for outlet in before:
            outlet.close()

    def _set_terms(self) -> None:
        wanted, former = self._selectors
        self.queue.set_terms(wanted, former, self.terms)

    def _selector(self, selection: Selection) -> Outlet:
        tenants, dispatcher, _ = self._surroundings
        outlet = Outlet(tenants.router_of(self._log_name), dispatcher.new_token(), "log")
        filters = {w: Filter(compile_filter(w)) for w in {w for _, w in selection} if w is not None}
        for pattern, where in selection:
            outlet.subscribe(pattern, None, where, None if where is None else filters[where])
        return outlet

    def _log_news(self, before: News, now: News) -> None:
        if now.lost > before.lost:
            _log.warning(
                "retention has removed %d jobs that %s had not done; "
                "add workers, or raise max_age or max_size",
                now.lost - before.lost,
                self.label,
            )
        if now.set_aside and not before.set_aside:
            _log.warning("%s has jobs that only its earlier patterns match", self.label)
        if now.is_full and not before.is_full:
            _log.warning(
                "%s has %s jobs that are unanswered or delayed, and starts no others until it has "
                "fewer",
                self.label,
                f"{MOST_JOBS:,}",
            )
        if now.fault and not before.fault:
            _log.error("%s is in trouble: %s", self.label, now.fault)
