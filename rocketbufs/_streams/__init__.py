"""The rings of `ROut` and `RIn` as byte streams: the interface that RBMQ is built on.

A stream keeps no record of where its messages start, so whoever writes to one makes the bytes
describe themselves. Python has `write` and `read`. What happens for each message is for Cython:
cimport the two ends from `writer` and `reader`.
"""

from rocketbufs._streams.reader import (
    GROWS,
    NUDGING,
    ON_ARRIVALS,
    ON_REQUESTS,
    ON_SKIPS,
    SHRINKS,
    Reader,
)
from rocketbufs._streams.sizing import sizing_of
from rocketbufs._streams.writer import Writer

__all__ = [
    "GROWS",
    "NUDGING",
    "ON_ARRIVALS",
    "ON_REQUESTS",
    "ON_SKIPS",
    "SHRINKS",
    "Reader",
    "Writer",
    "sizing_of",
]
