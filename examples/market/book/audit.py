"""What an exchange's logs must agree with."""

from collections.abc import Iterable
from typing import NamedTuple

from examples.market.book.intake import parse, submit
from examples.market.book.matching import Book
from examples.market.book.messages import OUTPUTS, Cancel, Cancelled, Results


class Volumes(NamedTuple):
    ordered: int
    traded: int
    cancelled: int
    resting: int

    @property
    def accounted_for(self) -> int:
        """A trade takes its volume from two orders."""
        return 2 * self.traded + self.cancelled + self.resting


def match_directly(messages: Iterable[tuple[str, bytes]]) -> dict[str, Results]:
    """With no broker, in one process. A message's offset is its place in `messages`."""
    books: dict[str, Book] = {}
    found: dict[str, Results] = {}
    for offset, (symbol, data) in enumerate(messages):
        if symbol not in books:
            books[symbol], found[symbol] = Book(), Results()
        results = submit(books[symbol], symbol, offset, data)
        for kind in OUTPUTS:
            getattr(found[symbol], kind).extend(getattr(results, kind))
    return found


def volumes(valid: Iterable[bytes], found: Iterable[Results], books: Iterable[Book]) -> Volumes:
    """From the messages of valid orders, the results, and the books as they are at the end."""
    orders = (parse(line) for data in valid for line in data.splitlines())
    traded = cancelled = 0
    for results in found:
        traded += sum(trade.volume for trade in results.trades)
        cancelled += sum(each.volume for each in results.notices if isinstance(each, Cancelled))
    ordered = sum(order.volume for order in orders if not isinstance(order, Cancel))
    return Volumes(ordered, traded, cancelled, sum(book.resting_volume for book in books))


def crossings(found: Iterable[Results]) -> int:
    """How often the best bid has reached the best ask."""
    prices = (each for results in found for each in results.prices)
    return sum(each.bid >= each.ask for each in prices if each.bid and each.ask)
