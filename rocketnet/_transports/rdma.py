"""RDMA, through the optional module `rocketnet._verbs`."""

import errno
import ipaddress
import os
import socket

from rocketnet._address import Address
from rocketnet._config import Config
from rocketnet._core.deadline import Deadline
from rocketnet._core.endpoint import Endpoint
from rocketnet._core.link import Link
from rocketnet._errors import ConnectionLost, SystemRefusal, TransportUnavailable
from rocketnet._rdma_devices import WAY_OUT, load, rdma_addresses
from rocketnet._resolver import Place, choose_to_listen, resolve
from rocketnet._transports.ip import PROBE_TIME, greet, try_each


def _usable_places(address: Address, listening: bool) -> list[Place]:
    places = [place for place in resolve(address) if not ipaddress.ip_address(place.ip).is_loopback]
    # As over TCP, the address of a listener on all addresses leads to this machine.
    if not listening and any(ipaddress.ip_address(place.ip).is_unspecified for place in places):
        places = [Place(socket.AF_INET, (ip, address.port)) for ip in rdma_addresses()]
        if not places:
            raise TransportUnavailable(f"no RDMA device has an IPv4 address; {WAY_OUT}")
    if places:
        return places
    instead = " or ".join([*rdma_addresses(), *["0.0.0.0"] * listening]) or "such an address"
    raise TransportUnavailable(
        f"RDMA needs the address of an RDMA device, and {address.host} is a loopback address; "
        f'use {instead}, or set transport = "shm" for processes on one machine'
    )


def connect(address: Address, config: Config, deadline: Deadline) -> Link:
    verbs = load()

    def attempt(place: Place, timeout: float | None) -> Link:
        try:
            return greet(verbs.dial(place.ip, address.port), config, timeout)
        except TransportUnavailable as error:
            raise TransportUnavailable(f"cannot connect to {address}: {error}") from None
        except ConnectionLost as error:
            if str(error).endswith(os.strerror(errno.ECONNREFUSED)):
                raise ConnectionRefusedError from None
            raise

    return try_each(address, _usable_places(address, listening=False), deadline, attempt)


def listen(address: Address, config: Config) -> tuple[Endpoint, Address]:
    verbs = load()
    ip = choose_to_listen(_usable_places(address, listening=True)).ip
    try:
        endpoint, port = verbs.listen(ip, address.port)
    except TransportUnavailable as error:
        raise TransportUnavailable(f"cannot listen on {address}: {error}") from None
    except SystemRefusal as error:
        if str(error) == os.strerror(errno.EADDRINUSE):
            raise OSError(errno.EADDRINUSE, str(error)) from None
        raise
    return endpoint, Address(None, ip, port)


def is_listening(address: Address) -> bool:
    try:
        connect(address, Config(), Deadline(4 * PROBE_TIME)).close()
    except OSError:
        return False
    return True
