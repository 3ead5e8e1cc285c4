"""The requests of a client that has said hello."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rbmq._filter import compile_filter
from rbmq._filter.compiled import Filter
from rbmq._wire import protocol
from rbmq._wire.admin_requests import AdminRequest
from rbmq._wire.protocol import (
    AnyRequest,
    Attach,
    Commit,
    Epochs,
    Flush,
    Join,
    More,
    Ok,
    Open,
    Passed,
    Permitted,
    Read,
    Ready,
    Subscribe,
    Unsubscribe,
    Where,
)
from rbmq.broker._access.limits import check_subscriptions
from rbmq.broker._administration import Later, administer
from rbmq.broker._client import Client
from rbmq.broker._groups import Groups
from rbmq.broker._inlets import Inlets
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.storage import Storage
from rbmq.broker._routing import Outlet
from rbmq.broker._sessions import Sessions
from rbmq.broker._tenants import Tenants
from rocketnet._core import UsageError

if TYPE_CHECKING:
    from rbmq.broker._cluster.node import Node


class Requests:
    def __init__(
        self,
        tenants: Tenants,
        inlets: Inlets,
        sessions: Sessions,
        groups: Groups,
        storage: "Storage | Node",
        stats: Callable[[str], dict[str, Any]],
    ) -> None:
        self._inlets, self._sessions, self._groups = inlets, sessions, groups
        self._tenants, self._storage, self._stats = tenants, storage, stats
        self._node = None if isinstance(storage, Storage) else storage

    def carry_out(self, client: Client, request: AnyRequest) -> Ok | Later | None:
        if self._node and client.reads and (work := self._node.readers.intercept(client, request)):
            return work
        outlet = client.outlet if client.role == "subscriber" and not client.group else None
        kept = client.log if isinstance(client.log, KeptLog) else None
        match request:
            case Open() if client.role in ("publisher", "subscriber"):
                return self._open(client, request)
            case Permitted() if client.role:
                most = client.tenant.max_payload
                return Ok(size=client.announce_permission(), max_message_size=most)
            case Passed(expired, dropped) if client.role == "subscriber":
                client.tenant.router.note_passed(expired, dropped)
                client.dropped_itself += dropped
            case Attach() if client.vault:
                self._sessions.attach(client, request)
            case Ready() if client.vault:
                return self._settled(client, self._sessions.note_ready(client))
            case Subscribe() if outlet and not (client.reads and request.group is not None):
                self._subscribe(client, outlet, request)
                return self._settled(client, Ok())
            case Where() if outlet:
                client.where = (client.where + request.text)[: protocol.MAX_WHERE + 1]
            case Unsubscribe() if outlet:
                outlet.unsubscribe(request.pattern)
                return self._settled(client, Ok())
            case Epochs() if client.log:
                return client.announce(client.log.history)
            case Join() if kept and outlet:
                return kept.join(client, request)
            case Ready() if kept and client.group:
                kept.queues.resume(client)
            case Flush() if kept and client.group:
                return kept.queues.flush(client, leaving=request.leaving)
            case Read() if client.log and outlet:
                return client.log.read(client, request)
            case Commit() if kept:
                return kept.commit(client, request)
            case More() if client.role:
                return client.next_part()
            case _ if client.role == "admin" and isinstance(request, AdminRequest):
                return administer(client, request, self._storage, self._tenants, self._stats)
            case _:
                who = f"this {client.role}" if client.role else "a client that has not said hello"
                raise UsageError(f"{who} cannot ask for {type(request).__name__.lower()!r}")
        return None

    def _open(self, client: Client, request: Open) -> Ok:
        answer, tenant = Ok(position=self._inlets.open(client, request)), client.tenant
        client.stream_keys.add(client.key_of_stream(request.bid))
        answer.max_message_size = tenant.max_payload
        if "handling" in client.capabilities and tenant.max_payload < tenant.router.max_payload:
            answer.size, answer.max_message_size = tenant.max_payload, tenant.router.max_payload
        return answer

    def _settled(self, client: Client, answer: Ok) -> Ok | Later:
        return self._node.crossing.settled(client, answer) if self._node else answer

    def _subscribe(self, client: Client, outlet: Outlet, request: Subscribe) -> None:
        start, client.where = client.where, ""
        client.user.subscribe.check(request.pattern)
        if client.log:
            client.log.check_later_pattern(client, request.pattern)
        where_size = len(start) + len(request.where or "")
        check_subscriptions(client.tenant, outlet, request.pattern, where_size)
        where = compiled = None
        if request.where is not None:
            compiled = Filter(compile_filter(where := start + request.where))
        if not client.evicted:
            membership = self._groups.membership(request.group, client.user, request.pattern, where)
            outlet.subscribe(request.pattern, membership, where, compiled)
