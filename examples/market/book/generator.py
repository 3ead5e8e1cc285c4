"""Synthetic orders, by the variant of Maslov's model in section 6.4 of the StreamHub thesis."""

import itertools
import math
import random
from collections.abc import Iterator

from examples.market.book.matching import Book
from examples.market.book.messages import Cancel, Limit, Market, Order, Results, Side, to_lines

FIRST_PRICE = 1000
SHARE_OF_LIMITS = 0.5
LARGEST_STEP = 4
LIFETIME = 1000
MARKET_EXPONENT = 1.4
LIMIT_A, LIMIT_B = 7, 4
TRADERS = 10

_SIDES: tuple[Side, Side] = ("buy", "sell")


def orders(seed: str) -> Iterator[Order]:
    """One symbol's orders, without end. An order's id is its time step."""
    chance, book, last_price = random.Random(seed), Book(), FIRST_PRICE
    for step in itertools.count():
        old = step - LIFETIME
        due: list[Order] = [Cancel(_trader(old), old)] if (_trader(old), old) in book else []
        for order in due:
            book.apply(order, Results())
        order = _new_order(chance, step, book, last_price)
        book.apply(order, results := Results())
        if results.trades:
            last_price = results.trades[-1].price
        yield from (*due, order)


def messages(symbols: int, each: int, batch: int, seed: int) -> Iterator[tuple[str, bytes]]:
    """Symbols in turn, with up to `batch` orders at a time, until they have had `each`."""
    streams = {f"S{number}": orders(f"{seed}.{number}") for number in range(1, symbols + 1)}
    for done in range(0, each, batch):
        for symbol, stream in streams.items():
            yield symbol, to_lines(itertools.islice(stream, min(batch, each - done)))


def _trader(step: int) -> str:
    return f"t{step % TRADERS}"


def _new_order(chance: random.Random, step: int, book: Book, last_price: int) -> Limit | Market:
    opens = step < len(_SIDES)
    side = _SIDES[step] if opens else chance.choice(_SIDES)
    if not opens and chance.random() >= SHARE_OF_LIMITS:
        return Market(_trader(step), step, side, int(chance.paretovariate(MARKET_EXPONENT)))
    # A density of exp(-(A - ln v)² / B) / v is log-normal, with a variance of B / 2.
    volume = math.ceil(chance.lognormvariate(LIMIT_A, math.sqrt(LIMIT_B / 2)))
    sign, base = (1, book.prices.ask) if side == "buy" else (-1, book.prices.bid)
    shift = sign * chance.randint(1, LARGEST_STEP)
    price = FIRST_PRICE - shift if opens else (base or last_price) + shift
    return Limit(_trader(step), step, side, volume, max(1, price))
