"""What two brokers say about live topics. The *receiver* dials, and the *origin* sends it records.

Each pair of brokers has two such connections, one for each way that records go.
"""

from typing import Literal, TypeAlias

import msgspec

Stage: TypeAlias = Literal["serving", "parting", "parted"]
"""A broker that stops is parting until it has delivered all that it was sent."""
Strength: TypeAlias = Literal[0, 1, 2]
"""A fact is no longer true, is true, or is true of a subscriber that blocks."""


class _Fact(msgspec.Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class Pattern(_Fact, frozen=True):
    """Some subscriber has it."""

    pattern: str
    where: str | None
    membership: tuple[str, int, int, int] | None
    """The group's name and number, the user's number, and the receiver's key for the cohort."""
    tenant: str = ""


class Requester(_Fact, frozen=True):
    address: int
    tenant: str = ""


class Attendee(_Fact, frozen=True):
    """A client with a session, which the origin waits for if the receiver goes."""

    number: int


class Move(_Fact, frozen=True):
    """An attendee of another broker has come to the receiver, and its patterns precede this."""

    number: int
    incarnation: str
    blocks: bool
    follows_death: bool = False
    """The last broker is known to be dead, though its connections may not have ended yet."""
    tenant: str = ""


Fact: TypeAlias = Pattern | Requester | Attendee | Move


class _Message(msgspec.Struct, tag=True):
    pass


class Status(msgspec.Struct, frozen=True):
    stage: Stage
    is_open: bool
    """It has begun to route what its clients publish."""
    awaits: bool
    """It holds messages for the clients of a broker that has gone."""


# From the receiver


class LiveOpening(_Message):
    incarnation: str
    """New each time that the broker starts. Clients know it as the broker's id."""
    pairing: str | None
    """That of the last `Welcome`, to carry on from."""


class Bundle(msgspec.Struct):
    """The trunks of one tenant. Each has the id `first_bid` plus its index."""

    first_bid: int
    max_payload: int
    positions: dict[int, int]
    """From where the receiver wants each that is used, by its index. Empty for a new limit."""


class Positions(_Message):
    """The receiver has subscribed to these, by tenant. It says so before any fact of that one's."""

    bundles: dict[str, Bundle]


class Changes(_Message):
    """The origin answers with `Noted`. Applying them twice does no harm."""

    facts: list[tuple[Fact, Strength]]
    status: Status | None
    """Only once no older change is left to send."""
    holders: dict[int, str]
    """The subscriber that has newly been found to hold up each of these trunks, by its id."""


# From the origin


class Welcome(_Message):
    incarnation: str
    pairing: str
    """If it is another, the origin knows nothing of the receiver."""
    is_open: bool


class Noted(_Message):
    late: list[int]
    """The numbers of those who have moved, and may have missed messages of the origin's."""


class Missed(_Message):
    """The origin has left out messages that were wanted."""

    blocking: bool
    """By blocking subscribers too."""
    tenant: str = ""


class Emptied(_Message):
    """To a receiver that is parting: it has confirmed all that it will ever be sent."""


class Farewell(_Message):
    """The origin is stopping, and has sent all that it has accepted."""
