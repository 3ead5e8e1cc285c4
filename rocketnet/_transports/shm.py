"""Shared memory. A port names a Unix socket in the abstract namespace, which is no file, and so
goes with its process. The host only has to be this one."""

import errno
import os
import random
import socket
import struct

from rocketnet._address import Address
from rocketnet._config import Config
from rocketnet._core.deadline import Deadline
from rocketnet._core.endpoint import Endpoint
from rocketnet._core.link import Link
from rocketnet._errors import ConnectionLost, NotAuthorized, TransportUnavailable
from rocketnet._resolver import Place, choose_to_listen, resolve
from rocketnet._transports.ip import greet, try_each

_FREE_PORTS = range(32768, 61000)
_TRIES = 100
_CREDENTIALS = struct.Struct("iII")
_OTHER_USERS = "set allow_other_users = true under [shm] on both sides"


def _name(port: int) -> str:
    return f"\0rocketbufs/{port}"


def _is_local(place: Place) -> bool:
    try:
        with socket.socket(place.family, socket.SOCK_DGRAM) as probe:
            probe.bind((place.ip, 0, *place.sockaddr[2:]))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return False
    return True


def _local_places(address: Address) -> list[Place]:
    if places := list(filter(_is_local, resolve(address))):
        return places
    raise TransportUnavailable(
        f"shared memory works within one machine, and {address.host} is not this one; "
        'use 127.0.0.1, or set transport = "tcp"'
    )


def connect(address: Address, config: Config, deadline: Deadline) -> Link:
    def attempt(place: Place, timeout: float | None) -> Link:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(_name(address.port))
            credentials = connection.getsockopt(
                socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
            )
            _, user, _ = _CREDENTIALS.unpack(credentials)
            stranger = f"{address} belongs to user {user}, and this process to user {os.geteuid()}"
            if user != os.geteuid() and not config.shm.allow_other_users:
                raise NotAuthorized(f"{stranger}; {_OTHER_USERS}")
            try:
                return greet(Endpoint.of_socket(connection, "shm"), config, deadline.left())
            except ConnectionLost:
                if user == os.geteuid():
                    raise
                raise NotAuthorized(f"{stranger}, and it hung up; {_OTHER_USERS}") from None

    return try_each(address, _local_places(address)[:1], deadline, attempt)


def listen(address: Address, config: Config) -> tuple[Endpoint, Address]:
    host = choose_to_listen(_local_places(address)).ip
    ports = [address.port] if address.port else random.SystemRandom().sample(_FREE_PORTS, _TRIES)
    with socket.socket(socket.AF_UNIX) as listening:
        while True:
            port = ports.pop()
            try:
                listening.bind(_name(port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not ports:
                    raise
            else:
                listening.listen(socket.SOMAXCONN)
                return Endpoint.of_socket(listening, "shm"), Address(None, host, port)


def is_listening(address: Address) -> bool:
    try:
        _local_places(address)
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(_name(address.port))
    except OSError:
        return False
    return True
