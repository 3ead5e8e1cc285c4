"""The control messages between a client and the broker: one JSON object each, named by `op`.

Unknown keys are ignored, so a later release can add some. Any other addition is a capability,
which a side uses only if its peer has named it. docs/protocol.md is the full account.
"""

import hashlib
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import UNSET, UnsetType

from rbmq._wire.errors import error_named
from rocketbufs import Error
from rocketnet._core import UsageError

VERSION = 1
"""What every client and broker can do. A broker refuses any other, so additions leave it at 1."""
CAPABILITIES: tuple[str, ...] = (
    "cluster",
    "end",
    "epochs",
    "gaps",
    "manage",
    "queues",
    "resume",
    "rewind",
    "shards",
)
"""The additions to that version which this release understands, as a client and as a broker."""
INBOX = 0
"""The id of the buffer in which a subscriber gets messages, and a publisher replies."""
MAX_NAME = 255
MAX_WHERE = 100_000
MOST_ATTEMPTS = 1_000_000
LONGEST_DELAY = 30 * 86400
"""In seconds, of a retry and of `ack_timeout`."""
REPLY_BUFFER_SIZE = 256 << 10
REPLY_ADDRESSES = range(1 << 32, 1 << 53)
"""Above the broker's own ids, and exact in any reader of JSON."""

Role: TypeAlias = Literal["publisher", "subscriber", "admin"]
OnSlow: TypeAlias = Literal["block", "drop", "disconnect"]
Document: TypeAlias = Literal["stats", "logs", "extents", "cluster"]
Way: TypeAlias = Literal["inbox", "vault"]
"""The streams from the broker to a client that has a session."""
_Name: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
_ReplyAddress: TypeAlias = Annotated[
    int, msgspec.Meta(ge=REPLY_ADDRESSES.start, lt=REPLY_ADDRESSES.stop)
]
_Position: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Shard: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
_Bid: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
_Id: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
_Stage: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}-[0-9a-f]{32}\Z")]
"""The id of a writer, and a random part."""
PART_SIZE = 2048


def number_for(*names: str | None, key: bytes = b"") -> int:
    """A hash of 64 bits, which stands for them where a table of names would have to be kept."""
    digest = hashlib.blake2b(encode(names), digest_size=8, key=key).digest()
    return int.from_bytes(digest, "little")


def check_name(name: object, what: str, *, optional: bool = True) -> None:
    if name is None and optional:
        return
    if not isinstance(name, str):
        raise TypeError(f"{what} is a str, not {type(name).__name__}")
    if len(name) > MAX_NAME or any("\ud800" <= each <= "\udfff" for each in name):
        raise UsageError(f"{what} has at most {MAX_NAME} characters, all of them in UTF-8")


class Control(msgspec.Struct, tag_field="op", tag=str.lower, omit_defaults=True):
    def needs(self) -> str | None:
        """The capability that the peer must have named before it is sent this."""
        return None


class Request(Control, kw_only=True):
    """The broker answers each, in order, with `Ok` or `Refused` under the same `id`."""

    id: Annotated[int, msgspec.Meta(gt=-(1 << 63), le=(1 << 63) - 1)] = 0


class Roster(Control):
    """Stands for all the clients that have a session, so that the next broker can wait for them."""

    version: _Position
    digest: _Id

    def needs(self) -> str:
        return "resume"


class Hello(Request):
    version: int
    role: Role | Literal["broker"]
    name: _Name | None = None
    identity: _Name | None = None
    """A secret that stays the same when the client reconnects."""
    on_slow: OnSlow = "block"
    reply_to: _ReplyAddress | None = None
    log: _Name | None = None
    """The log that a subscriber reads, in place of live messages."""
    stage: _Stage | None = None
    """Where a publisher's messages wait for an `Apply`, in place of being routed."""
    token: str | None = None
    capabilities: tuple[str, ...] = ()
    session: _Id | None = None
    """The last that it had, with the `broker` that gave it and the last `roster` from there."""
    broker: _Id | None = None
    roster: Roster | None = None
    buffer_size: Annotated[int, msgspec.Meta(ge=0, le=1 << 30)] = 0
    """Of its inbox, until it attaches one."""
    leaving: bool = False
    """It is closing, and has come only to deliver what it has."""
    shard: _Shard | None = None
    """Of `log`. A client that names none knows of no shards."""

    def __repr__(self) -> str:
        return f"<Hello of the {self.role} {self.name!r}>"


