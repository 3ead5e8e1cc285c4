"""What a shard answers when it is asked about its consumers and groups."""

import msgspec

from rbmq._wire.errors import LogError
from rbmq._wire.protocol import Grave


class Missing(LogError):
    """A shard has no consumer or group of that name, though another shard of its log may."""


class Reply(msgspec.Struct):
    count: int = 0
    graves: list[Grave] = []
    missing: str | None = None
