"""RDMA, through the optional module `rocketnet._verbs`."""

import errno
import ipaddress
import os
import socket
from types import ModuleType

from rocketnet._address import Address
from rocketnet._config import Config
from rocketnet._deadline import Deadline
from rocketnet._endpoint import Endpoint
from rocketnet._errors import ConnectionLost, SystemRefusal, TransportUnavailable
from rocketnet._link import Link
from rocketnet._transports.ip import PROBE_TIME, Place, choose_to_listen, greet, resolve, try_each

_WAY_OUT = 'set transport = "tcp", or run `rbmq doctor`'


def load() -> ModuleType:
    """The native module, or the reason why RDMA cannot run here."""
    try:
        import rocketnet._verbs as verbs
    except ModuleNotFoundError:
        raise TransportUnavailable(
            "this installation was built without RDMA; install libibverbs-dev and librdmacm-dev, "
            f"and then rocketbufs again; or {_WAY_OUT}"
        ) from None
    except ImportError as error:
        raise TransportUnavailable(
            f"RDMA cannot load: {error}; install libibverbs1 and librdmacm1; or {_WAY_OUT}"
        ) from None
    if not verbs.count_devices():
        raise TransportUnavailable(f"no RDMA device found; {_WAY_OUT}")
    return verbs


def local_addresses() -> list[str]:
    """The IPv4 addresses of this machine that an RDMA device serves."""
    import fcntl

    verbs, found = load(), []
    get_address, request_size, address_at = 0x8915, 40, slice(20, 24)  # SIOCGIFADDR's ifreq
    with socket.socket(type=socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(
                    asker, get_address, os.fsencode(name).ljust(request_size, b"\0")
                )
                ip = socket.inet_ntoa(answer[address_at])
                if not ipaddress.ip_address(ip).is_loopback:
                    verbs.listen(ip, 0)
                    found.append(ip)
            except OSError:
                continue
    return found


def _usable_places(address: Address, listening: bool) -> list[Place]:
    places = [place for place in resolve(address) if not ipaddress.ip_address(place.ip).is_loopback]
    # As over TCP, the address of a listener on all addresses leads to this machine.
    if not listening and any(ipaddress.ip_address(place.ip).is_unspecified for place in places):
        places = [Place(socket.AF_INET, (ip, address.port)) for ip in local_addresses()]
        if not places:
            raise TransportUnavailable(f"no RDMA device has an IPv4 address; {_WAY_OUT}")
    if places:
        return places
    instead = " or ".join([*local_addresses(), *["0.0.0.0"] * listening]) or "such an address"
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