class Open(Request):
    """A client has a buffer for the broker to subscribe to: messages, or a subscriber's replies."""

    bid: _Bid
    size: Annotated[int, msgspec.Meta(ge=4 << 10, le=1 << 30)]
    position: _Position = 0
    """Where, in all that the buffer has ever carried, the first record that it keeps starts."""
    returns: bool = False
    """It has only messages that are returned to their groups, which a restart need not hold."""
    grows: bool = False
    """Its window may grow past `size` on a long link."""
    shrinks: bool = False
    """Its window is to shrink behind a slow reader."""


class Attach(Request):
    """Has one of a session's streams sent to the client's subscription `bid`."""

    bid: _Bid
    stream: Way = "inbox"
    position: _Position = 0
    """How many bytes of the stream have arrived in earlier subscriptions."""

    def needs(self) -> str:
        return "resume"


class Ready(Request):
    """A subscriber has given a new session its patterns, or a publisher has resumed its streams."""

    def needs(self) -> str:
        return "resume"


class Subscribe(Request):
    pattern: str
    group: _Name | None = None
    where: str | None = None


class Where(Request):
    """The next piece of a filter that is too long for one message. `Subscribe` has the last."""

    text: str


class Unsubscribe(Request):
    pattern: str


class Read(Request):
    """Starts the reading of a subscriber's log. A consumer's stored place overrides the start."""

    offset: _Position | Literal["earliest", "latest"] = "latest"
    time: _Position = 0
    """Microseconds since 1970. It starts with the first message that is not older."""
    until: _Position | Literal["latest"] | None = None
    until_time: _Position = 0
    """Without `until`, it ends before the first message that is not older."""
    consumer: _Name | None = None
    log_id: _Id | None = None
    """If given, the reader carries on from `offset`, in that very log."""
    reads_on: bool = False
    """What retention has removed is told as a gap, and is no error. It needs "gaps"."""
    received: _Position | None = None
    """After a reconnect: the offset after the last message or gap received, or the first start."""
    again: bool = False
    """Rewinds the reading that this connection has, for a pattern that has been added."""

    def needs(self) -> str | None:
        if self.until == "latest" or self.until_time:
            return "end"
        return "rewind" if self.again else None


class Epochs(Request):
    """Has the `History` of a subscriber's log made into a document."""

    def needs(self) -> str:
        return "epochs"


class Commit(Request):
    offset: _Position
    """Where the consumer is to resume."""


class QueueRequest(Request):
    def needs(self) -> str:
        return "queues"


class Join(QueueRequest):
    """Makes the subscriber of a log a worker, with the patterns that it has. It then says which
    jobs it still has, and is dealt more after `Ready`."""

    group: _Name
    offset: _Position | Literal["earliest", "latest"] = "earliest"
    time: _Position = 0
    """With `offset`, where a new group starts, as for `Read`."""
    ordered: bool = False
    max_attempts: Annotated[int, msgspec.Meta(ge=1, le=MOST_ATTEMPTS)] = 5
    ack_timeout: Annotated[float, msgspec.Meta(gt=0, le=LONGEST_DELAY)] | None = None
    group_id: _Id | None = None
    """If given, the worker is back after a reconnect, in that very group."""
    pulls: bool = False
    """It stands for a NATS client, and takes the group as it is."""


class Flush(QueueRequest):
    """Has all that a worker has answered put on disk."""

    leaving: bool = False


class GroupRequest(QueueRequest):
    log: _Name
    group: _Name


class DeadJobs(GroupRequest):
    """Has a list of `Grave` made into a document. It may be shorter than `limit` and not be all."""

    limit: Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]
    after: _Position = 0
    shard: _Shard | None = None


class Redrive(GroupRequest):
    pass


class PurgeDead(GroupRequest):
    pass


class DeleteGroup(GroupRequest):
    pass


class Grave(msgspec.Struct):
    """A dead job."""

    offset: _Position
    time: _Position
    attempt: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
    reason: str
    record: bytes
    serial: int = 0
    """It rises in the order in which they died."""


class Query(Request):
    """Has a JSON document made, which `More` fetches."""

    what: Document
    log: _Name | None = None
    """For "extents": the only log that is wanted."""

    def needs(self) -> str | None:
        return "cluster" if self.what == "cluster" else None


class More(Request):
    """The next `PART_SIZE` bytes of the document that the last answer announced."""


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

    name: _Name
    topics: tuple[str, ...] | UnsetType = UNSET
    max_age: float | UnsetType | None = UNSET
    max_size: int | UnsetType | None = UNSET
    until_done: bool | UnsetType = UNSET
    copies: int | UnsetType | None = UNSET

    def needs(self) -> str:
        return "manage" if self.copies is UNSET else "cluster"


