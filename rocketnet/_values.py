"""Readers of settings. Each takes what the user wrote and returns the value, or raises ValueError
with the way out."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import TypeAlias

from rocketnet._address import DEFAULT_ADDRESS, parse_address
from rocketnet._text import quote

home: ContextVar[str] = ContextVar("home", default="")
"""The folder of the file that is being read."""

# Nothing here backtracks, which would take minutes over a long run of digits or spaces.
_QUANTITY = re.compile(r"\s*+([+-]?(?>\d+(?:_\d+)*\.?\d*|\.\d+))\s*+([^\W\d]*+)\s*+")
_SIZE_UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_SIZE_UNITS |= {"kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_DURATION_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_PATH_MAX = 4096

Reader: TypeAlias = Callable[[object], object]


def suggest(word: str, valid: Iterable[str]) -> str:
    """Point to the valid word that is nearest, or list them all when none is near."""
    import difflib  # Only a mistake pays for the import.

    spellings = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(word.lower(), spellings, n=1)
    if nearest:
        return f"did you mean {spellings[nearest[0]]!r}?"
    return f"choose from {', '.join(spellings.values())}"


def _quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    """Read a number, or a string of a number and an optional unit."""
    if isinstance(value, str) and (parts := _QUANTITY.fullmatch(value)):
        number, unit = parts.groups()
        factors = {"": 1} | {name.lower(): factor for name, factor in units.items()}
        if unit.lower() not in factors:
            raise ValueError(
                f"unknown unit {quote(unit)} in {quote(value)}; {suggest(unit, units)}"
            )
        amount = float(number) * factors[unit.lower()]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    else:
        amount = math.nan
    if not abs(amount) <= sys.float_info.max:
        raise ValueError(f"expected {expected}, not {quote(value)}")
    return amount


def parse_size(value: object) -> int:
    """Read a number of bytes, or a string such as "4MiB"."""
    return round(_quantity(value, _SIZE_UNITS, 'bytes or a size such as "4MiB"'))


def rate(value: object) -> int:
    """Read bytes a second, or a string such as "50MiB/s"."""
    size = re.sub(r"/ *[sS]\Z", "", value.rstrip()) if isinstance(value, str) else value
    if isinstance(size, str) and re.search(r"\d *[kKMGT]i?b(it|ps)?\Z", size):
        raise ValueError(f'{quote(value)} may mean bits; give bytes, as in "50MB/s" or "50MiB/s"')
    return round(_quantity(size, _SIZE_UNITS, 'bytes a second, or a rate such as "50MiB/s"'))


def duration(value: object) -> float:
    return float(_quantity(value, _DURATION_UNITS, 'seconds or a duration such as "10s"'))


def count(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise ValueError(f"expected a whole number, not {quote(value)}")
    return value


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, without quotes, not {quote(value)}")
    return value


def flag_or(word: str) -> Reader:
    def read(value: object) -> object:
        if isinstance(value, str) and value.strip().lower() == word:
            return word
        if not isinstance(value, bool):
            raise ValueError(
                f'expected true or false, without quotes, or "{word}", not {quote(value)}'
            )
        return value

    return read


def address(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f'expected an address such as "{DEFAULT_ADDRESS}", not {quote(value)}')
    parse_address(value)
    return value.strip()


def address_with_port(value: object) -> str:
    """Read an address that must not fall back on the broker's own port."""
    if not isinstance(value, str) or "://" in value or not re.search(r":\d+\s*$", value):
        raise ValueError(f'expected a host and a port such as "127.0.0.1:7421", not {quote(value)}')
    return address(value)


def one_of(choices: tuple[str, ...]) -> Reader:
    def read(value: object) -> str:
        choice = value.strip().lower() if isinstance(value, str) else ""
        if choice not in choices:
            raise ValueError(f"{quote(value)} is not a choice; {suggest(choice, choices)}")
        return choice

    return read


def some_of(choices: tuple[str, ...]) -> Reader:
    def read(value: object) -> tuple[object, ...]:
        if not isinstance(value, list | tuple) or not value:
            raise ValueError(f'expected a list such as ["{choices[0]}"], not {quote(value)}')
        return tuple(dict.fromkeys(map(one_of(choices), value)))

    return read


def or_none(read: Reader) -> Reader:
    """TOML has no None, but a keyword may be that."""
    return lambda value: None if value is None else read(value)


def within(parse: Callable[[object], float], low: object, high: object) -> Reader:
    def read(value: object) -> float:
        amount = parse(value)
        if not parse(low) <= amount <= parse(high):
            raise ValueError(f"must be from {low} to {high}, not {quote(value)}")
        return amount

    return read


def path(value: object) -> str:
    """Read a path, which is relative to the file, and make it absolute."""
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise ValueError(f'expected a path such as "data", not {quote(value)}')
    if len(os.fsencode(name)) >= _PATH_MAX:
        raise ValueError(f"a path has fewer than {_PATH_MAX:,} bytes, unlike {quote(value)}")
    return os.path.abspath(os.path.join(home.get(), os.path.expanduser(name)))
