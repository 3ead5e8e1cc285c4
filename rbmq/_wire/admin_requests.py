"""The control messages that only an admin sends."""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import UNSET, UnsetType

from rbmq._wire.control import (
    Bid,
    Id,
    Name,
    Position,
    QueueRequest,
    Request,
    Shard,
    StageName,
)

Document: TypeAlias = Literal["stats", "logs", "extents", "cluster"]


class GroupRequest(QueueRequest):
    log: Name
    group: Name


class DeadJobs(GroupRequest):
    """Has a list of `Grave` made into a document. It may be shorter than `limit` and not be all."""

    limit: Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]
    after: Position = 0
    shard: Shard | None = None


class Redrive(GroupRequest):
    pass


class PurgeDead(GroupRequest):
    pass


class DeleteGroup(GroupRequest):
    pass


class Grave(msgspec.Struct):
    """A dead job."""

    offset: Position
    time: Position
    attempt: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
    reason: str
    record: bytes
    serial: int = 0
    """It rises in the order in which they died."""


class Query(Request):
    """Has a JSON document made, which `More` fetches."""

    what: Document
    log: Name | None = None
    """For "extents": the only log that is wanted."""

    def needs(self) -> str | None:
        return "cluster" if self.what == "cluster" else None


class CreateLog(Request):
    name: str
    topics: list[str]
    max_age: float | None = None
    max_size: int | None = None
    until_done: bool = False
    copies: int | None = None
    shards: int = 1

    def needs(self) -> str | None:
        if self.shards != 1 or self.copies not in (None, 1):
            return "shards" if self.shards != 1 else "cluster"
        return "manage" if self.until_done else None


class DeleteLog(Request):
    name: str


class ManageRequest(Request):
    def needs(self) -> str:
        return "manage"


class UpdateLog(ManageRequest):
    """Changes the settings that it has. None takes a limit away."""

    name: Name
    topics: tuple[str, ...] | UnsetType = UNSET
    max_age: float | UnsetType | None = UNSET
    max_size: int | UnsetType | None = UNSET
    until_done: bool | UnsetType = UNSET
    copies: int | UnsetType | None = UNSET

    def needs(self) -> str:
        return "manage" if self.copies is UNSET else "cluster"


class ResetConsumer(ManageRequest):
    log: Name
    name: Name
    offset: Position | Literal["earliest", "latest"]
    time: Position = 0
    """With `offset`, its new place, as for `Read`."""
    shard: Shard | None = None
    """None for all."""

    def needs(self) -> str:
        return "shards" if self.shard else "manage"


class DeleteConsumer(ManageRequest):
    log: Name
    name: Name


class Backup(ManageRequest):
    """Has a copy of the data directory sent to the client's subscription `bid`, in pieces."""

    bid: Bid


class RemoveBroker(Request):
    """Starts to move a broker's copies to the others. It has gone once "cluster" lacks it."""

    broker: Name

    def needs(self) -> str:
        return "cluster"


class Include(Request):
    """Adds a stage to the next `Apply` on this connection."""

    stage: StageName


class Apply(Request):
    """Appends the included stages to the log that keeps `topic`, once for each writer and batch."""

    writer: Id
    batch: Position
    run: Id
    attempt: Id
    """The same if the request is sent again because its answer was lost."""
    topic: str
    messages: Position
    tenant: str = ""
    """The broker sets it."""


AnyGroupRequest: TypeAlias = DeadJobs | Redrive | PurgeDead | DeleteGroup
PlaceRequest: TypeAlias = ResetConsumer | DeleteConsumer | AnyGroupRequest
_LogRequest: TypeAlias = CreateLog | UpdateLog | DeleteLog | PlaceRequest
AdminRequest: TypeAlias = Query | _LogRequest | Backup | Include | Apply | RemoveBroker
