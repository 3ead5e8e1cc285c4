"""Circular buffers between processes: write into an `ROut`, read from an `RIn`."""

from rocketbufs._rbmq_names import __getattr__ as __getattr__
from rocketbufs._rin import RIn
from rocketbufs._rout import ROut
from rocketbufs._segment import Segment
from rocketnet import (
    BufferFull,
    Closed,
    Config,
    ConfigError,
    Connection,
    ConnectionLost,
    Error,
    Listener,
    MessageTooLarge,
    NotAuthorized,
    TransportUnavailable,
)
from rocketnet._core import guard_logs as _guard_logs

_guard_logs("rocketbufs")

__all__ = [
    "BufferFull",
    "Closed",
    "Config",
    "ConfigError",
    "Connection",
    "ConnectionLost",
    "Error",
    "InvalidFilter",
    "InvalidTopic",
    "Listener",
    "LogError",
    "MessageTooLarge",
    "NoResponders",
    "NotAuthorized",
    "RIn",
    "ROut",
    "Segment",
    "TransportUnavailable",
]
