"""Opens connections and listeners on the transport that was chosen, and never on another.

Each transport's module has `connect(address, config, deadline)`, `listen(address, config)` and
`is_listening(address)`.
"""

import errno
import importlib
from typing import Protocol, cast

from rocketnet._address import TRANSPORTS, Address
from rocketnet._config import Config
from rocketnet._core.deadline import Deadline
from rocketnet._core.endpoint import Endpoint
from rocketnet._core.link import Link
from rocketnet._errors import (
    VACANT,
    ConfigError,
    ConnectionLost,
    Error,
    SystemRefusal,
    TransportUnavailable,
)

__all__ = ["connect", "listen"]


class _Transport(Protocol):
    def connect(self, address: Address, config: Config, deadline: Deadline) -> Link:
        """Raises the built-in ConnectionRefusedError where nothing listens."""

    def listen(self, address: Address, config: Config) -> tuple[Endpoint, Address]:
        """Also returns where that is."""

    def is_listening(self, address: Address) -> bool:
        """Only to explain a refusal, so it is quick and may be wrong."""


def _module(transport: str) -> _Transport:
    return cast(_Transport, importlib.import_module(f"{__name__}.{transport}"))


def connect(transport: str, address: Address, config: Config, deadline: Deadline) -> Link:
    """A link that has finished its handshake."""
    if config.tls and transport != "tcp":
        raise ConfigError(
            f"the config has a [tls] table, but {transport} is never encrypted; "
            'set transport = "tcp", or use a config without [tls]'
        )
    try:
        return _module(transport).connect(address, config, deadline)
    except ConnectionRefusedError:
        hint = _find_elsewhere(transport, address) or "is a broker or listener running there?"
        raise ConnectionLost(
            f"cannot connect to {address} over {transport}: {VACANT}; {hint}"
        ) from None
    except Error:
        raise
    except (OSError, UnicodeError) as error:
        cause = f"cannot connect to {address}: {getattr(error, 'strerror', None) or error}"
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            raise SystemRefusal(f"{cause}; check `ulimit -n`") from None
        raise ConnectionLost(f"{cause}; check the address") from None


def listen(transport: str, address: Address, config: Config) -> tuple[Endpoint, Address]:
    try:
        return _module(transport).listen(address, config)
    except TransportUnavailable:
        raise
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            cause = "the port is in use; stop what listens there, or choose another (0 picks one)"
        else:
            cause = str(error.strerror or error).partition(" (while")[0]
        raise SystemRefusal(error.errno, f"cannot listen on {address}: {cause}") from None


def _find_elsewhere(transport: str, address: Address) -> str | None:
    for other in TRANSPORTS:
        if other != transport and _module(other).is_listening(address):
            return (
                f'what listens there uses {other}; set transport = "{other}", '
                f'or add "{transport}" to transports under [broker]'
            )
    return None
