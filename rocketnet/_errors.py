"""The exceptions. Each derives from `Error` and from the built-in that matches it."""

from rocketnet._text import safe_line

# How the core words a certificate that it refuses, and a peer that differs about TLS.
_TLS_REFUSALS = ("its TLS certificate", "uses TLS, and", "does not use TLS")


class Error(Exception):
    """The base of every error that RocketBufs raises."""

    def __str__(self) -> str:
        """It may hold a user's path, or a peer's words."""
        return safe_line(super().__str__())


class ConfigError(Error, ValueError):
    """A setting is unknown, or its value cannot be used."""


class MessageTooLarge(Error, ValueError):
    """A message or segment is larger than the buffer or limit that it must pass."""


class ConnectionLost(Error, ConnectionError):
    """The peer cannot be reached, went away, fell silent or broke the protocol."""


class TransportUnavailable(Error, ConnectionError):
    """The chosen transport cannot run here."""


class NotAuthorized(Error, PermissionError):
    """The peer does not admit this client."""


class BufferFull(Error, BlockingIOError):
    """There is no room, and waiting was ruled out or cannot help."""


class Closed(Error):
    """The object was closed, by this program or cleanly by its peer."""


class UsageError(Error, ValueError):
    """A call that can never succeed as written. Users catch it as `ValueError`."""


class SystemRefusal(Error, OSError):
    """The operating system refused a port, a descriptor or memory. Caught as `OSError`."""


class Timeout(Error, TimeoutError):
    """A wait ran out. Users catch it as `TimeoutError`."""

    sent: int = 0
    """How many messages of a batch were sent before it did."""


class NoAnswer(ConnectionLost, Timeout):
    """The time to connect ran out on a peer that said nothing. Users catch it as either."""


VACANT = "Connection refused"


def is_vacant(error: Error) -> bool:
    """Whether a failure to connect shows that nothing listens at the address."""
    return isinstance(error, ConnectionLost) and f": {VACANT}; " in str(error)


def may_pass(error: Error) -> bool:
    """Whether a failure to connect can be that of a peer which has yet to start."""
    is_refusal = any(words in str(error) for words in _TLS_REFUSALS)
    return isinstance(error, ConnectionLost | Timeout) and not is_refusal
