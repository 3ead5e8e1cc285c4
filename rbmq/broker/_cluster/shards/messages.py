"""What brokers say to each other about a shard. docs/protocol-cluster.md is the full account."""

from typing import Annotated, Literal, TypeAlias

import msgspec

from rbmq.broker._logs.database import Change

STREAM = 0
"""The id of the one stream on a connection."""

Offset: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
EpochId: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
FILE_NAME = r"\A[a-z_]{1,40}\.db\Z"
_File: TypeAlias = Annotated[str, msgspec.Meta(pattern=FILE_NAME)]

Health: TypeAlias = Literal["sound", "flawed", "broken"]
"""A flawed copy has all its offsets, and cannot read some. A broken one must not lead."""


class Term(msgspec.Struct):
    """One epoch of a shard, as the sender's mirror showed it at `revision`."""

    log: str
    shard: int
    id: str
    epoch: int
    revision: int


class Follow(Term):
    """Opens a follower's connection."""


class Offer(msgspec.Struct):
    epochs: tuple[tuple[Offset, EpochId], ...]
    first: Offset
    end: Offset
    header: bytes
    """All of the leader's oldest file that comes before its batches."""
    is_sound: bool


class Start(msgspec.Struct):
    """The follower has cut what the leader lacks, and subscribed to the feed."""

    end: Offset
    is_sound: bool


class Piece(msgspec.Struct, tag=True):
    """The next bytes of one of the leader's databases."""

    file: _File
    data: bytes


class Whole(msgspec.Struct, tag=True):
    """The pieces so far are all the databases, after so many changes."""

    count: int


class Step(msgspec.Struct, tag=True):
    count: int
    change: Change


class Applied(msgspec.Struct):
    count: int


class Carry(Term):
    """Opens a courier's connection."""


class Subscribed(msgspec.Struct):
    """The leader has subscribed to the courier's stream."""


class Poll(Term):
    """A question to a member of the in-sync set, whose epoch is over."""


class Standing(msgspec.Struct):
    end: Offset
    is_trusted: bool
    """It has caught up with a leader since its process started, and has lost nothing since."""
    health: Health
    session: str


class GoesOn(Term):
    """A leader's question to a member of the in-sync set: whether it knows of no later epoch."""


class CommitPoint(Term):
    """A question to the leader, which answers with an offset."""
