"""Gives a book a message of orders. No bytes in it can raise: what is wrong is rejected."""

import re

import msgspec

from examples.market.book.matching import Book, Refused
from examples.market.book.messages import Order, Rejected, Results

MOST_LINES = 10_000
LONGEST_LINE = 512
LARGEST_MESSAGE = 2**21

_SYMBOL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}")
_ORDER: msgspec.json.Decoder[Order] = msgspec.json.Decoder(Order)


def is_symbol(text: str) -> bool:
    return _SYMBOL.fullmatch(text) is not None


def submit(book: Book, symbol: str, offset: int, data: bytes) -> Results:
    results = Results()
    try:
        lines = _lines(symbol, data)
    except Refused as refusal:
        return Results(notices=[Rejected(offset, None, str(refusal))])
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                book.apply(parse(line), results)
        except Refused as refusal:
            results.notices.append(Rejected(offset, number, str(refusal)))
    return results


def _lines(symbol: str, data: bytes) -> list[bytes]:
    if not is_symbol(symbol):
        raise Refused(
            f"{symbol!r} is not a symbol: use a letter or digit, and up to 31 more or '_' or '-'"
        )
    if len(data) > LARGEST_MESSAGE:
        raise Refused(f"the message has more than {LARGEST_MESSAGE:,} bytes; split it")
    if not data.strip():
        raise Refused("the message has no order")
    if len(lines := data.splitlines()) > MOST_LINES:
        raise Refused(f"the message has more than {MOST_LINES:,} lines; split it")
    return lines


def parse(line: bytes) -> Order:
    # The limit also keeps nested JSON from exhausting the stack.
    if len(line) > LONGEST_LINE:
        raise Refused(f"malformed order: the line has more than {LONGEST_LINE} bytes")
    try:
        return _ORDER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refused(f"malformed order: {error}") from None
