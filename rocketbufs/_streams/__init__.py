"""The rings of `ROut` and `RIn` as byte streams: the interface that RBMQ is built on.

A stream keeps no record of where its messages start, so whoever writes to one makes the bytes
describe themselves. Both ends are for Cython: cimport them from `writer` and `reader`.
"""

from rocketbufs._streams.reader import ON_ARRIVALS, ON_REQUESTS, ON_SKIPS, Reader

__all__ = ["ON_ARRIVALS", "ON_REQUESTS", "ON_SKIPS", "Reader"]
