"""A mirror of the cluster's keys in etcd, and the transactions that change them.

etcd's revision also counts other programs' keys, which a watch never hears of, and its answer to
a request for progress can overtake events in 3.4. So each transaction puts the key `clock`, and
the mirror is up to date when it has etcd's clock and no more keys than etcd: all that can happen
between two transactions is that leases end, which only deletes.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from rbmq.broker._cluster.blocking import in_thread
from rbmq.broker._cluster.etcd import Etcd, prefix_of
from rbmq.broker._cluster.settings import ClusterSettings
from rbmq.broker._cluster.table import Change, Condition, Stored, Table
from rocketbufs import ConnectionLost, Error
from rocketnet._core import UsageError

__all__ = ["Change", "Condition", "Registry", "Table"]

_T = TypeVar("_T")
_log = logging.getLogger("rbmq.broker")
_CLOCK = "clock"
_PAGE = 1000
_PROBE_EVERY = 1.0
_RETRY = 0.2
_PATIENCE = 5.0
_MOST_CALLS = 16
MOST_CHANGES = 127
"""And as many conditions, in one transaction. etcd takes 128, and one is the registry's own."""


class Registry:
    """While etcd is away, the mirror stands as it was."""

    def __init__(self, settings: ClusterSettings) -> None:
        self.revision = 0
        self.is_reachable = False
        self._settings = settings
        self._etcd = Etcd(settings)
        self._prefix = prefix_of(settings)
        self._range = {"key": self._prefix.encode(), "range_end": f"{self._prefix[:-1]}0".encode()}
        self._silence = min(_PATIENCE, settings.lease * 2 / 3)
        self._mirror: dict[str, Stored] = {}
        self._tables: list[Table[Any]] = []
        self._anchor: Condition | None = None
        self._trouble = "the broker has not connected to etcd"
        self._is_estranged = False
        self._waiters: set[asyncio.Future[None]] = set()
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self._keeping: asyncio.Task[None] | None = None

    def table(self, prefix: str, kind: type[_T]) -> Table[_T]:
        """`prefix` is a folder of keys, such as "members/"."""
        self._tables.append(table := Table(prefix.removesuffix("/") + "/", kind, self._mirror))
        return table

    async def open(self) -> None:
        """Loads the mirror from the first address that answers, and keeps it from then on."""
        failures: dict[str, None] = {}
        deadline = asyncio.get_running_loop().time() + self._silence
        # A member that has just started, or an election, takes a moment.
        while True:
            for _ in self._settings.etcd:
                try:
                    await self._load(_PATIENCE)
                except ConnectionLost as error:
                    failures[str(error)] = None
                else:
                    self.is_reachable = True
                    self._keeping = asyncio.create_task(self._keep())
                    return
            if asyncio.get_running_loop().time() > deadline:
                raise ConnectionLost(
                    f"cannot reach {'; nor '.join(failures)}; check that etcd runs, "
                    "and its addresses and TLS files under [cluster]"
                )
            failures.clear()
            await asyncio.sleep(_RETRY)

    def anchor(self, condition: Condition) -> None:
        """Names a key that never changes. An etcd in which it differs is not this cluster's."""
        self._anchor = condition

    async def close(self) -> None:
        self._note_trouble("the broker has closed its connection to etcd")
        self._is_estranged = True
        self._etcd.close()
        if self._keeping:
            self._keeping.cancel()
            await asyncio.wait([self._keeping])

    async def swap(self, conditions: Iterable[Condition], changes: Iterable[Change]) -> bool:
        """Makes all the changes if all the conditions hold. The mirror then shows why, or why not.

        After `ConnectionLost`, the changes may or may not have been made.
        """
        compare = [self._compare(each) for each in conditions]
        success = [self._operation(each) for each in changes]
        if max(len(compare), len(success)) > MOST_CHANGES:
            raise UsageError(f"a transaction has at most {MOST_CHANGES} conditions and changes")
        if self._anchor:
            compare.append(self._compare(self._anchor))
        success.append(self._operation(Change(_CLOCK, b"")))
        await self._await_etcd()
        known = self.revision
        answer = await self.ask("Txn", compare=compare, success=success, failure=self._position())
        if answer.succeeded:
            self._check_history(answer.header.revision > known)
            await self._catch_up(lambda: self.revision >= answer.header.revision, _PATIENCE)
        else:
            await self._catch_up_with(answer, known, _PATIENCE)
        return bool(answer.succeeded)

    async def refresh(self) -> None:
        """Returns once the mirror has all that etcd had at the call."""
        await self._await_etcd()
        known = self.revision
        await self._catch_up_with(await self.ask("Txn", success=self._position()), known, _PATIENCE)

    async def reach(self, revision: int) -> None:
        """Returns once the mirror has all that another broker's had at that `revision`."""
        if not await self.wait_until(lambda: self.revision >= revision, 0.05):
            await self.refresh()

    async def wait_until(self, holds: Callable[[], object], timeout: float | None) -> bool:
        """Tries `holds` after each change, and returns whether it became true in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not holds():
                    self._waiters.add(waiter := asyncio.get_running_loop().create_future())
                    try:
                        await waiter
                    finally:
                        self._waiters.discard(waiter)
        return bool(holds())

    async def ask(self, method: str, **fields: object) -> Any:
        """Any call of etcd's. It is sent once."""
        async with self._calls:
            try:
                return await self._etcd.ask(method, _PATIENCE, **fields)
            except Error as error:
                raise ConnectionLost(str(error)) from None

    # Transactions

    def _key(self, key: str) -> bytes:
        return (self._prefix + key).encode()

    def _compare(self, condition: Condition) -> dict[str, object]:
        key, revision = self._key(condition.key), condition.revision
        return {"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": revision}

    def _operation(self, change: Change) -> dict[str, object]:
        key = self._key(change.key)
        if change.value is None:
            return {"request_delete_range": {"key": key}}
        return {"request_put": {"key": key, "value": change.value, "lease": change.lease}}

    def _position(self) -> list[dict[str, object]]:
        return [
            {"request_range": {"key": self._key(_CLOCK)}},
            {"request_range": {"key": self._key(self._anchor.key if self._anchor else _CLOCK)}},
            {"request_range": self._range | {"count_only": True}},
        ]

    async def _catch_up_with(self, position: Any, known: int, timeout: float) -> None:
        clock, anchor, everything = (each.response_range for each in position.responses)
        revision: int = position.header.revision
        tick = _revision_in(clock)
        self._check_history(revision >= known)
        # The anchor may have been named since the question was asked.
        if self._anchor and self._anchor.revision <= known:
            self._check_history(bool(anchor.kvs))

        def is_there() -> bool:
            is_same = self.revision >= tick and len(self._mirror) <= everything.count
            return is_same or self.revision >= revision

        await self._catch_up(is_there, timeout)
        self.revision = max(self.revision, revision)

    async def _catch_up(self, is_there: Callable[[], bool], timeout: float) -> None:
        if not await self.wait_until(is_there, timeout):
            raise ConnectionLost("etcd does not report the changes to the cluster's keys")

    async def _await_etcd(self) -> None:
        """Another of its addresses may be about to take over."""
        await self.wait_until(lambda: self.is_reachable or self._is_estranged, self._silence)
        if not self.is_reachable:
            raise ConnectionLost(self._trouble)

    def _check_history(self, is_ours: bool) -> None:
        """To follow an etcd that has gone back in time would undo elections."""
        if not is_ours and not self._is_estranged:
            self._is_estranged = True
            self._note_trouble(
                f"etcd has lost what it knew of the cluster {self._settings.name!r}: it was "
                "emptied, or restored from a snapshot; this broker ignores it until it restarts"
            )
            _log.error("%s", self._trouble)
        if self._is_estranged:
            raise ConnectionLost(self._trouble)

    # The mirror

    async def _keep(self) -> None:
        while not self._is_estranged:
            try:
                if not self.is_reachable:
                    await self._load(self._silence)
                    self.is_reachable = True
                    self._wake()
                    _log.warning("etcd answers again")
                await self._follow()
            except Error as error:
                if self._is_estranged:
                    return
                if self.is_reachable:
                    _log.warning("lost %s", error)
                self._note_trouble(f"cannot reach {error}")
                await asyncio.sleep(_RETRY / len(self._settings.etcd))

    async def _load(self, timeout: float) -> None:
        """Each watch starts from a fresh load, so it needs no history that may be compacted."""
        loaded: dict[str, Stored] = {}
        fields: dict[str, object] = {**self._range, "limit": _PAGE}
        revision = 0
        while True:
            page = await self._etcd.ask("Range", timeout, **fields, revision=revision)
            revision = revision or page.header.revision
            loaded.update(map(self._entry, page.kvs))
            if not page.more:
                break
            fields["key"] = page.kvs[-1].key + b"\0"
        self._check_history(revision >= self.revision)
        if self._anchor:
            self._check_history(loaded.get(self._anchor.key) == self._mirror[self._anchor.key])
        keys = [key for key in self._mirror | loaded if self._mirror.get(key) != loaded.get(key)]
        self._apply({key: loaded.get(key) for key in keys}, revision)

    async def _follow(self) -> None:
        """Raises when the watch ends, or has fallen silent."""
        is_current = True
        loop, start = asyncio.get_running_loop(), self.revision + 1

        def hear(events: Any) -> None:
            if is_current:
                with contextlib.suppress(ConnectionLost):
                    self._hear(events)

        def deliver(events: Any) -> None:
            loop.call_soon_threadsafe(hear, events)

        watch = asyncio.create_task(in_thread(partial(self._watch, start, deliver), "rbmq-watch"))
        try:
            while not (await asyncio.wait([watch], timeout=_PROBE_EVERY))[0]:
                known = self.revision
                position = await self._etcd.ask("Txn", self._silence, success=self._position())
                await self._catch_up_with(position, known, self._silence)
            watch.result()
        finally:
            is_current = False
            if not watch.done():
                watch.cancel()
                self._etcd.move_on()
            elif not watch.cancelled():
                watch.exception()

    def _watch(self, start: int, deliver: Callable[[Any], object]) -> None:
        reason = ""
        for answer in self._etcd.watch(self._silence, **self._range, start_revision=start):
            if answer.canceled:
                reason = answer.cancel_reason or "its history was compacted"
                break
            deliver(answer.events)
        raise ConnectionLost(f"etcd, which has ended the watch: {reason or 'it is stopping'}")

    def _hear(self, events: Any) -> None:
        for revision, group in itertools.groupby(events, lambda event: event.kv.mod_revision):
            changes: dict[str, Stored | None] = {}
            for event in group:
                key, stored = self._entry(event.kv)
                changes[key] = None if event.type == event.DELETE else stored
            self._check_history(self._anchor is None or self._anchor.key not in changes)
            self._apply(changes, revision)

    def _entry(self, pair: Any) -> tuple[str, Stored]:
        key = pair.key.decode(errors="surrogateescape").removeprefix(self._prefix)
        return key, Stored(pair.value, pair.mod_revision, pair.lease)

    def _apply(self, changes: dict[str, Stored | None], revision: int) -> None:
        for key, stored in changes.items():
            if stored:
                self._mirror[key] = stored
            else:
                self._mirror.pop(key, None)
            for table in self._tables:
                table._update(key)
        self.revision = max(self.revision, revision)
        for key, table in itertools.product(changes, self._tables):
            table._announce(key)
        self._wake()

    def _note_trouble(self, trouble: str) -> None:
        self.is_reachable, self._trouble = False, trouble
        self._wake()

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


def _revision_in(found: Any) -> int:
    return int(found.kvs[0].mod_revision) if found.kvs else 0
