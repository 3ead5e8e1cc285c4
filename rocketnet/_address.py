"""Addresses: `host:port`, with an optional scheme that chooses the transport."""

import re
from typing import NamedTuple

from rocketnet._errors import UsageError
from rocketnet._text import quote

TRANSPORTS = ("tcp", "rdma", "shm")
DEFAULT_PORT = 7420
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"

_MAX_PORT = 65535
_MAX_HOST = 254
_FORM = re.compile(r"(?:\[(?P<ipv6>[^\]]*)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[^:]*))?")
_HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?")


class Address(NamedTuple):
    """Where to connect or listen. `scheme` is None where the config chooses the transport."""

    scheme: str | None
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def with_scheme(self) -> str:
        """The text that `parse_address` would read as this."""
        return f"{self.scheme}://{self}" if self.scheme else str(self)


def parse_address(text: str) -> Address:
    """Read `[scheme://]host[:port]`, without resolving the host."""
    if not isinstance(text, str):
        raise TypeError(f"an address is a str such as {quote(DEFAULT_ADDRESS)}, not {quote(text)}")
    scheme, separator, rest = text.strip().rpartition("://")
    try:
        return Address(_transport(scheme) if separator else None, *_endpoint(rest))
    except ValueError as error:
        raise UsageError(f"bad address {quote(text)}: {error}") from None


def parse_addresses(text: str) -> tuple[Address, ...]:
    """Read one address or several, joined by commas. Each has its own scheme; repeats go."""
    parts = [each for each in text.split(",") if each.strip()] if isinstance(text, str) else []
    return tuple(dict.fromkeys(map(parse_address, parts or [text])))


def _transport(scheme: str) -> str:
    if scheme.lower() not in TRANSPORTS:
        schemes = ", ".join(f"{name}://" for name in TRANSPORTS)
        raise ValueError(f"unknown scheme {quote(scheme)}; use {schemes} or none")
    return scheme.lower()


def _endpoint(text: str) -> tuple[str, int]:
    form = _FORM.fullmatch(text.removesuffix("/"))
    if form is None:
        raise ValueError(f"write host:port, with an IPv6 host in brackets: [::1]:{DEFAULT_PORT}")
    host = _host_name(form["name"]) if form["ipv6"] is None else _ipv6(form["ipv6"])
    return host, DEFAULT_PORT if form["port"] is None else _port(form["port"])


def _host_name(name: str) -> str:
    # The resolver would take a lone number for an IPv4 address, but whoever types one means a port.
    if not name or name.isdigit():
        raise ValueError(
            f"the host is missing; write {DEFAULT_ADDRESS} for this machine, "
            f"or 0.0.0.0:{DEFAULT_PORT} to listen on every interface"
        )
    if len(name) > _MAX_HOST or not _HOST_NAME.fullmatch(name):
        raise ValueError(
            f"{quote(name)} is not a host name; write host:port, as in {DEFAULT_ADDRESS}"
        )
    return name


def _ipv6(host: str) -> str:
    import ipaddress  # Few programs need it, and all would pay for the import.

    try:
        ipaddress.IPv6Address(host if len(host) <= _MAX_HOST else "")
    except ValueError:
        raise ValueError(f"brackets hold an IPv6 address, as in [::1]:{DEFAULT_PORT}") from None
    return host


def _port(digits: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", digits) or int(digits) > _MAX_PORT:
        raise ValueError(f"the port must be a number from 0 to {_MAX_PORT}")
    return int(digits)
