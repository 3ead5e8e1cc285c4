"""What defines a log, in the broker's config and in a request to create one."""

from typing import Annotated

from rocketnet._core import Table, quote, values

MOST_COPIES = 9
MOST_SHARDS = 64


def patterns(value: object) -> tuple[str, ...]:
    """Read a list of patterns, or one. The broker checks their form."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(each, str) for each in items):
        raise ValueError(f'expected a list of patterns such as ["orders.>"], not {quote(value)}')
    return tuple(dict.fromkeys(items))


class LogSettings(Table, frozen=True):
    """One of the tables under [broker.logs]."""

    topics: Annotated[tuple[str, ...], patterns] = ()
    max_age: Annotated[
        float | None, values.or_none(values.within(values.duration, "10ms", "36500d"))
    ] = None
    max_size: Annotated[
        int | None, values.or_none(values.within(values.parse_size, "4KiB", "4096TiB"))
    ] = None
    until_done: Annotated[bool, values.flag] = False
    # None is 3 in a cluster, and otherwise 1.
    copies: Annotated[int | None, values.or_none(values.within(values.count, 1, MOST_COPIES))] = (
        None
    )
    shards: Annotated[int, values.within(values.count, 1, MOST_SHARDS)] = 1
