"""Counts, rates and shares as people type them. Each reader raises ValueError with the way out."""

import re

from rocketnet._core import quote, values

# Nothing here backtracks, which would take minutes over a long run of digits.
_NUMBER = re.compile(
    r"\s*+((?>[1-9]\d{0,2}(?:,\d{3})++|\d++(?:_\d++)*+)(?:\.\d*+)?+|\.\d++)"
    r"([eE][+-]?\d++)?+\s*+([kKMG]?)\s*+"
)
_FACTORS = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9}
_PERIODS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_PERIODS |= {"d": 86400, "day": 86400}
_MESSAGES = re.compile(r"(msgs?|messages|events)\s*+\Z")
_BITS = re.compile(r"(b|[bB]its?|bps|bE)(/ *+[sS])?\s*+\Z")


def number(text: object) -> float:
    """Read a string such as "2.5", "50,000", "1e6" or "1.5M"."""
    if not (parts := _NUMBER.fullmatch(str(text))):
        raise ValueError(f'expected a number such as "2500", "0.5" or "1.5M", not {quote(text)}')
    digits, exponent, suffix = parts.groups("")
    # 1.1 times 1000 is not quite 1100.
    return round(float(digits.replace(",", "") + exponent) * _FACTORS[suffix], 6)


def count(text: object) -> int:
    if not (amount := number(text)).is_integer():
        raise ValueError(f"expected a whole number, not {quote(text)}")
    return int(amount)


def message_rate(text: str, size: int) -> float:
    """Read messages, as in "50k" or "2M/h", or bytes of payload, as in "50MB/s", for a second."""
    amount, slash, period = text.partition("/")
    period = period.strip().lower() if slash else "s"
    if period not in _PERIODS:
        raise ValueError(f"unknown period in {quote(text)}; {values.suggest(period, _PERIODS)}")
    if "b" in amount.lower():
        return values.rate(amount) / size / _PERIODS[period]
    return number(_MESSAGES.sub("", amount)) / _PERIODS[period]


def link_speed(text: object) -> float:
    """Read bits, as in "10Gbit/s", or bytes, as in "1.25GB/s", and return bytes a second."""
    if bits := _BITS.search(str(text)):
        return values.parse_size(f"{str(text)[: bits.start()]}B") / 8
    if "B" not in str(text):
        raise ValueError(f'expected bits or bytes, as in "10Gbit/s" or "1GB/s", not {quote(text)}')
    return values.rate(text)


def share(text: object) -> float:
    """Read a string such as "25%" or "0.25"."""
    amount, percent, rest = str(text).partition("%")
    return number(amount) / 100 if percent and not rest.strip() else number(text)
