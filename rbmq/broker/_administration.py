"""The requests of admins. All but those that Spark makes for its own user need `admin`."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import UNSET

from rbmq._wire.admin_requests import (
    AdminRequest,
    Apply,
    Backup,
    CreateLog,
    DeadJobs,
    DeleteLog,
    Include,
    PlaceRequest,
    Query,
    RemoveBroker,
    UpdateLog,
)
from rbmq._wire.errors import LogError
from rbmq._wire.log_settings import LogSettings
from rbmq._wire.protocol import Ok
from rbmq.broker._client import Client
from rbmq.broker._logs.batches import MOST_STAGES
from rbmq.broker._logs.logs import Logs
from rbmq.broker._logs.storage import Storage
from rbmq.broker._logs.tenant_logs import TenantLogs
from rbmq.broker._tenants import Tenants, split_name
from rocketnet._core import UsageError

if TYPE_CHECKING:
    from rbmq.broker._cluster.node import Node

Later: TypeAlias = Coroutine[None, None, Ok | None]
"""An answer that has to wait for the disk."""


def administer(
    client: Client,
    request: AdminRequest,
    storage: "Storage | Node",
    tenants: Tenants,
    stats: Callable[[str], dict[str, Any]],
) -> Ok | Later | None:
    user, own = client.user, TenantLogs(storage.logs, client.user.tenant)
    logs = storage.logs if user.is_operator else own
    match request:
        case Query("extents"):
            return _announce(client, own.extents(user, request.log))
        case Query("logs"):
            user.check_admin()
            return _announce(client, logs.entries())
        case Query("stats"):
            user.check_admin()
            return client.announce(stats(user.tenant))
        case Query() | RemoveBroker():
            user.check_operator()
            if isinstance(storage, Storage):
                raise UsageError("this broker is in no cluster: it was started without etcd")
            if isinstance(request, RemoveBroker):
                return storage.remove_broker(request.broker)
            return _announce(client, storage.status())
        case CreateLog(name):
            user.check_admin()
            if user.is_operator:
                tenants.check_known(split_name(name)[0])
            return logs.create(name, LogSettings.read(**_settings_in(request)))
        case UpdateLog(name):
            user.check_admin()
            return logs.update(name, _settings_in(request))
        case Backup(bid):
            user.check_operator()
            return storage.backups.start(client.link, bid)
        case DeleteLog(name):
            user.check_admin()
            return logs.delete(name)
        case Include(stage):
            if len(client.included) >= MOST_STAGES:
                raise LogError(f"a commit has at most {MOST_STAGES:,} stages")
            client.included.append(user.own(stage))
            return None
        case Apply():
            stages, client.included = client.included, []
            user.publish.check(request.topic)
            request.writer, request.tenant = user.own(request.writer), user.tenant
            return storage.stages.apply(request, stages)
        case _:
            user.check_admin()
            return _administer_place(client, logs, request)


def _settings_in(request: CreateLog | UpdateLog) -> dict[str, object]:
    given = {key: getattr(request, key, UNSET) for key in LogSettings.__struct_fields__}
    return {key: value for key, value in given.items() if value is not UNSET}


async def _announce(client: Client, document: Awaitable[object]) -> Ok:
    return client.announce(await document)


async def _administer_place(client: Client, logs: Logs, request: PlaceRequest) -> Ok:
    reply = await logs.administer(request)
    if not isinstance(request, DeadJobs):
        return Ok(count=reply.count)
    answer = client.announce(reply.graves)
    answer.shards = logs.settings_of(request.log).shards
    return answer
