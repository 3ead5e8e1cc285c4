"""Connections, listeners and their configuration: the layer under the buffers."""

from rocketnet._config import Config
from rocketnet._connection import Connection
from rocketnet._errors import (
    BufferFull,
    Closed,
    ConfigError,
    ConnectionLost,
    Error,
    InvalidFilter,
    InvalidTopic,
    LogError,
    MessageTooLarge,
    NoResponders,
    NotAuthorized,
    TransportUnavailable,
)
from rocketnet._listener import Listener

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
    "TransportUnavailable",
]
