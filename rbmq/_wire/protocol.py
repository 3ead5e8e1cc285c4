"""The control messages between a client and the broker: one JSON object each, named by `op`.

Unknown keys are ignored, so a later release can add some. Any other addition is a capability,
which a side uses only if its peer has named it. docs/protocol.md is the full account.
"""

import hashlib
from typing import Annotated, Literal, TypeAlias

import msgspec

from rbmq._wire.admin_requests import AdminRequest
from rbmq._wire.control import (
    MAX_NAME,
    Bid,
    Control,
    Id,
    Name,
    Position,
    QueueRequest,
    Request,
    Shard,
    StageName,
)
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
    "handling",
    "manage",
    "queues",
    "reload",
    "resume",
    "rewind",
    "shards",
)
"""The additions to that version which this release understands, as a client and as a broker."""
INBOX = 0
"""The id of the buffer in which a subscriber gets messages, and a publisher replies."""
MAX_WHERE = 100_000
MOST_ATTEMPTS = 1_000_000
LONGEST_DELAY = 30 * 86400
"""In seconds, of a retry and of `ack_timeout`."""
REPLY_BUFFER_SIZE = URGENT_BUFFER_SIZE = 256 << 10
REPLY_ADDRESSES = range(1 << 32, 1 << 53)
"""Above the broker's own ids, and exact in any reader of JSON."""

Role: TypeAlias = Literal["publisher", "subscriber", "admin"]
OnSlow: TypeAlias = Literal["block", "drop", "drop_oldest", "disconnect"]
Way: TypeAlias = Literal["inbox", "vault", "urgent"]
"""The streams from the broker to a client that has a session."""
_ReplyAddress: TypeAlias = Annotated[
    int, msgspec.Meta(ge=REPLY_ADDRESSES.start, lt=REPLY_ADDRESSES.stop)
]
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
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


class Roster(Control):
    """Stands for all the clients that have a session, so that the next broker can wait for them."""

    version: Position
    digest: Id

    def needs(self) -> str:
        return "resume"


class Hello(Request):
    version: int
    role: Role | Literal["broker"]
    name: Name | None = None
    identity: Name | None = None
    """A secret that stays the same when the client reconnects."""
    on_slow: OnSlow = "block"
    reply_to: _ReplyAddress | None = None
    log: Name | None = None
    """The log that a subscriber reads, in place of live messages."""
    stage: StageName | None = None
    """Where a publisher's messages wait for an `Apply`, in place of being routed."""
    token: str | None = None
    capabilities: tuple[str, ...] = ()
    session: Id | None = None
    """The last that it had, with the `broker` that gave it and the last `roster` from there."""
    broker: Id | None = None
    roster: Roster | None = None
    buffer_size: Annotated[int, msgspec.Meta(ge=0, le=1 << 30)] = 0
    """Of its inbox, until it attaches one."""
    leaving: bool = False
    """It is closing, and has come only to deliver what it has."""
    shard: Shard | None = None
    """Of `log`. A client that names none knows of no shards."""
    certified: tuple[str, ...] = ()
    """The names in the client's certificate. They count only from a broker that passes it on."""

    def __repr__(self) -> str:
        return f"<Hello of the {self.role} {self.name!r}>"


class Open(Request):
    """A client has a buffer for the broker to subscribe to: messages, or a subscriber's replies."""

    bid: Bid
    size: Annotated[int, msgspec.Meta(ge=4 << 10, le=1 << 30)]
    position: Position = 0
    """Where, in all that the buffer has ever carried, the first record that it keeps starts."""
    returns: bool = False
    """It has only messages that are returned to their groups, which a restart need not hold."""
    grows: bool = False
    """Its window may grow past `size` on a long link."""
    shrinks: bool = False
    """Its window is to shrink behind a slow reader."""
    urgent: bool = False
    """It has the publisher's urgent messages."""


class Attach(Request):
    """Has one of a session's streams sent to the client's subscription `bid`."""

    bid: Bid
    stream: Way = "inbox"
    position: Position = 0
    """How many bytes of the stream have arrived in earlier subscriptions."""

    def needs(self) -> str:
        return "resume"


class Ready(Request):
    """A subscriber has given a new session its patterns, or a publisher has resumed its streams."""

    def needs(self) -> str:
        return "resume"


class Permitted(Request):
    """Is answered as a `Hello` is, with the patterns on which the client may send."""

    def needs(self) -> str:
        return "reload"


