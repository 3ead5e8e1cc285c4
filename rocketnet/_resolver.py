"""From a host's name to its IP addresses."""

import socket
from typing import Any, NamedTuple

from rocketnet._address import Address


class Place(NamedTuple):
    family: socket.AddressFamily
    sockaddr: tuple[Any, ...]

    @property
    def ip(self) -> str:
        return str(self.sockaddr[0])


def resolve(address: Address) -> list[Place]:
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(Place(family, sockaddr) for family, _, _, _, sockaddr in found))


def choose_to_listen(places: list[Place]) -> Place:
    """The first, or the first in IPv4 if there is one."""
    return min(places, key=lambda place: place.family != socket.AF_INET)
