"""What brokers say to each other about the readers of a shard."""

from typing import TypeAlias

import msgspec

from rbmq._wire.protocol import Commit, Ok, Read, Refused
from rbmq.broker._cluster.shards.messages import Term

CONNECTED_AGAIN = "the client has connected again"


class RelayClient(Term):
    """Opens a connection that the leader is to take as that of a client."""


class KeepConsumers(Term):
    """Opens the connection for all the consumers that read a follower's copy."""


class Agreed(msgspec.Struct, tag=True):
    """Answers `RelayClient`. All that follows is the protocol of a client."""


class Reading(msgspec.Struct, tag=True):
    reader: int
    request: Read
    identity: str
    user: str | None
    is_admin: bool


class Committing(msgspec.Struct, tag=True):
    reader: int
    request: Commit
    follows_to: int
    """The reader has been sent nothing from the commit's offset up to this one."""


class Passed(msgspec.Struct, tag=True):
    """For some readers, the offsets from and to which each has been sent nothing."""

    skips: dict[int, tuple[int, int]]


class Left(msgspec.Struct, tag=True):
    reader: int


class Answered(msgspec.Struct, tag=True):
    reader: int
    answer: Ok | Refused
    place: int | None
    """Where its consumer would now resume."""
    first_offset: int


class Stopped(msgspec.Struct, tag=True):
    """The reader has lost its consumer."""

    reader: int
    reason: str


class Replaced(msgspec.Struct, tag=True):
    """The reader has connected again, to any broker."""

    reader: int


ToLeader: TypeAlias = Reading | Committing | Passed | Left
ToFollower: TypeAlias = Answered | Stopped | Replaced
