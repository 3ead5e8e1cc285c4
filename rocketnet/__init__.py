"""Connections, listeners and their configuration: the layer under the buffers."""

from rocketnet._config import Config
from rocketnet._connection import Connection
from rocketnet._errors import (
    BufferFull,
    Closed,
    ConfigError,
    ConnectionLost,
    Error,
    MessageTooLarge,
    NotAuthorized,
    TransportUnavailable,
)
from rocketnet._listener import Listener
from rocketnet._text import guard_logs as _guard_logs

_guard_logs("rocketnet")

__all__ = [
    "BufferFull",
    "Closed",
    "Config",
    "ConfigError",
    "Connection",
    "ConnectionLost",
    "Error",
    "Listener",
    "MessageTooLarge",
    "NotAuthorized",
    "TransportUnavailable",
]