class ResetConsumer(ManageRequest):
    log: _Name
    name: _Name
    offset: _Position | Literal["earliest", "latest"]
    time: _Position = 0
    """With `offset`, its new place, as for `Read`."""
    shard: _Shard | None = None
    """None for all."""

    def needs(self) -> str:
        return "shards" if self.shard else "manage"


class DeleteConsumer(ManageRequest):
    log: _Name
    name: _Name


class Backup(ManageRequest):
    """Has a copy of the data directory sent to the client's subscription `bid`, in pieces."""

    bid: _Bid


class RemoveBroker(Request):
    """Starts to move a broker's copies to the others. It has gone once "cluster" lacks it."""

    broker: _Name

    def needs(self) -> str:
        return "cluster"


class Include(Request):
    """Adds a stage to the next `Apply` on this connection."""

    stage: _Stage


class Apply(Request):
    """Appends the included stages to the log that keeps `topic`, once for each writer and batch."""

    writer: _Id
    batch: _Position
    run: _Id
    attempt: _Id
    """The same if the request is sent again because its answer was lost."""
    topic: str
    messages: _Position


class Ok(Control):
    id: int = 0
    position: _Position = 0
    """For `Open`: where to send from."""
    max_message_size: _Position = 0
    """For `Open`: the most bytes in a payload."""
    offset: _Position | None = None
    """For `Read`: where it starts, unless that is the oldest message from its time on."""
    time: _Position = 0
    until: _Position | None = None
    """For `Read`: the offset that "latest", or an `until_time` that has come, stands for."""
    log_id: _Id | None = None
    size: _Position = 0
    """Of a document. For `Hello` that lists the patterns on which it may send, unless it is 0."""
    part: bytes = b""
    replayed: bool = False
    """For `Apply`: an earlier run had committed the batch, so the stages were discarded."""
    attempt: _Id | None = None
    """With `replayed`: that of the commit which appended the batch."""
    capabilities: tuple[str, ...] = ()
    """For `Hello`: all that the broker has."""
    session: _Id | None = None
    """For `Hello`, as the next three are: the same as the client's, if that has been resumed."""
    broker: _Id | None = None
    roster: Roster | None = None
    resume_within: float = 0
    missed: bool = False
    """For `Ready`: the broker routed messages before the subscriber was back."""
    group_id: _Id | None = None
    warning: str = ""
    """For `Join`: how it has changed which messages are the group's jobs."""
    count: _Position = 0
    """Of dead jobs that were redriven or purged. For `Flush`, of answers that came too late."""
    shards: _Shard = 0
    """For `DeadJobs`, and a `Hello` that names a shard: how many the log has."""
    addresses: tuple[str, ...] = ()
    """For `Hello`: those of the cluster's brokers."""


class Refused(Control):
    error: str
    message: str
    id: int = 0

    @classmethod
    def of(cls, error: Error, id: int) -> "Refused":
        """A class of the broker's own goes by the name of the one that clients know."""
        known = next(kind for kind in type(error).__mro__ if "broker" not in kind.__module__)
        return cls(known.__name__, str(error)[:600], id)

    def as_error(self) -> Error:
        return error_named(self.error)(self.message)


class Held(Control):
    """To a publisher: a subscriber has been holding it back, or else a log, for `reason`."""

    subscriber: str
    seconds: float
    reason: str = ""


class Waiting(Control):
    """A stream has bytes, and no subscription to send them to."""

    stream: Way

    def needs(self) -> str:
        return "resume"


class Closing(Control):
    """The broker is about to stop, and first delivers all that it has."""

    def needs(self) -> str:
        return "resume"


class Members(Control):
    """The brokers of the cluster have changed."""

    addresses: tuple[str, ...]

    def needs(self) -> str:
        return "cluster"


News: TypeAlias = Held | Roster | Waiting | Closing | Members
SessionRequest: TypeAlias = Attach | Ready
AnyGroupRequest: TypeAlias = DeadJobs | Redrive | PurgeDead | DeleteGroup
PlaceRequest: TypeAlias = ResetConsumer | DeleteConsumer | AnyGroupRequest
_LogRequest: TypeAlias = CreateLog | UpdateLog | DeleteLog | PlaceRequest
AdminRequest: TypeAlias = Query | _LogRequest | Backup | Include | Apply | RemoveBroker
SubscriberRequest: TypeAlias = (
    Subscribe | Where | Unsubscribe | Epochs | Read | Commit | Join | Flush
)
AnyRequest: TypeAlias = Hello | Open | More | SessionRequest | SubscriberRequest | AdminRequest

encode = msgspec.json.Encoder().encode
decode_request = msgspec.json.Decoder(AnyRequest).decode
decode_answer = msgspec.json.Decoder(Ok | Refused | News).decode
