"""RBMQ's own exceptions, and how an exception is named on the wire."""

import rocketbufs
from rocketbufs import Error
from rocketnet._core import SystemRefusal, Timeout, UsageError, safe_line, set_storage_error

BROKER_IS_CLOSING = "the broker is closing"
"""The words of the `ConnectionLost` with which a broker that is stopping turns a client away."""


class InvalidTopic(Error, ValueError):
    """A topic or pattern is malformed."""


class InvalidFilter(Error, ValueError):
    """A `where` is malformed, or past a limit. The message points at the place."""

    def __str__(self) -> str:
        return "\n".join(map(safe_line, ValueError.__str__(self).split("\n", 2)))


class NoResponders(Error):
    """No subscriber matches a request."""


class LogError(Error):
    """A log cannot be written, read or changed as asked."""


set_storage_error(LogError)

_BY_NAME: dict[str, type[Error]] = {
    kind.__name__: kind
    for kind in (
        InvalidFilter,
        InvalidTopic,
        LogError,
        NoResponders,
        SystemRefusal,
        Timeout,
        UsageError,
        rocketbufs.BufferFull,
        rocketbufs.Closed,
        rocketbufs.ConfigError,
        rocketbufs.ConnectionLost,
        rocketbufs.MessageTooLarge,
        rocketbufs.NotAuthorized,
        rocketbufs.TransportUnavailable,
    )
}


def error_named(name: str) -> type[Error]:
    """A newer broker may name one that this release lacks."""
    return _BY_NAME.get(name, Error)
