"""What traders send and what the market answers. Each is one line of JSON."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

Side = Literal["buy", "sell"]
Trader = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,32}\Z")]
Id = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[int, Meta(ge=1, le=10**12)]


class _Order(Struct, frozen=True, forbid_unknown_fields=True, tag_field="type", gc=False):
    trader: Trader
    id: Id


class Limit(_Order, frozen=True, tag="limit"):
    side: Side
    volume: Amount
    price: Amount


class Market(_Order, frozen=True, tag="market"):
    side: Side
    volume: Amount


class Cancel(_Order, frozen=True, tag="cancel"):
    """Its `id` is that of the trader's order that is to leave the book."""


Order = Limit | Market | Cancel


class Trade(Struct, frozen=True, gc=False):
    price: int
    volume: int
    buyer: str
    buy_id: int
    seller: str
    sell_id: int


class Prices(Struct, frozen=True, gc=False):
    """The best price of each side, and the volume at that price. An empty side has None and 0."""

    bid: int | None
    bid_volume: int
    ask: int | None
    ask_volume: int


class Cancelled(Struct, frozen=True, tag_field="type", tag="cancelled", gc=False):
    """So much of an order will never trade."""

    trader: str
    id: int
    volume: int
    reason: str


class Rejected(Struct, frozen=True, tag_field="type", tag="rejected", gc=False):
    """A line of the message at `offset` has changed nothing. With no `line`, none of them has."""

    offset: int
    line: int | None
    reason: str


class Results(Struct):
    """Its fields are named after the logs that they go to."""

    trades: list[Trade] = []
    prices: list[Prices] = []
    notices: list[Cancelled | Rejected] = []


OUTPUTS = Results.__struct_fields__

to_lines = msgspec.json.Encoder().encode_lines
