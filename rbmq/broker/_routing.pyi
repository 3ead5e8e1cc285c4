from typing import NamedTuple, Protocol, Self, final, type_check_only

from rbmq._filter.compiled import Filter
from rbmq._wire.permit import Permit
from rbmq.broker._logs.keeper import Keeper
from rbmq.broker._logs.log import Log
from rbmq.broker._router import Router
from rocketnet._core import Handle, Link, Mailbox

class InletStats(NamedTuple):
    messages: int
    bytes: int
    backlog: int
    memory: int
    held_for: float
    held_by: int
    starved_at: int
    busy: bool
    done: bool
    is_recalled: bool

class OutletStats(NamedTuple):
    messages: int
    bytes: int
    backlog: int
    unconfirmed: int
    dropped: int
    progress: int
    full: bool
    evicted: bool
    over: bool
    attached: bool
    starved: bool

class Sender(NamedTuple):
    replies: bool
    resumes: bool
    user: int
    vault: int
    is_guarded: bool
    address: int

def cost_of(pattern: str, characters: int) -> int: ...

class Membership(NamedTuple):
    name: str
    group: int
    user: int
    key: int

@type_check_only
class _Watcher(Protocol):
    def count(
        self, pattern: str, where: str | None, membership: Membership | None, change: int
    ) -> None: ...
    def end(self) -> None: ...

@final
class Inlet(Handle):
    @staticmethod
    def of_client(
        router: Router,
        link: Link,
        bid: int,
        size: int,
        sizing: int,
        sender: Sender,
        resumption: tuple[int, int, int],
        stage: Keeper | None,
        permit: Permit | None,
        publishing: Permit | None,
        is_urgent: bool = False,
        is_owed_memory: bool = False,
    ) -> Inlet: ...
    @staticmethod
    def of_peer(
        router: Router,
        link: Link,
        bid: int,
        trunk: int,
        size: int,
        base: int,
        repeats: int,
        elder: Inlet | None,
    ) -> Inlet: ...
    @staticmethod
    def replay(router: Router, stage: Log, key: int) -> Inlet: ...
    def bind(self, mailbox: Mailbox, token: int) -> None: ...
    def stats(self, watch: bool = False) -> InletStats: ...
    def set_permits(self, permit: Permit | None, publishing: Permit | None) -> None: ...
    def stop(self) -> None: ...
    def pause(self, paused: bool) -> None: ...
    def retire(self) -> tuple[int, int]: ...
    def close(self) -> None: ...

@final
class Outlet(Handle):
    id: int
    watcher: _Watcher | None
    subscriptions: int
    characters: int
    def __new__(
        cls,
        router: Router,
        id: int,
        policy: str,
        *,
        size: int = 0,
        resumes: bool = False,
        hears_gaps: bool = False,
        vault: int = 0,
        permit: Permit | None = None,
        deaf_to: int = 0,
        express: int = 0,
        drops_expired: bool = False,
    ) -> Self: ...
    @property
    def patterns(self) -> list[str]: ...
    @property
    def selection(self) -> list[tuple[str, str | None]]: ...
    def bind(self, mailbox: Mailbox, token: int) -> None: ...
    @property
    def memberships(self) -> set[Membership]: ...
    def set_permit(self, permit: Permit | None) -> None: ...
    def attach(self, link: Link, bid: int, position: int) -> None: ...
    def retire_vault(self) -> None: ...
    def set_ration(self, messages: int) -> None: ...
    def detach(self) -> None: ...
    def read_log(
        self,
        log: Log,
        offset: int | None,
        time: int,
        until: int | None,
        until_time: int,
        reads_on: bool,
        sent: int,
    ) -> None: ...
    def follow(self, offset: int) -> int: ...
    def stop_reading(self, reason: str) -> None: ...
    def tell_absence(self) -> None: ...
    def evict(self) -> None: ...
    def subscribe(
        self,
        pattern: str,
        membership: Membership | None,
        where: str | None,
        compiled: Filter | None,
    ) -> None: ...
    def unsubscribe(self, pattern: str) -> None: ...
    def stats(self, closely: bool = False) -> OutletStats: ...
    def close(self) -> None: ...
