"""Whether RDMA can run on this machine, and at which addresses."""

import importlib
import os
import socket
from types import ModuleType

from rocketnet._errors import TransportUnavailable

WAY_OUT = 'set transport = "tcp", or run `rbmq doctor`'


def import_verbs() -> ModuleType:
    """Raises `ImportError` if the native module was not built, or its libraries are missing."""
    return importlib.import_module("rocketnet._verbs")


def load() -> ModuleType:
    """The native module, or the reason why RDMA cannot run here."""
    try:
        verbs = import_verbs()
    except ModuleNotFoundError:
        raise TransportUnavailable(
            "this installation was built without RDMA; install libibverbs-dev and librdmacm-dev, "
            f"and then rocketbufs again; or {WAY_OUT}"
        ) from None
    except ImportError as error:
        raise TransportUnavailable(
            f"RDMA cannot load: {error}; install libibverbs1 and librdmacm1; or {WAY_OUT}"
        ) from None
    if not (lacks := verbs.list_devices().values()):
        raise TransportUnavailable(f"no RDMA device found; {WAY_OUT}")
    if all(lacks):
        raise TransportUnavailable(f"RDMA needs InfiniBand or RoCE: {next(iter(lacks))}; {WAY_OUT}")
    return verbs


def rdma_addresses() -> list[str]:
    """The IPv4 addresses of this machine that an RDMA device serves."""
    import fcntl
    import ipaddress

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