class Passed(Request):
    """Since it last said, a subscriber has passed over so many messages in its own buffer."""

    expired: _Count = 0
    dropped: _Count = 0

    def needs(self) -> str:
        return "handling"


class Subscribe(Request):
    pattern: str
    group: Name | None = None
    where: str | None = None


class Where(Request):
    """The next piece of a filter that is too long for one message. `Subscribe` has the last."""

    text: str


class Unsubscribe(Request):
    pattern: str


class Read(Request):
    """Starts the reading of a subscriber's log. A consumer's stored place overrides the start."""

    offset: Position | Literal["earliest", "latest"] = "latest"
    time: Position = 0
    """Microseconds since 1970. It starts with the first message that is not older."""
    until: Position | Literal["latest"] | None = None
    until_time: Position = 0
    """Without `until`, it ends before the first message that is not older."""
    consumer: Name | None = None
    log_id: Id | None = None
    """If given, the reader carries on from `offset`, in that very log."""
    reads_on: bool = False
    """What retention has removed is told as a gap, and is no error. It needs "gaps"."""
    received: Position | None = None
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
    offset: Position
    """Where the consumer is to resume."""


class Join(QueueRequest):
    """Makes the subscriber of a log a worker, with the patterns that it has. It then says which
    jobs it still has, and is dealt more after `Ready`."""

    group: Name
    offset: Position | Literal["earliest", "latest"] = "earliest"
    time: Position = 0
    """With `offset`, where a new group starts, as for `Read`."""
    ordered: bool = False
    max_attempts: Annotated[int, msgspec.Meta(ge=1, le=MOST_ATTEMPTS)] = 5
    ack_timeout: Annotated[float, msgspec.Meta(gt=0, le=LONGEST_DELAY)] | None = None
    group_id: Id | None = None
    """If given, the worker is back after a reconnect, in that very group."""
    pulls: bool = False
    """It stands for a NATS client, and takes the group as it is."""


class Flush(QueueRequest):
    """Has all that a worker has answered put on disk."""

    leaving: bool = False


class More(Request):
    """The next `PART_SIZE` bytes of the document that the last answer announced."""


class Ok(Control):
    id: int = 0
    position: Position = 0
    """For `Open`: where to send from."""
    max_message_size: Position = 0
    """For `Open`: the most bytes in a payload."""
    offset: Position | None = None
    """For `Read`: where it starts, unless that is the oldest message from its time on."""
    time: Position = 0
    """For `Hello`, the broker's clock."""
    until: Position | None = None
    """For `Read`: the offset that "latest", or an `until_time` that has come, stands for."""
    log_id: Id | None = None
    size: Position = 0
    """Of a document. For `Hello` that lists the patterns on which it may send, unless it is 0.
    For `Open`, the most bytes in a payload that it may send, if that is less than it may get."""
    part: bytes = b""
    replayed: bool = False
    """For `Apply`: an earlier run had committed the batch, so the stages were discarded."""
    attempt: Id | None = None
    """With `replayed`: that of the commit which appended the batch."""
    capabilities: tuple[str, ...] = ()
    """For `Hello`: all that the broker has."""
    session: Id | None = None
    """For `Hello`, as the next three are: the same as the client's, if that has been resumed."""
    broker: Id | None = None
    roster: Roster | None = None
    resume_within: float = 0
    missed: bool = False
    """For `Ready`: the broker routed messages before the subscriber was back."""
    group_id: Id | None = None
    warning: str = ""
    """For `Join`: how it has changed which messages are the group's jobs."""
    count: Position = 0
    """Of dead jobs that were redriven or purged. For `Flush`, of answers that came too late."""
    shards: Shard = 0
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


class Reloaded(Control):
    """The permission of the client's user has changed, or the limit on a message's size."""

    def needs(self) -> str:
        return "reload"


class Members(Control):
    """The brokers of the cluster have changed."""

    addresses: tuple[str, ...]

    def needs(self) -> str:
        return "cluster"


News: TypeAlias = Held | Roster | Waiting | Closing | Members | Reloaded
SessionRequest: TypeAlias = Attach | Ready | Permitted
SubscriberRequest: TypeAlias = (
    Subscribe | Where | Unsubscribe | Epochs | Read | Commit | Join | Flush | Passed
)
AnyRequest: TypeAlias = Hello | Open | More | SessionRequest | SubscriberRequest | AdminRequest

encode = msgspec.json.Encoder().encode
decode_request = msgspec.json.Decoder(AnyRequest).decode
decode_answer = msgspec.json.Decoder(Ok | Refused | News).decode
