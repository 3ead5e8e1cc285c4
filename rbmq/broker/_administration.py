"""The requests of admins. All but those that Spark makes for its own user need `admin`."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import UNSET

from rbmq._wire.errors import LogError
from rbmq._wire.log_settings import LogSettings
from rbmq._wire.protocol import (
    AdminRequest,
    Apply,
    Backup,
    CreateLog,
    DeadJobs,
    DeleteLog,
    Include,
    Ok,
    PlaceRequest,
    Query,
    RemoveBroker,
    UpdateLog,
)
from rbmq.broker._client import Client
from rbmq.broker._logs.batches import MOST_STAGES
from rbmq.broker._logs.logs import Logs
from rbmq.broker._logs.storage import Storage
from rocketnet._core import UsageError

if TYPE_CHECKING:
    from rbmq.broker._cluster.node import Node

Later: TypeAlias = Coroutine[None, None, Ok | None]
"""An answer that has to wait for the disk."""


def administer(
    client: Client,
    request: AdminRequest,
    storage: "Storage | Node",
    stats: Callable[[], dict[str, Any]],
) -> Ok | Later | None:
    user = client.user
    match request:
        case Query("extents"):
            return _announce(client, storage.logs.extents(user, request.log))
        case Query("logs"):
            user.check_admin()
            return _announce(client, storage.logs.entries())
        case Query("stats"):
            user.check_admin()
            return client.announce(stats())
        case Query() | RemoveBroker():
            user.check_admin()
            if isinstance(storage, Storage):
                raise UsageError("this broker is in no cluster: it was started without etcd")
            if isinstance(request, RemoveBroker):
                return storage.remove_broker(request.broker)
            return _announce(client, storage.status())
        case CreateLog(name):
            user.check_admin()
            return storage.logs.create(name, LogSettings.read(**_settings_in(request)))
        case UpdateLog(name):
            user.check_admin()
            return storage.logs.update(name, _settings_in(request))
        case Backup(bid):
            user.check_admin()
            return storage.backups.start(client.link, bid)
        case DeleteLog(name):
            user.check_admin()
            return storage.logs.delete(name)
        case Include(stage):
            if len(client.included) >= MOST_STAGES:
                raise LogError(f"a commit has at most {MOST_STAGES:,} stages")
            client.included.append(user.own(stage))
            return None
        case Apply():
            stages, client.included = client.included, []
            user.publish.check(request.topic)
            request.writer = user.own(request.writer)
            return storage.stages.apply(request, stages)
        case _:
            user.check_admin()
            return _administer_place(client, storage.logs, request)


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
