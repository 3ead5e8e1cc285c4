"""One symbol's order book. What it does depends on nothing but the orders and their sequence."""

import bisect
from collections import OrderedDict
from typing import Self

import msgspec

from examples.market.book.messages import (
    Cancel,
    Cancelled,
    Limit,
    Market,
    Order,
    Prices,
    Results,
    Trade,
)

# They keep a snapshot, and the trades of one order, far below the size of the largest message.
MOST_RESTING = 100_000
MOST_TRADERS = 100_000

Key = tuple[str, int]  # An order's trader and id.
_Levels = list[tuple[int, list[tuple[Key, int]]]]
_SNAPSHOT = msgspec.msgpack.Decoder(tuple[dict[str, int], _Levels, _Levels])


class Refused(Exception):
    """The order has changed nothing."""


class _Level:
    """The orders at one price, oldest first, with the volume that each has left."""

    __slots__ = ("orders", "volume")

    def __init__(self) -> None:
        self.orders: OrderedDict[Key, int] = OrderedDict()
        self.volume = 0


class _Side:
    """The bids or the asks. A price times `sign` is its rank, and the highest rank is the best."""

    def __init__(self, sign: int) -> None:
        self.sign = sign
        self.ranks: list[int] = []  # Sorted, so most changes are near its cheap end.
        self.levels: dict[int, _Level] = {}
        self.price_of: dict[Key, int] = {}

    def best(self) -> tuple[int | None, int]:
        if not self.ranks:
            return None, 0
        price = self.ranks[-1] * self.sign
        return price, self.levels[price].volume

    def add(self, key: Key, price: int, volume: int) -> None:
        if (level := self.levels.get(price)) is None:
            level = self.levels[price] = _Level()
            bisect.insort(self.ranks, price * self.sign)
        level.orders[key] = volume
        level.volume += volume
        self.price_of[key] = price

    def take(self, key: Key, most: int | None = None) -> int:
        """Takes volume from an order, by default all, and returns how much."""
        price = self.price_of[key]
        level = self.levels[price]
        volume = level.orders[key]
        if most is not None and most < volume:
            level.orders[key] = volume - most
            level.volume -= most
            return most
        del level.orders[key], self.price_of[key]
        level.volume -= volume
        if not level.orders:
            del self.levels[price], self.ranks[bisect.bisect_left(self.ranks, price * self.sign)]
        return volume

    def listed(self) -> _Levels:
        prices = (rank * self.sign for rank in self.ranks)
        return [(price, list(self.levels[price].orders.items())) for price in prices]


class Book:
    def __init__(self) -> None:
        self._bids, self._asks = _Side(1), _Side(-1)
        self._last_ids: dict[str, int] = {}
        self.prices = self._best_prices()

    def __contains__(self, key: Key) -> bool:
        return key in self._bids.price_of or key in self._asks.price_of

    @property
    def resting_volume(self) -> int:
        sides = self._bids, self._asks
        return sum(level.volume for side in sides for level in side.levels.values())

    def apply(self, order: Order, results: Results) -> None:
        """Adds what the order causes to `results`, or raises `Refused`."""
        if isinstance(order, Cancel):
            self._cancel(order, results)
        else:
            self._admit(order)
            if left := self._match(order, results):
                self._rest(order, left, results)
        if (prices := self._best_prices()) != self.prices:
            self.prices = prices
            results.prices.append(prices)

    def snapshot(self) -> bytes:
        return msgspec.msgpack.encode((self._last_ids, self._bids.listed(), self._asks.listed()))

    @classmethod
    def restored(cls, snapshot: bytes) -> Self:
        book = cls()
        book._last_ids, bids, asks = _SNAPSHOT.decode(snapshot)
        for side, levels in (book._bids, bids), (book._asks, asks):
            for price, orders in levels:
                for key, volume in orders:
                    side.add(key, price, volume)
        book.prices = book._best_prices()
        return book

    def _best_prices(self) -> Prices:
        return Prices(*self._bids.best(), *self._asks.best())

    def _cancel(self, order: Cancel, results: Results) -> None:
        key = order.trader, order.id
        if key not in self:
            raise Refused(f"{order.trader!r} has no order {order.id} in the book")
        side = self._bids if key in self._bids.price_of else self._asks
        results.notices.append(Cancelled(*key, side.take(key), "on request"))

    def _admit(self, order: Limit | Market) -> None:
        """Ids rise, so one number for each trader finds a duplicate of any order of the day."""
        last = self._last_ids.get(order.trader)
        if last is None and len(self._last_ids) >= MOST_TRADERS:
            raise Refused(f"the book already has {MOST_TRADERS:,} traders")
        if last is not None and order.id <= last:
            raise Refused(
                f"the id {order.id} is a duplicate or out of sequence: "
                f"the last of {order.trader!r} was {last}"
            )
        self._last_ids[order.trader] = order.id

    def _match(self, order: Limit | Market, results: Results) -> int:
        """Trades at the prices of the resting orders, and returns the volume that is left."""
        buys = order.side == "buy"
        other = self._asks if buys else self._bids
        worst = order.price * other.sign if isinstance(order, Limit) else None
        ours, left = (order.trader, order.id), order.volume
        while left and other.ranks and (worst is None or other.ranks[-1] >= worst):
            price = other.ranks[-1] * other.sign
            theirs = next(iter(other.levels[price].orders))
            volume = other.take(theirs, left)
            left -= volume
            buyer, seller = (ours, theirs) if buys else (theirs, ours)
            results.trades.append(Trade(price, volume, *buyer, *seller))
        return left

    def _rest(self, order: Limit | Market, left: int, results: Results) -> None:
        key = order.trader, order.id
        if isinstance(order, Market):
            results.notices.append(Cancelled(*key, left, "the other side is empty"))
        elif len(self._bids.price_of) + len(self._asks.price_of) >= MOST_RESTING:
            results.notices.append(Cancelled(*key, left, "the book is full"))
        else:
            (self._bids if order.side == "buy" else self._asks).add(key, order.price, left)
