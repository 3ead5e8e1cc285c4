"""What a shard is asked about its consumers and groups, and what it answers."""

from typing import Literal, TypeAlias

import msgspec

from rbmq._wire.admin_requests import Grave, GroupRequest, PlaceRequest
from rbmq._wire.control import QueueRequest
from rbmq._wire.errors import LogError
from rbmq.broker._logs.queues.terms import Pulling, Terms


class Missing(LogError):
    """A shard has no consumer or group of that name, though another shard of its log may."""


class DefineGroup(GroupRequest):
    """Makes a group for NATS clients, or gives one that exists those of its terms."""

    user: str | None
    is_admin: bool
    patterns: tuple[str, ...]
    pulling: Pulling
    max_attempts: int | None
    offset: int | Literal["earliest", "latest"]
    time: int


class DescribeGroups(QueueRequest):
    log: str
    group: str | None
    """None for all."""


ShardRequest: TypeAlias = PlaceRequest | DefineGroup | DescribeGroups


class GroupState(msgspec.Struct):
    terms: Terms
    counts: dict[str, int]
    """Those of `rb_pull_stats`."""


class Reply(msgspec.Struct):
    count: int = 0
    graves: list[Grave] = []
    groups: list[GroupState] = []
    missing: str | None = None
